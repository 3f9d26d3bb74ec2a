"""The quality of embeddings

The first rows give the largest difference between nlpdl's vectors and those of
sentence-transformers. It is taken over 24 questions of Banking77 and two short reviews, for each
model and for a folder that nlpdl saved from it.

In training, the other texts of a batch are a text's negatives. A higher loss before training means
that they are harder to tell apart, which teaches the model more. That loss is taken over the same
pairs of texts, in nlpdl's batches, in random ones, and in batches that are sorted by length.

For the last row, MiniLM-L6 trains with `fit_default(1)` on 4,000 questions of Banking77, of which
200 are held out for validation. Each of 1,000 other questions then gets the intent of the nearest
of those 4,000.
"""

from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import sentence_transformers as st
import torch
import transformers as tf

import nlpdl
from benchmarks.harness import Result
from benchmarks.transformer_recipes import MINILM, banking77, multi30k, reviews

MODELS = [MINILM, "sentence-transformers/all-mpnet-base-v2", "intfloat/e5-small-v2"]
SEED = 0
for_embeddings = nlpdl.TransformerDataLoaders.for_embeddings


def largest_difference(name: str) -> float:
    short = [text for text in reviews(30).text if len(text) < 700]
    texts, learn = [*banking77().text[:24], *short[:2]], nlpdl.load_pretrained(name)
    ours = learn.embed(texts)
    with TemporaryDirectory() as folder:
        learn.save_pretrained(folder)
        theirs = [st.SentenceTransformer(source).encode(texts) for source in (name, folder)]
    return float(np.abs(ours - np.stack(theirs)).max())


def negatives(name: str, dls: Any) -> Iterator[Result]:
    "The untrained model's mean loss over five epochs of each kind of batches."
    learn, rng, dl = nlpdl.transformer_learner(dls), np.random.default_rng(SEED), dls.train
    with learn.no_bar():
        vectors, keys = learn.get_preds(ds_idx=0)
    by_length = nlpdl.TokenBudgetSampler(dl.dataset.lengths, bs=32, shuffle=True, seed=SEED)
    ours, random, by_length_batches = [], [], []
    for epoch in range(5):
        dl.set_epoch(epoch)
        by_length.set_epoch(epoch)
        ours += np.split(np.array(dl.get_idxs()), len(dl))
        random += np.split(rng.permutation(len(keys)), len(dl))
        by_length_batches += list(by_length)

    def loss(batches: list) -> float:
        return torch.stack([learn.loss_func(vectors[x], keys[x]) for x in batches]).mean().item()

    task = f"{name}: how hard the negatives are"
    yield Result(task, loss(ours), "loss", "random batches", loss(random))
    yield Result(task, loss(ours), "loss", "sorted batches", loss(by_length_batches))


def neighbour_accuracy(learn: Any, known: pd.DataFrame, new: pd.DataFrame) -> float:
    nearest = (learn.embed(new) @ learn.embed(known).T).argmax(1)
    return float(np.mean(known.category.to_numpy()[nearest] == new.category.to_numpy()))


def run() -> Iterator[Result]:
    tf.logging.set_verbosity_error()
    for name in MODELS:
        yield Result(f"{name.split('/')[1]}: largest difference", largest_difference(name), "")

    questions, options = banking77(), {"valid": 0, "seed": SEED}
    yield from negatives(
        "Multi30k", for_embeddings(multi30k("val")[:640], MINILM, "en", pair_col="de", **options)
    )
    yield from negatives(
        "Banking77", for_embeddings(questions[:960], MINILM, label_col="category", **options)
    )

    known = questions[:4000]
    new = questions[4000:][lambda rest: ~rest.text.isin(known.text)][:1000]
    tf.set_seed(SEED)
    dls = for_embeddings(known, MINILM, label_col="category", valid=0.05, seed=SEED)
    learn = nlpdl.transformer_learner(dls)
    before = neighbour_accuracy(learn, known, new)
    with learn.no_bar():
        learn.fit_default(1)
    after = neighbour_accuracy(learn, known, new)
    yield Result("Banking77: the nearest neighbour's intent", after, "accuracy", "before", before)
