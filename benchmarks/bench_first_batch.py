"""Small jobs: 1,000 reviews in a new process

`TextDataLoaders.from_df` on the IMDB sample, timed to its first batch and through one epoch of
training batches, imports aside. nlpdl runs twice, each time in a new process: with an empty cache
of compiled kernels, as on its very first run, and then with whatever that run left there. Both
libraries must arrive at the same vocab and the same number of batches.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.bench_drop_in import drain, factories
from benchmarks.harness import Result, data_path, in_new_process, require_equal


def _seconds(library: str, is_lm: bool, kernel_cache: str) -> tuple[float, float, Any]:
    "To the first batch, and to the last."
    os.environ["NUMBA_CACHE_DIR"] = kernel_cache
    import pandas as pd

    loaders = factories(library)
    df = pd.read_csv(data_path("imdb_sample", "texts.csv"))
    start = time.perf_counter()
    dls = loaders.from_df(df, text_col="text", label_col="label", valid_col="is_valid", is_lm=is_lm)
    batches = iter(dls.train)
    next(batches)
    first = time.perf_counter() - start
    drain(batches)
    last = time.perf_counter() - start
    return first, last, (list(dls.vocab if is_lm else dls.vocab[0]), len(dls.train))


def run() -> Iterator[Result]:
    "Both times, for a language model and a classifier."
    for model, is_lm in ("Language model", True), ("Classifier", False):
        with tempfile.TemporaryDirectory() as cache:
            their_first, their_last, their_data = in_new_process(_seconds, "fastai", is_lm, cache)
            for state in "very first run", "later run":
                first, last, data = in_new_process(_seconds, "nlpdl", is_lm, cache)
                require_equal(data, their_data, model)
                task, met = f"{model}, {state}: first batch", first < their_first
                yield Result(task, first, "s", "fastai", their_first, "ratio < 1", met)
        task, met = f"{model}, later run: one epoch", 4 * last <= their_last
        yield Result(task, last, "s", "fastai", their_last, "ratio ≤ 1/4", met)
