"""The dialog tracker

`dialog_learner(dls).fit_default()` trains on DSTC2's training split with one seed, and
`score_dialogs` scores all development turns. The tracker reads only live hypotheses and system
acts. Settings were chosen on held-out training dialogs, but earlier versions were scored on this
development set.
"""

import time
from collections.abc import Iterator
from pathlib import Path

from fastai.torch_core import set_seed

import nlpdl
from benchmarks.dstc_baselines import focus, logs_of
from benchmarks.harness import Result, data_path


def train_and_score(train: Path, valid: Path, seed: int = 0) -> dict[str, float]:
    "The scores on `valid`, and the CPU seconds that training took."
    training, held_out = nlpdl.read_dialogs(train), nlpdl.read_dialogs(valid)
    set_seed(seed)
    start = time.process_time()
    learn = nlpdl.dialog_learner(nlpdl.DialogDataLoaders.from_files(training, []))
    with learn.no_bar(), learn.no_logging():
        learn.fit_default()
    seconds = time.process_time() - start
    return nlpdl.score_dialogs(held_out, learn.track(held_out)) | {"seconds": seconds}


def run() -> Iterator[Result]:
    config = data_path("dstc2_traindev", "scripts", "config")
    valid = config / "dstc2_dev.flist"
    scores = train_and_score(config / "dstc2_train.flist", valid)
    peer = nlpdl.score_dialogs(nlpdl.read_dialogs(valid), map(focus, logs_of(valid)))["joint_goal"]
    yield Result("DSTC2, joint goal", scores["joint_goal"], "accuracy", "focus baseline", peer)
    yield Result("DSTC2, requested slots", scores["requested"], "accuracy")
    yield Result("DSTC2, method", scores["method"], "accuracy")
    yield Result("DSTC2, training", scores["seconds"], "CPU s")
