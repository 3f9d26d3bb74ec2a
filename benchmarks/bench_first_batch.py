"""Small jobs: 1,000 reviews in a new process

`TextDataLoaders.from_df` builds loaders for the IMDB sample. It is timed up to its first batch,
without the imports. nlpdl's first run on a machine has no compiled kernels, and a later run may
find them in the cache. Both libraries must give the same vocab and the same number of batches.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.bench_drop_in import factories
from benchmarks.harness import Result, data_path, in_new_process, require_equal


def _seconds(library: str, is_lm: bool, kernel_cache: str) -> tuple[float, Any]:
    "To the first batch."
    os.environ["NUMBA_CACHE_DIR"] = kernel_cache
    import pandas as pd

    loaders = factories(library)
    df = pd.read_csv(data_path("imdb_sample", "texts.csv"))
    start = time.perf_counter()
    dls = loaders.from_df(df, text_col="text", label_col="label", valid_col="is_valid", is_lm=is_lm)
    next(iter(dls.train))
    seconds = time.perf_counter() - start
    return seconds, (list(dls.vocab if is_lm else dls.vocab[0]), len(dls.train))


def run() -> Iterator[Result]:
    "Both runs, for a language model and a classifier."
    for model, is_lm in ("Language model", True), ("Classifier", False):
        with tempfile.TemporaryDirectory() as cache:
            theirs, their_data = in_new_process(_seconds, "fastai", is_lm, cache)
            for state in "first run on a machine", "later run":
                ours, data = in_new_process(_seconds, "nlpdl", is_lm, cache)
                require_equal(data, their_data, model)
                yield Result(f"{model}, {state}", ours, "s", "fastai", theirs)
