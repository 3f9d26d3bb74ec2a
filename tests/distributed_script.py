"""Run by torchrun on two processes. Each rank leaves what it saw in the given folder."""

import sys
from contextlib import suppress
from pathlib import Path

import fastai.distributed  # noqa: F401 (it adds `distrib_ctx`)
import psutil
import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.callback.training import GradientAccumulation
from fastai.torch_core import rank_distrib, set_seed
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from training_cases import (
    LOADERS,
    VOCAB,
    as_lists,
    first_step,
    make_corpus,
    make_learner,
    make_loader,
    make_turn_iter,
    uneven_size,
)

from nlpdl import Checkpoint, TokenCorpus, Tokenize

FOLDER, RANK = Path(sys.argv[1]), rank_distrib()


class Seen(Callback):
    run_valid = False

    def after_create(self):
        self.batches = []

    def before_batch(self):
        self.batches.append(as_lists(self.xb[0]))


class Interrupt(Callback):
    order = 100

    def after_batch(self):
        if self.train_iter == 8:
            raise KeyboardInterrupt


def leave_a_mark(text):
    (Path(sys.argv[1]) / f"tokenized by {rank_distrib()}").touch()
    return text


def shared_store():
    texts = [" ".join(VOCAB[index] for index in ids) for ids in make_corpus()]
    tok = Tokenize("space", rules=[leave_a_mark])
    options = {"path": FOLDER / "store", "cache_key": "marks", "n_workers": 0}
    return TokenCorpus.from_texts(texts, tok, vocab=VOCAB, **options)


def with_fastai(kind, corpus):
    set_seed(RANK)
    n = uneven_size(kind)
    learn = make_learner(kind, n=n, corpus=corpus[:n]).add_cb(seen := Seen())
    seen.after_create()
    with learn.distrib_ctx():
        learn.fit_one_cycle(2, 0.02)
        record, predictions = list(learn.final_record[1:]), learn.get_preds(with_loss=True)
    result = {"record": record, "predictions": predictions, "batches": seen.batches}
    if kind == "classifier" and RANK == 0:
        result["alone"] = learn.predict("w1 w2 w3")[2]
        result["all alone"] = learn.get_preds(dl=learn.dls.valid.new(world_size=1))[0]
    return result | {"seed": learn.dls.train.seed, "model": learn.model.state_dict()}


def in_a_plain_loop(kind, corpus):
    set_seed(RANK)
    if kind == "turn_iter":
        (folder := FOLDER / f"rank {RANK}").mkdir()
        loader = make_turn_iter(folder, n=uneven_size(kind, folder))
    else:
        n = uneven_size(kind)
        loader = make_loader(kind, n=n, corpus=corpus[:n])
    model = DistributedDataParallel(nn.Linear(1, 3))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(2):
        for batch in loader:
            seen.append(as_lists(batch))
            inputs = (
                torch.tensor(seen[-1] if kind == "sampler" else seen[-1][0]).float().view(-1, 1)
            )
            cross_entropy(model(inputs), inputs.long().view(-1) % 3).backward()
            optimizer.step()
            optimizer.zero_grad()
    return {"batches": seen, "seed": loader.state_dict()["seed"], "model": model.state_dict()}


def checkpointed(kind, *callbacks):
    set_seed(RANK)
    learn = make_learner(kind)
    with learn.distrib_ctx(), suppress(KeyboardInterrupt):
        learn.fit_one_cycle(3, 0.02, cbs=list(callbacks))
    return as_lists(list(learn.model.parameters()))


def resumed_and_unbroken(kind):
    path = FOLDER / f"{kind}.pth"
    checkpointed(kind, Checkpoint(path, every=7), Interrupt())
    if RANK == 0:
        path.with_suffix(".midway").write_bytes(path.read_bytes())
    return checkpointed(kind, Checkpoint(path, every=7)), checkpointed(kind)


class CancelOnRankZero(Callback):
    def before_validate(self):
        if RANK == 0:
            raise CancelValidException


def weights_after(callback):
    learn = make_learner("translation")
    with learn.distrib_ctx():
        learn.fit(3, 0.02, cbs=callback)
    return as_lists(list(learn.model.parameters()))


def accumulated():
    learn, first = first_step(9)
    with learn.distrib_ctx():
        learn.fit(1)
    return first.rows, first.gradient


def error_from(learn, *callbacks):
    try:
        with learn.distrib_ctx():
            learn.fit_one_cycle(3, 0.02, cbs=list(callbacks))
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    corpus = shared_store()
    mapped = [Path(region.path) for region in psutil.Process().memory_maps()]
    results = {"mapped": sorted(path for path in mapped if path.parent.name == "store")}
    results["fastai"] = {kind: with_fastai(kind, corpus) for kind in LOADERS}
    results["plain"] = {
        kind: in_a_plain_loop(kind, corpus) for kind in [*LOADERS, "sampler", "turn_iter"]
    }
    results["resumed"] = {
        kind: resumed_and_unbroken(kind) for kind in ("language_model", "classifier", "dialog")
    }
    results["callbacks"] = [
        weights_after(cb) for cb in (GradientAccumulation(8), CancelOnRankZero())
    ]
    results["accumulated"] = accumulated()
    results["other data"] = error_from(make_learner("translation", data_seed=RANK))
    unshared = Checkpoint(FOLDER / ("absent.pth" if RANK else "classifier.midway"))
    results["unshared"] = error_from(make_learner("classifier"), unshared)
    torch.save(results, FOLDER / f"rank{RANK}.pth")
    torch.distributed.destroy_process_group()
