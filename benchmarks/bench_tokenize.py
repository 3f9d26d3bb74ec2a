"""Tokenizing.

Every token is first compared with fastai's, on all of each corpus. Each timing is of a new process
that has done its imports and nothing else, so it includes building spaCy's tokenizer, on both
sides, unless the row says otherwise. fastai's `tokenize_texts` uses every core and runs once;
nlpdl's figure is the median of five processes, and covers strings to a finished `TokenCorpus`.
"All words seen" is the best of three later calls in each process. Plain spaCy is `tokenizer.pipe`
without rules, on one core and a tenth of the reviews. `str.split` only finds whitespace, on one
core.

On the sentences, most of nlpdl's time is the fixed cost of building spaCy's tokenizer.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.harness import (
    Result,
    Usage,
    best_time,
    data_path,
    imdb_texts,
    in_new_process,
    measure,
    megabytes,
    require_equal,
)

CORPORA = {  # Name: language, files
    "WikiText-2": ("en", ["wikitext-2/valid.txt", "wikitext-2/test.txt"]),
    "French sentences": ("fr", ["ud/fr_gsd.txt"]),
    "German sentences": ("de", ["ud/de_gsd.txt"]),
    "Russian sentences": ("ru", ["ud/ru_gsd.txt"]),
}


def load(name: str) -> tuple[str, list[str]]:
    "A corpus's language and texts, once everything that either side needs is imported."
    import fastai.text.all  # noqa: F401
    from spacy.util import get_lang_class

    import nlpdl.all  # noqa: F401

    lang, files = CORPORA.get(name, ("en", []))
    get_lang_class(lang)
    lines = [line for file in files for line in data_path(file).read_text("utf-8").split("\n")]
    return lang, lines or imdb_texts()


def digest(texts: Iterable[Iterable[str]]) -> str:
    return hashlib.sha256("".join(repr(list(tokens)) for tokens in texts).encode()).hexdigest()


def run_fastai(name: str, built_first: bool) -> tuple[Usage, str]:
    from fastai.text.core import SpacyTokenizer, tokenize_texts

    lang, texts = load(name)
    built = SpacyTokenizer(lang) if built_first else None
    with measure() as usage:
        tokens = tokenize_texts(texts, tok=built or SpacyTokenizer(lang))
    return usage, digest(tokens)


def run_nlpdl(name: str, built_first: bool) -> tuple[Usage, float]:
    "The cost of a first call, and the seconds of a later one."
    from nlpdl import TokenCorpus, Tokenize

    lang, texts = load(name)
    if built_first:
        Tokenize(lang=lang)("xx " * 1000)
    with measure() as usage:
        TokenCorpus.from_texts(texts, Tokenize(lang=lang))
    return usage, best_time(lambda: TokenCorpus.from_texts(texts, Tokenize(lang=lang)))


class Rates(NamedTuple):
    "Speeds on one corpus, in MB/s, and the memory that a first call added, in MB."

    task: str
    first: float  # nlpdl's first call
    later: float  # Its later calls
    fastai: float
    memory: float
    fastai_memory: float


def compare(name: str, built_first: bool = False) -> Rates:
    from nlpdl import Tokenize

    lang, texts = load(name)
    theirs, their_digest = in_new_process(run_fastai, name, built_first)
    require_equal(digest(Tokenize(lang=lang).batch(texts)), their_digest, f"tokens of {name}")
    runs = [in_new_process(run_nlpdl, name, built_first) for _ in range(5)]
    first, later, memory = np.median([(u.seconds, later, u.added_mb) for u, later in runs], axis=0)
    size = megabytes(texts)
    rates = [float(size / seconds) for seconds in (first, later, theirs.seconds)]
    return Rates(f"{name}, {size:.2g} MB", *rates, float(memory), theirs.added_mb)


def beside_fastai(task: str, rate: float, their_rate: float, least_ratio: int = 0) -> Result:
    result = Result(task, rate, "MB/s", "fastai", their_rate)
    if least_ratio:
        result.target, result.met = f"ratio ≥ {least_ratio}", rate >= least_ratio * their_rate
    return result


def reviews() -> Iterator[Result]:
    import spacy

    rates = compare("IMDB")
    yield beside_fastai(rates.task, rates.first, rates.fastai, 50)
    seen = beside_fastai("IMDB, all words seen", rates.later, rates.fastai)
    yield replace(seen, target="≥ 60 MB/s", met=rates.later >= 60)
    yield Result("IMDB, peak added memory", rates.memory, "MB", "fastai", rates.fastai_memory)

    texts = imdb_texts()
    tenth, tokenizer = texts[::10], spacy.blank("en").tokenizer
    plain = megabytes(tenth) / best_time(lambda: sum(map(len, tokenizer.pipe(tenth))), 1)
    yield Result("IMDB, beside plain spaCy", rates.first, "MB/s", "`tokenizer.pipe`", plain)
    floor = megabytes(texts) / best_time(lambda: sum(len(text.split()) for text in texts))
    yield Result("IMDB, beside the floor", rates.first, "MB/s", "`str.split`", floor)


def run() -> Iterator[Result]:
    yield from reviews()
    for name in CORPORA:
        rates = compare(name)
        yield beside_fastai(rates.task, rates.first, rates.fastai, 15 if "Russian" in name else 0)
    rates = compare("Russian sentences", built_first=True)
    yield beside_fastai("Russian, tokenizers built beforehand", rates.first, rates.fastai, 15)
    yield beside_fastai("Russian, and all words seen", rates.later, rates.fastai, 15)
