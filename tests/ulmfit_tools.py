"""Tiny models, made-up reviews, and ways to compare loaders and to read what they display."""

import html
import random
import re
from unittest.mock import patch

import pandas as pd
from fastai.callback.progress import ProgressCallback
from fastai.text.all import (
    AWD_LSTM,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    text_classifier_learner,
)

TINY = {"emb_sz": 12, "n_hid": 12, "n_layers": 1}
WORDS = "the film was a GREAT Dull story <br /> don't sooo fun , and I left . !!!! $5"


def tiny_lm(dls, **options):
    config = awd_lstm_lm_config | TINY
    learn = language_model_learner(dls, AWD_LSTM, config, pretrained=False, **options)
    return learn.remove_cb(ProgressCallback)


def tiny_classifier(dls, **options):
    config = awd_lstm_clas_config | TINY
    learn = text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, **options)
    return learn.remove_cb(ProgressCallback)


def shown_html(show, *args, **kwargs):
    "The HTML that a notebook would get from `show(*args, **kwargs)`."
    shown = []
    # Outside a notebook, IPython's `display` and `Table.show` print what they would display.
    with patch("builtins.print", lambda *values, **options: shown.extend(values)):
        show(*args, **kwargs)
    return "".join(value._repr_html_() for value in shown if hasattr(value, "_repr_html_"))


def shown_rows(show, *args, **kwargs):
    "The cells of the table that it displays."
    body = shown_html(show, *args, **kwargs).split("<tbody>")[1]
    rows = [re.findall("<td[^>]*>(.*?)</td>", row, re.S) for row in body.split("</tr>")[:-1]]
    return [[html.unescape(cell) for cell in row] for row in rows]


def items_of(dataset):
    "Each item's ids and labels, as plain lists and numbers."
    return [tuple(part.tolist() for part in item) for item in dataset]


def assert_same_data(ours, theirs):
    assert list(map(list, ours.vocab)) == list(map(list, theirs.vocab))
    assert items_of(ours.train_ds) == items_of(theirs.train_ds)
    assert items_of(ours.valid_ds) == items_of(theirs.valid_ds)


def assert_same_batches(ours, theirs):
    assert len(ours) == len(theirs)
    for batch, expected in zip(ours, theirs, strict=True):
        assert [(type(t), t.dtype) for t in batch] == [(type(t), t.dtype) for t in expected]
        assert [t.tolist() for t in batch] == [t.tolist() for t in expected]


def made_up_reviews(n=40):
    "Reviews with capitals, line breaks, repeats and words that only some of them have."
    rng = random.Random(0)
    words = WORDS.split()
    texts = [
        " ".join([*rng.choices(words, k=rng.randint(2, 90)), *[f"word{row // 2}"] * 2])
        for row in range(n)
    ]
    return pd.DataFrame(
        {
            "review": texts,
            "label": [rng.choice(["pos", "neg", "mixed"]) for _ in texts],
            "title": [" ".join(rng.choices(words, k=3)) for _ in texts],
            "tags": [" ".join(rng.sample("xyz", rng.randint(1, 3))) for _ in texts],
            "stars": [rng.randint(2, 10) / 2 for _ in texts],
            "funny": [rng.randint(0, 1) for _ in texts],
            "long": [int(len(text) > 200) for text in texts],
            "is_valid": [row % 4 == 1 for row in range(n)],
        }
    )
