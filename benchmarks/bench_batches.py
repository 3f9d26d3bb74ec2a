"""Token budgets, fixed shapes and packing

The loaders serve one shuffled epoch of the 25,000 IMDB reviews, and only real tokens count. Both
have `bs=64` and the classifier's layout, and must give the same reviews. fastai's `SortedDL` gets
the ids in ready tensors, which is its best case. `batch_by_size` cuts 10 million sorted lengths.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from functools import partial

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
    yield Result("batch_by_size", ours, "s", "np.cumsum", peer)


def _contents(loader: Iterable) -> tuple[Counter, float]:
    "Each review's ids and label, and the percentage of padding, which is id 1."
    reviews, n_cells, n_padding = Counter(), 0, 0
    for x, y in loader:
        rows = x.cpu().numpy()
        reviews.update(zip((row[row != 1].tobytes() for row in rows), y.tolist(), strict=True))
        n_cells, n_padding = n_cells + rows.size, n_padding + int((rows == 1).sum())
    return reviews, 100 * n_padding / n_cells


def _rate(corpus: nlpdl.TokenCorpus, loader: Iterable) -> float:
    "Millions of real tokens a second."
    return corpus.n_tokens / best_time(lambda: deque(loader, maxlen=0)) / 1e6


def loading(corpus: nlpdl.TokenCorpus, labels: list[int]) -> Iterator[Result]:
    import fastai.text.all as fastai

    tensors = [
        (fastai.TensorText(ids), fastai.TensorCategory(y))
        for ids, y in zip(corpus, labels, strict=True)
    ]
    options = {"bs": 64, "shuffle": True, "before_batch": fastai.Pad_Chunk()}
    theirs = fastai.SortedDL(tensors, res=corpus.lengths.tolist(), **options)
    ours = nlpdl.TokenBudgetLoader(corpus, labels, seed=0, **options)
    their_reviews, their_padding = _contents(theirs)
    reviews, padding = _contents(ours)
    require_equal(reviews, their_reviews, "the reviews of an epoch")
    rates = _rate(corpus, ours), _rate(corpus, theirs)
    yield Result("Classifier batches", rates[0], "M tokens/s", "SortedDL", rates[1])
    yield Result("Their padding", padding, "%", "SortedDL", their_padding)

    budget = nlpdl.TokenBudgetLoader(corpus, labels, max_tokens=16384, shuffle=True, seed=0)
    yield Result("Padding on the right, max_tokens=16384", _contents(budget)[1], "%")
    packed = nlpdl.PackedLoader(corpus, bs=8, seq_len=2048, shuffle=True, seed=0)
    padding = 100 * (1 - corpus.n_tokens / sum(batch[0].numel() for batch in packed))
    yield Result("Padding in packed rows of 2,048", padding, "%")


def shapes() -> Iterator[Result]:
    lengths = iwslt_lengths()
    best = np.array([width for _, width in nlpdl.best_shapes(lengths, 4096, 8)])
    equal_counts = np.quantile(lengths, np.arange(1, 9) / 8, method="lower")
    ours, peer = (
        float(100 * (1 - lengths.sum() / widths[np.searchsorted(widths, lengths)].sum()))
        for widths in (best, equal_counts)
    )
    task = "Padding of IWSLT14 in 8 widths from best_shapes"
    yield Result(task, ours, "%", "equal-count buckets", peer)


def run() -> Iterator[Result]:
    corpus = nlpdl.TokenCorpus.from_texts(imdb_texts(), progress=False)
    yield from loading(corpus, [int(path.parent.name == "pos") for path in imdb_files()])
    yield from shapes()
    yield from planning()
