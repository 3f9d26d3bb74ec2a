"""`parallel_chunks` on two workers

The heavy items are pure Python of uneven cost, and the light ones count a review's words. Each side
has its best of three, which includes starting the workers.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, best_time, imdb_texts, require_equal
from nlpdl.parallel import parallel_chunks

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
    times = [(best_time(theirs, 1), best_time(ours, 1)) for _ in range(3)]
    serial, parallel = map(min, zip(*times, strict=True))
    yield Result(f"{N_ITEMS} heavy items", parallel, "s", "one thread", serial)


def short_items(texts: list[str]) -> Iterator[Result]:
    from fastcore.parallel import parallel

    ours = partial(parallel_chunks, distinct_words_of_all, texts, N_WORKERS, progress=False)
    theirs = partial(parallel, distinct_words, texts, n_workers=N_WORKERS, progress=False)
    require_equal(ours(), list(theirs()), "distinct words")
    task = f"{len(texts):,} light items"
    yield Result(task, best_time(ours), "s", "fastcore's `parallel`", best_time(theirs))


def run() -> Iterator[Result]:
    yield from cpu_bound(seconds=8)
    yield from short_items(imdb_texts())
