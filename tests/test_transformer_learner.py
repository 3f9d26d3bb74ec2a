"""What a fastai user expects of `transformer_learner`."""

import multiprocessing
import os
import signal
import sys
from copy import deepcopy

import numpy as np
import peft
import pytest
import sacrebleu
import torch
import transformers as tf
from fastai.callback.core import Callback
from fastai.callback.schedule import fine_tune  # noqa: F401 (it adds the schedules)
from fastai.callback.training import GradientAccumulation
from fastai.interpret import ClassificationInterpretation, Interpretation
from fastai.learner import load_learner
from fastai.metrics import accuracy
from fastai.torch_core import set_seed
from training_cases import LOOPBACK
from transformer_cases import TASKS, make_dls, make_learner, make_model, make_table, make_tokenizer

from nlpdl import Bleu, Checkpoint, Throughput
from nlpdl.pretrained.learner import transformer_learner

TABLE = make_table()
QUIET = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
pytestmark = pytest.mark.filterwarnings("ignore:load_learner", "ignore:.*CUDA is not available")


def weights(learn):
    return deepcopy(learn.model.transformer.state_dict())


def changed(learn, before):
    return {name for name, weight in weights(learn).items() if not weight.equal(before[name])}


@pytest.mark.parametrize("task", TASKS)
def test_fine_tune_show_interpret_and_export(task, tmp_path, capsys):
    learn = make_learner(task, path=tmp_path)
    before = learn.validate()[0]
    learn.fine_tune(2, 3e-2, cbs=Throughput())
    assert learn.validate()[0] < before
    learn.show_results(max_n=2)
    assert capsys.readouterr().out.split()[:3] == ["text", "target", "predicted"]
    interpretation = Interpretation.from_learner(learn)
    interpretation.plot_top_losses(7)
    worst = learn.dls.valid.new(get_idxs=lambda: [int(interpretation.losses.argmax())])
    text = learn.dls.decode_batch(worst.one_batch())[0][0]
    assert repr(text)[1:-1] in capsys.readouterr().out.splitlines()[1]

    item = ("a cat", "sat") if task == "pairs" else "a [MASK] in Paris"
    options = {"max_new_tokens": 3} if task in ("seq2seq", "causal", "chats") else {}
    learn.export()
    assert TABLE.text[0].encode() not in (tmp_path / "export.pkl").read_bytes()
    loaded = load_learner(tmp_path / "export.pkl")
    assert str(loaded.predict(item, **options)) == str(learn.predict(item, **options))


def test_predictions_of_labels():
    learn = make_learner("classes")
    probabilities = learn.get_preds(dl=learn.dls.test_dl(TABLE.text.tolist()))[0]
    assert torch.allclose(probabilities, learn.get_preds()[0], atol=1e-6)
    name, index, own = learn.predict(TABLE.text[3])
    assert name == ["bad", "good", "so-so"][index] and index == own.argmax()
    assert torch.allclose(own, probabilities[3], atol=1e-5)
    matrix = ClassificationInterpretation.from_learner(learn).confusion_matrix()
    assert matrix.trace() / 12 == pytest.approx(learn.validate()[1]) and matrix.sum() == 12
    names, flags, _ = make_learner("topics").predict("a cat")
    assert names == np.array(["art", "news", "sport"])[flags].tolist()
    value, _, raw = make_learner("stars").predict("a cat")
    assert value == raw.item()
    with pytest.raises(TypeError, match="writes no text"):
        learn.generate(["a cat"])


def test_a_tagger_finds_entities_with_their_offsets(tmp_path):
    model = make_model("bert", "TokenClassification", initializer_range=0.02, **QUIET)
    learn = make_learner("tags", model=model, data=make_table(60), metrics=[accuracy], bs=10)
    learn.fit(6, 1e-2)
    assert list(learn.validate()[1:]) == [1, 1]
    text = "the  cat in London,\nParis"
    found = learn.predict(text)
    spans = [(entity["entity_group"], entity["start"], entity["end"]) for entity in found]
    assert spans == [("city", 12, 18), ("city", 20, 25)] and found[0]["word"] == "London"
    assert learn.predict(["in", "Paris"])[0]["start"] == 3 and learn.predict("") == []
    learn.save_pretrained(tmp_path)
    piped = tf.pipeline("token-classification", str(tmp_path), aggregation_strategy="first")(text)
    assert [(entity["entity_group"], entity["start"], entity["end"]) for entity in piped] == spans


def test_span_f1_and_accuracy_count_words_over_the_whole_set():
    learn = make_learner("tags", metrics=[accuracy])
    _, targets, chosen = learn.get_preds(with_decoded=True)
    true, predicted = targets[targets >= 0] == 0, chosen[targets >= 0] == 0
    f1 = 2 * (true & predicted).sum() / (true.sum() + predicted.sum())
    assert 0 < f1 < 1
    assert np.allclose(list(learn.validate()[1:]), [f1, (true == predicted).float().mean()])


def test_bleu_is_sacrebleus():
    learn = make_learner("seq2seq", data=TABLE.assign(other="the cat sat on a dog " + TABLE.text))
    learn.fit(12, 2e-2)
    written = learn.generate(TABLE, max_new_tokens=12)
    expected = sacrebleu.corpus_bleu(written, [learn.dls.items.other.tolist()]).score
    learn.metrics = Bleu(max_new_tokens=12)
    assert learn.validate()[1] == pytest.approx(expected) and expected > 1
    several = learn.generate(TABLE[:3], max_new_tokens=3, num_beams=2, num_return_sequences=2)
    assert several[::2] == learn.generate(TABLE[:3], max_new_tokens=3, num_beams=2)


def test_a_chat_model_learns_to_answer_and_to_stop(tmp_path):
    pairs = [("cat", "yes"), ("a dog", "no film")]
    chats = [
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
    ]
    learn = make_learner("chats", data=chats)
    learn.fit(40, 2e-2)
    assert [learn.predict("cat"), learn.predict(chats[1][:1])] == ["yes", "no film"]
    learn.save_pretrained(tmp_path)
    (result,) = tf.pipeline("text-generation", str(tmp_path))(chats[1][:1], do_sample=False)
    assert result["generated_text"][-1]["content"] == "no film"


def test_masks_are_filled_in():
    learn, tok = make_learner("masked"), make_tokenizer("bert")
    fill = tf.pipeline("fill-mask", learn.model.transformer, tokenizer=tok)
    assert learn.predict("the [MASK] sat") == fill("the [MASK] sat")[0]["sequence"]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_a_folder_loads_by_name_here_and_in_a_pipeline(family, tmp_path):
    make_model(family, "").save_pretrained(tmp_path / "base")
    make_tokenizer(family).save_pretrained(tmp_path / "base")
    dls = make_dls("classes", tok=tmp_path / "base", device="cpu")
    assert dls.task.tokenizer.max_len == {"bert": 258, "gpt2": 256}[family]
    learn = transformer_learner(dls)
    learn.save_pretrained(tmp_path / "tuned")
    name, _, probabilities = learn.predict("a good film")
    (piped,) = tf.pipeline("text-classification", str(tmp_path / "tuned"))("a good film")
    assert piped == {"label": name, "score": pytest.approx(probabilities.max().item(), abs=1e-5)}

    backwards = make_dls("classes", family, classes=["so-so", "good", "bad"], device="cpu")
    reordered = transformer_learner(backwards, tmp_path / "tuned").predict("a good film")
    assert reordered[0] == name and torch.allclose(reordered[2], probabilities.flip(0), atol=1e-6)


def test_freezing_goes_by_layer_groups():
    learn = make_learner("classes")
    before = weights(learn)
    learn.freeze()
    learn.fit(1)
    assert {name.rsplit(".", 1)[0] for name in changed(learn, before)} == {
        *("bert.pooler.dense", "classifier")
    }
    learn.freeze_to(-2)
    learn.fit(1)
    assert {x.split(".")[3] for x in changed(learn, before) if ".layer." in x} == {"1"}
    learn.unfreeze()
    learn.fit(1)
    assert "bert.embeddings.word_embeddings.weight" in changed(learn, before)


@pytest.mark.parametrize("task", ["classes", "chats"])
def test_only_the_adapters_of_a_peft_model_train(task, tmp_path):
    head, kind = TASKS[task][2], {"classes": "SEQ_CLS", "chats": "CAUSAL_LM"}[task]
    base = make_model("llama", head, num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type=kind, r=2))
    learn = make_learner(task, "llama", model)
    before = weights(learn)
    learn.fine_tune(1, 1e-2)
    assert {"lora_" in x or "modules_to_save" in x for x in changed(learn, before)} == {True}
    learn.save_pretrained(tmp_path)
    merged = make_learner(task, "llama", tmp_path)
    assert merged.validate()[0] == pytest.approx(learn.validate()[0], abs=1e-4)
    options = {"max_new_tokens": 3} if task == "chats" else {}
    assert merged.predict("a cat", **options)[0] == learn.predict("a cat", **options)[0]


@pytest.mark.parametrize("task", ["classes", "masked"])
def test_a_model_may_recompute_its_layers(task):
    plain, recomputing = make_learner(task), make_learner(task)
    recomputing.model.transformer.gradient_checkpointing_enable()
    for learn in (plain, recomputing):
        learn.fit(1)
        assert all(weight.isfinite().all() for weight in learn.parameters())
    assert recomputing.validate()[0] == pytest.approx(plain.validate()[0], abs=0.02)


def test_lr_find_leaves_the_weights(tmp_path):
    learn = make_learner("chats", path=tmp_path)
    before = weights(learn)
    assert learn.lr_find(num_it=30, show_plot=False).valley > 0
    assert not changed(learn, before)


def test_accumulation_counts_rows():
    class Steps(Callback):
        count = 0

        def after_step(self):
            self.count += 1

    make_learner("causal", bs=3).fit(1, cbs=[GradientAccumulation(6), steps := Steps()])
    assert steps.count == 2


@pytest.mark.parametrize("task", ["classes", "topics", "tags", "seq2seq"])
def test_fixed_shapes_change_no_result(task):
    shapes = [(5, 24), (5, 64)]
    plain, fixed = make_learner(task), make_learner(task, shapes=shapes)
    assert {x["input_ids"].shape for x, _ in fixed.dls.train} <= set(shapes)
    assert list(fixed.validate()) == pytest.approx(list(plain.validate()), rel=1e-4)
    assert len(fixed.get_preds()[0]) == 12


@pytest.mark.parametrize("task", ["causal", "masked"])
def test_a_batch_without_targets_harms_nothing(task):
    learn = make_learner(task, data=[*TABLE.text[:5], *[""] * 5])
    expected = make_learner(task, data=TABLE.text[:5]).validate()
    assert list(learn.validate()) == pytest.approx(list(expected), rel=1e-5)
    learn.fit(1)
    assert all(weight.isfinite().all() for weight in learn.parameters())
    assert np.isfinite(learn.recorder.values).all()


def test_unsuitable_models_are_refused():
    refusals = [
        ("classes", "SequenceClassification", {"num_labels": 3, "vocab_size": 20}, "20 tokens"),
        ("classes", "SequenceClassification", {}, "2 outputs, but the data needs 3"),
        ("classes", "", {}, "needs a model from AutoModelForSequenceClassification"),
        ("causal", "CausalLM", {}, "pass mask=0.15"),
    ]
    for task, head, options, message in refusals:
        model = make_model("bert", head, **options)
        with pytest.raises((TypeError, ValueError), match=message):
            make_learner(task, "bert", model)
    short = make_model("bert", "MaskedLM", max_position_embeddings=9)
    with pytest.raises(ValueError, match="pass max_len=9"):
        make_learner("masked", model=short, max_len=20)
    with pytest.raises(ValueError, match="pass model="):
        transformer_learner(make_dls("classes"))


class Kill(Callback):
    def __init__(self, step):
        self.step = step

    def after_pred(self):
        if self.training and self.train_iter == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def train(task, *callbacks):
    learn = make_learner(task)
    set_seed(0)
    learn.fit_one_cycle(3, 1e-2, cbs=callbacks)
    return learn


def forked(work, *calls):
    "The exit codes of processes that run side by side. Forking spares them the imports."
    processes = [multiprocessing.get_context("fork").Process(target=work, args=x) for x in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join(200)
        process.kill()
    return [process.exitcode for process in processes]


needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")


@needs_fork
@pytest.mark.parametrize("task", ["masked", "chats"])
def test_a_killed_run_ends_with_the_same_weights(task, tmp_path, capsys):
    for step in (3, 5):
        assert forked(train, (task, Checkpoint(tmp_path, every=2), Kill(step))) == [-signal.SIGKILL]
    resumed = train(task, Checkpoint(tmp_path, every=2))
    assert "after 4 steps" in capsys.readouterr().out
    assert not changed(resumed, weights(train(task)))


def train_as_rank(rank, folder):
    import fastai.distributed  # noqa: F401 (it adds `distrib_ctx`)

    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE="2", HF_HOME=str(folder))
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    results = {}
    for task in ("tags", "masked"):
        learn = make_learner(task)
        with learn.distrib_ctx():
            learn.fine_tune(1, 1e-3)
            found = {"record": list(learn.validate()), "preds": learn.get_preds()[0]}
            found["predicted"] = learn.predict("a [MASK] in Paris")
        results[task] = found | {"model": learn.model.state_dict()}
    torch.save(results, folder / f"rank{rank}.pth")


@needs_fork
def test_two_processes_agree_with_one(tmp_path):
    assert forked(train_as_rank, (0, tmp_path), (1, tmp_path)) == [0, 0]
    ranks = [torch.load(tmp_path / f"rank{rank}.pth", weights_only=False) for rank in range(2)]
    for task, first in ranks[0].items():
        torch.testing.assert_close(first["model"], ranks[1][task]["model"], rtol=0, atol=0)
        alone = make_learner(task)
        alone.model.load_state_dict(first["model"])
        for found in (first, ranks[1][task]):
            assert found["record"] == pytest.approx(list(alone.validate()), rel=1e-4)
            assert torch.allclose(found["preds"], alone.get_preds()[0], atol=1e-5)
            assert len(found["predicted"]) == len(alone.predict("a [MASK] in Paris"))


@pytest.mark.parametrize(
    ("task", "options"), [("tags", {}), ("causal", {"max_new_tokens": 2}), ("masked", {})]
)
def test_with_input_puts_the_item_before_any_prediction(task, options):
    learn = make_learner(task)
    alone = learn.predict("a cat", **options)
    assert learn.predict("a cat", with_input=True, **options) == ("a cat", alone)
