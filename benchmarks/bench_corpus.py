"""Vocabs and corpora

The text is IMDB's 25,000 training reviews, 33 MB. Each pair of results is checked to agree.

- **Counting.** `Vocab.build` on a file with one review a line, against a loop that feeds each
  line's `split()` to a `collections.Counter`. Best of three.
- **GPT-2.** From strings to a `TokenCorpus`, against the tokenizer's own `encode_batch`, which
  leaves the ids inside its result objects. Each run has a newly loaded tokenizer. Best of up to
  seven, as many as fit in ten seconds. tokenizers 1.0 is measured where `NLPDL_TOKENIZERS_1` names
  a folder that holds it, and both sides then get a compiled tokenizer.
- **To disk.** `from_texts(file, path=...)` with the default tokenizer, on that file and on ten
  copies of it joined, each in a fresh process that has tokenized one invented text.
  The copies add no new words, as ten times more real text would. Heap is the peak growth of memory
  that no file backs.
- **Opening.** `TokenCorpus.open` on those two stores, built with the same `max_vocab`, in turn.
  Best of 50. Opening checks the vocab's file, and parses it only on first use.
- **A cluster's rates.** A worker's is that of the small build on one thread, with the vocab given.
  The calling process reads, hashes and writes all ids, and its rate is that of saving a copy of the
  large store. The time for 1 TB is not measured: it is the size divided by the lower of the
  caller's rate and that of all workers, on storage as fast as this machine's.
"""

import gc
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    Result,
    Usage,
    best_time,
    imdb_texts,
    in_new_process,
    measure,
    megabytes,
    require_equal,
)
from nlpdl import TokenCorpus, Vocab


def _count_in_python(file: Path) -> list[tuple[str, int]]:
    counts = Counter()
    with file.open(encoding="utf-8") as lines:
        for line in lines:
            counts.update(line.split())
    return counts.most_common()


def _counting(file: Path) -> Result:
    def build() -> Vocab:
        return Vocab.build(file, progress=False)

    require_equal(list(build().w2c.items()), _count_in_python(file), "word counts")
    size = file.stat().st_size / 1e6
    ours, theirs = size / best_time(build), size / best_time(lambda: _count_in_python(file))
    task = f"Vocab.build, whitespace tokens of a {size:.0f} MB file"
    return Result(task, ours, "MB/s", "Counter loop", theirs, "ratio ≥ 4", ours >= 4 * theirs)


def _gpt2(texts: list[str], library_folder: str | None) -> Result:
    if library_folder:
        sys.path.insert(0, library_folder)
    import tokenizers
    from huggingface_hub import hf_hub_download

    file = hf_hub_download("openai-community/gpt2", "tokenizer.json")

    def timed(work):
        tokenizer = tokenizers.Tokenizer.from_file(file)
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        gc.collect()
        start = time.perf_counter()
        result = work(tokenizer)
        return time.perf_counter() - start, result

    ours, theirs = [], []
    while sum(ours + theirs) < 10 and len(ours) < 7:
        seconds, corpus = timed(lambda tok: TokenCorpus.from_texts(texts, tok, progress=False))
        ours.append(seconds)
        seconds, encodings = timed(lambda tok: tok.encode_batch(texts))
        theirs.append(seconds)
        if len(ours) == 1:
            pairs = zip(corpus, encodings, strict=True)
            require_equal(all(doc.tolist() == own.ids for doc, own in pairs), True, "GPT-2 ids")
        del corpus, encodings
    size, met = megabytes(texts), min(ours) <= 1.5 * min(theirs)
    task = f"GPT-2 ids into a corpus, tokenizers {tokenizers.__version__}"
    return Result(
        task, size / min(ours), "MB/s", "encode_batch", size / min(theirs), "ratio ≥ 1 / 1.5", met
    )


def _build(file: Path, folder: Path, vocab: Vocab | None = None) -> Usage:
    TokenCorpus.from_texts(["A text (long enough) for the engine, isn't it? " * 100])
    options = {"max_vocab": 30_000} if vocab is None else {"vocab": vocab, "n_workers": 0}
    with measure() as usage:
        TokenCorpus.from_texts(file, path=folder, progress=False, **options)
    return usage


def _cluster_rates(file: Path, once: TokenCorpus, ten_times: TokenCorpus) -> Iterator[Result]:
    size = file.stat().st_size / 1e6
    worker = size / in_new_process(_build, file, file.with_name("alone"), once.vocab).seconds
    same = TokenCorpus.open(file.with_name("alone")).fingerprint() == once.fingerprint()
    require_equal(same, True, "stores")
    caller = 10 * size / best_time(lambda: ten_times.save(file.with_name("copy")))
    yield Result("A cluster's rates: one worker", worker, "MB/s")
    yield Result("A cluster's rates: the calling process", caller, "MB/s")
    yield Result("Size of the ids, as a share of the text", once.ids.nbytes / 1e4 / size, "%")
    for n_workers in (16, 64):
        hours = 1e6 / min(n_workers * worker, caller) / 3600
        yield Result(f"1 TB on {n_workers} workers, projected from those rates", hours, "hours")


def _to_disk(small_file: Path) -> Iterator[Result]:
    large_file = small_file.with_name("large.txt")
    large_file.write_bytes(small_file.read_bytes() * 10)
    stores = small_file.with_name("small"), small_file.with_name("large")
    small, large = map(in_new_process, [_build] * 2, [small_file, large_file], stores)
    once, ten_times = map(TokenCorpus.open, stores)
    require_equal(np.array_equal(np.tile(once.lengths, 10), ten_times.lengths), True, "stores")

    size = large_file.stat().st_size / 1e6
    task, peer = f"{size:.0f} MB of text to disk", f"{size / 10:.0f} MB"
    is_linear = large.seconds <= 11 * small.seconds
    yield Result(f"{task}, time", large.seconds, "s", peer, small.seconds, "ratio ≤ 11", is_linear)
    yield Result(f"{task}, rate", size / large.seconds, "MB/s", peer, size / 10 / small.seconds)
    is_bounded = large.added_mb - small.added_mb < 300
    yield Result(
        f"{task}, heap", large.added_mb, "MB", peer, small.added_mb, "< 300 MB more", is_bounded
    )

    turns = [
        [best_time(partial(TokenCorpus.open, store), 1) for store in stores] for _ in range(50)
    ]
    quick, slow = (1000 * np.min(turns, axis=0)).tolist()
    task = f"Opening the store of {size:.0f} MB of text"
    yield Result(task, slow, "ms", peer, quick, "ratio ≤ 1.25", slow <= 1.25 * quick)
    yield from _cluster_rates(small_file, once, ten_times)


def run() -> Iterator[Result]:
    texts = imdb_texts()
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "reviews.txt")
        file.write_text("\n".join(texts) + "\n", encoding="utf-8")
        yield in_new_process(_counting, file)
        yield from _to_disk(file)
    yield in_new_process(_gpt2, texts, None)
    if library_folder := os.environ.get("NLPDL_TOKENIZERS_1"):
        yield in_new_process(_gpt2, texts, os.path.abspath(library_folder))
    else:
        print(
            "Skipped tokenizers 1.0: set NLPDL_TOKENIZERS_1 to a folder that holds it.",
            file=sys.stderr,
        )
