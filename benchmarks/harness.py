"""What every benchmark shares: the corpora, the clock, fresh processes and the result record."""

import gc
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import psutil

T = TypeVar("T")


@dataclass
class Result:
    "One row of the performance page."

    task: str  # What was measured, on which data
    value: float  # nlpdl's figure
    unit: str  # Such as "MB/s", "M tokens/s", "s", "MB" or "%"
    peer: str = ""  # What it is compared with, measured in the same run
    peer_value: float | None = None  # The peer's figure, in the same unit
    calibration: dict[str, dict[str, list[float]]] | None = None  # Named curves for that plot


@dataclass
class Usage:
    "What a block of code cost."

    seconds: float = 0.0
    added_mb: float = 0.0  # Peak growth of memory not backed by files, child processes included


def data_path(*parts: str) -> Path:
    "A path among the public corpora."
    if not os.environ.get("NLPDL_DATA"):
        raise SystemExit("the benchmarks need the public corpora: set NLPDL_DATA to their folder")
    return Path(os.environ["NLPDL_DATA"], *parts)


def imdb_files() -> list[Path]:
    "The 25,000 training reviews, in sorted order; a file's folder is its label."
    return sorted(data_path("aclImdb", "train").glob("*/*.txt"))


def imdb_texts() -> list[str]:
    "The texts of `imdb_files`, 33 MB in all."
    return [path.read_text(encoding="utf-8") for path in imdb_files()]


def megabytes(texts: list[str]) -> float:
    "The size of `texts` as UTF-8."
    return sum(len(text.encode()) for text in texts) / 1e6


def best_time(work: Callable[[], object], repeats: int = 3) -> float:
    "The shortest of `repeats` runs of `work`, in seconds."
    times = []
    for _ in range(repeats):
        gc.collect()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def medians(one_round: Callable[[], list[Result]], n_rounds: int = 3) -> Iterator[Result]:
    "Each row's median over some rounds, for nlpdl and its peer alike."
    for rows in zip(*(one_round() for _ in range(n_rounds)), strict=True):
        theirs = median(row.peer_value for row in rows) if rows[0].peer else None
        yield replace(rows[0], value=median(row.value for row in rows), peer_value=theirs)


def _heap_mb() -> float:
    "Anonymous memory here, plus the pages that child processes don't share with anyone."
    process = psutil.Process()
    own = process.memory_info()
    total = own.rss - getattr(own, "shared", 0)
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            total += child.memory_full_info().uss
    return total / 1e6


@contextmanager
def measure() -> Iterator[Usage]:
    "Time a block and sample its memory. Use it in a fresh process, whose heap has no slack."
    usage, finished = Usage(), threading.Event()
    gc.collect()
    before = _heap_mb()

    def sample() -> None:
        while True:
            started = time.thread_time()
            usage.added_mb = max(usage.added_mb, _heap_mb() - before)
            # Sampling may take 2% of a core, however large the children are.
            if finished.wait(max(0.02, 50 * (time.thread_time() - started))):
                return

    sampler = threading.Thread(target=sample)
    sampler.start()
    start = time.perf_counter()
    try:
        yield usage
    finally:
        usage.seconds = time.perf_counter() - start
        usage.added_mb = max(usage.added_mb, _heap_mb() - before)
        finished.set()
        sampler.join()


def _call_with_default_start(start_method: str, work: Callable[..., T], *args: Any) -> T:
    # A spawned process would pass "spawn" on to fastai's workers, and slow them unfairly.
    multiprocessing.set_start_method(start_method, force=True)
    return work(*args)


def in_new_process(work: Callable[..., T], *args: Any) -> T:
    "Call a module-level function in a fresh interpreter, and return its result."
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        start_method = multiprocessing.get_start_method()
        return pool.submit(_call_with_default_start, start_method, work, *args).result()


def require_equal(ours: Any, theirs: Any, what: str) -> None:
    "Stop before timing two things that don't give the same result."
    if ours != theirs:
        raise SystemExit(f"{what}: nlpdl and its peer disagree, so there is nothing to compare")
