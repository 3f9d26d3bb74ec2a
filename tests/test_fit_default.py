"""`fit_default`: its start, its choices, and what is saved afterwards."""

from contextlib import suppress
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from fastai.callback.core import Callback, CancelFitException
from fastai.learner import load_learner
from fastai.torch_core import set_seed
from sklearn.metrics import f1_score
from transformer_cases import (
    TASKS,
    in_two_ranks,
    make_dls,
    make_learner,
    make_model,
    make_table,
    make_tokenizer,
    quiet_learner,
)

from nlpdl import Checkpoint, load_pretrained
from nlpdl.pretrained.class_names import output_layer
from nlpdl.pretrained.fitting import pooling
from nlpdl.pretrained.fitting.fit import KeepBest
from nlpdl.pretrained.fitting.linear import LinearProblem, fit_linear


def make_pets(counts=(12, 12, 12), seed=0):
    "Texts that a word gives away, among others that mean nothing."
    rng, names = np.random.default_rng(seed), np.repeat(["cat", "dog", "ran"], counts)
    texts = [" ".join([*rng.choice(["the", "a", "on"], rng.integers(1, 5)), x, x]) for x in names]
    table = pd.DataFrame({"text": texts, "other": "sat in", "label": names})
    return table.assign(
        topics=[[x] * (x != "ran") + ["pet"] * (x == "dog") for x in names],
        stars=1000.5 + 100 * (names == "cat"),
    )


PETS, NEW_PETS = make_pets(), make_pets(seed=1)


def classifier(task="classes", family="bert", data=PETS, **keywords):
    "Its weights are small, so that each state is mostly its token's embedding."
    style = family if family in ("gpt2", "llama") else "bert"
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 32, "hidden_dim": 32, "embedding_size": 16}
    sizes |= {"vocab_size": len(make_tokenizer(style)), "num_labels": TASKS[task][3]}
    config = tf.AutoConfig.for_model(family, pad_token_id=0, **sizes)
    set_seed(0)
    model = tf.AutoModelForSequenceClassification.from_config(config)
    tok = make_tokenizer(style, model_input_names=["input_ids", "attention_mask"])
    return make_learner(task, model=model, data=data, **{"tok": tok, "valid": NEW_PETS} | keywords)


def logits(learn):
    return learn.get_preds(act=lambda x: x)[0]


class Wreck(Callback):
    "Ruins the weights in the given epochs."

    def __init__(self, *epochs):
        self.epochs = epochs

    def after_train(self):
        if self.epoch in self.epochs:
            for weight in self.learn.model.groups[-1]:
                weight.data.normal_()


@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_and_says_what_it_chose(task, capsys):
    learn = make_learner(task)
    learn.metrics = []
    before = learn.validate()[0]
    learn.fit_default(2)
    assert learn.validate()[0] < before and not learn.metrics
    assert "which had the best validation" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "family", "keywords"),
    [
        ("classes", "bert", {"max_len": 4, "too_long": "split"}),
        ("classes", "bert", {"lora": 2}),
        ("classes", "gpt2", {}),
        ("classes", "llama", {"max_len": 4, "too_long": "split"}),
        (
            "classes",
            "distilbert",
            {"data": PETS[:24], "valid": NEW_PETS[:24], "classes": ["dog", "ran", "cat"]},
        ),
        ("pairs", "bert", {}),
        ("topics", "bert", {}),
        ("stars", "bert", {}),
    ],
)
def test_the_start_is_the_linear_model_and_survives_a_bad_fit(task, family, keywords, capsys):
    learn = classifier(task, family, **keywords)
    learn.fit_default(1, cbs=Wreck(0))
    assert "Kept the weights from before training" in capsys.readouterr().out
    report = learn.report()
    assert (report.r2.item() if task == "stars" else report.f1["micro avg"]) > 0.9


@pytest.mark.parametrize("family", pooling._PARTS)
def test_transformers_gives_the_same_answers_from_the_mean(family, tmp_path):
    learn = classifier(family=family)
    model, tok = learn.model.transformer.eval(), learn.task.tokenizer.own
    batch = tok(NEW_PETS.text.tolist(), padding=True, return_tensors="pt")
    sums = (model.base_model(**batch)[0] * batch["attention_mask"][..., None]).sum(1)
    learn.task.start_fit(learn)
    assert torch.cosine_similarity(model.base_model(**batch)[0][:, 0], sums).min() > 0.99

    learn.fit_default(1)
    learn.save_pretrained(tmp_path)
    expected = learn.predict_df(NEW_PETS)
    found = pd.DataFrame(tf.pipeline("text-classification", tmp_path)(NEW_PETS.text.tolist()))
    assert found.label.tolist() == expected.prediction.tolist()
    assert found.score.tolist() == pytest.approx(expected.score.tolist(), abs=1e-5)


def test_a_fitted_model_loads_exports_and_serves_another_task(tmp_path):
    learn, fresh = classifier(path=tmp_path), classifier(path=tmp_path)
    before = logits(learn.save("before") and learn)
    learn.fit_default(1)
    learn.save("after")
    learn.export()
    learn.save_pretrained(tmp_path / "saved")
    expected = learn.predict("the cat")[2]
    for other in (fresh.load("after"), load_learner(tmp_path / "export.pkl")):
        torch.testing.assert_close(other.predict("the cat")[2], expected)
    torch.testing.assert_close(logits(learn.load("before", with_opt=False)), before)
    tagger = quiet_learner(make_dls("tags"), tmp_path / "saved").model.transformer
    assert len(tagger.bert.encoder.layer) == tagger.config.num_hidden_layers == 2


def test_the_best_epoch_is_kept(capsys):
    learn = make_learner("causal")
    learn.fit_default(3, cbs=Wreck(2))
    losses = [row[1] for row in learn.recorder.values]
    assert "Kept the weights after 2 of 3 epochs" in capsys.readouterr().out
    assert learn.validate()[0] == pytest.approx(losses[1]) and losses[1] < losses[2]


def test_a_trained_head_is_kept_unless_the_linear_model_is_better(monkeypatch):
    learn = classifier()
    with monkeypatch.context() as patched:  # A head that was trained on the first token
        patched.setattr(pooling, "_PARTS", {})
        learn.task.start_fit(learn)
    trained = learn.model.transformer
    other_order = {
        "classes": ["ran", "cat", "dog"],
        "valid": NEW_PETS,
        "tok": learn.task.tokenizer.own,
    }

    few = make_learner("classes", model=deepcopy(trained), data=PETS[::12], **other_order)
    before = logits(few)
    assert "starts as it is" in few.task.start_fit(few)[0]
    torch.testing.assert_close(logits(few), before)

    trained.classifier.weight.data *= 0.2
    trained.classifier.bias.data *= 0.2
    unsure = make_learner("classes", model=trained, data=PETS, **other_order)
    before = unsure.validate()[0]
    assert "linear model of the states" in unsure.task.start_fit(unsure)[0]
    assert unsure.validate()[0] < before / 2 and trained.config.num_hidden_layers == 2


def test_a_model_of_the_users_own_class_is_only_fine_tuned(capsys):
    class Own(tf.BertForSequenceClassification):
        pass

    model = Own(make_model("bert", "SequenceClassification", num_labels=3).config)
    make_learner("classes", model=model).fit_default(1)
    assert "starts as it is" in capsys.readouterr().out and model.config.num_hidden_layers == 2


@pytest.mark.parametrize("n_rows", [1, 2, 36])
@pytest.mark.parametrize("task", ["classes", "topics", "stars"])
def test_it_needs_no_validation_rows(task, n_rows, capsys):
    classes = {"classes": ["cat", "dog", "ran"], "topics": ["cat", "dog", "pet"]}.get(task)
    learn = classifier(task, data=PETS[:: 36 // n_rows], valid=0, classes=classes)
    learn.fit_default(1)
    assert "no validation rows" in capsys.readouterr().out
    assert all(weight.isfinite().all() for weight in learn.model.parameters())


def test_thresholds_are_chosen_on_validation_and_saved(tmp_path, capsys):
    # Only every third text about a cat has its label in training, and all do in validation.
    topics = [x if row % 3 == 0 or row >= 12 else [] for row, x in enumerate(PETS.topics)]
    learn = classifier("topics", data=PETS.assign(topics=topics))
    learn.fit_default(1)
    probabilities, true = learn.get_preds()
    assert "thresholds are {'cat': 0." in capsys.readouterr().out
    assert learn.report().f1["cat"] > f1_score(true[:, 0], probabilities[:, 0] > 0.5) + 0.3
    learn.save_pretrained(tmp_path)
    answers = [
        x.predict_df(NEW_PETS).prediction.tolist() for x in (learn, load_pretrained(tmp_path))
    ]
    assert answers[0] == answers[1]


def test_rare_classes_count_unless_validation_shows_false_alarms():
    # "a dog" is half of the class "dog", with 15 rows, and all of the class "ran", with 3.
    table = make_pets((30, 30, 3))
    table.loc[30:, "text"] = ["the dog dog"] * 15 + ["a dog"] * 18
    learn = classifier(data=table, valid=table[:60])
    assert "all weigh the same" in learn.task.start_fit(learn)[0]
    assert learn.predict("a dog")[2].tolist() == pytest.approx([0, 1 / 3, 2 / 3], abs=0.02)

    # Training sees the probabilities of the uneven data, and so doesn't undo the balance.
    (balance,) = learn.task.recipe(learn).cbs
    learn.add_cb(balance).pred = learn.predict("a dog")[2].log()
    balance.after_pred()
    assert learn.pred.softmax(0).tolist() == pytest.approx([0, 15 / 18, 3 / 18], abs=0.02)

    with_own_loss = classifier(data=table, valid=table[:60])
    with_own_loss.task.start_fit(with_own_loss)
    with_own_loss.loss_func = torch.nn.CrossEntropyLoss()  # It has no activation.
    (sentence,) = learn.task.finish_fit(learn)
    assert "shares count with a weight" in sentence and learn.predict("a dog")[0] == "dog"
    assert with_own_loss.task.finish_fit(with_own_loss) == [sentence]


@pytest.mark.parametrize("keywords", [{}, {"lora": 2}, {"classes": ["O", "B-city"]}])
def test_a_new_tagger_starts_from_the_shares_and_a_trained_one_as_it_is(keywords):
    learn, tags = make_learner("tags", **keywords), make_table().tags.explode()
    head = output_layer(learn.model.transformer)
    head.weight.data.zero_()
    assert learn.task.start_fit(learn)
    shares = tags.value_counts(normalize=True)[list(learn.dls.vocab)].tolist()
    assert learn.get_preds()[0][0, 1].tolist() == pytest.approx(shares, abs=1e-5)
    head.bias.data += 1
    trained = head.bias.clone()
    assert not learn.task.start_fit(learn) and head.bias.equal(trained)


class FirstStep(Callback):
    "Notes how far the first step moves each weight, at most."

    order = 99

    def before_fit(self):
        self.start = deepcopy(dict(self.learn.model.named_parameters()))

    def after_step(self):
        weights = self.learn.model.named_parameters()
        self.moves = {name: (x - self.start[name]).abs().max().item() for name, x in weights}
        raise CancelFitException


def test_a_taggers_head_alone_has_a_rate_that_suits_the_size_of_its_states():
    rates = []
    for scale in (1, 10):
        learn = make_learner("tags", "gpt2", valid=0)
        learn.wd = 0
        learn.model.transformer.transformer.ln_f.weight.data *= scale
        recipe = learn.task.recipe(learn)
        learn.fit_default(cbs=(step := FirstStep()))
        # Adam's first step is as long as its rate, which starts at a 25th of the peak.
        own = {"classifier.weight": recipe.head_lr, "transformer.ln_f.weight": recipe.lr}
        for name, rate in own.items():
            assert step.moves[f"transformer.{name}"] == pytest.approx(rate / 25, rel=0.02)
        rates.append(recipe.head_lr)
    assert rates[0] == pytest.approx(10 * rates[1])


def test_two_ranks_train_the_same_tagger(tmp_path):
    def work():
        learn = make_learner("tags")
        with learn.distrib_ctx():
            learn.fit_default(2)
        return learn.model.state_dict()

    torch.testing.assert_close(*in_two_ranks(work, tmp_path), rtol=0, atol=0)


def test_the_linear_model_ranks_well_and_is_as_sure_as_it_should_be():
    rng = np.random.default_rng(0)
    ids, centres = np.arange(4000) % 4, rng.normal(size=(4, 30)) * 0.35
    states = centres[ids] + rng.normal(size=(4000, 30))
    problem = LinearProblem("class", 4)
    ideal = problem.loss(states @ centres.T - (centres**2).sum(1) / 2, ids)
    states = states * np.r_[100, np.ones(29)] + 50
    layer, estimate = fit_linear(problem, states[:400], ids[:400])
    loss = problem.loss(states[400:] @ layer[:, :-1].T + layer[:, -1], ids[400:])
    assert loss < ideal + 0.1 and estimate == pytest.approx(loss, abs=0.1)


class PowerCut(Callback):
    def before_batch(self):
        if self.training and self.train_iter == 19:
            raise KeyboardInterrupt


@pytest.mark.parametrize("task", ["topics", "causal"])
def test_a_resumed_fit_remembers_its_best_epoch(task, tmp_path, capsys):
    def script(*callbacks):
        set_seed(0)
        learn = classifier(task) if task == "topics" else make_learner(task, data=PETS)
        learn.fit_default(3, cbs=[Wreck(1, 2), *callbacks])
        return learn.model.state_dict(), capsys.readouterr().out.split("Kept")[1]

    with suppress(KeyboardInterrupt):
        script(Checkpoint(tmp_path, every=3), PowerCut())
    weights, choices = script()
    for _ in ("resumed", "finished"):
        found = script(Checkpoint(tmp_path, every=3))
        torch.testing.assert_close(found[0], weights, rtol=0, atol=0)
        assert found[1] == choices


def test_two_ranks_make_the_same_choices(tmp_path):
    def work():
        learn = classifier("topics", max_len=4, too_long="split")
        with learn.distrib_ctx():
            learn.fit_default(2)
        return learn.model.state_dict(), learn.loss_func.thresh, learn.report().f1["micro avg"]

    first, second = in_two_ranks(work, tmp_path)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first[2] > 0.9


def test_a_learner_without_data_says_so(tmp_path):
    classifier().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no data"):
        load_pretrained(tmp_path).fit_default()


def test_keep_best_refuses_a_metric_that_the_learner_lacks():
    with pytest.raises(ValueError, match=r"no metric 'acuracy'.*\['accuracy'\]"):
        make_learner("classes").fit(1, cbs=KeepBest("acuracy"))
