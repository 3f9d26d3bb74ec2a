"""Tokenizing.

Every token is first compared with fastai's, on all of each corpus. Each timing is of a new process
that has done its imports and nothing else, so it includes building spaCy's tokenizer, on both
sides, unless the row says otherwise. fastai's `tokenize_texts` uses every core and runs once;
nlpdl's figure is the median of five processes, and covers strings to a finished `TokenCorpus`.
"All words seen" is a second call in the same process. Plain spaCy is `tokenizer.pipe` without
rules, on one core and a tenth of the reviews. `str.split` only finds whitespace, on one core.
"""

import hashlib
import statistics
from collections.abc import Iterable, Iterator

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


def compare(name: str, built_first: bool = False) -> tuple[Usage, float, Usage, float]:
    "nlpdl's first call, its later seconds, fastai's call, and the megabytes."
    from nlpdl import Tokenize

    lang, texts = load(name)
    theirs, their_digest = in_new_process(run_fastai, name, built_first)
    require_equal(digest(Tokenize(lang=lang).batch(texts)), their_digest, f"tokens of {name}")
    firsts, laters = zip(
        *(in_new_process(run_nlpdl, name, built_first) for _ in range(5)), strict=True
    )
    first = sorted(firsts, key=lambda usage: usage.seconds)[2]
    return first, statistics.median(laters), theirs, megabytes(texts)


def run() -> Iterator[Result]:
    import spacy

    ours, later, theirs, size = compare("IMDB")
    rate, their_rate, later_rate = size / ours.seconds, size / theirs.seconds, size / later
    yield Result(
        "IMDB, 33 MB", rate, "MB/s", "fastai", their_rate, "ratio ≥ 50", rate >= 50 * their_rate
    )
    yield Result("IMDB, peak added memory", ours.added_mb, "MB", "fastai", theirs.added_mb)
    yield Result(
        "IMDB, all words seen",
        later_rate,
        "MB/s",
        "fastai",
        their_rate,
        "≥ 60 MB/s",
        later_rate >= 60,
    )

    texts = imdb_texts()
    tenth, tokenizer = texts[::10], spacy.blank("en").tokenizer
    spacy_seconds = best_time(lambda: sum(map(len, tokenizer.pipe(tenth))), 1)
    yield Result(
        "IMDB, beside plain spaCy", rate, "MB/s", "tokenizer.pipe", megabytes(tenth) / spacy_seconds
    )
    split_seconds = best_time(lambda: sum(len(text.split()) for text in texts))
    yield Result("IMDB, beside the floor", rate, "MB/s", "str.split", size / split_seconds)

    for name, built_first in [*((name, False) for name in CORPORA), ("Russian sentences", True)]:
        ours, _, theirs, size = compare(name, built_first)
        task = f"{name}, {size:.2f} MB" + (", tokenizers built beforehand" if built_first else "")
        result = Result(task, size / ours.seconds, "MB/s", "fastai", size / theirs.seconds)
        if name.startswith("Russian"):
            result.target, result.met = "ratio ≥ 15", theirs.seconds >= 15 * ours.seconds
        yield result
