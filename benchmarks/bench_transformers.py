"""Fine-tuning transformers

The rates count tokens without padding. After one step to warm up, nlpdl and its peer train in
alternation, and each rate is the median of three turns of one to eight steps. The data are 2,000
IMDB reviews cut at 256 tokens, WNUT 17's sentences, and 1,024 Schema-Guided dialogs. nlpdl has its
default settings, except for LoRA, which has rank 8 and batches of 2,048 tokens.

The tuned `Trainer` has the same mean batch size, groups rows by length, and uses a fused optimizer
and nlpdl's small kernel caches. Like nlpdl, it uses bfloat16 if the processor has it. It is timed
on batches of typical size, between the quartiles of its epoch. With its defaults, `Trainer` reads 8
random rows at a time in float32, and is timed on fewer tokens. Memory is the peak growth of the
process, including the model.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import numpy as np
import peft
import torch
import transformers as tf
from fastai.callback.core import Callback
from transformers.trainer_pt_utils import get_length_grouped_indices

import nlpdl
from benchmarks.harness import Result, data_path, measure
from benchmarks.transformer_recipes import (
    GPT2,
    MINILM,
    SMOLLM,
    SPEAKERS,
    fit_learner,
    fit_trainer,
    reviews,
    sgd_chats,
    trainer_rows,
)
from nlpdl.pretrained.tuning.precision import has_bfloat16

N_TURNS, LR = 3, 1e-4
PEERS = ["tuned Trainer", "Trainer's defaults"]


@dataclass
class Work:
    title: str
    model: str
    head: str
    make_dls: Callable[[Any], Any]  # From the tokenizer
    collator: type
    steps_in_turn: int = 1
    lora: int | None = None

    def tokenizer(self) -> Any:
        if self.model == GPT2:
            options = {"chat_template": SPEAKERS, "pad_token": "<|endoftext|>"}
            return tf.AutoTokenizer.from_pretrained(GPT2, **options)
        return tf.AutoTokenizer.from_pretrained(self.model)


class Finished(BaseException):
    "Ends a side's training after its last turn."


class Turns:
    "Holds a training loop until it is its turn, and reports the rate of each turn."

    def __init__(self, pipe: Connection, steps_in_turn: int) -> None:
        self.pipe, self.steps_in_turn = pipe, steps_in_turn
        self.n_steps, self.n_tokens, self.start = 0, 0, time.perf_counter()

    def begin_step(self, n_tokens: int) -> None:
        if self.n_steps and (self.n_steps - 1) % self.steps_in_turn == 0:  # The first warms up.
            self.pipe.send(self.n_tokens / (time.perf_counter() - self.start))
            if not self.pipe.recv():
                raise Finished
            self.n_tokens, self.start = 0, time.perf_counter()
        self.n_steps, self.n_tokens = self.n_steps + 1, self.n_tokens + n_tokens


def train_ours(work: Work, dls: Any, pipe: Connection) -> None:
    turns = Turns(pipe, work.steps_in_turn)
    pace = Callback(before_batch=lambda cb: turns.begin_step(int(cb.x["attention_mask"].sum())))
    fit_learner(dls, work.model, 1, LR, lora=work.lora, cbs=pace)


def typical_batches(lengths: np.ndarray, order: list[int], bs: int, n_each: int) -> np.ndarray:
    "`n_each` batches for each turn, between one to warm up with and one to end on."
    batches = np.reshape(order[: len(order) // bs * bs], (-1, bs))
    by_size, n = batches[lengths[batches].max(1).argsort()], N_TURNS * n_each
    taken = by_size[((0.25 + (np.arange(n) + 0.5) / (2 * n)) * len(by_size)).astype(int)]
    in_turns = taken.reshape(n_each, N_TURNS, bs).swapaxes(0, 1).reshape(n, bs)
    return np.concatenate([taken[-1:], in_turns, taken[:1]])


def train_theirs(is_tuned: bool, work: Work, dls: Any, pipe: Connection) -> None:
    rows, options = trainer_rows(dls.train, work.head == "CausalLM"), {}
    lengths = np.array([len(row["input_ids"]) for row in rows])
    bs, n_each = round(len(rows) / len(dls.train)), work.steps_in_turn
    if is_tuned:
        os.environ.update(ONEDNN_PRIMITIVE_CACHE_CAPACITY="128", LRU_CACHE_CAPACITY="128")
        order = get_length_grouped_indices(lengths.tolist(), bs)
        options = {"bf16": has_bfloat16(torch.device("cpu")), "optim": "adamw_torch_fused"}
    else:
        order, bs, n_each = torch.randperm(len(rows)).tolist(), 8, max(n_each * bs // 32, 1)
    batches, turns = typical_batches(lengths, order, bs, n_each), Turns(pipe, n_each)

    class Pace(tf.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            turns.begin_step(int(lengths[batches[state.global_step]].sum()))

    auto, labels = getattr(tf, f"AutoModelFor{work.head}"), {"num_labels": len(dls.vocab or "ab")}
    model = auto.from_pretrained(work.model, dtype=torch.float32, **labels)
    if work.lora:
        lora = {"r": work.lora, "lora_alpha": 2 * work.lora, "target_modules": "all-linear"}
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    options |= {"train_sampling_strategy": "sequential", "use_cpu": True}
    chosen, collator = [rows[row] for row in batches.flat], work.collator(work.tokenizer())
    fit_trainer(chosen, collator, model, 1, LR, bs, [Pace()], **options)


def take_part(train: Callable, work: Work, pipe: Connection) -> None:
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    tf.set_seed(0)
    dls = work.make_dls(work.tokenizer(), valid=0, seed=0, device="cpu")
    with measure() as usage, suppress(Finished):
        train(work, dls, pipe)
    pipe.send(usage.added_mb)


def start(train: Callable, work: Work) -> Connection:
    "The pipe to a side that has warmed up."
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    pipe, other_end = context.Pipe()
    context.Process(target=take_part, args=(train, work, other_end), daemon=True).start()
    other_end.close()
    pipe.recv()
    return pipe


def ask(pipe: Connection, goes_on: bool) -> float:
    "The rate of a side's next turn, or else the memory that it took."
    pipe.send(goes_on)
    return pipe.recv()


def compare(work: Work) -> Iterator[Result]:
    ours, memory = start(train_ours, work), []
    for peer, is_tuned in zip(PEERS, (True, False), strict=True):
        theirs = start(partial(train_theirs, is_tuned), work)
        rates = [(ask(ours, True), ask(theirs, True)) for _ in range(N_TURNS)]
        memory.append(ask(theirs, False))
        print("Each turn:", np.round(rates).tolist(), flush=True)
        own_rate, peer_rate = map(median, zip(*rates, strict=True))
        yield Result(work.title, own_rate, "tokens/s", peer, peer_rate)
    own_memory = ask(ours, False)
    if work.lora:
        yield Result(f"{work.title}, memory", own_memory, "MB", PEERS[0], memory[0])


def classes(tok: Any, **options: Any) -> Any:
    return nlpdl.TransformerDataLoaders.for_labels(reviews(2000), tok, max_len=256, **options)


def tags(tok: Any, **options: Any) -> Any:
    file = data_path("wnut17", "wnut17train.conll")
    return nlpdl.TransformerDataLoaders.for_tags(file, tok, **options)


def chats(tok: Any, **options: Any) -> Any:
    table = sgd_chats("sgd_full", "train", n_files=8)
    return nlpdl.TransformerDataLoaders.for_chats(table, tok, **options)


WORKS = [
    Work(
        "Classes, MiniLM", MINILM, "SequenceClassification", classes, tf.DataCollatorWithPadding, 2
    ),
    Work(
        "Tags, MiniLM",
        MINILM,
        "TokenClassification",
        tags,
        tf.DataCollatorForTokenClassification,
        8,
    ),
    Work("Chats, DistilGPT-2", GPT2, "CausalLM", chats, tf.DataCollatorForSeq2Seq),
    Work(
        "Chats, SmolLM2-135M with LoRA",
        SMOLLM,
        "CausalLM",
        partial(chats, max_tokens=2048),
        tf.DataCollatorForSeq2Seq,
        lora=8,
    ),
]


def run() -> Iterator[Result]:
    for work in WORKS:
        yield from compare(work)
