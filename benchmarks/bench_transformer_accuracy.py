"""Accuracy after fine-tuning

MiniLM-L6 trains on the same recipe on both sides, with one seed. IMDB has 2,000 training and 1,000
validation reviews, cut at 128 tokens, for one epoch at 1e-4. The benchmark also trains on WNUT 17,
for three epochs at 3e-4. On one core it takes about 40 minutes.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import transformers as tf

import nlpdl
from benchmarks.harness import Result, data_path
from benchmarks.transformer_recipes import MINILM, as_rows, fit_learner, fit_trainer, reviews
from nlpdl.io.conll import read_conll

SEED = 0


def imdb(tok: Any, seed: int) -> tuple[float, float]:
    "nlpdl's accuracy and `Trainer`'s."

    def model() -> Any:
        tf.set_seed(seed)
        return tf.AutoModelForSequenceClassification.from_pretrained(MINILM)

    def encode(table: pd.DataFrame) -> list[dict]:
        return as_rows(tok(table.text.tolist(), truncation=True, max_length=128), label=table.label)

    train, valid = (table := reviews(3000))[:2000], table[2000:]
    options = {"valid": valid, "max_len": 128, "bs": 16, "seed": seed}
    dls = nlpdl.TransformerDataLoaders.for_labels(train, tok, **options)
    ours = fit_learner(dls, model(), 1, 1e-4).final_record[-1]
    collator = tf.DataCollatorWithPadding(tok)
    trainer = fit_trainer(encode(train), collator, model(), 1, 1e-4, 16, seed=seed)
    logits, labels, _ = trainer.predict(encode(valid))
    return ours, float((logits.argmax(1) == labels).mean())


def wnut(tok: Any, seed: int) -> tuple[float, float]:
    "nlpdl's span F1 and `Trainer`'s."
    train, valid = (data_path("wnut17", x) for x in ("wnut17train.conll", "emerging.dev.conll"))
    dls = nlpdl.TransformerDataLoaders.for_tags(train, tok, valid=valid, bs=32, seed=seed)
    names = list(dls.vocab)

    def model() -> Any:
        tf.set_seed(seed)
        return tf.AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=len(names))

    def encode(table: pd.DataFrame) -> list[dict]:
        batch, labels = tok(table.tokens.tolist(), is_split_into_words=True), []
        for row, tags in enumerate(table.tags):
            pairs = zip([None, *batch.word_ids(row)], batch.word_ids(row), strict=False)
            labels.append([-100 if b in (None, a) else names.index(tags[b]) for a, b in pairs])
        return as_rows(batch, labels=labels)

    ours = fit_learner(dls, model(), 3, 3e-4).final_record[-1]
    collator = tf.DataCollatorForTokenClassification(tok)
    trainer = fit_trainer(encode(read_conll(train)), collator, model(), 3, 3e-4, 32, seed=seed)
    logits, labels, _ = trainer.predict(encode(read_conll(valid)))
    (f1 := nlpdl.SpanF1()).reset()
    for true, predicted in zip(labels, logits.argmax(2), strict=True):
        f1.add(*([names[id] for id in ids[true >= 0]] for ids in (true, predicted)))
    return ours, f1.value


def run() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "truncated|.*words have no tokens")
    tf.logging.set_verbosity_error()
    tok = tf.AutoTokenizer.from_pretrained(MINILM)
    for task, unit, scores in [("IMDB", "accuracy", imdb), ("WNUT 17", "span F1", wnut)]:
        ours, theirs = scores(tok, SEED)
        yield Result(task, ours, unit, "Trainer", theirs)
