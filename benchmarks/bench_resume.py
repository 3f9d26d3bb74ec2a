"""Planning, resuming and many ranks

A store holds ten million synthetic sentences. Planning runs from a new shuffled loader to its
`len`, and resuming to its first batch, planning included. The 512 ranks are simulated in one
process, and their spread is the gap in tokens between the busiest and the idlest, over the mean.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from benchmarks.harness import Result, best_time, require_equal
from nlpdl import LanguageModelLoader, PackedLoader, TokenBudgetLoader, TokenCorpus
from nlpdl.plans.cursor import Cursor
from nlpdl.plans.epochs import BudgetPlanner, make_budget

MAX_TOKENS, N_RANKS = 4096, 512


def synthetic_store(n_documents: int, path: Path) -> TokenCorpus:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(3, 0.6, n_documents).astype(np.int64).clip(1, 1000)
    ids = rng.integers(2, 256, lengths.sum(), dtype=np.uint8)
    TokenCorpus.from_flat(ids, lengths).save(path)
    return TokenCorpus.open(path)


def resuming(make: Callable[[], Any]) -> Result:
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

    times = [
        (best_time(first_batch, 1), best_time(partial(first_batch, state), 1)) for _ in range(5)
    ]
    first, last = np.min(times, axis=0).tolist()
    return Result("Resume at the last batch", last, "s", "start at the first", first)


def many_ranks(lengths: np.ndarray) -> Iterator[Result]:
    plan = BudgetPlanner(lengths, make_budget(MAX_TOKENS, None), shuffle=True).plan(Cursor(0).rng())
    batch_tokens = np.add.reduceat(lengths[plan.order], plan.offsets[:-1])
    shares = [Cursor(0, rank, N_RANKS).share(len(plan), even=True) for rank in range(N_RANKS)]
    require_equal(set().union(*shares), set(range(len(plan))), "the batches of all ranks")
    steps = np.array([len(share) for share in shares])
    tokens = np.array([batch_tokens[share].sum() for share in shares])

    require_equal(steps.min(), steps.max(), "the steps of all ranks")
    spread = float(100 * np.ptp(tokens) / tokens.mean())
    yield Result(f"{N_RANKS} ranks: spread in tokens", spread, "%")
    yield Result(
        f"{N_RANKS} ranks: batches that repeat", 100 * (int(steps.sum()) / len(plan) - 1), "%"
    )


def all_loaders(corpus: TokenCorpus) -> Iterator[Result]:
    sorting = best_time(lambda: np.argsort(corpus.lengths))
    for kind, settings in [
        (LanguageModelLoader, {"bs": 64, "bptt": 70}),
        (TokenBudgetLoader, {"max_tokens": MAX_TOKENS}),
        (PackedLoader, {"bs": 8, "seq_len": 1024}),
    ]:
        make = partial(kind, corpus, shuffle=True, seed=0, **settings)
        planning = best_time(lambda make=make: len(make()))
        yield Result(f"Plan an epoch: {kind.__name__}", planning, "s", "np.argsort", sorting)
    yield resuming(partial(TokenBudgetLoader, corpus, max_tokens=MAX_TOKENS, shuffle=True, seed=0))


def run() -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        corpus = synthetic_store(10_000_000, Path(folder, "store"))
        yield from all_loaders(corpus)
        yield from many_ranks(corpus.lengths)
