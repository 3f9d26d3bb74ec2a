"""Quality beside Trainer

MiniLM-L6 trains with nlpdl's default precision and its fast step, and with `Trainer` in float32.
Both use batches of 16 rows of similar length, a decaying learning rate and gradient clipping.
Figures are means of three seeds, and each row's name gives the larger of the two sides' standard
deviations. The runs are short, so they compare the sides and don't show what the model can reach.

IMDB has one epoch at a learning rate of 2e-4 on 800 reviews, cut at 64 tokens, and is scored on 500
others. WNUT 17 has two epochs at 5e-4 on 1,000 training sentences that contain an entity, and is
scored on the 1,009 development sentences.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import mean, stdev
from typing import Any

import numpy as np
import transformers as tf

import nlpdl
from benchmarks.harness import Result, data_path
from benchmarks.transformer_recipes import MINILM, fit_learner, fit_trainer, reviews, trainer_rows
from nlpdl.pretrained.entities.conll import read_conll

SEEDS, BS = (0, 1, 2), 16


def compare(
    title: str,
    unit: str,
    make_dls: Callable,
    auto: Any,
    collator: Any,
    n_epochs: int,
    lr: float,
) -> Result:
    "nlpdl's validation, in float32, scores the models of both sides."
    ours, theirs = [], []
    for seed in SEEDS:
        dls = make_dls(bs=BS, seed=seed)
        tf.set_seed(seed)
        model = auto.from_pretrained(MINILM, num_labels=len(dls.vocab))
        options = {"seed": seed, "train_sampling_strategy": "group_by_length"}
        fit_trainer(trainer_rows(dls.train), collator, model, n_epochs, lr, BS, **options)
        with (learn := nlpdl.transformer_learner(dls, model)).no_bar():
            theirs.append(learn.validate()[-1])
        tf.set_seed(seed)
        model = auto.from_pretrained(MINILM, num_labels=len(dls.vocab))
        fit_learner(make_dls(bs=BS, seed=seed, valid=0), model, n_epochs, lr)
        with (learn := nlpdl.transformer_learner(dls, model)).no_bar():
            ours.append(learn.validate()[-1])
    print("Each seed:", np.round([ours, theirs], 3).tolist())
    spread = max(stdev(ours), stdev(theirs))
    return Result(f"{title}, ±{spread:.3f}", mean(ours), unit, "Trainer", mean(theirs))


def run() -> Iterator[Result]:
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    tok, loaders = tf.AutoTokenizer.from_pretrained(MINILM), nlpdl.TransformerDataLoaders

    table = reviews(1300)
    make_dls = partial(loaders.for_labels, table[:800], tok, valid=table[800:], max_len=64)
    auto, collator = tf.AutoModelForSequenceClassification, tf.DataCollatorWithPadding(tok)
    yield compare("IMDB", "accuracy", make_dls, auto, collator, 1, 2e-4)

    table = read_conll(data_path("wnut17", "wnut17train.conll"))
    table = table[[set(tags) != {"O"} for tags in table.tags]].sample(1000, random_state=0)
    valid = data_path("wnut17", "emerging.dev.conll")
    make_dls = partial(loaders.for_tags, table, tok, valid=valid)
    auto, collator = tf.AutoModelForTokenClassification, tf.DataCollatorForTokenClassification(tok)
    yield compare("WNUT 17", "span F1", make_dls, auto, collator, 2, 5e-4)
