"""Parallel map

The CPU-bound work is pure Python, in 400 items of uneven cost, sized to take about 10 s in one
thread; the two sides take turns, and each has its best of five. The short items are the 25,000 IMDB
reviews, each reduced to its number of distinct words; there the peer is fastcore's `parallel`,
which sends items one by one. Every parallel time includes starting and ending the workers.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, best_time, imdb_texts, require_equal
from nlpdl.parallel import parallel_chunks, worker_count

N_WORKERS = 2
N_ITEMS = 400


def spin(steps: int) -> int:
    state = steps
    for step in range(steps):
        state = (state * 31 + step) % 1_000_003
    return state


def spin_all(items: list[int]) -> list[int]:
    return [spin(steps) for steps in items]


def distinct_words(text: str) -> int:
    return len(set(text.lower().split()))


def distinct_words_of_all(texts: list[str]) -> list[int]:
    return [distinct_words(text) for text in texts]


def cpu_bound(seconds: float) -> Iterator[Result]:
    steps_per_second = 10**6 / best_time(partial(spin, 10**6))
    usual = steps_per_second * seconds / N_ITEMS
    items = [int(usual * (0.2 + 0.4 * (n % 5))) for n in range(N_ITEMS)]
    theirs = partial(spin_all, items)
    ours = partial(parallel_chunks, spin_all, items, N_WORKERS, progress=False)
    require_equal(ours(), theirs(), "CPU-bound work")
    times = [(best_time(theirs, 1), best_time(ours, 1)) for _ in range(5)]
    serial, parallel = map(min, zip(*times, strict=True))
    yield Result(
        f"`parallel_chunks` on {N_WORKERS} workers, {serial:.0f} s of CPU-bound work",
        N_ITEMS / parallel,
        "items/s",
        "one thread",
        N_ITEMS / serial,
        "ratio ≥ 1.7",
        serial / parallel >= 1.7 if worker_count(None) >= N_WORKERS else None,
    )


def short_items(texts: list[str]) -> Iterator[Result]:
    from fastcore.parallel import parallel

    ours = partial(parallel_chunks, distinct_words_of_all, texts, N_WORKERS, progress=False)
    theirs = partial(parallel, distinct_words, texts, n_workers=N_WORKERS, progress=False)
    require_equal(ours(), list(theirs()), "distinct words")
    yield Result(
        f"`parallel_chunks` on {N_WORKERS} workers, {len(texts):,} short items",
        len(texts) / best_time(ours),
        "items/s",
        "fastcore's `parallel`",
        len(texts) / best_time(theirs),
    )


def run() -> Iterator[Result]:
    yield from cpu_bound(seconds=10)
    yield from short_items(imdb_texts())
