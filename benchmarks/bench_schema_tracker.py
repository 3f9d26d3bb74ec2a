"""A tracker that reads the schema

MiniLM-L6 trains through `for_dialogs` with `fit_default()` and `valid=0`, on each corpus's training
split, and is scored on its development or validation split. Of the Schema-Guided corpus, those are
12,174 and 2,098 dialogs. Its new services are the eight that training lacks. WoZ's figure
is the mean of three seeds, and the others are of one. Settings were chosen on held-out training
dialogs and services. Training is timed on one thread, and includes reading the files. The time
of a live turn is the median of 30, with two threads.
"""

import time
from collections.abc import Iterator
from copy import deepcopy
from itertools import cycle, islice
from statistics import fmean, median

import torch

import nlpdl
from benchmarks.calibration import calibration_bins, calibration_error
from benchmarks.harness import Result
from benchmarks.schema_trackers import DSTC2, SGD, WOZ, scored_dialogs, tracked, trained


def without_scores_of(services: set[str], dialogs: nlpdl.Dialogs) -> nlpdl.Dialogs:
    "A copy of `dialogs` in which the frames of these services aren't scored."
    dialogs = deepcopy(dialogs)
    for turn in (turn for dialog in dialogs for turn in dialog.turns):
        turn.scored_services = tuple(x for x in turn.scored_services if x not in services)
    return dialogs


def schema_guided(dialogs: nlpdl.Dialogs) -> Iterator[Result]:
    (learn, seconds), states = trained(SGD, 0, None), tracked(SGD, 0, None)
    empty = [[{}] * len(dialog) for dialog in dialogs]
    new = without_scores_of(set(learn.task.schema), dialogs)
    for part, scored in ("all services", dialogs), ("new services", new):
        ours, none = (nlpdl.score_dialogs(scored, x)["frame_joint_goal"] for x in (states, empty))
        yield Result(f"{SGD}, {part}", ours, "frame joint goal", "an empty state", none)
    yield Result(f"{SGD}, training", seconds, "CPU s")


def live_turns(dialogs: nlpdl.Dialogs) -> Iterator[Result]:
    "The same 30 turns early and late in one conversation, which goes through several services."
    learn, _ = trained(SGD, 0, None)
    torch.set_num_threads(2)
    turns = [turn for dialog in dialogs[::-200] for turn in dialog.turns][:30]
    conversation, seconds = learn.conversation(dialogs.schema), []
    for turn in islice(cycle(turns), 210):
        start = time.perf_counter()
        conversation.step(turn)
        seconds.append(time.perf_counter() - start)
    yield Result("A live turn, of the first 30", median(seconds[:30]), "s")
    yield Result("A live turn, after 180", median(seconds[180:]), "s")


def run() -> Iterator[Result]:
    dialogs = {corpus: scored_dialogs(corpus) for corpus in (SGD, WOZ, DSTC2)}
    yield from schema_guided(dialogs[SGD])
    for corpus, seeds in (WOZ, range(3)), (DSTC2, range(1)):
        scores = [nlpdl.score_dialogs(dialogs[corpus], tracked(corpus, x, None)) for x in seeds]
        yield Result(corpus, fmean(own["joint_goal"] for own in scores), "joint goal")
        seconds = fmean(trained(corpus, seed, None)[1] for seed in seeds)
        yield Result(f"{corpus}, training", seconds, "CPU s")
    yield from live_turns(dialogs[SGD])

    bins = {f"MiniLM, {x}": calibration_bins(dialogs[x], tracked(x, 0, None)) for x in (SGD, DSTC2)}
    curves = {name: own.to_dict("list") for name, own in bins.items()}
    error = calibration_error(bins[f"MiniLM, {SGD}"])
    yield Result(f"{SGD}, expected calibration error", error, "probability", calibration=curves)
