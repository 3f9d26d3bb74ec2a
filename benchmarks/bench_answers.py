"""Extractive answers

A DistilBERT that was fine-tuned on SQuAD answers the 925 English questions on the first 36 articles
of XQuAD. The last row checks long contexts. The paragraphs of each of the 18 longest articles are
joined, and nlpdl's answer to one question on each is compared with that of a plain loop over the
tokenizer's own windows.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers as tf

import nlpdl
from benchmarks.harness import Result
from benchmarks.transformer_recipes import plain_answer, xquad

MODEL = "distilbert/distilbert-base-cased-distilled-squad"


def on_whole_articles(questions: pd.DataFrame, n_articles: int) -> pd.DataFrame:
    "A random question of each of the longest articles, with all of that article as its context."
    articles = questions.groupby("title").context.agg(lambda x: "\n\n".join(x.unique()))
    longest = articles[articles.str.len().nlargest(n_articles).index]
    asked = questions.groupby("title").sample(1, random_state=0).set_index("title").question
    return pd.DataFrame({"question": asked[longest.index], "context": longest})


@torch.no_grad()
def plain_answers(model: Any, tok: Any, table: pd.DataFrame) -> Iterator[str]:
    for row in table.itertuples():
        yield plain_answer(model, tok, row.question, row.context)


def run() -> Iterator[Result]:
    tf.logging.set_verbosity_error()
    learn, questions = nlpdl.load_pretrained(MODEL), xquad()
    with learn.no_bar():
        scores = learn.report(questions).loc["all"]
    yield Result("XQuAD", float(scores.f1), "F1")
    yield Result("XQuAD", float(scores.exact_match), "exact match")

    table = on_whole_articles(questions, 18)
    theirs = list(plain_answers(learn.model.transformer.eval(), learn.task.tokenizer.own, table))
    agreement = 100 * float(np.mean(learn.predict_df(table).prediction == theirs))
    yield Result("Whole articles: answers equal to the plain loop's", agreement, "%")
