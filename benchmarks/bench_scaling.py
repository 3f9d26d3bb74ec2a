"""Ten times the size

Each task runs at one size and at ten times that. The figure is that of the larger size, and the
peer is the smaller one: linear growth gives a ratio of about 10, and quadratic growth 100. Times
are CPU times, over all threads. The larger sets of IMDB reviews repeat the smaller ones. Readers
stream them in parts of 1 MB, each size in a fresh process, so their memory should not grow at all.
`Tokenize` has fastai's rules, and takes both sizes in one process, the smaller first. Its long runs
are single documents.
"""

import gzip
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.harness import (
    Result,
    imdb_texts,
    in_new_process,
    measure,
    megabytes,
    require_equal,
)
from nlpdl.io.readers import read_texts

FORMATS = ["txt", "txt.gz", "csv", "tsv", "jsonl", "parquet"]
RUNS = {
    "one character": "a",
    "one word": "word ",
    "spaces": " ",
    "`!?`": "!?",
    "`a:`": "a:",
}
MOST_GROWTH = 20  # Times; above 10, since a larger input also leaves the processor's caches
NOISE_MB = 50  # Allocators hold freed memory, which can hide or add this much

Cost = tuple[float, float]  # CPU seconds, and megabytes added


def cost_of(work: Callable[[], object]) -> Cost:
    with measure() as usage:
        start = time.process_time()
        work()
        seconds = time.process_time() - start
    return seconds, usage.added_mb


def growth(task: str, small: Cost, large: Cost, streams: bool) -> Iterator[Result]:
    peer, target = "a tenth of it", f"ratio ≤ {MOST_GROWTH}"
    is_linear = large[0] <= MOST_GROWTH * small[0]
    yield Result(f"{task}: time", large[0], "s", peer, small[0], target, is_linear)
    if streams:
        target, met = f"< {NOISE_MB} MB more", large[1] < small[1] + NOISE_MB
    else:
        target, met = f"≤ 10 × (peer + {NOISE_MB} MB)", large[1] <= 10 * (small[1] + NOISE_MB)
    yield Result(f"{task}: memory", large[1], "MB", peer, small[1], target, met)


def write(path: Path, texts: list[str]) -> None:
    frame = pd.DataFrame({"label": 1, "text": texts})
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=5000)
    elif path.suffix in (".csv", ".tsv"):
        frame.to_csv(path, sep="," if path.suffix == ".csv" else "\t", index=False)
    else:
        lines = (json.dumps({"text": text}) for text in texts) if ".jsonl" in path.name else texts
        content = "\n".join(lines).encode()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def reading_cost(path: Path, n_characters: int) -> Cost:
    def read() -> None:
        parts = read_texts(path).parts(2**20)
        require_equal(sum(sum(map(len, part)) for part in parts), n_characters, path.name)

    next(iter(read_texts(path)))  # Loads the libraries
    return cost_of(read)


def readers(reviews: list[str]) -> Iterator[Result]:
    for format in FORMATS:
        costs = []
        for texts in (reviews, reviews * 10):
            with TemporaryDirectory() as folder:
                write(path := Path(folder, f"reviews.{format}"), texts)
                costs.append(in_new_process(reading_cost, path, sum(map(len, texts))))
        task = f"`read_texts`, {10 * megabytes(reviews):.0f} MB of `.{format}`"
        yield from growth(task, costs[0], costs[1], streams=True)


def tokenizing_costs(make_texts: Callable[[int], list[str]], size: int) -> list[Cost]:
    from nlpdl.text.tokenize import Tokenize

    costs = []
    for texts in (make_texts(size), make_texts(10 * size)):
        tok = Tokenize()
        tok.batch(["Loads spaCy, and doesn't count!"] * 1000)
        costs.append(cost_of(partial(tok.batch, texts)))
    return costs


def some_reviews(count: int) -> list[str]:
    return list(islice(cycle(imdb_texts()), count))


def long_run(unit: str, n_characters: int) -> list[str]:
    return ["Start " + unit * (n_characters // len(unit)) + " end"]


def tokenizing(n_reviews: int, n_characters: int) -> Iterator[Result]:
    small, large = in_new_process(tokenizing_costs, some_reviews, n_reviews)
    yield from growth(f"`Tokenize`, {10 * n_reviews:,} reviews", small, large, streams=False)
    for name, unit in RUNS.items():
        small, large = in_new_process(tokenizing_costs, partial(long_run, unit), n_characters)
        task = f"`Tokenize`, {10 * n_characters:,} characters of {name}"
        yield from growth(task, small, large, streams=False)


def run() -> Iterator[Result]:
    yield from readers(imdb_texts()[:12_500])
    yield from tokenizing(n_reviews=25_000, n_characters=1_000_000)
