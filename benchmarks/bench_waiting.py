"""Waiting for data on a GPU

`Throughput` times one epoch in half precision, after a warm-up, from random weights. The
classifiers and MiniLM-L6 read 12,000 IMDB reviews, the LSTM language model 4,000, and the tracker
2,000 synthetic dialogs. fastai's loaders get the same tokens, and its classifier keeps its default
worker processes. nlpdl's use none. This benchmark needs a GPU, and skips without one.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
import transformers as tf
from fastai.text import all as fastai

import nlpdl
from benchmarks.harness import Result, require_equal
from benchmarks.transformer_recipes import MINILM, reviews
from nlpdl.dialog.synthetic import synthetic_dialogs

N_TRAIN, N_STREAMED, N_VALID, N_DIALOGS = 12_000, 4000, 256, 2000
BS, SEQ_LEN, MAX_TOKENS = 128, 80, 32_768


def throughput(learn: Any) -> tuple[float, float]:
    "The tokens in a second of one epoch, and the percentage of its time spent waiting."
    with learn.to_fp16().no_bar(), learn.no_logging():
        learn.fit(1, cbs=fastai.ShortEpochCallback(0.02))
        learn.fit(1, cbs=nlpdl.Throughput())
    speed, _, waiting = learn.final_record[-3:]
    return speed, 100 * waiting


def fastai_loaders(corpus: Any, labels: list[int] | None) -> Any:
    "As fastai's factories build them, from tokens in memory."
    vocab, lengths = list(corpus.vocab), corpus.lengths.tolist()
    tokens = [[vocab[index] for index in ids.tolist()] for ids in corpus]
    steps = [[lambda row: tokens[row], fastai.Numericalize(vocab)]]
    steps += [[lambda row: labels[row], fastai.Categorize()]] if labels else []
    rows = list(range(len(tokens)))
    datasets = fastai.Datasets(rows, steps, splits=[rows[:-N_VALID], rows[-N_VALID:]])

    def loader(dataset: Any, training: bool) -> Any:
        options = {"shuffle": training, "drop_last": training}
        own = [lengths[row] for row in dataset.items]
        if labels:
            padding = fastai.Pad_Chunk(seq_len=SEQ_LEN)
            return fastai.SortedDL(dataset, res=own, bs=BS, before_batch=padding, **options)
        return fastai.LMDataLoader(dataset, own, bs=BS, seq_len=SEQ_LEN, **options)

    loaders = loader(datasets.train, True), loader(datasets.valid, False)
    return fastai.DataLoaders(*loaders, device=fastai.default_device())


def lstm(name: str, learner: Any, corpus: Any, labels: list[int] | None) -> Iterator[Result]:
    targets = (labels[:-N_VALID], labels[-N_VALID:]) if labels else ()
    splits = corpus[:-N_VALID], corpus[-N_VALID:]
    ours = nlpdl.TextDataLoaders.from_corpus(*splits, *targets, bs=BS, seq_len=SEQ_LEN)
    theirs = fastai_loaders(corpus, labels)
    require_equal(len(ours.train), len(theirs.train), name)
    (speed, waiting), (peer_speed, peer_waiting) = (
        throughput(learner(dls, fastai.AWD_LSTM, pretrained=False)) for dls in (ours, theirs)
    )
    yield Result(f"{name}: waiting", waiting, "%", "fastai's loader", peer_waiting)
    yield Result(f"{name}: speed", speed, "tokens/s", "fastai's loader", peer_speed)


def minilm(name: str, factory: Any, table: pd.DataFrame, **options: Any) -> Result:
    dls = factory(
        table[:-N_VALID], MINILM, valid=table[-N_VALID:], max_tokens=MAX_TOKENS, **options
    )
    auto = getattr(tf, f"AutoModelFor{dls.train_ds.task.head}")
    model = auto.from_config(tf.AutoConfig.from_pretrained(MINILM))
    return Result(f"{name}: waiting", throughput(nlpdl.transformer_learner(dls, model))[1], "%")


def tracker() -> Result:
    dls = nlpdl.DialogDataLoaders.from_files(synthetic_dialogs(N_DIALOGS), synthetic_dialogs(32, 1))
    return Result("Dialog tracker: waiting", throughput(nlpdl.dialog_learner(dls))[1], "%")


def run() -> Iterator[Result]:
    if not torch.cuda.is_available():
        print("skipped: waiting for data is measured on a GPU, and there is none")
        return
    warnings.filterwarnings("ignore", "truncated")
    table = reviews(N_TRAIN + N_VALID)
    corpus = nlpdl.TokenCorpus.from_texts(table.text, progress=False)
    streamed, labels = corpus[: N_STREAMED + N_VALID], table.label.tolist()
    yield from lstm("AWD-LSTM language model", fastai.language_model_learner, streamed, None)
    yield from lstm("AWD-LSTM classifier", fastai.text_classifier_learner, corpus, labels)
    yield minilm("MiniLM classifier", nlpdl.TransformerDataLoaders.for_labels, table)
    yield minilm("Masked MiniLM", nlpdl.TransformerDataLoaders.for_lm, table, mask=0.15)
    yield tracker()
