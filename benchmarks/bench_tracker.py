"""The dialog tracker

`dialog_learner(dls).fit_default()` trains on each training split with seeds 0, 1 and 2, and
`score_dialogs` scores all development turns. The figures are means. DSTC2 gives the tracker only
live hypotheses and the system's acts. Settings were chosen on held-out training dialogs, but
earlier versions were scored on these development sets.
"""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from fastai.torch_core import set_seed

import nlpdl
from benchmarks.dstc_baselines import focus, logs_of
from benchmarks.harness import Result, data_path

SEEDS = (0, 1, 2)


def train_and_score(train: nlpdl.Dialogs, valid: nlpdl.Dialogs, seed: int) -> dict[str, float]:
    "The scores on `valid`, and the CPU seconds that training took."
    set_seed(seed)
    start = time.process_time()
    learn = nlpdl.dialog_learner(nlpdl.DialogDataLoaders.from_files(train, []))
    with learn.no_bar(), learn.no_logging():
        learn.fit_default()
    seconds = time.process_time() - start
    scores = nlpdl.score_dialogs(valid, learn.track(valid)) | {"seconds": seconds}
    print(f"seed {seed}:", {name: round(score, 4) for name, score in scores.items()}, flush=True)
    return scores


def mean_scores(train: Path, valid: Path) -> dict[str, float]:
    with warnings.catch_warnings():  # Three of WoZ's training labels spell "centre" as "center".
        warnings.filterwarnings("ignore", ".*outside the ontology")
        splits = nlpdl.read_dialogs(train), nlpdl.read_dialogs(valid)
    runs = [train_and_score(*splits, seed) for seed in SEEDS]
    return {name: mean(scores[name] for scores in runs) for name in runs[0]}


def run() -> Iterator[Result]:
    config = data_path("dstc2_traindev", "scripts", "config")
    valid = config / "dstc2_dev.flist"
    scores = mean_scores(config / "dstc2_train.flist", valid)
    peer = nlpdl.score_dialogs(nlpdl.read_dialogs(valid), map(focus, logs_of(valid)))["joint_goal"]
    yield Result("DSTC2, joint goal", scores["joint_goal"], "accuracy", "focus baseline", peer)
    yield Result("DSTC2, requested slots", scores["requested"], "accuracy")
    yield Result("DSTC2, method", scores["method"], "accuracy")
    yield Result("DSTC2, training", scores["seconds"], "CPU s")
    scores = mean_scores(
        *(data_path("woz2", f"woz_{split}_en.json") for split in ("train", "validate"))
    )
    yield Result("WoZ 2.0, joint goal", scores["joint_goal"], "accuracy")
    yield Result("WoZ 2.0, requested slots", scores["requested"], "accuracy")
