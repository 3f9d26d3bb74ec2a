"""Data and losses as users pass them to the factories, to `test_dl` and to predictions."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformer_cases import (
    make_dls,
    make_learner,
    make_model,
    make_table,
    make_tokenizer,
    quiet_learner,
)

from nlpdl import TokenCorpus, Tokenize
from nlpdl import TransformerDataLoaders as Loaders

TABLE, BERT, GPT2 = make_table(), make_tokenizer("bert"), make_tokenizer("gpt2")


@pytest.fixture(scope="module")
def classifier():
    return make_learner("classes", data=TABLE.assign(label=np.arange(12) % 3))


@pytest.mark.parametrize("name", ["wiki.train.raw", "notes.rst", "books.v2/one.txt"])
def test_plain_text_has_any_extension_and_its_folder_any_name(name, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("the cat, in Paris")
    dls = Loaders.for_lm(tmp_path / name.split("/")[0], GPT2, valid=0)
    assert dls.train_ds.items.text.tolist() == ["the cat, in Paris"]


@pytest.mark.parametrize("name", ["parts/one.tsv", "table.txt"])
def test_a_table_keeps_its_columns_in_a_folder_and_under_any_extension(name, classifier, tmp_path):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    table = TABLE[["text"]].assign(held_out=TABLE.index > 8)
    table.to_csv(path, sep="\t", index=False)
    source = tmp_path / name.split("/")[0]
    assert len(Loaders.for_lm(source, GPT2, valid="held_out").valid_ds) == 3
    assert classifier.predict_df(source)[table.columns].values.tolist() == table.values.tolist()
    assert pd.concat(classifier.task.pieces(str(source))).text.tolist() == table.text.tolist()


def test_conll_files_may_be_named_by_strings(tmp_path):
    (path := tmp_path / "a.conll").write_text("Paris B-city\nsat O\n\nthe O\n")
    assert len(Loaders.for_tags([str(path)] * 2, BERT, valid=0).train_ds) == 4


def test_rows_may_be_tuples_and_none_may_be_for_validation():
    dls = Loaders.for_labels([("a cat", "good"), ("a dog", "bad")], BERT, valid=[])
    assert (dls.train_ds.targets.tolist(), len(dls.valid_ds)) == ([1, 0], 0)


def test_the_rows_of_a_split_can_be_oversampled(classifier):
    rows = classifier.dls.train_ds.items
    more = pd.concat([rows, rows[:3]])
    assert len(make_dls("classes", data=more).train_ds) == 15
    with pytest.raises(ValueError, match="in row 14, 'text' is missing"):
        classifier.predict_df(more.assign(text=[*more.text[:14], None]))


def test_predictions_keep_a_columns_index_and_whole_numbers(classifier):
    texts = pd.Series(["a cat", None, "a dog"], [7, 2, 7])
    found = classifier.predict_df(texts, missing="skip").prediction
    assert found.index.tolist() == [7, 2, 7]
    expected = [classifier.predict("a cat")[0], pd.NA, classifier.predict("a dog")[0]]
    assert repr(found.tolist()) == repr(expected)


def test_a_report_skips_rows_as_its_error_advises(classifier):
    table = TABLE.assign(label=[None, *["1"] * 11])
    with pytest.raises(ValueError, match='missing="skip"'):
        classifier.report(table)
    assert classifier.report(table, missing="skip").support["micro avg"] == 11


@pytest.mark.parametrize(
    ("task", "loss"),
    [("classes", torch.nn.CrossEntropyLoss), ("topics", torch.nn.BCEWithLogitsLoss)],
)
def test_a_loss_of_torch_predicts_as_fastais_does(task, loss):
    learn = make_learner(task)
    expected = learn.predict_df(TABLE), learn.report()
    learn.loss_func = loss()
    pd.testing.assert_frame_equal(learn.predict_df(TABLE), expected[0])
    pd.testing.assert_frame_equal(learn.report(), expected[1])


def test_a_prediction_leaves_dropout_off():
    learn = make_learner("classes")
    learn.predict("a cat")
    assert not any(module.training for module in learn.model.transformer.modules())


def test_thresholds_belong_to_their_learner_and_not_to_its_loaders():
    first = make_learner("topics")
    first.task.finish_fit(first)
    assert len(first.loss_func.thresh) == 3
    assert quiet_learner(first.dls, first.model.transformer).loss_func.thresh == 0.5


def test_loaders_without_data_describe_themselves():
    assert make_dls("tags").new_empty().describe().loc["rows"].tolist() == [0, 0]


def test_what_cannot_work_is_refused_in_words():
    learn = make_learner("seq2seq")
    with pytest.raises(ValueError, match="use generate or predict_df"):
        learn.get_preds(dl=learn.dls.test_dl(["a cat"]))
    with pytest.raises(ValueError, match="no room for both texts"):
        make_dls("pairs", max_len=3)


def test_a_source_that_only_the_model_finds_too_long_names_the_limit():
    dls = make_dls("seq2seq", "bart", too_long="skip")
    with pytest.raises(ValueError, match="pass max_len=8 to the factory"):
        quiet_learner(dls, make_model("bart", "Seq2SeqLM", max_position_embeddings=8))


@pytest.mark.parametrize("is_corpus", [False, True])
def test_a_language_model_resumes_with_the_end_tokens_that_it_began_with(is_corpus):
    data = TokenCorpus.from_texts(TABLE.text, Tokenize(GPT2)) if is_corpus else TABLE
    first = make_dls("causal", data=data, eos=False).train
    state = first.state_dict()
    with pytest.raises(ValueError, match="data"):
        make_dls("causal", data=data).train.load_state_dict(state)

    # Release 0.2 added no end tokens by default, and its states don't mention them.
    state["settings"]["data"] = state["settings"]["data"].removesuffix(", eos=False")
    resumed = make_dls("causal", data=data).train
    resumed.load_state_dict(state)
    assert [y.tolist() for _, y in resumed] == [y.tolist() for _, y in first]
