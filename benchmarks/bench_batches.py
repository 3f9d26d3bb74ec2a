"""Token budgets, fixed shapes and packing

`batch_by_size` is timed on 10 million sorted log-normal lengths, with its kernel already compiled,
beside `np.cumsum` on the same array.

The loaders serve one shuffled epoch of the 25,000 IMDB reviews with their labels, and only real
tokens count. fastai's `SortedDL` has `bs=64`, `Pad_Chunk`, its default workers and the lengths. As
in fastai's own factories, it gets the reviews already tokenized, and numericalizes them as it goes.
A second row gives it the ids in ready tensors, which is its best case. The loaders must give the
same ids and label for every review. Padding is the share of all cells that hold no token.

The shapes are chosen for the longer side of each of IWSLT14's 160,239 training pairs.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial
from time import perf_counter

import numpy as np

import nlpdl
from benchmarks.harness import Result, best_time, data_path, imdb_files, imdb_texts, require_equal
from nlpdl.corpus.indexed import read_index


def iwslt_lengths() -> np.ndarray:
    "The longer side of each training pair. Only fairseq's index files are needed for that."
    paths = data_path("fairseq", "iwslt14.tokenized.de-en").glob("train.*.idx")
    return np.maximum(*(np.diff(read_index(path)[1]) for path in paths))


def planning(n_items: int = 10_000_000) -> Iterator[Result]:
    lengths = np.random.default_rng(0).lognormal(5, 0.6, n_items).astype(np.int64) + 1
    ascending, indices = np.sort(lengths), np.arange(n_items)
    cut = partial(nlpdl.batch_by_size, indices, ascending, max_tokens=16384)
    batches = cut()
    longest = np.maximum.reduceat(ascending, batches.offsets[:-1])
    require_equal(np.minimum(16384 // longest, batches.rows).sum(), n_items, "batch_by_size")
    ours, peer = best_time(cut, 7), best_time(lambda: np.cumsum(ascending), 7)
    task = f"batch_by_size, {n_items:,} sorted lengths"
    yield Result(task, ours, "s", "np.cumsum", peer, "ratio ≤ 3", ours <= 3 * peer)


def _epoch(loader: Iterable) -> tuple[list, float]:
    "The batches, and the seconds they took. Copies, since workers' tensors hold files open."
    start = perf_counter()
    batches = [(x.cpu().numpy().copy(), y.tolist()) for x, y in loader]
    return batches, perf_counter() - start


def _contents(batches: list) -> tuple[Counter, float]:
    "Each review's ids and label, and the percentage of padding, which is id 1."
    reviews, n_cells, n_padding = Counter(), 0, 0
    for rows, labels in batches:
        reviews.update(zip((row[row != 1].tobytes() for row in rows), labels, strict=True))
        n_cells, n_padding = n_cells + rows.size, n_padding + int((rows == 1).sum())
    return reviews, 100 * n_padding / n_cells


def _rate(corpus: nlpdl.TokenCorpus, loader: Iterable, repeats: int = 3) -> float:
    "Millions of real tokens a second."
    return corpus.n_tokens / best_time(lambda: deque(loader, maxlen=0), repeats) / 1e6


def loading(corpus: nlpdl.TokenCorpus, labels: list[int]) -> Iterator[Result]:
    import fastai.text.all as fastai

    vocab = list(corpus.vocab)
    texts = [[vocab[index] for index in ids.tolist()] for ids in corpus]
    lists = (
        fastai.TfmdLists(texts, fastai.Numericalize(vocab)),
        fastai.TfmdLists(labels, fastai.Categorize()),
    )
    tensors = [
        (fastai.TensorText(ids), fastai.TensorCategory(y))
        for ids, y in zip(corpus, labels, strict=True)
    ]
    options = {"res": corpus.lengths.tolist(), "bs": 64, "shuffle": True}
    usual, ready = (
        fastai.SortedDL(dataset, before_batch=fastai.Pad_Chunk(), **options)
        for dataset in (fastai.Datasets(tls=lists), tensors)
    )
    ours = nlpdl.TokenBudgetLoader(corpus, labels, max_tokens=16384, shuffle=True, seed=0)
    their_batches, their_seconds = _epoch(usual)
    their_reviews, their_padding = _contents(their_batches)
    reviews, padding = _contents(_epoch(ours)[0])
    require_equal(reviews, their_reviews, "the reviews of an epoch")

    rate, peer = _rate(corpus, ours), corpus.n_tokens / their_seconds / 1e6
    task, unit = "A shuffled IMDB epoch, max_tokens=16384", "M tokens/s"
    yield Result(task, rate, unit, "SortedDL", peer, "ratio ≥ 100", rate >= 100 * peer)
    yield Result(task, rate, unit, "SortedDL on ready tensors", _rate(corpus, ready, 1))

    task = "Padding of that epoch"
    yield Result(f'{task}, "right"', padding, "%", "SortedDL", their_padding, "< 3%", padding < 3)
    _, padding = _contents(_epoch(ours.new(padding="chunks"))[0])
    yield Result(f'{task}, "chunks"', padding, "%", "SortedDL", their_padding)

    packed = nlpdl.PackedLoader(corpus, bs=8, seq_len=2048, shuffle=True, seed=0)
    padding = 100 * (1 - corpus.n_tokens / sum(batch[0].numel() for batch in packed))
    task = "Padding of IMDB packed into rows of 2,048"
    yield Result(task, padding, "%", target="< 0.5%", met=padding < 0.5)
    yield Result("A shuffled epoch of those rows, bs=8", _rate(corpus, packed), unit)


def shapes() -> Iterator[Result]:
    lengths = iwslt_lengths()
    best = np.array([width for _, width in nlpdl.best_shapes(lengths, 4096, 8)])
    equal_counts = np.quantile(lengths, np.arange(1, 9) / 8, method="lower")
    ours, peer = (
        float(100 * (1 - lengths.sum() / widths[np.searchsorted(widths, lengths)].sum()))
        for widths in (best, equal_counts)
    )
    task = "Padding of IWSLT14 in 8 widths from best_shapes"
    yield Result(task, ours, "%", "equal-count buckets", peer, "16.5%", round(ours, 1) <= 16.5)


def run() -> Iterator[Result]:
    yield from planning()
    corpus = nlpdl.TokenCorpus.from_texts(imdb_texts(), progress=False)
    yield from loading(corpus, [int(path.parent.name == "pos") for path in imdb_files()])
    yield from shapes()
