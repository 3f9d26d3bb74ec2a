"""Long texts in windows, and cut

MiniLM-L6 trains on 400 IMDB reviews with `fit_default(2)` and one seed, and is scored on 600
others. The time is that of the fit, in CPU seconds on one thread.
"""

from collections.abc import Iterator

import pandas as pd

import nlpdl
from benchmarks.default_fits import fit_and_report, kept
from benchmarks.harness import Result
from benchmarks.transformer_recipes import MINILM, reviews


@kept
def classify(max_len: int | None) -> tuple[pd.DataFrame, float]:
    table = reviews(1000)
    options = {"max_len": max_len, "valid": 0, "seed": 0}
    dls = nlpdl.TransformerDataLoaders.for_labels(table[:400], MINILM, **options)
    return fit_and_report(dls, table[400:], seed=0, epochs=2)


def run() -> Iterator[Result]:
    whole, seconds = classify(None)
    for max_len in (256, 512):
        cut, cut_seconds = classify(max_len)
        ours, theirs = (report.recall["micro avg"] for report in (whole, cut))
        yield Result("IMDB in windows", ours, "accuracy", f"cut at {max_len} tokens", theirs)
        yield Result(
            "IMDB in windows, the fit", seconds, "s", f"cut at {max_len} tokens", cut_seconds
        )
