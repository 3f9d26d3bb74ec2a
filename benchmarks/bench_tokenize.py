"""Tokenizing

Each figure is the median of three calls, each in a new process that has done its imports. A first
call builds spaCy's tokenizer, and loads nlpdl's compiled kernels from their cache on disk. The
first call on a machine has no such cache yet. A warm call finds both loaded, but has seen none of
the words.

fastai is warm too, and uses both cores, which is its fastest setting. It tokenizes every fourth
review in memory, and neither numbers nor stores the tokens. The 330 MB file is IMDB ten times, with
changed spellings that give it 3.5 times the distinct words. Its vocab is counted once.
"""

import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    Result,
    Usage,
    best_time,
    imdb_texts,
    in_new_process,
    measure,
    medians,
    megabytes,
    require_equal,
)
from benchmarks.large_text import write_large_text

SAMPLE = slice(None, None, 4)


def digest(texts: Iterable[Iterable[Any]]) -> str:
    return hashlib.sha256("".join(repr(list(tokens)) for tokens in texts).encode()).hexdigest()


def prepare(is_warm: bool) -> Any:
    "A `Tokenize`, with everything imported."
    import spacy.lang.en  # noqa: F401

    from nlpdl import TokenCorpus, Tokenize
    from nlpdl.text.engine.steps import load_kernels

    if is_warm:
        load_kernels()
        TokenCorpus.from_texts(["xx"], Tokenize())
    return TokenCorpus


def fastai_sample() -> tuple[float, str]:
    from fastai.text.core import SpacyTokenizer, tokenize_texts

    texts, tok = imdb_texts()[SAMPLE], SpacyTokenizer()
    tokens = []
    seconds = best_time(lambda: tokens.extend(tokenize_texts(texts, tok=tok)), repeats=1)
    return megabytes(texts) / seconds, digest(tokens)


def reviews_to_corpus(is_warm: bool) -> Usage:
    corpus_class, texts = prepare(is_warm), imdb_texts()
    with measure() as usage:
        corpus_class.from_texts(texts, progress=False)
    return usage


def without_a_cache(file: Path) -> Usage:
    os.environ["NUMBA_CACHE_DIR"] = str(file)  # No folder, so nothing is found or compiled there
    return reviews_to_corpus(is_warm=False)


def file_to_store(path: Path, n_workers: int) -> tuple[Usage, str]:
    corpus_class = prepare(is_warm=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder, measure() as usage:
        corpus = corpus_class.from_texts(path, path=folder, n_workers=n_workers, progress=False)
    return usage, corpus.fingerprint()


def build_vocab(path: Path, is_warm: bool) -> tuple[Usage, str]:
    import nlpdl.text.counting  # noqa: F401
    from nlpdl import Vocab
    from nlpdl.text.engine.steps import load_kernels

    if is_warm:
        load_kernels()
    with measure() as usage:
        vocab = Vocab.build(path, progress=False)
    return usage, digest(vocab.w2c.items())


def count_in_a_loop(path: Path) -> tuple[Usage, str]:
    with measure() as usage, path.open(encoding="utf-8", newline="\n") as lines:
        counts: Counter[str] = Counter()
        for line in lines:
            counts.update(line.split())
        ranked = counts.most_common()
    return usage, digest(ranked)


def vocab_rows(path: Path, size: str, states: dict[str, bool]) -> Iterator[Result]:
    loop, counts = in_new_process(count_in_a_loop, path)
    for state, is_warm in states.items():
        ours, same = in_new_process(build_vocab, path, is_warm)
        require_equal(same, counts, "counts of words")
        yield Result(
            f"`Vocab.build`, {size}{state}", ours.seconds, "s", "a `Counter` loop", loop.seconds
        )


def one_round(size: float, our_tokens: str, small: Path, path: Path) -> list[Result]:
    theirs, their_tokens = in_new_process(fastai_sample)
    require_equal(our_tokens, their_tokens, "tokens of IMDB")
    warm, new = (size / in_new_process(reviews_to_corpus, x).seconds for x in (True, False))
    uncached = size / in_new_process(without_a_cache, small).seconds
    (two, ids), (one, same_ids) = (in_new_process(file_to_store, path, n) for n in (2, 0))
    require_equal(ids, same_ids, "stores built by two threads and by one")
    rate = path.stat().st_size / 1e6 / two.seconds
    return [
        Result("IMDB, first call on a machine", uncached, "MB/s", "fastai", theirs),
        Result("IMDB, first call in a process", new, "MB/s", "fastai", theirs),
        Result("IMDB, warm call", warm, "MB/s", "fastai", theirs),
        Result("330 MB file to a store, warm call", rate, "MB/s"),
        Result("The same, on two threads", two.seconds, "s", "one thread", one.seconds),
        Result("The same, peak added memory", two.added_mb, "MB"),
        *vocab_rows(small, "33 MB", {", first call": False, ", warm call": True}),
    ]


def run() -> Iterator[Result]:
    from nlpdl import Tokenize
    from nlpdl.text.engine.steps import load_kernels

    load_kernels()
    texts = imdb_texts()
    tokens = digest(Tokenize().batch(texts)[SAMPLE])
    with tempfile.TemporaryDirectory() as folder:
        path = write_large_text(Path(folder, "large.txt"))
        small = write_large_text(Path(folder, "small.txt"), copies=1)
        yield from medians(lambda: one_round(megabytes(texts), tokens, small, path))
        yield from vocab_rows(path, "330 MB", {", warm call": True})
