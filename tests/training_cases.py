"""One small loader and learner of each kind, for the tests of resuming and of several processes."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from fastai.metrics import F1Score, Perplexity, accuracy
from fastai.text.learner import language_model_learner, text_classifier_learner
from fastai.text.models import AWD_LSTM, awd_lstm_clas_config, awd_lstm_lm_config
from processes import LOOPBACK, free_port
from torch import nn

import nlpdl
from nlpdl.dialog.synthetic import synthetic_dialogs

VOCAB = ["xxunk", "xxpad", *(f"w{number}" for number in range(22))]
LOADERS = ["language_model", "classifier", "shapes", "translation", "packed", "dialog"]
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


def make_corpus(n=37, data_seed=0):
    rng = np.random.default_rng(data_seed)
    documents = [rng.integers(2, len(VOCAB), rng.integers(3, 17)) for _ in range(n)]
    return nlpdl.TokenCorpus.from_ids(documents, VOCAB)


def make_loader(kind, *, n=37, data_seed=0, corpus=None, **keywords):
    "A shuffled loader of 7 to 15 batches, unless `keywords` say otherwise."
    corpus = make_corpus(n, data_seed) if corpus is None else corpus
    labels = np.arange(len(corpus)) % 2
    keywords = {"shuffle": True, **keywords}
    match kind:
        case "language_model":
            return nlpdl.LanguageModelLoader(
                corpus, **{"bs": 4, "bptt": 8, "max_len": 4} | keywords
            )
        case "classifier":
            own = {"bs": 4, "padding": "chunks", "seq_len": 6}
            return nlpdl.TokenBudgetLoader(corpus, labels, **own | keywords)
        case "shapes":
            return nlpdl.TokenBudgetLoader(
                corpus, labels, **{"shapes": [(6, 8), (4, 16)]} | keywords
            )
        case "translation":
            return nlpdl.TokenBudgetLoader(corpus, corpus, **{"max_tokens": 48} | keywords)
        case "packed":
            return nlpdl.PackedLoader(corpus, **{"bs": 2, "seq_len": 20} | keywords)
        case "dialog":
            return nlpdl.DialogLoader(synthetic_dialogs(n, data_seed), **{"bs": 5} | keywords)
        case "sampler":
            return nlpdl.TokenBudgetSampler(corpus.lengths, **{"max_tokens": 48} | keywords)
    raise ValueError(kind)


def make_turn_iter(folder, *, n=37, data_seed=0, bs=4, **keywords):
    rng = np.random.default_rng(data_seed)

    def turn(label):
        heard = [{"asr-hyp": str(rng.choice(VOCAB)), "score": 0.5}]
        return {"user_input": heard, "machine_output": [], "labelIdx": [label, 0, 0, 0, 0, [0] * 8]}

    dialogs = [{"turns": [turn(label) for _ in range(rng.integers(1, 7))]} for label in range(n)]
    path = folder / f"turns{data_seed}.json"
    path.write_text(json.dumps(dialogs))
    vocab = {word: index for index, word in enumerate(VOCAB)}
    return nlpdl.DSTTurnIter(path, 0, vocab, [3, 6], bs, **keywords)


def uneven_size(kind, folder=None):
    "A number of items that gives an odd number of batches."
    make = partial(make_turn_iter, folder) if kind == "turn_iter" else partial(make_loader, kind)
    return next(n for n in range(37, 0, -1) if len(make(n=n, seed=0, world_size=1)) % 2)


class TokenModel(nn.Module):
    "Scores each token by itself or, with `pool`, each text by its mean token."

    def __init__(self, n_out, pool=False):
        super().__init__()
        self.embedding, self.pool = nn.Embedding(len(VOCAB), n_out, padding_idx=1), pool

    def forward(self, ids, positions=None):
        scores = self.embedding(ids)
        return scores.sum(1) / (ids != 1).sum(1, keepdim=True).clamp(min=1) if self.pool else scores


def make_learner(kind, *, n_valid=13, **keywords):
    train = make_loader(kind, **keywords)
    if kind == "dialog":
        valid = train.new(synthetic_dialogs(n_valid, 1), shuffle=False)
    else:
        others = {name: value for name, value in keywords.items() if name != "corpus"}
        valid = make_loader(kind, **others | {"n": n_valid, "data_seed": 1, "shuffle": False})
    dls = DataLoaders(train, valid, device="cpu")
    match kind:
        case "language_model":
            own = {"config": awd_lstm_lm_config | TINY, "metrics": [Perplexity(), accuracy]}
            learn = language_model_learner(dls, AWD_LSTM, pretrained=False, **own)
        case "classifier":
            own = {"config": awd_lstm_clas_config | TINY, "metrics": [accuracy, F1Score()]}
            learn = text_classifier_learner(dls, AWD_LSTM, seq_len=6, pretrained=False, **own)
        case "shapes":  # This loss would not ignore filler rows by itself.
            model, loss = TokenModel(2, pool=True), LabelSmoothingCrossEntropy()
            learn = Learner(dls, model, loss, metrics=[accuracy, F1Score()])
        case "translation" | "packed":
            loss = CrossEntropyLossFlat(ignore_index=1 if kind == "translation" else -100)
            metrics = [nlpdl.TokenPerplexity(), nlpdl.TokenAccuracy()]
            learn = Learner(dls, TokenModel(len(VOCAB)), loss, metrics=metrics)
        case "dialog":
            learn = nlpdl.dialog_learner(dls, n_networks=2, size=8)
    learn.logger = lambda values: None
    return learn.remove_cb(learn.progress)


class FirstGradient(Callback):
    "Ends a fit at its first step, and keeps the gradient and the rows that made it."

    order = 100

    def before_fit(self):
        self.rows = []

    def before_batch(self):
        self.rows += zip(self.x.tolist(), self.y.tolist(), strict=True)

    def before_step(self):
        self.gradient = next(self.model.parameters()).grad.clone()
        raise CancelFitException


def first_step(n_acc, **loss):
    "A learner and a callback that takes its first accumulated gradient under a token budget."
    torch.manual_seed(0)
    corpus = make_corpus()
    options = {"max_tokens": 40, "target_pad_idx": -100, "shuffle": True, "seed": 0}
    loader = nlpdl.TokenBudgetLoader(corpus, corpus, **options)
    model, first = nn.Embedding(len(VOCAB), len(VOCAB)), FirstGradient()
    callbacks = [GradientAccumulation(n_acc), first]
    dls = DataLoaders(loader, loader.new(), device="cpu")
    return Learner(dls, model, CrossEntropyLossFlat(**loss), cbs=callbacks), first


def gradient_of_one_batch(rows, **loss):
    torch.manual_seed(0)
    model = nn.Embedding(len(VOCAB), len(VOCAB))
    ids, targets = (torch.tensor(sum(side, [])) for side in zip(*rows, strict=True))
    nn.functional.cross_entropy(model(ids), targets, **loss).backward()
    return model.weight.grad


def as_lists(batch):
    "A batch as nested lists, which compare exactly."
    if isinstance(batch, torch.Tensor):
        return batch.tolist()
    if hasattr(batch, "bucket_key"):
        return as_lists([*batch.data, *batch.label])
    return [as_lists(part) for part in batch] if isinstance(batch, list | tuple) else batch


def torchrun(folder, *script):
    "Run a script in two processes. `run_on_two_ranks` does the same without the start-up time."
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([*launcher, *address, *script], env=environment, cwd=folder) as process:
        try:
            assert process.wait(400) == 0
        finally:
            process.terminate()  # torchrun then ends its workers.
