"""The dialog tracker

`dialog_learner(dls).fit_default()` trains on each corpus's training split, and `score_dialogs`
scores all turns of DSTC2's development set and WoZ 2.0's validation set. Each figure is the mean of
three seeds. On DSTC2 the tracker reads only live hypotheses and system acts. Settings were chosen
on held-out training dialogs, but both sets were scored in development, so they aren't test sets.

The calibration rows cover every slot that has a value in a tracked state. The calibration error is
the gap between `confidence` and accuracy in each tenth of the range from 0 to 1, averaged by the
number of slots in it.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
from fastai.torch_core import set_seed

import nlpdl
from benchmarks.calibration import calibration_bins, calibration_error
from benchmarks.dstc_baselines import focus, logs_of
from benchmarks.harness import Result, data_path
from nlpdl.dialog.tracker.learner import DialogLearner

SEEDS = range(3)


def trained(dialogs: nlpdl.Dialogs, seed: int, **options: Any) -> tuple[DialogLearner, float]:
    "A tracker, and the CPU seconds that training took."
    set_seed(seed)
    start = time.process_time()
    learn = nlpdl.dialog_learner(nlpdl.DialogDataLoaders.from_files(dialogs, []), **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_default()
    return learn, time.process_time() - start


def calibration(bins: pd.DataFrame) -> dict[str, float]:
    "How well the confidence in the predicted values matches their accuracy."
    means = {
        name: float(np.average(bins[name], weights=bins.n)) for name in ("confidence", "right")
    }
    return means | {"error": calibration_error(bins)}


def measure(
    corpus: str,
    train: nlpdl.Dialogs,
    valid: nlpdl.Dialogs,
    peer: str = "",
    peer_joint_goal: float | None = None,
) -> Iterator[Result]:
    "The rows of one corpus."
    runs = []
    for seed in SEEDS:
        learn, seconds = trained(train, seed)
        tracked = learn.track(valid)
        calibrated = calibration(bins := calibration_bins(valid, tracked))
        runs.append(nlpdl.score_dialogs(valid, tracked) | calibrated | {"seconds": seconds})
        print(f"{corpus}, seed {seed}: {runs[-1]}", flush=True)
    means = {name: fmean(scores[name] for scores in runs) for name in runs[0]}
    yield Result(f"{corpus}, joint goal", means["joint_goal"], "accuracy", peer, peer_joint_goal)
    yield Result(f"{corpus}, requested slots", means["requested"], "accuracy")
    if "method" in means:
        yield Result(f"{corpus}, method", means["method"], "accuracy")
    yield Result(f"{corpus}, predicted values", means["right"], "accuracy")
    yield Result(f"{corpus}, their mean confidence", means["confidence"], "probability")
    error = Result(f"{corpus}, its expected calibration error", means["error"], "probability")
    yield replace(error, calibration={f"The small tracker, {corpus}": bins.to_dict("list")})
    yield Result(f"{corpus}, training", means["seconds"], "CPU s")


def run() -> Iterator[Result]:
    config = data_path("dstc2_traindev", "scripts", "config")
    calls = config / "dstc2_dev.flist"
    train, valid = map(nlpdl.read_dialogs, (config / "dstc2_train.flist", calls))
    baseline = nlpdl.score_dialogs(valid, map(focus, logs_of(calls)))["joint_goal"]
    yield from measure("DSTC2", train, valid, "focus baseline", baseline)
    files = (data_path("woz2", f"woz_{split}_en.json") for split in ("train", "validate"))
    train, valid = map(nlpdl.read_dialogs, files)
    yield from measure("WoZ 2.0", train, valid)
