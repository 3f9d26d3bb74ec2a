"""WindowLR, Throughput and the token metrics, in a real Learner."""

import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import (
    SGD,
    Callback,
    CrossEntropyLossFlat,
    CSVLogger,
    DataLoaders,
    LabelSmoothingCrossEntropyFlat,
    Learner,
    OptimWrapper,
    Pad_Chunk,
    ShortEpochCallback,
    SortedDL,
    TensorText,
    set_seed,
)

from nlpdl import (
    LanguageModelLoader,
    Throughput,
    TokenAccuracy,
    TokenBudgetLoader,
    TokenCorpus,
    TokenPerplexity,
    WindowLR,
)

STREAM = [np.random.default_rng(0).integers(0, 6, 800)]


def bigram_learner(loader, loss=None, **options):
    set_seed(0)
    dls = DataLoaders(loader, loader.new())
    learn = Learner(dls, torch.nn.Embedding(6, 6), loss or CrossEntropyLossFlat(), **options)
    return learn.remove_cb(learn.progress)


class StepSizes(Callback):
    "The rate that each step of plain SGD really took, and the window's length."

    def before_fit(self):
        self.rates, self.widths = [], []

    def before_step(self):
        self.before, self.slope = self.model.weight.detach().clone(), self.model.weight.grad.norm()

    def after_step(self):
        self.rates.append(float((self.model.weight.detach() - self.before).norm() / self.slope))
        self.widths.append(self.x.shape[1])


@pytest.mark.parametrize("optimizer", [SGD, partial(OptimWrapper, opt=torch.optim.SGD)])
@pytest.mark.parametrize("fit", ["fit", "fit_one_cycle"])
def test_window_lr_scales_each_step_of_any_schedule(fit, optimizer):
    def steps(*callbacks):
        sizes, loader = StepSizes(), LanguageModelLoader(STREAM, bs=2, bptt=20, seed=0)
        learn = bigram_learner(loader, opt_func=optimizer, moms=(0, 0, 0), cbs=[sizes, *callbacks])
        getattr(learn, fit)(2, 1.0)
        return np.array(sizes.rates), np.array(sizes.widths)

    (plain, widths), (scaled, _) = steps(), steps(WindowLR())
    assert len(set(widths)) > 5
    np.testing.assert_allclose(scaled, plain * widths / 20, rtol=1e-3, atol=1e-5)


def test_window_lr_leaves_lr_find_alone(tmp_path):
    learn = bigram_learner(
        LanguageModelLoader(STREAM, bs=2, bptt=20), path=tmp_path, cbs=WindowLR()
    )
    learn.lr_find(num_it=15, show_plot=False, stop_div=False, suggest_funcs=None)
    ratios = np.diff(np.log(learn.recorder.lrs))
    np.testing.assert_allclose(ratios, ratios[0])


def test_metrics_do_not_depend_on_the_windows_or_the_loss():
    ids = torch.tensor(STREAM[0])
    for window, loss in [
        ({"bptt": 20}, None),
        ({"seq_len": 500}, LabelSmoothingCrossEntropyFlat()),
    ]:
        loader = LanguageModelLoader(STREAM, bs=1, **window)
        learn = bigram_learner(loader, loss, metrics=[TokenPerplexity(), TokenAccuracy()])
        logits = learn.model(ids[:-1]).detach()
        perplexity = torch.nn.functional.cross_entropy(logits, ids[1:]).exp()
        accuracy = (logits.argmax(dim=1) == ids[1:]).double().mean()
        np.testing.assert_allclose(learn.validate()[1:], [perplexity, accuracy], rtol=1e-5)


def test_metrics_ignore_the_loaders_padding_even_if_the_loss_does_not():
    docs = TokenCorpus.from_ids([[2, 3, 4, 5], [2]])
    learn = bigram_learner(TokenBudgetLoader(docs, docs, bs=2), metrics=TokenAccuracy())
    learn.model.weight.data = torch.eye(6)[[0, 0, 2, 3, 4, 0]]
    assert learn.validate()[1] == 4 / 5


class Slow(Callback):
    def after_batch(self):
        time.sleep(0.02)


def test_throughput_fills_its_columns(tmp_path):
    def slowly(batch):
        time.sleep(0.02)
        return batch

    def table(callbacks=(), **options):
        loader = LanguageModelLoader(STREAM, bs=4, seq_len=50, **options)
        callbacks = [Throughput(), CSVLogger(), *callbacks]
        learn = bigram_learner(loader, path=tmp_path, metrics=TokenAccuracy(), cbs=callbacks)
        n_callbacks, start = len(learn.cbs), time.perf_counter()
        learn.fit(2)
        seconds, rows = time.perf_counter() - start, pd.read_csv(tmp_path / "history.csv")
        assert len(learn.validate()) == 2 and len(learn.cbs) == n_callbacks
        # The passes took at least as long as they slept, and at most as long as the whole fit.
        assert rows["tokens/s"].between(796 / seconds, 796 / 0.08).all()
        return rows, (rows.waiting * 796 / rows["tokens/s"])

    rows, waited = table(after_batch=slowly)
    assert list(rows.columns[3:]) == ["token_accuracy", "tokens/s", "padding", "waiting", "time"]
    assert (waited > 0.079).all() and (rows.padding == 0).all()
    rows, waited = table([Slow()])
    assert (796 / rows["tokens/s"] - waited > 0.079).all()


def test_throughput_finds_the_padding_of_fastais_loaders():
    items = [(TensorText([2] * length), 0) for length in (8, 6, 3, 3)]
    loader = SortedDL(items, bs=2, before_batch=Pad_Chunk(), num_workers=0)
    model, loss = torch.nn.EmbeddingBag(3, 2), CrossEntropyLossFlat()
    learn = Learner(DataLoaders(loader, loader), model, loss, cbs=Throughput())
    learn.fit(1)
    assert learn.final_record[-2] == 2 / 22

    learn.fit(1, cbs=ShortEpochCallback(0.5))
    row = dict(zip(learn.recorder.metric_names[1:], learn.final_record, strict=False))
    assert row["valid_loss"] is None and row["padding"] == 2 / 22
