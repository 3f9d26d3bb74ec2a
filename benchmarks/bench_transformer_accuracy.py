"""Quality after fine-tuning

MiniLM-L6 trains on the same recipe on both sides, with one seed. IMDB has 2,000 training and 1,000
validation reviews, cut at 128 tokens, for one epoch at 1e-4.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import transformers as tf

import nlpdl
from benchmarks.harness import Result
from benchmarks.transformer_recipes import MINILM, as_rows, fit_learner, fit_trainer, reviews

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


def run() -> Iterator[Result]:
    warnings.filterwarnings("ignore", "truncated")
    tf.logging.set_verbosity_error()
    ours, theirs = imdb(tf.AutoTokenizer.from_pretrained(MINILM), SEED)
    yield Result("IMDB", ours, "accuracy", "Trainer", theirs)
