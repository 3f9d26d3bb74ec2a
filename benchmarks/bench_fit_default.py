"""Quality with default settings

MiniLM-L6 trains with `fit_default()` and no validation set. It is scored on 2,000 other questions
of Banking77, 1,000 other IMDB reviews, or WNUT 17's development sentences. The baseline is
scikit-learn's logistic regression on the frozen encoder's mean states. Its regularization is
cross-validated, and it weights the classes where they are uneven. Each figure is the mean of three
seeds, which also draw the smaller training sets. Times are CPU seconds on one thread.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import nlpdl
from benchmarks.default_fits import baseline, fit_and_report, kept
from benchmarks.harness import Result, data_path
from benchmarks.transformer_recipes import MINILM, reviews

FEW, ALL = "Banking77, 10 rows of each class", "Banking77, 8,003 rows"
UNEVEN, IMDB = "Banking77, half the classes cut to 5 rows", "IMDB, 2,000 reviews"
WNUT = "WNUT 17"
N_SEEDS = 3


def split(case: str, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    "A table, its rows for training, and its rows to score."
    if case == IMDB:
        return reviews(3000).reset_index(drop=True), np.arange(2000), np.arange(2000, 3000)
    table = pd.read_csv(data_path("banking77", "train.csv")).rename(columns={"category": "label"})
    table = table.sample(frac=1, random_state=0).reset_index(drop=True)
    labels = table.label[2000:].sample(frac=1, random_state=seed)
    place = labels.groupby(labels).cumcount()
    cut = np.random.default_rng(seed).permutation(sorted(set(labels)))[:38]
    is_kept = {FEW: place < 10, ALL: place >= 0, UNEVEN: (place < 5) | ~labels.isin(cut)}[case]
    return table, np.sort(labels.index[is_kept]), np.arange(2000)


@kept
def classify(case: str, seed: int) -> tuple[pd.DataFrame, float]:
    table, train, scored = split(case, seed)
    dls = nlpdl.TransformerDataLoaders.for_labels(table.iloc[train], MINILM, valid=0, seed=seed)
    return fit_and_report(dls, table.iloc[scored], seed)


@kept
def tag(seed: int) -> tuple[pd.DataFrame, float]:
    train, scored = (data_path("wnut17", x) for x in ("wnut17train.conll", "emerging.dev.conll"))
    dls = nlpdl.TransformerDataLoaders.for_tags(train, MINILM, valid=0, seed=seed)
    return fit_and_report(dls, scored, seed)


def one_seed(case: str, seed: int) -> tuple[float, float, float]:
    "nlpdl's score, the baseline's, and nlpdl's seconds."
    if case == WNUT:
        report, seconds = tag(seed)
        return report.f1["micro avg"], np.nan, seconds
    report, seconds = classify(case, seed)
    if case == UNEVEN:
        return report.f1["macro avg"], baseline(*split(case, seed), "f1_macro", "balanced"), seconds
    return report.recall["micro avg"], baseline(*split(case, seed), "accuracy", None), seconds


def run() -> Iterator[Result]:
    for case in FEW, ALL, UNEVEN, IMDB, WNUT:
        ours, theirs, seconds = np.mean([one_seed(case, seed) for seed in range(N_SEEDS)], axis=0)
        unit = {UNEVEN: "macro F1", WNUT: "span F1"}.get(case, "accuracy")
        peer = () if case == WNUT else ("logistic regression", theirs)
        yield Result(case, ours, unit, *peer)
        yield Result("Its training time", seconds, "s")
