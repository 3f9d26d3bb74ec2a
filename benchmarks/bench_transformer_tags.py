"""Quality after fine-tuning

On WNUT 17, MiniLM-L6 reads the 3,394 training sentences, 32 at a time, for three epochs at 3e-4.
`SpanF1` scores the 1,009 development sentences.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import pandas as pd
import transformers as tf

import nlpdl
from benchmarks.harness import Result, data_path
from benchmarks.transformer_recipes import MINILM, as_rows, fit_learner, fit_trainer
from nlpdl.pretrained.entities.conll import read_conll

SEED = 0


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
    warnings.filterwarnings("ignore", ".*words have no tokens")
    tf.logging.set_verbosity_error()
    ours, theirs = wnut(tf.AutoTokenizer.from_pretrained(MINILM), SEED)
    yield Result("WNUT 17", ours, "span F1", "Trainer", theirs)
