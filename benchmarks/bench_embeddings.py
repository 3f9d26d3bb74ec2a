"""Embeddings

MiniLM-L6 embeds 1,000 questions of Banking77, and those of 150 IMDB reviews that
sentence-transformers would not cut. Each time is the best of two. Then both libraries train it for
one epoch on 1,920 English-German pairs of Multi30k, 32 at a time, at a learning rate of 2e-4 and in
the same precision. The accuracy is the share of the 1,014 validation captions that lie nearest to
their own translation.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory

import datasets
import numpy as np
import pandas as pd
import sentence_transformers as st
import torch
import transformers as tf
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import nlpdl
from benchmarks.harness import Result, best_time, require_equal
from benchmarks.transformer_recipes import MINILM, banking77, fit_learner, multi30k, reviews
from nlpdl.pretrained.tuning.precision import has_bfloat16

PEER, LR, SEED = "sentence-transformers", 2e-4, 0
Embed = Callable[[list[str]], np.ndarray]


def embedding_speed() -> Iterator[Result]:
    learn, peer = nlpdl.load_pretrained(MINILM), st.SentenceTransformer(MINILM)
    fitting = [text for text in reviews(150).text if len(peer.tokenizer(text)["input_ids"]) <= 256]
    for name, texts in {"Banking77": banking77().text[:1000].tolist(), "IMDB": fitting}.items():
        is_close = np.allclose(learn.embed(texts[:8]), peer.encode(texts[:8]), atol=1e-5)
        require_equal(is_close, True, name)
        rates = [len(texts) / best_time(partial(x, texts), 2) for x in (learn.embed, peer.encode)]
        yield Result(f"Embedding {name}", rates[0], "texts/s", PEER, rates[1])


def train_ours(pairs: pd.DataFrame, precision: str) -> Embed:
    tf.set_seed(SEED)
    factory = nlpdl.TransformerDataLoaders.for_embeddings
    dls = factory(pairs, MINILM, "en", pair_col="de", valid=0, bs=32, seed=SEED, device="cpu")
    return fit_learner(dls, MINILM, 1, LR, precision=precision).embed


def train_theirs(pairs: pd.DataFrame, precision: str) -> Embed:
    model = st.SentenceTransformer(MINILM)
    with TemporaryDirectory() as folder:
        arguments = st.SentenceTransformerTrainingArguments(
            folder,
            num_train_epochs=1,
            learning_rate=LR,
            per_device_train_batch_size=32,
            save_strategy="no",
            disable_tqdm=True,
            seed=SEED,
            use_cpu=True,
            bf16=precision == "bfloat16",
        )
        dataset, loss = (
            datasets.Dataset.from_dict(pairs.to_dict("list")),
            MultipleNegativesRankingLoss(model),
        )
        st.SentenceTransformerTrainer(model, arguments, dataset, loss=loss).train()
    return model.encode


def rate_and_score(train: Callable[[pd.DataFrame], Embed]) -> tuple[float, float]:
    "Pairs trained on in a second, and the share of translations found afterwards."
    pairs, valid = multi30k("train").sample(1920, random_state=SEED), multi30k("val")
    start = time.perf_counter()
    embed = train(pairs)
    rate = len(pairs) / (time.perf_counter() - start)
    nearest = (embed(valid.en.tolist()) @ embed(valid.de.tolist()).T).argmax(1)
    return rate, float(np.mean(valid.de.to_numpy()[nearest] == valid.de.to_numpy()))


def run() -> Iterator[Result]:
    tf.logging.set_verbosity_error()
    yield from embedding_speed()
    precisions = ["bfloat16", "float32"] if has_bfloat16(torch.device("cpu")) else ["float32"]
    for precision in precisions:
        their_rate, their_score = rate_and_score(partial(train_theirs, precision=precision))
        rate, score = rate_and_score(partial(train_ours, precision=precision))
        task = f"Multi30k in {precision}"
        yield Result(f"{task}: training", rate, "pairs/s", PEER, their_rate)
        yield Result(f"{task}: translations found", score, "accuracy", PEER, their_score)
