"""Fine-tuning transformers

Each side goes from a table to the end of one epoch on the CPU, with the same model, optimizer and
number of steps, and has its best of two runs. MiniLM-L6 reads IMDB reviews and WikiText lines. A
Llama of its size reads Schema-Guided dialogs, each up to a random answer. `Trainer` groups larger
sets better than these.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import pandas as pd
import transformers as tf

import nlpdl
from benchmarks.harness import Result, require_equal
from benchmarks.transformer_recipes import (
    MINILM,
    SMOLLM,
    as_rows,
    fit_learner,
    fit_trainer,
    reviews,
    sgd_chats,
    small_llama,
    wikitext_lines,
)

N_REVIEWS, N_LINES, N_CHATS, BS, LR = 128, 128, 96, 8, 1e-4
PEERS = {"Trainer": "random", "Trainer, grouped by length": "group_by_length"}
# SmolLM2's format, with the marks that transformers needs to find the answers
MARKED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


def budget_for(dl: Any, n_steps: int) -> int:
    "The smallest budget under which an epoch of `dl` takes no more steps."
    budgets = range(int(dl._item_lengths().max()), 2**16, 16)
    return next(n for n in budgets if len(dl.new(max_tokens=n, bs=None)) <= n_steps)


def compare(
    name: str,
    table: pd.DataFrame,
    model: Any,
    factory: Callable,  # From a table to nlpdl's loaders
    encode: Callable,  # From a table to `Trainer`'s examples
    collator: Any,
) -> Iterator[Result]:
    dl = factory(table, valid=0, seed=0).train
    lengths = [len(row["input_ids"]) for row in encode(table)]
    require_equal(dl._item_lengths().tolist(), lengths, name)
    max_tokens = budget_for(dl, len(table) // BS)

    def ours(table: pd.DataFrame, model: Any) -> None:
        dls = factory(table, valid=0, seed=0, max_tokens=max_tokens, device="cpu")
        fit_learner(dls, model, 1, LR)

    def theirs(table: pd.DataFrame, model: Any, order: str) -> None:
        options = {"train_sampling_strategy": order, "use_cpu": True}
        fit_trainer(encode(table), collator, model, 1, LR, BS, **options)

    def rate(train: Callable) -> float:
        train(table.iloc[pd.Series(lengths).argsort()[:2]], deepcopy(model))  # Lazy imports
        copy, start = deepcopy(model), time.perf_counter()
        train(table, copy)
        return sum(lengths) / (time.perf_counter() - start)

    sides = [ours, *(partial(theirs, order=order) for order in PEERS.values())]
    # The sides take turns, since the first run in a process also pays for growing its heap.
    own, *rates = map(max, *(list(map(rate, sides)) for _ in range(2)))
    for peer, peer_rate in zip(PEERS, rates, strict=True):
        yield Result(name, own, "tokens/s", peer, peer_rate)


def classes(tok: Any) -> Iterator[Result]:
    return compare(
        f"Classes, {N_REVIEWS} reviews",
        reviews(N_REVIEWS),
        tf.AutoModelForSequenceClassification.from_pretrained(MINILM),
        partial(nlpdl.TransformerDataLoaders.for_labels, tok=tok),
        lambda table: as_rows(tok(table.text.tolist(), truncation=True), label=table.label),
        tf.DataCollatorWithPadding(tok),
    )


def masked(tok: Any) -> Iterator[Result]:
    return compare(
        f"Masked, {N_LINES} lines",
        wikitext_lines().sample(N_LINES, random_state=0),
        tf.AutoModelForMaskedLM.from_pretrained(MINILM),
        partial(nlpdl.TransformerDataLoaders.for_lm, tok=tok, mask=0.15),
        lambda table: as_rows(tok(table.text.tolist(), truncation=True)),
        tf.DataCollatorForLanguageModeling(tok, mlm_probability=0.15),
    )


def chats(tok: Any) -> Iterator[Result]:
    def encode(table: pd.DataFrame) -> list[dict]:
        options = {"chat_template": MARKED, "return_assistant_tokens_mask": True}
        rows = as_rows(tok.apply_chat_template(table.messages.tolist(), **options))
        for row in rows:
            pairs = zip(row["input_ids"], row.pop("assistant_masks"), strict=True)
            row["labels"] = [id if counts else -100 for id, counts in pairs]
        return rows

    return compare(
        f"Chats, {N_CHATS} dialogs",
        sgd_chats()[:N_CHATS],
        small_llama(tok),
        partial(nlpdl.TransformerDataLoaders.for_chats, tok=tok),
        encode,
        tf.DataCollatorForSeq2Seq(tok),
    )


def run() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "truncated")
    tf.logging.set_verbosity_error()
    minilm = tf.AutoTokenizer.from_pretrained(MINILM)
    yield from classes(minilm)
    yield from masked(minilm)
    yield from chats(tf.AutoTokenizer.from_pretrained(SMOLLM))
