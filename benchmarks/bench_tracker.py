"""The dialog tracker

`dialog_learner(dls).fit_default()` is trained on the training split alone, with seeds 0, 1 and 2.
Joint goal accuracy is the share of all turns of the other split in which `learn.track` gives
exactly the gold state. On DSTC2 the tracker reads the live recognizer's hypotheses and the system's
acts. The training time covers reading the files too. Neither split is a blind test: both were
scored while the model was being developed.

The peer follows the rule of the challenge's focus tracker, which learns nothing: it reads the live
system's own interpretations, and lets each turn's evidence displace as much earlier belief as it is
sure.
"""

import json
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from fastai.torch_core import set_seed

import nlpdl
from benchmarks.harness import Result, data_path

SEEDS = (0, 1, 2)
States = list[list[dict[str, str]]]  # For each dialog and turn


def joint_goal(dialogs: nlpdl.Dialogs, tracked: States) -> float:
    return mean(
        turn.state == state
        for dialog, states in zip(dialogs, tracked, strict=True)
        for turn, state in zip(dialog.turns, states, strict=True)
    )


def _informed(turn: dict) -> dict[str, Counter]:
    "For each slot, the probability that the user gave it each value in this turn."
    system = turn["output"]["dialog-acts"]
    asked = [act["slots"][0][1] for act in system if act["act"] == "request"]
    checked = [pair for act in system if act["act"] == "expl-conf" for pair in act["slots"]]
    informed: dict[str, Counter] = defaultdict(Counter)
    for hypothesis in turn["input"]["live"]["slu-hyps"]:
        values = {}
        for act in hypothesis["slu-hyp"]:
            for slot, value in {"inform": act["slots"], "affirm": checked}.get(act["act"], ()):
                values.update(dict.fromkeys(asked[-1:] if slot == "this" else [slot], value))
        for slot, value in values.items():
            informed[slot][value] += hypothesis["score"]
    return informed


def focus_states(log: Path) -> list[dict[str, str]]:
    beliefs: dict[str, Counter] = defaultdict(lambda: Counter(none=1.0))
    states = []
    for turn in json.loads(log.read_text(encoding="utf-8"))["turns"]:
        for slot, news in _informed(turn).items():
            kept = {value: p * max(1 - news.total(), 0) for value, p in beliefs[slot].items()}
            beliefs[slot] = Counter(kept) + news
        best = {slot: belief.most_common(1)[0][0] for slot, belief in beliefs.items()}
        states.append({slot: value for slot, value in best.items() if value != "none"})
    return states


def train_and_score(train: Path, valid: Path, seed: int) -> tuple[float, float]:
    "The joint goal accuracy on `valid`, and the seconds that training took."
    set_seed(seed)
    start = time.perf_counter()
    learn = nlpdl.dialog_learner(nlpdl.DialogDataLoaders.from_files(train, valid))
    with learn.no_bar(), learn.no_logging():
        learn.fit_default()
    seconds = time.perf_counter() - start
    return joint_goal(learn.dls.valid_ds, learn.track(learn.dls.valid_ds)), seconds


def dstc2() -> Iterator[Result]:
    config = data_path("dstc2_traindev", "scripts", "config")
    train, valid = config / "dstc2_train.flist", config / "dstc2_dev.flist"
    calls = valid.read_text(encoding="utf-8").split()
    logs = [data_path("dstc2_traindev", "data", call, "log.json") for call in calls]
    focus = joint_goal(nlpdl.read_dialogs(valid), list(map(focus_states, logs)))
    scores, times = zip(*(train_and_score(train, valid, seed) for seed in SEEDS), strict=True)
    task, score = "DSTC2 development set", mean(scores)
    yield Result(
        f"{task}, mean of 3 seeds", score, "joint goal", "focus", focus, "≥ 0.68", score >= 0.68
    )
    yield Result(f"{task}, worst seed", min(scores), "joint goal")
    slowest = max(times)
    yield Result("DSTC2 training, slowest seed", slowest, "s", target="≤ 600 s", met=slowest <= 600)


def woz() -> Iterator[Result]:
    train, valid = (data_path("woz2", f"woz_{split}_en.json") for split in ("train", "validate"))
    with warnings.catch_warnings():  # Three training labels spell "centre" as "center".
        warnings.filterwarnings("ignore", ".*outside the ontology")
        scores = [train_and_score(train, valid, seed)[0] for seed in SEEDS]
    yield Result("WoZ 2.0 validation set, mean of 3 seeds", mean(scores), "joint goal")


def run() -> Iterator[Result]:
    yield from dstc2()
    yield from woz()
