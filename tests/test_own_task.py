"""A task from outside the package gets all that the built-in ones have."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner
from fastai.torch_core import set_seed
from transformer_cases import WORDS, in_two_ranks, make_model, make_tokenizer, quiet_learner

from nlpdl import Checkpoint, Examples, Task, TransformerDataLoaders, load_pretrained

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


class MultipleChoice(Task):
    "Choose one of three endings for a question."

    head = "MultipleChoice"
    input_cols, target_cols = ["question", "a", "b", "c"], ["answer"]

    def encode(self, table, labelled):
        questions = table["question"].tolist()
        first, *others = [self.tokenizer.encode_pairs(questions, table[x].tolist()) for x in "abc"]
        answers = table["answer"].map("abc".index).to_numpy(np.int64) if labelled else None
        return Examples(table, first, answers, labelled, others)

    def costs(self, examples, windows):
        return 3 * np.minimum(examples.lengths, self.tokenizer.max_len)

    def inputs(self, examples, windows):
        rows = examples[windows.rows]
        choices = [x.inputs(x.cut(self.tokenizer.max_len)) for x in (rows.texts, *rows.others)]
        width = max(choice["input_ids"].shape[1] for choice in choices)

        def widened(array):
            return np.pad(array, [(0, 0), (0, width - array.shape[1])])

        return {name: np.stack([widened(x[name]) for x in choices], 1) for name in choices[0]}

    def show_targets(self, targets):
        return "abc"[int(targets)]


def make_quiz(n_rows=24):
    "The right ending is the one that says yes."
    rng = np.random.default_rng(0)
    answers = rng.choice(list("abc"), n_rows)
    questions = [" ".join(rng.choice(WORDS[:8], rng.integers(1, 9))) for _ in answers]
    endings = {x: np.where(answers == x, "yes", "the dog") for x in "abc"}
    return pd.DataFrame({"question": questions, **endings, "answer": answers})


QUIZ = make_quiz()


def make_learner(**options):
    options = {"valid": QUIZ, "max_tokens": 150, "seed": 0, "device": "cpu"} | options
    dls = TransformerDataLoaders.from_task(
        MultipleChoice(), QUIZ, make_tokenizer("bert"), **options
    )
    return quiet_learner(dls, make_model("bert", "MultipleChoice", initializer_range=0.1))


def test_batches_keep_to_the_budget_and_are_shown(capsys):
    dls = make_learner().dls
    shapes = [inputs["input_ids"].shape for inputs, _ in dls.train]
    assert sum(rows for rows, _, _ in shapes) == 24 and len(shapes) > 3
    assert all(n_choices == 3 and rows * 3 * width <= 150 for rows, n_choices, width in shapes)
    dls.show_batch(max_n=1)
    assert capsys.readouterr().out.count("[SEP] the dog [SEP]") == 2
    with pytest.raises(ValueError, match="more than max_len=8.*too_long="):
        make_learner(max_len=8)


def test_it_learns_predicts_and_is_stored(tmp_path):
    learn = make_learner(path=tmp_path)
    learn.fit(6, 1e-2)
    assert learn.report().loc["all", "accuracy"] == 1
    item = ("a cat", "the dog", "yes", "the dog")
    assert learn.predict(item)[0] == "b"
    assert learn.predict_df(QUIZ).prediction.tolist() == QUIZ.answer.tolist()
    learn.export()
    learn.save_pretrained(tmp_path / "saved")
    for loaded in (load_learner(tmp_path / "export.pkl"), load_pretrained(tmp_path / "saved")):
        torch.testing.assert_close(loaded.predict(item)[2], learn.predict(item)[2])


def trained(*callbacks):
    learn = make_learner()
    set_seed(0)
    learn.fit(2, 1e-2, cbs=list(callbacks))
    return learn.model.state_dict()


class Interrupt(Callback):
    def after_pred(self):
        if self.training and self.train_iter == 3:
            raise KeyboardInterrupt


def test_it_resumes(tmp_path, capsys):
    with pytest.raises(KeyboardInterrupt):
        trained(Checkpoint(tmp_path, every=2), Interrupt())
    resumed = trained(Checkpoint(tmp_path, every=2))
    assert "after 2 steps" in capsys.readouterr().out
    torch.testing.assert_close(resumed, trained(), rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")
def test_two_ranks_agree_with_one(tmp_path):
    def work():
        learn = make_learner()
        with learn.distrib_ctx():
            learn.fit(1, 1e-2)
            return list(learn.validate()), learn.get_preds()[0], learn.model.state_dict()

    first, second = in_two_ranks(work, tmp_path)
    torch.testing.assert_close(first, second)
    alone = make_learner()
    alone.model.load_state_dict(first[2])
    torch.testing.assert_close(first[:2], (list(alone.validate()), alone.get_preds()[0]))
