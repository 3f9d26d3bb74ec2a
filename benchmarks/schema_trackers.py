"""Trackers that MiniLM trains with `fit_default`, and the states that they give.

The runs take about an hour, and NLPDL_BENCH_CACHE keeps them as it does those of `default_fits`.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers as tf
from fastai.learner import load_learner

import nlpdl
from benchmarks.default_fits import kept
from benchmarks.harness import data_path
from benchmarks.transformer_recipes import MINILM
from nlpdl.dialog.states import TrackedState

SGD, WOZ, DSTC2 = "Schema-Guided", "WoZ 2.0", "DSTC2"
_PATHS = {  # For training, and for scoring
    SGD: ("sgd_full/train", "sgd_full/dev"),
    WOZ: ("woz2/woz_train_en.json", "woz2/woz_validate_en.json"),
    DSTC2: tuple(f"dstc2_traindev/scripts/config/dstc2_{x}.flist" for x in ("train", "dev")),
}


def scored_dialogs(corpus: str) -> nlpdl.Dialogs:
    "The corpus's development or validation dialogs."
    return nlpdl.read_dialogs(data_path(_PATHS[corpus][1]))


@kept
def _export(corpus: str, seed: int, epochs: int | None) -> tuple[bytes, float]:
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    tf.set_seed(seed)
    start, train = time.process_time(), data_path(_PATHS[corpus][0])
    dls = nlpdl.TransformerDataLoaders.for_dialogs(train, MINILM, valid=0, seed=seed)
    learn = nlpdl.transformer_learner(dls)
    with learn.no_bar(), learn.no_logging():
        learn.fit_default(epochs)
    seconds = time.process_time() - start
    with TemporaryDirectory() as folder:
        learn.export(file := Path(folder, "tracker.pkl"))
        return file.read_bytes(), seconds


def trained(corpus: str, seed: int, epochs: int | None = None) -> tuple[Any, float]:
    "A tracker, and the CPU seconds on one thread that reading and training took."
    content, seconds = _export(corpus, seed, epochs)
    with TemporaryDirectory() as folder:
        (file := Path(folder, "tracker.pkl")).write_bytes(content)
        return load_learner(file), seconds


@kept
def tracked(corpus: str, seed: int, epochs: int | None = None) -> list[list[TrackedState]]:
    "That tracker's states for `scored_dialogs`."
    return trained(corpus, seed, epochs)[0].track(scored_dialogs(corpus))
