"""A tracker that writes its values

The nlpdl column is T5-small, trained through `for_dialogs` for two epochs. It is compared with the
small tracker of `dialog_learner`, with one network. Each trains with one seed on the first 190
Schema-Guided dialogs, and is scored on the last 48. Of those, 41 use a service that the training
set lacks, so T5's joint goal accuracy can't pass 0.36. A new value is one that occurs in no
training label, and it counts once for each dialog and slot.
"""

import time
from collections.abc import Iterator
from typing import Any

from fastai.torch_core import set_seed

import nlpdl
from benchmarks.bench_tracker import trained
from benchmarks.harness import Result, data_path
from nlpdl.dialog.states import TrackedState

SEED, CLOSED = 0, "`dialog_learner`"


def trained_t5(dialogs: nlpdl.Dialogs) -> tuple[Any, float]:
    "The open tracker, and the CPU seconds that training took."
    set_seed(SEED)
    start = time.process_time()
    options = {"valid": 0, "bs": 8, "seed": SEED}
    dls = nlpdl.TransformerDataLoaders.for_dialogs(dialogs, "google-t5/t5-small", **options)
    learn = nlpdl.transformer_learner(dls)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 1e-3)
    return learn, time.process_time() - start


def count_new_values(
    train: nlpdl.Dialogs, valid: nlpdl.Dialogs, tracked: list[list[TrackedState]]
) -> int:
    "How many right values no label of `train` has, in any spelling."
    turns = (turn for dialog in train for turn in dialog.turns)
    seen = {text.casefold() for t in turns for slot in t.state or {} for text in t.accepted(slot)}
    found = set()
    for index, (dialog, states) in enumerate(zip(valid, tracked, strict=True)):
        for turn, state in zip(dialog.turns, states, strict=True):
            for slot in state.keys() & (turn.state or {}):
                accepted = {spelling.casefold() for spelling in turn.accepted(slot)}
                if state[slot].casefold() in accepted and accepted.isdisjoint(seen):
                    found.add((index, slot))
    return len(found)


def figures(train: nlpdl.Dialogs, valid: nlpdl.Dialogs, learn: Any, seconds: float) -> list[float]:
    "One tracker's figure for each row."
    tracked = learn.track(valid)
    scores = nlpdl.score_dialogs(valid, tracked)
    found = [scores["joint_goal"], scores["slot_f1"], count_new_values(train, valid, tracked)]
    print(type(learn).__name__, found, seconds, flush=True)
    return [*found, seconds]


def run() -> Iterator[Result]:
    dialogs = nlpdl.read_dialogs(data_path("sgd", "dev"))
    train, valid = dialogs[: (cut := len(dialogs) * 4 // 5)], dialogs[cut:]
    ours = figures(train, valid, *trained_t5(train))
    closed = figures(train, valid, *trained(train, SEED, n_networks=1))
    rows = {"Joint goal": "accuracy", "Slots": "F1", "New and right": "values", "Training": "CPU s"}
    for (task, unit), value, peer_value in zip(rows.items(), ours, closed, strict=True):
        yield Result(task, value, unit, CLOSED, peer_value)
