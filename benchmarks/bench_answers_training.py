"""Training for extractive answers

MiniLM-L6 gets a new head, and trains on the questions of 30 articles of XQuAD. It takes 8 windows
at a time, for one epoch at a learning rate of 2e-4, with one seed. `Trainer` also groups the
windows by length, and has the same precision. Both are scored on six other articles. So short a run
only compares the two sides. The noise is the standard error of the mean difference between their
scores for a question.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers as tf

import nlpdl
from benchmarks.harness import Result
from benchmarks.transformer_recipes import (
    MINILM,
    fit_learner,
    fit_trainer,
    plain_answer,
    question_windows,
    xquad,
)
from nlpdl.pretrained.answering.squad import f1
from nlpdl.pretrained.tuning.precision import has_bfloat16

N_EPOCHS, LR, BS, SEED = 1, 2e-4, 8, 0


def window_rows(tok: Any, table: pd.DataFrame) -> Iterator[dict]:
    "Each window with the tokens of its answer, or with its first token if it lacks the answer."
    for row in table.itertuples():
        start = row.answers[0]["answer_start"]
        end = start + len(row.answers[0]["text"])
        for window in question_windows(tok, row.question, row.context):
            first, last = window.char_to_token(start, 1), window.char_to_token(end - 1, 1)
            first, last = (0, 0) if None in (first, last) else (first, last)
            inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
            yield inputs | {"start_positions": first, "end_positions": last}


def new_model() -> Any:
    tf.set_seed(SEED)
    return tf.AutoModelForQuestionAnswering.from_pretrained(MINILM)


def run() -> Iterator[Result]:
    tf.logging.set_verbosity_error()
    tok, questions = tf.AutoTokenizer.from_pretrained(MINILM), xquad()
    is_train = questions.title.isin(questions.title.unique()[:30])
    train, valid = questions[is_train], questions[~is_train]
    true = [[answer["text"] for answer in answers] for answers in valid.answers]

    dls = nlpdl.TransformerDataLoaders.for_answers(train, tok, valid=0, bs=BS, seed=SEED)
    predicted = fit_learner(dls, new_model(), N_EPOCHS, LR).predict_df(valid).prediction
    ours = np.array(list(map(f1, predicted, true)))

    options = {"train_sampling_strategy": "group_by_length", "seed": SEED}
    options |= {"use_cpu": dls.device.type == "cpu", "bf16": has_bfloat16(dls.device)}
    rows, collator = list(window_rows(tok, train)), tf.DataCollatorWithPadding(tok)
    trainer = fit_trainer(rows, collator, new_model(), N_EPOCHS, LR, BS, **options)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_fp32_wrapper=False).eval()
    with torch.no_grad():
        predicted = [plain_answer(model, tok, x.question, x.context) for x in valid.itertuples()]
    theirs = np.array(list(map(f1, predicted, true)))

    task = f"MiniLM after training, on {len(valid)} new questions"
    yield Result(task, ours.mean(), "F1", "Trainer", theirs.mean())
    yield Result("The noise of that difference", pd.Series(ours - theirs).sem(), "F1")
