"""What nlpdl's callback does inside a `Learner`, in one process."""

import pickle
import weakref

import psutil
import pytest
import torch
from fastai.callback.core import Callback, GatherPredsCallback
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.callback.training import ShortEpochCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner, Metric, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.text.data import Pad_Chunk
from fastai.text.learner import text_classifier_learner
from fastai.text.models import AWD_LSTM, awd_lstm_clas_config
from processes import run_python
from torch import nn
from torch.nn.functional import cross_entropy
from training_cases import (
    LOADERS,
    TINY,
    VOCAB,
    TokenModel,
    as_lists,
    first_step,
    gradient_of_one_batch,
    make_corpus,
    make_learner,
    make_loader,
)

from nlpdl import (
    DialogLoader,
    LanguageModelLoader,
    PackedLoader,
    TokenAccuracy,
    TokenBudgetLoader,
    TokenCorpus,
)
from nlpdl.loaders.adapter import memory
from nlpdl.loaders.adapter.callback import NlpdlCallback
from nlpdl.loaders.adapter.merging import check_mergeable


class Seen(Callback):
    run_valid, order = False, 70

    def before_fit(self):
        self.batches, self.places = [], []

    def before_batch(self):
        self.batches.append(as_lists([*self.xb, *self.yb]))
        self.places.append((self.iter, self.pct_train))


def fit(learn, n_epoch, *callbacks, **keywords):
    learn.fit(n_epoch, cbs=[seen := Seen(), *callbacks], **keywords)
    return seen


@pytest.mark.parametrize("kind", LOADERS)
def test_start_epoch_and_later_fits_get_their_epochs(kind):
    loader = make_learner(kind, seed=0).dls.train  # A tracker's loaders have stress
    epochs = [as_lists(list(loader)) for _ in range(3)]
    learn = make_learner(kind, seed=0)
    assert fit(learn, 2, start_epoch=1).batches == epochs[1]
    learn.validate(0)
    learn.get_preds(dl=learn.dls.train)
    assert fit(learn, 1).batches == epochs[2]


def test_validation_data_with_other_ids_or_classes_is_refused():
    def loader(vocab, labels):
        return TokenBudgetLoader(TokenCorpus.from_ids([[2], [3]], vocab), labels, bs=2)

    train = loader(VOCAB, ["neg", "pos"])
    learn = Learner(DataLoaders(train, train), nn.EmbeddingBag(len(VOCAB), 2))
    learn.validate(dl=loader(VOCAB, ["neg", "neg"]))
    for other in loader(VOCAB, ["pos", "pos"]), loader(VOCAB[::-1], ["neg", "pos"]):
        with pytest.raises(ValueError, match="differently from the training loader"):
            learn.validate(dl=other)

    learn = make_learner("dialog")
    with pytest.raises(ValueError, match="differently from the training loader"):
        learn.validate(dl=DialogLoader(learn.dls.valid_ds, list(learn.dls.vocab)[::-1]))


def test_lr_find_leaves_the_loader_where_it_was(tmp_path):
    learn = make_learner("translation", seed=0)
    learn.path = tmp_path
    learn.lr_find(num_it=25, stop_div=False, show_plot=False, suggest_funcs=None)
    assert fit(learn, 1).batches == as_lists(list(make_loader("translation", seed=0)))


def test_shortened_epochs_get_new_batches():
    batches = fit(make_learner("translation", seed=0), 2, ShortEpochCallback(0.01, False)).batches
    assert len(batches) == 4 and batches[:2] != batches[2:]


def test_a_loaded_state_moves_the_schedule_on():
    unbroken = fit(make_learner("translation", seed=0), 2)
    loader = make_loader("translation", seed=0)
    loader.set_epoch(1)
    batches = iter(loader)
    next(batches), next(batches), next(batches)
    learn = make_learner("translation")
    learn.dls.train.load_state_dict(loader.state_dict())
    resumed = fit(learn, 2, start_epoch=1)
    assert resumed.batches == unbroken.batches[len(loader) + 3 :]
    assert resumed.places == unbroken.places[len(loader) + 3 :]


def test_a_state_from_other_ranks_stays_within_the_schedule():
    loader = make_loader("classifier", n=40, seed=0)
    next(iter(loader))
    learn = make_learner("classifier", n=40, rank=1, world_size=2)
    learn.dls.train.load_state_dict(loader.state_dict())
    steps, progress = zip(*fit(learn, 1).places, strict=True)
    assert steps == (0, 1, 2, 3, 4) and progress[-1] == pytest.approx(0.8)


def test_an_unpickled_loader_brings_the_callback(tmp_path):
    pickled = pickle.dumps(make_loader("language_model"))
    assert b"nlpdl.plans" not in pickled
    (tmp_path / "loader.pkl").write_bytes(pickled)
    script = (
        "import pickle; pickle.load(open('loader.pkl', 'rb'));"
        "from fastai.torch_core import defaults; print(defaults.callbacks)"
    )
    assert "NlpdlCallback" in run_python(script, cwd=tmp_path)


def test_losses_of_padded_targets_count_real_tokens():
    learn = make_learner("translation")
    documents = [torch.tensor(ids) for ids in make_corpus(13, 1)]
    each = [cross_entropy(learn.model(ids), ids).item() for ids in documents]
    everything = cross_entropy(learn.model(torch.cat(documents)), torch.cat(documents)).item()
    assert learn.validate()[0] == pytest.approx(everything, rel=1e-5)
    for loader in (learn.dls.valid, learn.dls.valid.new(shuffle=True)):
        preds, targets, losses = learn.get_preds(dl=loader, with_loss=True)
        assert preds.shape[:2] == targets.shape and losses.tolist() == pytest.approx(each, rel=1e-5)
        assert [row[row > 1].tolist() for row in targets] == as_lists(documents)


def test_filler_rows_count_for_nothing():
    learn = make_learner("shapes")
    valid = learn.dls.valid
    plain = valid.new(shapes=None, bs=1)
    assert sum(len(x) for x, _ in valid) > 13
    assert list(learn.validate()) == pytest.approx(list(learn.validate(dl=plain)), rel=1e-5)
    expected = learn.get_preds(dl=plain, with_loss=True)
    inputs, *found = learn.get_preds(with_input=True, with_loss=True)
    assert all(torch.allclose(a, b, atol=1e-6) for a, b in zip(found, expected, strict=True))
    assert [row[row != 1].tolist() for row in inputs] == [
        ids.tolist() for ids in make_corpus(13, 1)
    ]

    unlabelled = TokenBudgetLoader(make_corpus(13, 1), shapes=valid.shapes)
    assert torch.allclose(learn.get_preds(dl=unlabelled)[0], expected[0], atol=1e-6)
    assert torch.allclose(
        learn.predict("w1 w2")[2], learn.model(torch.tensor([[3, 4]]))[0].softmax(0)
    )


def test_training_on_filler_rows_equals_training_without():
    weights = []
    for keywords in ({"shapes": [(40, 16)]}, {"shapes": None, "bs": 40}):
        torch.manual_seed(0)
        learn = make_learner("shapes", **keywords)
        learn.fit(2, 0.1)
        weights.append(learn.model.embedding.weight)
    assert torch.allclose(*weights, atol=1e-5)


def test_training_metrics_are_weighted_by_tokens():
    learn = make_learner("language_model")
    learn.recorder.train_metrics = True
    right = []

    class Count(Callback):
        def after_loss(self):
            if self.training:
                right.extend((self.pred.argmax(2) == self.y).flatten().tolist())

    learn.fit(1, 0.1, cbs=Count())
    record = dict(zip(learn.recorder.metric_names[1:], learn.final_record, strict=False))
    assert record["train_accuracy"] == pytest.approx(sum(right) / len(right), abs=1e-6)


@pytest.mark.parametrize("void", [0, 3])
def test_a_batch_without_targets_stays_out_of_the_smoothed_loss(void, tmp_path):
    labels = [[-100, -100] if row == void else [0, 1] for row in range(6)]
    loader = PackedLoader([[2, 3]] * 6, bs=1, seq_len=2, targets=labels)
    dls = DataLoaders(loader, loader.new(), path=tmp_path, device="cpu")
    learn = Learner(dls, TokenModel(2), CrossEntropyLossFlat(), cbs=TerminateOnNaNCallback())
    expected = learn.validate()[0]
    learn.fit(1, 0.0)
    assert torch.stack(learn.recorder.losses).tolist() == pytest.approx([expected] * 5, rel=1e-4)
    learn.lr_find(1e-7, 1e-3, num_it=12, suggest_funcs=None, show_plot=False)
    assert len(learn.recorder.losses) == 10


def test_a_loss_that_diverged_is_not_hidden():
    learn = make_learner("packed")
    learn.model.embedding.weight.data.fill_(torch.nan)
    learn.fit(1)
    assert torch.stack(learn.recorder.losses).isnan().all()


def test_other_loaders_are_left_alone():
    def trained(*, ours):
        torch.manual_seed(0)
        items = [(ids, ids.clamp(max=4).where(ids > 1, -100)) for ids in torch.randint(9, (7, 5))]
        dls = DataLoaders(*[TfmdDL(items, bs=3, num_workers=0) for _ in range(2)])
        learn = Learner(dls, nn.Embedding(9, 5), CrossEntropyLossFlat(), metrics=accuracy)
        assert any(isinstance(callback, NlpdlCallback) for callback in learn.cbs)
        learn.remove_cbs([learn.progress, *([] if ours else [NlpdlCallback])])
        learn.fit(2)
        return learn

    learn = trained(ours=True)
    assert learn.recorder.values == trained(ours=False).recorder.values
    pickled = pickle.dumps(learn)
    assert b"nlpdl.training" not in pickled
    assert pickle.loads(pickled).validate() == learn.validate()


@pytest.mark.parametrize("n_acc", [1, 7, 20])
@pytest.mark.parametrize("loss", [{}, {"weight": torch.arange(1.0, 25)}, {"reduction": "sum"}])
def test_accumulation_gives_the_gradient_of_one_batch(n_acc, loss):
    learn, first = first_step(n_acc, **loss)
    learn.fit(1)
    assert len(first.rows) >= n_acc
    assert torch.allclose(first.gradient, gradient_of_one_batch(first.rows, **loss), atol=1e-5)


def test_fastais_classifier_masks_the_loaders_padding_also_after_an_export(tmp_path):
    vocab = ["[PAD]", '"', "[UNK]", "good", "bad"]
    corpus = TokenCorpus.from_ids([[3, 1, 3], [4] * 30, [1, 4], [3]], vocab)
    loader = TokenBudgetLoader(corpus, [1, 0, 0, 1], bs=4, padding="chunks", seq_len=6)
    options = {"config": awd_lstm_clas_config | TINY, "seq_len": 6, "pretrained": False}
    dls = DataLoaders(loader, loader.new(), path=tmp_path)
    learn = text_classifier_learner(dls, AWD_LSTM, **options)
    assert learn.model[0].pad_idx == learn.model[0].module.encoder.padding_idx == 0
    learn.fit(2, 0.05)
    together = learn.get_preds()[0]
    assert torch.allclose(together, learn.get_preds(dl=loader.new(bs=1))[0], atol=1e-5)

    learn.model[0].pad_idx = 1  # As in an export of an earlier version
    learn.export()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    assert torch.allclose(loaded.predict('good " good')[2], together[0], atol=1e-5)


def test_an_id_that_texts_hold_does_not_pad_in_silence():
    corpus = TokenCorpus.from_ids([[0, 1, 2], [2]], ["!", '"', "good"])
    with pytest.raises(ValueError, match="texts hold the id 1.*pad_idx="):
        TokenBudgetLoader(corpus, bs=2, before_batch=Pad_Chunk())
    with pytest.raises(ValueError, match="texts hold the id 1.*pad_idx="):
        TokenBudgetLoader([[0, 1, 2], [2]], bs=2)
    assert TokenBudgetLoader([[0, 1], [2]], bs=2, pad_idx=1).one_batch()[0].shape == (2, 2)
    targets = TokenBudgetLoader(make_corpus(2), corpus, bs=2).one_batch()[1]
    assert sorted(targets.tolist()) == [[0, 1, 2], [2, -100, -100]]


@pytest.mark.parametrize("ignore_index", [-100, 5])
def test_real_targets_count_even_with_the_id_of_the_padding(ignore_index):
    source, target = TokenCorpus.from_ids([[2, 3, 4], [4]]), TokenCorpus.from_ids([[2, 3, 5], [5]])
    loader = TokenBudgetLoader(source, target, bs=2, pad_idx=5)
    model, loss = nn.Embedding(6, 6), CrossEntropyLossFlat(ignore_index=ignore_index)
    model.weight.data = torch.eye(6)[[0, 0, 2, 0, 5, 0]]
    learn = Learner(DataLoaders(loader, loader), model, loss, metrics=TokenAccuracy())
    assert learn.validate()[1] == 3 / 4


def test_a_loss_formats_as_a_number_in_a_plain_loop():
    x, y = make_loader("language_model").one_batch()
    loss = cross_entropy(nn.Embedding(24, 24)(x).flatten(0, 1), y.flatten())
    assert type(loss) is not torch.Tensor and f"{loss:.3f}" == f"{loss.item():.3f}"


def test_persistent_workers_are_not_accepted_in_silence():
    with pytest.warns(UserWarning, match="persistent_workers has no effect"):
        make_loader("packed", num_workers=2, persistent_workers=True)


def test_a_repr_gives_the_size_and_the_settings():
    assert repr(make_loader("packed")) == (
        "<PackedLoader of 37 items, in epoch 0: "
        "shuffle=True, drop_last=False, bs=2, seq_len=20, pad_idx=1>"
    )
    assert repr(make_loader("sampler")).startswith("<TokenBudgetSampler of 37 items in ")


def scoring_learner(kind, n_outputs):
    docs = [[2] * length for length in range(1, 65)]
    if kind == "stream":
        loader = LanguageModelLoader(docs, bs=4, seq_len=8)
    else:
        loader = TokenBudgetLoader(docs, TokenCorpus.from_ids(docs), bs=4)
    return Learner(DataLoaders(loader, loader), nn.Embedding(3, n_outputs), CrossEntropyLossFlat())


@pytest.mark.parametrize("kind", ["stream", "texts"])
def test_predictions_are_refused_at_the_first_batch_if_two_copies_do_not_fit(kind, monkeypatch):
    learn = scoring_learner(kind, 2100)
    size = learn.get_preds()[0].nbytes
    monkeypatch.setattr(memory, "available_bytes", lambda: 2.01 * size)
    assert learn.get_preds()[0].nbytes == size
    monkeypatch.setattr(memory, "available_bytes", lambda: 1.99 * size)
    with pytest.raises(MemoryError, match="validate"):
        learn.get_preds()
    assert learn.iter == 0
    assert learn.validate()[0] > 0 and learn.get_preds(with_preds=False)[0] is None


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's limits")
def test_a_limit_on_the_process_counts_as_the_end_of_memory():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + 2**27, before[1]))
    try:
        assert 2**26 < memory.available_bytes() < 2**28
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


def test_get_preds_keeps_no_copy_from_before_the_activation():
    joined, gatherers = [], []

    class Watch(Callback):
        order = 1

        def after_validate(self):
            gatherers.extend(cb for cb in self.cbs if isinstance(cb, GatherPredsCallback))
            joined.append(weakref.ref(gatherers[0].preds))

    scoring_learner("texts", 3).get_preds(cbs=Watch())
    assert joined[0]() is None


def test_a_metric_that_ranks_cannot_merge_is_refused():
    class Hits(Metric):
        def reset(self):
            self.hits = 0

    with pytest.raises(TypeError, match="hits would cover only one rank.*sums"):
        check_mergeable([TokenAccuracy(), Hits()])
    Hits.sums = ("hits",)
    check_mergeable([TokenAccuracy(), Hits()])
