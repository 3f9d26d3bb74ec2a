"""Every kind of learner on a GPU, beside the same learner on the CPU."""

import os

import numpy as np
import peft
import pytest
import torch
import training_cases
import transformer_cases
import transformers as tf
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.interpret import Interpretation
from fastai.learner import load_learner
from fastai.text.all import (
    AWD_LSTM,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    set_seed,
    text_classifier_learner,
)
from transformer_cases import TASKS, make_model, make_table

import nlpdl
from nlpdl.dialog.synthetic import synthetic_dialogs

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # For the same sums in every run
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("ignore:load_learner"),
]
GPU = "cuda"
TINY = {"emb_sz": 16, "n_hid": 16, "n_layers": 2}
WITH_TEXTS = ["language_model", "bidirectional", "classifier", "dialog", *TASKS]
KINDS = [*WITH_TEXTS, "shapes", "translation", "packed"]


def lstm_learner(kind, **keywords):
    table = make_table(60)
    table["label"] = table.text.str.contains("cat")
    keywords |= {"bs": 4, "seq_len": 8}
    if kind == "classifier":
        dls = nlpdl.TextDataLoaders.from_df(table, text_col="text", label_col="label", **keywords)
        config = awd_lstm_clas_config | TINY
        return text_classifier_learner(dls, AWD_LSTM, 8, config, pretrained=False)
    if kind == "bidirectional":
        keywords["lm_type"] = nlpdl.LanguageModelType.BiLM
    dls = nlpdl.TextDataLoaders.from_df(table, text_col="text", is_lm=True, **keywords)
    learner = nlpdl.bilm_learner if kind == "bidirectional" else language_model_learner
    return learner(dls, AWD_LSTM, awd_lstm_lm_config | TINY, pretrained=False)


def make_learner(kind, device=GPU, precision="fp32", **keywords):
    set_seed(0)
    if kind in TASKS:
        learn = transformer_cases.make_learner(kind, device=device, **keywords)
    elif kind == "dialog":
        dialogs = synthetic_dialogs(24), synthetic_dialogs(8, 1)
        dls = nlpdl.DialogDataLoaders.from_files(*dialogs, bs=8, device=device, seed=0, **keywords)
        learn = nlpdl.dialog_learner(dls, n_networks=2)
    elif kind in WITH_TEXTS:
        learn = lstm_learner(kind, device=device, seed=0, **keywords)
    else:
        learn = training_cases.make_learner(kind, seed=0, **keywords)
        learn.dls.to(device)
    return getattr(learn, f"to_{precision}")()


def prediction(learn, kind):
    if kind == "dialog":
        return learn.track(synthetic_dialogs(2, 2)), learn.conversation().step("thai food")
    if kind in ("language_model", "bidirectional"):
        return nlpdl.generate(learn, "the cat", 3, min_p=1.0)
    if kind in ("seq2seq", "causal", "chats"):
        return learn.predict("a cat", max_new_tokens=3)
    result = learn.predict(("a cat", "sat") if kind == "pairs" else "a [MASK] in Paris")
    if kind == "tags":
        return [entity["word"] for entity in result]
    return result if kind == "masked" else pytest.approx(result[2].tolist(), abs=5e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_results_are_those_of_the_cpu(kind):
    on_cpu, on_gpu = make_learner(kind, "cpu"), make_learner(kind)
    assert list(on_gpu.validate()) == pytest.approx(list(on_cpu.validate()), rel=2e-3)
    assert {weight.device.type for weight in on_gpu.parameters()} == {GPU}
    torch.testing.assert_close(on_gpu.get_preds(), on_cpu.get_preds(), atol=2e-3, rtol=0)
    with_workers = make_learner(kind, num_workers=2)
    assert list(with_workers.validate()) == pytest.approx(list(on_cpu.validate()), rel=2e-3)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("kind", KINDS)
def test_training_lowers_the_loss(kind, precision):
    learn = make_learner(kind, precision=precision)
    before = learn.validate(0)[0]
    learn.fit(5, 1e-2, cbs=nlpdl.Throughput())
    assert np.isfinite(learn.recorder.values).all() and 0 < learn.final_record[-1] < 1
    assert learn.validate(0)[0] < before


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", WITH_TEXTS)
def test_show_and_export_to_either_device(kind, precision, tmp_path, capsys):
    learn = make_learner(kind, precision=precision, path=tmp_path)
    learn.fit(1, 1e-2, cbs=GradientAccumulation(8))
    learn.dls.show_batch(max_n=2)
    learn.show_results(max_n=2)
    assert "predicted" in capsys.readouterr().out
    if kind in (*TASKS, "classifier"):
        assert Interpretation.from_learner(learn).losses.isfinite().all()
    prediction(learn, kind)
    learn.export()
    expected = prediction(learn.to_fp32(), kind)
    for cpu in (True, False):
        found = prediction(load_learner(tmp_path / "export.pkl", cpu=cpu).to_fp32(), kind)
        assert getattr(found, "expected", found) == expected


class Interrupt(Callback):
    def after_backward(self):
        if self.training and self.train_iter == 5:
            raise KeyboardInterrupt


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("kind", ["language_model", "classifier", "dialog", "masked", "chats"])
def test_a_resumed_run_has_the_same_weights(kind, precision, deterministic, tmp_path, capsys):
    def train(*callbacks):
        learn = make_learner(kind, precision=precision)
        learn.fit_one_cycle(4, 1e-2, cbs=callbacks)
        return learn.model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        train(nlpdl.Checkpoint(tmp_path, every=2), Interrupt())
    resumed = train(nlpdl.Checkpoint(tmp_path, every=2))
    assert "after 4 steps" in capsys.readouterr().out
    torch.testing.assert_close(resumed, train(), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["classes", "chats"])
def test_the_default_precision_trains_with_the_librarys_own_attention(kind):
    learn, seen = transformer_cases.make_learner(kind, device=GPU, precision="auto"), set()
    model = learn.model.transformer
    layer = next(x for x in model.modules() if isinstance(x, torch.nn.Linear))
    layer.register_forward_hook(
        lambda _, x, y: seen.add((model.training, y.dtype, model.config._attn_implementation))
    )
    learn.fit(1)
    is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = torch.bfloat16 if is_native else torch.float32
    assert seen == {(True, dtype, "sdpa"), (False, torch.float32, "sdpa")}


def test_bleu_is_that_of_the_cpu():
    learn = make_learner("seq2seq", metrics=[nlpdl.Bleu(max_new_tokens=8)])
    learn.fit(8, 2e-2)
    on_cpu = make_learner("seq2seq", "cpu", metrics=[nlpdl.Bleu(max_new_tokens=8)])
    on_cpu.model.load_state_dict(learn.model.state_dict())
    assert list(learn.validate()) == pytest.approx(list(on_cpu.validate()), rel=2e-3)


def test_adapters_train_and_are_saved_for_a_pipeline(tmp_path):
    base = make_model("llama", "SequenceClassification", num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    learn = make_learner("classes", family="llama", model=model, precision="bf16", path=tmp_path)
    assert learn.lr_find(num_it=30, show_plot=False).valley > 0
    learn.fine_tune(1, 1e-2)
    learn.save_pretrained(tmp_path)
    (piped,) = tf.pipeline("text-classification", str(tmp_path))("a cat")
    name, _, probabilities = learn.to_fp32().predict("a cat")
    assert piped == {"label": name, "score": pytest.approx(probabilities.max().item(), abs=1e-3)}
