"""Runs of `fit_default` with MiniLM, and the linear baseline that they are compared with.

The runs take most of an hour. If NLPDL_BENCH_CACHE names a folder, each finished one is kept there,
and isn't repeated. Empty that folder after a change to the library.
"""

import os
import time
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers as tf
from joblib import Memory
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV

import nlpdl
from benchmarks.transformer_recipes import MINILM

kept = Memory(os.environ.get("NLPDL_BENCH_CACHE"), verbose=0).cache


def fit_and_report(
    dls: Any, scored: Any, seed: int, epochs: int | None = None
) -> tuple[pd.DataFrame, float]:
    "The report on the rows `scored`, and the CPU seconds that `fit_default` took on one thread."
    torch.set_num_threads(1)
    tf.logging.set_verbosity_error()
    tf.set_seed(seed)
    learn = nlpdl.transformer_learner(dls)
    with learn.no_bar(), learn.no_logging():
        start = time.process_time()
        learn.fit_default(epochs)
        seconds = time.process_time() - start
        return learn.report(scored), seconds


@kept
def mean_states(texts: list[str]) -> np.ndarray:
    "The mean of the frozen encoder's states for each text, up to its 512th token."
    tok, model = tf.AutoTokenizer.from_pretrained(MINILM), tf.AutoModel.from_pretrained(MINILM)
    ids = tok(texts, truncation=True)["input_ids"]
    means = np.zeros((len(texts), model.config.hidden_size), np.float32)
    order = np.argsort([len(row) for row in ids])
    for rows in np.array_split(order, min(sum(map(len, ids)) // 1500 + 1, len(ids))):
        batch = tok.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
        mask = batch["attention_mask"][..., None]
        with torch.no_grad():
            means[rows] = (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
    return means


@kept
def baseline(
    table: pd.DataFrame, train: np.ndarray, scored: np.ndarray, metric: str, weights: str | None
) -> float:
    "The score of a logistic regression whose strength is cross-validated on the rows `train`."
    states, labels = mean_states(table.text.tolist()), table.label.to_numpy()
    model = LogisticRegression(class_weight=weights, max_iter=300)
    search = GridSearchCV(model, {"C": [0.01, 0.03, 0.1, 0.3, 1, 3, 10]}, scoring=metric, cv=3)
    search.fit(states[train], labels[train])
    return float(get_scorer(metric)(search, states[scored], labels[scored]))
