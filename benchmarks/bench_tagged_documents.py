"""Tagging long documents

MiniLM-L6 trains on WNUT 17's sentences for three epochs at a learning rate of 3e-4. It then tags
the 1,009 development sentences twice: one by one, and joined into documents of about 2,000 words.
"""

import warnings
from collections.abc import Iterator

import transformers as tf

import nlpdl
from benchmarks.harness import Result, data_path
from benchmarks.transformer_recipes import MINILM, fit_learner
from nlpdl.pretrained.entities.conll import read_conll


def run() -> Iterator[Result]:
    warnings.filterwarnings("ignore", ".*words have no tokens")
    tf.logging.set_verbosity_error()
    tf.set_seed(0)
    sentences = read_conll(data_path("wnut17", "emerging.dev.conll"))
    documents = sentences.groupby(sentences.tokens.map(len).cumsum() // 2000).sum()
    train = data_path("wnut17", "wnut17train.conll")
    dls = nlpdl.TransformerDataLoaders.for_tags(train, MINILM, valid=0, bs=32, seed=0)
    learn = fit_learner(dls, None, 3, 3e-4)
    with learn.no_bar():
        joined, single = (learn.report(data).f1["micro avg"] for data in (documents, sentences))
    yield Result("WNUT 17 in documents", joined, "span F1", "single sentences", single)
