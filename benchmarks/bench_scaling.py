"""Ten times the size

Each task runs at two sizes, each in a new process with its kernels loaded. The larger text is 330
MB of reviews in which new words keep coming, so it has 3.5 times the distinct words of its first
tenth. Memory is the peak growth of the heap. The last row counts CPU time.
"""

import gzip
import json
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.harness import Result, Usage, best_time, in_new_process, measure, require_equal
from benchmarks.large_text import write_large_text
from nlpdl import TokenCorpus, Tokenize, read_texts
from nlpdl.text.engine.steps import load_kernels

FORMATS = ["txt", "txt.gz", "csv", "jsonl", "parquet"]
PATTERNS = ["a", "word ", " ", "!?", "a:"]
PEER = "a tenth of it"


def warmed(name: str) -> Tokenize:
    load_kernels()
    tok = Tokenize(name)
    TokenCorpus.from_texts(["A text (long enough) for the engine, isn't it? " * 100], tok)
    return tok


def building(file: Path, name: str, store: Path) -> Usage:
    tok = warmed(name)
    with measure() as usage:
        TokenCorpus.from_texts(file, tok, max_vocab=30_000, path=store, progress=False)
    return usage


def stores(files: list[Path]) -> Iterator[Result]:
    folders = [file.with_suffix(".store") for file in files]
    small, large = map(partial(in_new_process, building), files, ["spacy"] * 2, folders)
    sizes = [file.stat().st_size / 1e6 for file in files]
    rates = sizes[0] / small.seconds, sizes[1] / large.seconds
    yield Result("Text to a store with fastai's tokens", rates[1], "MB/s", PEER, rates[0])
    yield Result("Its memory", large.added_mb, "MB", PEER, small.added_mb)
    quick, slow = (1000 * best_time(partial(TokenCorpus.open, folder), 20) for folder in folders)
    yield Result("Opening that store", slow, "ms", PEER, quick)
    gpt2 = ["openai-community/gpt2"] * 2
    small, large = map(partial(in_new_process, building), files, gpt2, folders)
    yield Result("Memory with GPT-2's tokens", large.added_mb, "MB", PEER, small.added_mb)


def write(path: Path, texts: list[str]) -> None:
    frame = pd.DataFrame({"label": 1, "text": texts})
    if path.suffix == ".parquet":
        frame.to_parquet(path, row_group_size=5000)
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        lines = (json.dumps({"text": text}) for text in texts) if ".jsonl" in path.name else texts
        content = "\n".join(lines).encode()
        path.write_bytes(gzip.compress(content, 1) if path.suffix == ".gz" else content)


def reading(path: Path, n_characters: int) -> float:
    next(iter(read_texts(path)))  # Loads the libraries
    with measure() as usage:
        require_equal(sum(map(len, read_texts(path))), n_characters, path.name)
    return usage.added_mb


def reading_memory(file: Path) -> list[float]:
    texts, figures = file.read_bytes().decode().split("\n")[:-1], []
    for format in FORMATS:
        write(path := file.with_name(f"copy.{format}"), texts)
        figures.append(in_new_process(reading, path, sum(map(len, texts))))
        path.unlink()
    return figures


def pattern_rates(n_characters: int) -> list[float]:
    tok = warmed("spacy")
    rates = []
    for unit in PATTERNS:
        text = "Start " + unit * (n_characters // len(unit)) + " end"
        start = time.process_time()
        tok.batch([text])
        rates.append(n_characters / 1e6 / (time.process_time() - start))
    return rates


def run() -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        files = [write_large_text(Path(folder, f"{copies}.txt"), copies) for copies in (1, 10)]
        yield from stores(files)
        pairs = zip(*map(reading_memory, files), strict=True)
        small, large = max(pairs, key=lambda pair: pair[1] - pair[0])
        yield Result("Memory to read, in the worst of five formats", large, "MB", PEER, small)
    pairs = zip(*(in_new_process(pattern_rates, n) for n in (10**6, 10**7)), strict=True)
    small, large = min(pairs, key=lambda pair: pair[1] / pair[0])
    yield Result(
        "One 10 MB text of a repeated pattern, the worst of five", large, "MB/s", PEER, small
    )
