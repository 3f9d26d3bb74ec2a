"""The ULMFiT flow and its parity with fastai, on Python's own help and on the IMDB sample."""

import json
import pickle
from pydoc_data.topics import topics

import fastai.text.all as stock
import numpy as np
import pandas as pd
import pytest
import torch
from processes import run_python
from ulmfit_tools import (
    assert_same_batches,
    assert_same_data,
    shown_rows,
    tiny_classifier,
    tiny_lm,
)

from nlpdl import LanguageModelLoader, TextBlock, TextDataLoaders, TokenBudgetLoader

COLUMNS = {"text_col": "text", "label_col": "label", "valid_col": "is_valid"}


def python_help():
    "300 paragraphs of the help that ships with Python, labelled by whether they quote code."
    paragraphs = (text for topic in topics.values() for text in topic.split("\n\n"))
    texts = [text for text in dict.fromkeys(paragraphs) if 100 < len(text) < 500][:300]
    labels = ["code" if '"' in text else "prose" for text in texts]
    return pd.DataFrame({"label": labels, "text": texts, "is_valid": np.arange(300) % 3 == 0})


@pytest.fixture(scope="module", params=["python", "imdb"])
def sample(request):
    return python_help() if request.param == "python" else request.getfixturevalue("imdb_sample")


@pytest.fixture(scope="module")
def stock_lm(sample):
    return stock.TextDataLoaders.from_df(sample, is_lm=True, **COLUMNS)


@pytest.fixture(scope="module")
def stock_classifier(sample):
    return stock.TextDataLoaders.from_df(sample, num_workers=0, **COLUMNS)


@pytest.fixture(scope="module")
def lm(sample):
    return TextDataLoaders.from_df(sample, is_lm=True, **COLUMNS)


@pytest.fixture(scope="module")
def trained_lm(sample, tmp_path_factory):
    stock.set_seed(0)
    path = tmp_path_factory.mktemp("ulmfit")
    dls = TextDataLoaders.from_df(sample, path, is_lm=True, max_vocab=300, **COLUMNS)
    learn = tiny_lm(dls, metrics=[stock.accuracy, stock.Perplexity()])
    learn.fit_one_cycle(max(40 // len(dls.train), 1), 5e-2)
    learn.save_encoder("encoder")
    return learn


@pytest.fixture(scope="module")
def trained_classifier(sample, trained_lm):
    stock.set_seed(0)
    vocab = trained_lm.dls.vocab
    dls = TextDataLoaders.from_df(sample, trained_lm.path, text_vocab=vocab, **COLUMNS)
    learn = tiny_classifier(dls, metrics=stock.accuracy).load_encoder("encoder")
    learn.fine_tune(1, 1e-2)
    return learn


def test_language_model_has_fastais_vocab_and_validation_batches(lm, stock_lm):
    assert type(lm.vocab) is list and lm.vocab == stock_lm.vocab
    assert len(lm.train) == len(stock_lm.train) > 2
    assert_same_batches(lm.valid, stock_lm.valid)


def test_classifier_has_fastais_ids_and_labels(sample, stock_classifier):
    dls = TextDataLoaders.from_df(sample, **COLUMNS)
    assert_same_data(dls, stock_classifier)
    assert isinstance(dls.vocab, stock.L)
    assert [len(loader) for loader in dls] == [len(loader) for loader in stock_classifier]
    assert [len(y) for _, y in dls.train] == [64] * (len(dls.train_ds) // 64)
    expected = stock_classifier.one_batch()
    assert [(type(t), t.dtype) for t in dls.one_batch()] == [(type(t), t.dtype) for t in expected]


def test_from_csv_reads_the_sample_as_from_df_does(sample, lm, tmp_path):
    sample.to_csv(tmp_path / "texts.csv", index=False)
    dls = TextDataLoaders.from_csv(tmp_path, "texts.csv", is_lm=True, **COLUMNS)
    assert dls.vocab == lm.vocab
    assert_same_batches(dls.valid, lm.valid)


def test_our_loaders_serve_fastais_datasets(stock_lm, stock_classifier):
    assert_same_batches(LanguageModelLoader(stock_lm.valid_ds, seq_len=72), stock_lm.valid)
    loader = TokenBudgetLoader(stock_classifier.valid_ds, bs=64)
    rows = [
        (row[row != 1].tolist(), int(y)) for xs, ys in loader for row, y in zip(xs, ys, strict=True)
    ]
    assert sorted(rows) == sorted((x.tolist(), int(y)) for x, y in stock_classifier.valid_ds)


class BatchLosses(stock.Callback):
    def before_validate(self):
        self.losses, self.sizes = [], []

    def after_loss(self):
        self.losses.append(float(self.loss))
        self.sizes.append(self.y.numel())


def test_same_loss_on_each_batch_and_their_mean_by_tokens(lm, stock_lm):
    ours, theirs = tiny_lm(lm, cbs=BatchLosses()), tiny_lm(stock_lm, cbs=BatchLosses())
    torch.nn.init.normal_(theirs.model[1].decoder.bias, std=3)  # So that batches' losses differ
    ours.model.load_state_dict(theirs.model.state_dict())
    reported, by_fastai = ours.validate()[0], theirs.validate()[0]
    losses, sizes = ours.batch_losses.losses, ours.batch_losses.sizes
    assert losses == pytest.approx(theirs.batch_losses.losses, abs=1e-6)
    assert reported == pytest.approx(np.average(losses, weights=sizes), abs=1e-5)
    # With its own loader fastai still weights by rows, as if nlpdl had not been imported.
    assert by_fastai == pytest.approx(np.mean(losses), abs=1e-5)
    assert abs(reported - by_fastai) > 1e-4


def test_pretrained_weights_from_stock_fastai(stock_lm, trained_lm):
    source = tiny_lm(stock_lm, path=trained_lm.path)
    source.save("weights")
    (trained_lm.path / "models" / "vocab.pkl").write_bytes(pickle.dumps(stock_lm.vocab))
    learn = tiny_lm(trained_lm.dls, pretrained_fnames=["weights", "vocab"])
    rows = [stock_lm.vocab.index(word) for word in learn.dls.vocab if word != "xxfake"]
    loaded = learn.model[0].encoder.weight[: len(rows)]
    assert torch.equal(loaded, source.model[0].encoder.weight[rows])


def test_language_model_learns_generates_and_shows(trained_lm):
    loss, _, perplexity = trained_lm.validate()
    assert loss < 4.5 and perplexity == pytest.approx(np.exp(loss), rel=1e-4)
    text = trained_lm.predict("This is the", n_words=10, no_bar=True)
    assert text.startswith("This is the ")
    (x, y), _ = shown_rows(trained_lm.dls.show_batch, max_n=2)
    assert x.split(" ")[1:10] == y.split(" ")[:9]
    assert np.shape(shown_rows(trained_lm.show_results, max_n=3)) == (3, 3)


def test_language_model_get_preds(trained_lm):
    probabilities, targets = trained_lm.get_preds()
    assert targets.tolist() == torch.cat([y for _, y in trained_lm.dls.valid], 1).tolist()
    assert probabilities.shape == (*targets.shape, len(trained_lm.dls.vocab))


def test_lr_find(trained_lm, trained_classifier):
    for learn in tiny_lm(trained_lm.dls), tiny_classifier(trained_classifier.dls):
        assert 0 < learn.lr_find(num_it=25, stop_div=False, show_plot=False).valley < 10


def test_classifier_starts_from_the_encoder(trained_lm, trained_classifier):
    learn = tiny_classifier(trained_classifier.dls).load_encoder("encoder")
    assert torch.equal(learn.model[0].module.encoder.weight, trained_lm.model[0].encoder.weight)


def test_probabilities_are_the_same_alone_and_in_any_batch(sample, trained_classifier):
    learn, valid = trained_classifier, sample[sample.is_valid]
    together, targets = learn.get_preds()
    assert [learn.dls.vocab[1][target] for target in targets] == valid.label.tolist()
    assert together[:, 0].std() > 1e-3
    for options in {"bs": 7}, {"bs": None, "max_tokens": 5000}:
        other, _ = learn.get_preds(dl=learn.dls.test_dl(valid[::-1], **options))
        assert np.allclose(other.flip(0), together, atol=1e-5, rtol=0)
    for row in range(0, len(valid), 10):
        label, index, alone = learn.predict(valid.text.iloc[row])
        assert np.allclose(alone, together[row], atol=1e-5, rtol=0)
        assert label == learn.dls.vocab[1][index]


def test_classifier_shows_results(trained_classifier):
    rows = shown_rows(trained_classifier.show_results, max_n=4)
    assert len(rows) == 4
    for text, target, predicted in rows:
        assert text.startswith("xxbos") and {target, predicted} <= set(
            trained_classifier.dls.vocab[1]
        )


def test_top_losses_stand_beside_their_texts_past_one_batch(trained_classifier):
    learn, dataset = trained_classifier, trained_classifier.dls.valid_ds
    interpretation = stock.ClassificationInterpretation.from_learner(learn)
    assert interpretation.confusion_matrix().sum() == len(dataset)
    probabilities, targets = learn.get_preds()
    losses = -np.log(probabilities.numpy()[np.arange(len(dataset)), targets.numpy()])
    rows = shown_rows(interpretation.plot_top_losses, 100)
    worst = interpretation.top_losses(100)[1].tolist()
    for (text, target, _, probability, loss), index in zip(rows, worst, strict=True):
        expected_text, expected_target = dataset.decode(dataset[index])
        assert text.split(" ")[:4] == expected_text.replace("\n", "\\n").split(" ")[:4]
        assert target == expected_target
        assert float(loss) == pytest.approx(losses[index], abs=1e-4)
        assert float(probability) == pytest.approx(float(probabilities[index].max()), abs=1e-4)
    assert len(shown_rows(interpretation.show_results, [3, 1])) == 2


@pytest.mark.parametrize("is_lm", [False, True])
def test_data_block_summary(sample, capsys, is_lm):
    text = TextBlock.from_df("text", is_lm=is_lm)
    block = stock.DataBlock(
        text if is_lm else (text, stock.CategoryBlock),
        get_x=stock.ColReader("text"),
        get_y=None if is_lm else stock.ColReader("label"),
    )
    block.summary(sample[:50])
    printed = capsys.readouterr().out
    assert "applying Numericalize gives" in printed and "No batch_tfms to apply" in printed


LOAD = """
import json, sys
from fastai.learner import load_learner
classifier, lm = load_learner("classifier.pkl"), load_learner("lm.pkl")
with classifier.no_bar():
    probabilities = classifier.predict(sys.argv[1])[2].tolist()
print(json.dumps([probabilities, lm.predict("This is", 3, no_bar=True)]))
"""


@pytest.mark.parametrize("sample", ["python"], indirect=True)  # A new process is slow.
def test_exports_work_in_a_new_process_without_the_data(
    sample, trained_lm, trained_classifier, tmp_path
):
    trained_lm.export(tmp_path / "lm.pkl")
    trained_classifier.export(tmp_path / "classifier.pkl")
    text = "This was NOT a good movie.<br /> <br />Sooo bad!"
    printed = run_python(LOAD, text, cwd=tmp_path)
    probabilities, generated = json.loads(printed.splitlines()[-1])
    assert probabilities == pytest.approx(trained_classifier.predict(text)[2].tolist(), abs=1e-6)
    assert generated.startswith("This is ")
