"""Planning, resuming and many ranks

Ten million synthetic documents, with lengths from a log-normal distribution like that of sentences
(median 20 tokens), in a store on disk. Planning is the time from a new loader to its `len`, for a
shuffled epoch. It is compared with `np.argsort` of the lengths. Resuming is the time from a new
loader to a first batch: that of the epoch's start, or its last batch after `load_state_dict`. Both
include planning, so their ratio is 1 but for noise, for which the target allows 10%.

The 512 ranks are simulated in one process. The cursor that a real rank uses picks each rank's share
of one shuffled plan with `max_tokens=4096`. The spread is the difference in real tokens between the
busiest and the idlest rank, over their mean.

Without a GPU, the share of time that a model on one waits for data is unmeasured.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.harness import Result, best_time, require_equal
from nlpdl import LanguageModelLoader, PackedLoader, TokenBudgetLoader, TokenCorpus
from nlpdl.corpus.contents import Contents
from nlpdl.plans.cursor import Cursor
from nlpdl.plans.epochs import BudgetPlanner, make_budget
from nlpdl.ragged import offsets_of

MAX_TOKENS, N_RANKS = 4096, 512


def synthetic_store(n_documents: int, path: Path) -> TokenCorpus:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.6, n_documents).astype(np.int64).clip(1, 1000)
    ids = rng.integers(2, 256, lengths.sum(), dtype=np.uint8)
    TokenCorpus(Contents(ids, offsets_of(lengths))).save(path)
    return TokenCorpus.open(path)


def planning_and_resuming(name: str, make: Callable[[], Any], sorting: float) -> Iterator[Result]:
    def first_batch(state: dict | None = None) -> Any:
        loader = make()
        if state:
            loader.load_state_dict(state)
        return next(iter(loader))

    # Reading the whole epoch would take longer than all the timings, so it begins near the end.
    earlier = make()
    earlier.load_state_dict(earlier.state_dict() | {"batches": len(earlier) - 100})
    batches = iter(earlier)
    for _ in range(99):
        next(batches)
    state = earlier.state_dict()
    require_equal([first_batch(state)[0].tolist()], [b[0].tolist() for b in batches], "last batch")

    planning = best_time(lambda: len(make()))
    met = planning < 3 * sorting
    yield Result(f"{name}: plan an epoch", planning, "s", "np.argsort", sorting, "ratio < 3", met)
    times = [
        (best_time(first_batch, 1), best_time(partial(first_batch, state), 1)) for _ in range(15)
    ]
    starting, resuming = np.min(times, axis=0).tolist()
    task, peer = f"{name}: resume at the last batch", "start at the first"
    yield Result(task, resuming, "s", peer, starting, "ratio ≤ 1.1", resuming <= 1.1 * starting)


def many_ranks(lengths: np.ndarray) -> Iterator[Result]:
    plan = BudgetPlanner(lengths, make_budget(MAX_TOKENS, None), shuffle=True).plan(Cursor(0).rng())
    batch_tokens = np.add.reduceat(lengths[plan.order], plan.offsets[:-1])
    shares = [Cursor(0, rank, N_RANKS).share(len(plan), even=True) for rank in range(N_RANKS)]
    require_equal(set().union(*shares), set(range(len(plan))), "the batches of all ranks")
    steps = np.array([len(share) for share in shares])
    tokens = np.array([batch_tokens[share].sum() for share in shares])

    gap = int(np.ptp(steps))
    task = f"{N_RANKS} ranks of {steps.max()} steps"
    yield Result(f"{task}: most steps less fewest", gap, "steps", target="0", met=gap == 0)
    yield Result(f"{task}: spread in tokens", float(100 * np.ptp(tokens) / tokens.mean()), "%")
    yield Result(f"{task}: batches that repeat", 100 * (int(steps.sum()) / len(plan) - 1), "%")


def all_loaders(corpus: TokenCorpus) -> Iterator[Result]:
    sorting = best_time(lambda: np.argsort(corpus.lengths))
    for kind, settings in [
        (LanguageModelLoader, {"bs": 64, "bptt": 70}),
        (TokenBudgetLoader, {"max_tokens": MAX_TOKENS}),
        (PackedLoader, {"bs": 8, "seq_len": 1024}),
    ]:
        make = partial(kind, corpus, shuffle=True, seed=0, **settings)
        yield from planning_and_resuming(kind.__name__, make, sorting)


def run() -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        corpus = synthetic_store(10_000_000, Path(folder, "store"))
        yield from all_loaders(corpus)
        yield from many_ranks(corpus.lengths)
