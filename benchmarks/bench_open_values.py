"""Values outside the ontology

Both trackers train once on the first four fifths of 238 Schema-Guided dialogs, and track the rest.
The open one is T5-small after one epoch. The closed one is `dialog_learner` with one network. Most
held-out dialogs use a service that training lacks, whose slots neither can name.
"""

import time
import warnings
from collections.abc import Iterator

from fastai.torch_core import set_seed

import nlpdl
from benchmarks.harness import Result, data_path


def open_states(train: nlpdl.Dialogs, valid: nlpdl.Dialogs) -> list:
    dls = nlpdl.TransformerDataLoaders.for_dialogs(train, "google-t5/t5-small", valid=0, bs=6)
    learn = nlpdl.transformer_learner(dls)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1, 1e-3, pct_start=0.1)
    return learn.track(valid)


def closed_states(train: nlpdl.Dialogs, valid: nlpdl.Dialogs) -> list:
    slots = list(nlpdl.Dialogs(train).ontology)
    dls = nlpdl.DialogDataLoaders.from_files(train, [], slots=slots, bs=8)
    learn = nlpdl.dialog_learner(dls, n_networks=1)
    with learn.no_bar(), learn.no_logging():
        learn.fit_default(15)
    return learn.track(valid)


def measured(tracker, train: nlpdl.Dialogs, valid: nlpdl.Dialogs) -> dict[str, float]:
    "The scores, the share of unseen gold values that are right, and the CPU seconds."
    set_seed(0)
    start = time.process_time()
    tracked = tracker(train, valid)
    seconds = time.process_time() - start
    seen = {value.lower() for values in train.ontology.values() for value in values} | {"dontcare"}
    unseen = [
        state.get(slot) in turn.accepted(slot)
        for dialog, states in zip(valid, tracked, strict=True)
        for turn, state in zip(dialog.turns, states, strict=True)
        for slot in turn.state
        if slot in train.ontology and seen.isdisjoint(map(str.lower, turn.accepted(slot)))
    ]
    scores = nlpdl.score_dialogs(valid, tracked)
    print(tracker.__name__, scores, f"{sum(unseen)} of {len(unseen)} unseen values", flush=True)
    return scores | {"unseen": sum(unseen) / len(unseen), "seconds": seconds}


def run() -> Iterator[Result]:
    warnings.filterwarnings("ignore", ".*outside the ontology")
    dialogs = nlpdl.read_dialogs(data_path("sgd", "dev"))
    train, valid = dialogs[: len(dialogs) * 4 // 5], dialogs[len(dialogs) * 4 // 5 :]
    closed, ours = (measured(tracker, train, valid) for tracker in (closed_states, open_states))
    for task, name, unit in [
        ("Joint goal", "joint_goal", "accuracy"),
        ("Slots with their values", "slot_f1", "F1"),
        ("Values that training never had", "unseen", "accuracy"),
        ("Training and tracking", "seconds", "CPU s"),
    ]:
        yield Result(task, ours[name], unit, "closed tracker", closed[name])
