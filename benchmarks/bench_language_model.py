"""Language-model batches

Both loaders serve the same tokenized IMDB reviews, shuffled, in batches of 64×72, and each rate is
the best of three runs. nlpdl's time covers an epoch with its planning. fastai's covers 50 batches,
which it numericalizes as it goes. The bare gather only indexes a numpy array, and so is an upper
bound. The last row uses synthetic documents.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from fastai.data.core import TfmdLists
from fastai.text.data import LMDataLoader, Numericalize

from benchmarks.harness import Result, best_time, imdb_texts, require_equal
from nlpdl import LanguageModelLoader, TokenCorpus

BS, SEQ_LEN, PEER_BATCHES = 64, 72, 50


def count_tokens(batches: Iterable[Any]) -> int:
    return sum(1 for _ in batches) * BS * SEQ_LEN


def bare_batches(ids: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    row_length = (len(ids) - 1) // BS
    first_window = np.arange(BS)[:, None] * row_length + np.arange(SEQ_LEN + 1)
    for start in range(0, row_length - SEQ_LEN + 1, SEQ_LEN):
        window = ids.take(first_window + start)
        yield window[:, :-1].astype(np.int64), window[:, 1:].astype(np.int64)


def _seconds_after_start(loader: Any, n_batches: int) -> float:
    "The best time for some batches, once the epoch has begun."
    batches = iter(loader)
    count_tokens(islice(batches, 10))
    return best_time(lambda: count_tokens(islice(batches, n_batches)))


def compare_with_fastai(texts: list[str], peer_batches: int = PEER_BATCHES) -> Iterator[Result]:
    corpus = TokenCorpus.from_texts(texts, progress=False)
    vocab = list(corpus.vocab)
    tokens = [[vocab[index] for index in ids.tolist()] for ids in corpus]
    options = {"bs": BS, "seq_len": SEQ_LEN, "shuffle": True, "device": "cpu"}
    lists = TfmdLists(tokens, Numericalize(vocab))
    theirs = LMDataLoader(lists, lens=corpus.lengths.tolist(), **options)
    ours = LanguageModelLoader(corpus, seed=0, **options)

    def opening(loader: Any) -> list:
        batches = islice(loader.new(shuffle=False, drop_last=False), 10)
        return [(x.tolist(), y.tolist()) for x, y in batches]

    require_equal(opening(ours), opening(theirs), "unshuffled batches")
    n_tokens = (corpus.n_tokens - 1) // BS * BS
    speed = n_tokens / best_time(lambda: count_tokens(ours)) / 1e6
    peer_tokens = peer_batches * BS * SEQ_LEN
    peer = peer_tokens / _seconds_after_start(theirs, peer_batches) / 1e6
    floor = n_tokens / best_time(lambda: count_tokens(bare_batches(corpus.ids))) / 1e6

    task, unit = "Fixed windows", "M tokens/s"
    yield Result(task, speed, unit, "fastai's LMDataLoader", peer)
    yield Result(task, speed, unit, "a bare numpy gather", floor)
    varying = ours.new(bptt=SEQ_LEN)
    speed = n_tokens / best_time(lambda: count_tokens(varying)) / 1e6
    yield Result("Varying windows", speed, unit, "fastai's LMDataLoader", peer)


def microseconds_per_batch(n_documents: int) -> float:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 200, n_documents)
    ids = rng.integers(30_000, size=lengths.sum(), dtype=np.uint16)
    corpus = TokenCorpus.from_ids(np.split(ids, lengths.cumsum()[:-1]))
    loader = LanguageModelLoader(corpus, bs=BS, seq_len=SEQ_LEN, shuffle=True, seed=0)
    n_batches, times = len(loader) - 1, []
    for _ in range(3):
        len(loader)  # Plans the epoch
        times.append(best_time(lambda: count_tokens(loader), 1))
    return min(times) / n_batches * 1e6


def scaling(small: int = 10_000, large: int = 1_000_000) -> Result:
    ours, peer = microseconds_per_batch(large), microseconds_per_batch(small)
    task, other = f"One batch, from {large:,} documents", f"from {small:,} documents"
    return Result(task, ours, "µs", other, peer)


def run() -> Iterator[Result]:
    yield from compare_with_fastai(imdb_texts())
    yield scaling()
