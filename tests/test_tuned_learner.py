"""A learner with adapters, in bfloat16, and with its loss in pieces."""

import os
import re
import signal
import sys

import peft
import pytest
import torch
import transformers as tf
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation
from fastai.learner import load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import SGD
from fastai.torch_core import set_seed
from processes import run_python
from test_transformer_learner import LOOPBACK, Kill, forked
from transformer_cases import TASKS, make_dls, make_learner, make_model, make_table

from nlpdl import Checkpoint, load_pretrained, transformer_learner
from nlpdl.pretrained.tuning import precision

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")


def pretend_hardware(monkeypatch, has_bfloat16):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: has_bfloat16)


def products_of(learn):
    "Collects whether the model was training, with the type of its first linear layer's output."
    layer, seen = next(x for x in learn.model.modules() if type(x) is torch.nn.Linear), set()
    layer.register_forward_hook(lambda _, x, y: seen.add((learn.model.training, y.dtype)))
    return seen


def weights(learn):
    return {name: x.detach().clone() for name, x in learn.model.named_parameters()}


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize(
    ("wanted", "has_bfloat16", "method", "expected"),
    [
        ("auto", True, None, torch.bfloat16),
        ("auto", False, None, torch.float32),
        ("float32", True, None, torch.float32),
        ("bfloat16", False, None, torch.bfloat16),
        ("float32", False, "to_bf16", torch.bfloat16),
        ("auto", True, "to_fp16", torch.float32),
        ("auto", True, "to_fp32", torch.float32),
    ],
)
def test_only_training_is_in_the_chosen_precision(
    wanted, has_bfloat16, method, expected, monkeypatch
):
    pretend_hardware(monkeypatch, has_bfloat16)
    learn = make_learner("chats", precision=wanted)
    learn = getattr(learn, method)() if method else learn
    seen = products_of(learn)
    learn.fit(1)
    learn.get_preds()
    assert seen == {(True, expected), (False, torch.float32)}
    moments = [x for state in learn.opt.opt.state.values() for x in state.values()]
    assert {x.dtype for x in [*learn.model.parameters(), *moments]} == {torch.float32}


def test_a_mixture_of_experts_stays_in_float32(monkeypatch):
    pretend_hardware(monkeypatch, True)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = tf.MixtralConfig(vocab_size=400, num_attention_heads=8, **sizes)
    learn = make_learner("chats", model=tf.MixtralForCausalLM(config), precision="auto")
    assert learn.precision.training_dtype() is None


MANY_SHAPES = """
import os, sys, torch
from nlpdl.pretrained.tuning.precision import Precision

os.environ["ONEDNN_VERBOSE"] = "profile_create"
for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
    os.environ.pop(name, None)
    if sys.argv[1]:
        os.environ[name] = sys.argv[1]
Precision()
for size in [*range(2, 300), 250, 2]:
    torch.nn.functional.gelu(torch.ones(size))
"""


@pytest.mark.parametrize(("own_capacity", "oldest"), [("", "miss"), ("1024", "hit")])
def test_cpu_kernels_of_old_shapes_are_freed_unless_the_user_keeps_them(own_capacity, oldest):
    lookups = re.findall(r"create:cache_(hit|miss)", run_python(MANY_SHAPES, own_capacity))
    if not lookups:
        pytest.skip("this build of torch doesn't use oneDNN")
    assert lookups[-2:] == ["hit", oldest]


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match="precision must be"):
        make_learner("classes", precision="fp16")


def train(task, lora, *callbacks):
    learn = make_learner(task, precision="auto", lora=lora)
    set_seed(0)
    learn.fit_one_cycle(2, 1e-2, cbs=callbacks)
    return learn


@needs_fork
@pytest.mark.parametrize("began_in_16_bits", [True, False])
@pytest.mark.parametrize(("task", "lora"), [("classes", None), ("causal", None), ("chats", 2)])
def test_a_killed_run_resumes_bit_for_bit_on_other_hardware(
    task, lora, began_in_16_bits, tmp_path, monkeypatch
):
    pretend_hardware(monkeypatch, began_in_16_bits)
    killed = task, lora, Checkpoint(tmp_path, every=2), Kill(3)
    assert forked(train, killed) == [-signal.SIGKILL]
    expected = weights(train(task, lora))
    pretend_hardware(monkeypatch, not began_in_16_bits)
    resumed = train(task, lora, Checkpoint(tmp_path, every=2))
    torch.testing.assert_close(weights(resumed), expected, rtol=0, atol=0)


@needs_fork
def test_a_checkpoint_of_a_release_resumes_in_float32(tmp_path, monkeypatch):
    pretend_hardware(monkeypatch, True)
    forked(train, ("classes", None, Checkpoint(tmp_path, every=2), Kill(3)))
    content = torch.load(file := tmp_path / "checkpoint.pth")
    del content["shared"]["callbacks"]["Precision 1"], content["model"], content["frozen"]
    torch.save(content | {"version": 1}, file)
    assert train("classes", None, Checkpoint(tmp_path)).precision.training_dtype() is None


def gradient_step(task, lora, bs):
    "One step of SGD on 12 rows without dropout, which accumulates its batches."
    dls = make_dls(task, bs=bs, device="cpu")
    model = make_model(TASKS[task][4], TASKS[task][2], num_labels=TASKS[task][3])
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 1e-12
    options = {"opt_func": SGD, "cbs": GradientAccumulation(12 if bs == 12 else 6)}
    return transformer_learner(dls, model, lora=lora, precision="float32", **options)


STEPS = [("causal", None), ("chats", 2), ("classes", 2)]


def step_as_rank(rank, folder):
    import fastai.distributed  # noqa: F401 (it adds `distrib_ctx`)

    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE="2", HF_HOME=str(folder))
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    for task, lora in STEPS:
        learn = gradient_step(task, lora, bs=3)
        with learn.distrib_ctx(), learn.no_bar():
            learn.fit(2, 0.1)
        torch.save((weights(learn), list(learn.final_record[1:])), folder / f"{task}{rank}.pth")


@needs_fork
def test_two_ranks_equal_one(tmp_path):
    assert forked(step_as_rank, (0, tmp_path), (1, tmp_path)) == [0, 0]
    for task, lora in STEPS:
        learn = gradient_step(task, lora, bs=12)
        with learn.no_bar():
            learn.fit(2, 0.1)
        expected = weights(learn), list(learn.final_record[1:])
        for rank in (0, 1):
            found = torch.load(tmp_path / f"{task}{rank}.pth")
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def batches_of(learn):
    "Collects for each batch whether it trained, and its logits, without a callback that could."
    seen = []
    learn.model.register_forward_hook(lambda x, _, y: seen.append((x.training, y.logits.detach())))
    return seen


def with_logits(seen):
    return {training for training, logits in seen if logits.numel()}


@pytest.mark.parametrize("task", ["causal", "masked", "seq2seq", "chats"])
def test_the_default_loss_and_metric_need_no_logits(task):
    def fit(*callbacks):
        learn = make_learner(task)
        learn.opt_func, seen = SGD, batches_of(learn)
        set_seed(0)
        learn.fit(1, 0.01, cbs=callbacks)
        assert with_logits(seen) == ({True, False} if callbacks else set())
        return weights(learn), list(learn.final_record), seen

    copying = Callback(after_pred=lambda self: setattr(self.learn, "pred", self.pred.clone()))
    in_pieces, watched, plain = fit(), fit(Kill(-1)), fit(copying)
    torch.testing.assert_close(in_pieces[:2], plain[:2], atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(watched, plain, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(watched[0], in_pieces[0], atol=0, rtol=0)


def test_other_losses_and_metrics_get_logits():
    smoothed = CrossEntropyLossFlat(label_smoothing=0.1)
    for change, expected in (
        (lambda learn: None, {False}),
        (lambda learn: setattr(learn.recorder, "train_metrics", True), {True, False}),
        (lambda learn: setattr(learn, "loss_func", smoothed), {True, False}),
    ):
        change(learn := make_learner("causal", metrics=[accuracy]))
        seen = batches_of(learn)
        learn.fit(1)
        assert with_logits(seen) == expected


@pytest.mark.parametrize(
    "change",
    [lambda self: setattr(self.learn, "pred", 0 * self.pred), lambda self: self.pred.zero_()],
)
def test_a_callback_may_change_the_logits(change):
    learn = make_learner("causal")
    learn.fit(1, cbs=Callback(after_pred=change))
    assert learn.recorder.losses[0].exp().round() == len(learn.task.tokenizer.own)


def test_a_callback_may_take_gradients_of_the_loss_itself():
    def compare(self):
        weight = self.model.transformer.get_output_embeddings().weight
        one, other = (torch.autograd.grad(2 * self.loss, weight, retain_graph=True) for _ in "ab")
        found.append(one[0].any() and one[0].equal(other[0]))

    found = []
    make_learner("causal").fit(1, cbs=Callback(before_backward=compare))
    assert found and all(found)


@pytest.mark.filterwarnings("ignore:.*CUDA")
@pytest.mark.parametrize("shapes", [None, [(7, 64)]])
def test_the_loss_in_pieces_works_beside_fastais_precision_and_filler_rows(shapes):
    learn = make_learner("causal", **{"shapes": shapes, "bs": None} if shapes else {}).to_bf16()
    seen = batches_of(learn)
    learn.fit(1)
    assert not with_logits(seen) and learn.final_record[2] > 1


@pytest.mark.parametrize("task", ["classes", "stars", "tags", "seq2seq", "masked", "chats"])
def test_adapters_train_alone_and_open_again(task, tmp_path):
    _, _, head, _, family = TASKS[task]
    make_model(family, head, num_labels=5).save_pretrained(tmp_path / "base")
    learn = make_learner(task, model=tmp_path / "base", lora=2, precision="bfloat16")
    before = weights(learn)
    learn.fine_tune(1, 1e-2)
    learn.freeze()
    learn.unfreeze()
    learn.fit(1, 1e-2)
    moved = [name for name, x in weights(learn).items() if not x.equal(before[name])]
    assert any("lora_" in name for name in moved)
    assert any("modules_to_save" in name for name in moved) == (task not in ("seq2seq", "chats"))
    assert all("lora_" in name or "modules_to_save" in name for name in moved)

    learn.export(tmp_path / "export.pkl")
    reopened = [load_learner(tmp_path / "export.pkl")]
    for merge in (True, False):
        learn.save_pretrained(folder := tmp_path / str(merge), merge=merge)
        assert (folder / "adapter_config.json").exists() != merge
        reopened.append(load_pretrained(folder))
    inputs = learn.dls.valid.one_batch()[0]
    for other in reopened:
        found, expected = other.model.cpu().eval()(inputs), learn.model.eval()(inputs)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)


def test_a_classifier_that_peft_saved_trains_on(tmp_path):
    make_model("bert", "").save_pretrained(tmp_path / "base")
    base = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "saved")
    expected = make_learner("classes", model=model).validate()
    assert make_learner("classes", model=tmp_path / "saved").validate() == expected
    two_classes = make_table().query("label != 'good'")
    make_learner("classes", model=tmp_path / "saved", data=two_classes).fit(1)


@pytest.mark.parametrize("task", ["classes", "chats"])
def test_the_base_of_adapters_stays_in_16_bits(task):
    _, _, head, n_outputs, family = TASKS[task]
    model = make_model(family, head, num_labels=n_outputs).bfloat16()
    learn = make_learner(task, model=model, lora=2)
    learn.fit(1)
    kinds = {(x.requires_grad, x.dtype) for x in learn.model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


@pytest.mark.parametrize("merge", [True, False])
def test_a_model_and_adapters_never_share_a_folder(merge, tmp_path):
    learn = make_learner("causal", lora=2)
    learn.save_pretrained(tmp_path, merge)
    (tmp_path / "README.md").write_text("my notes")
    learn.save_pretrained(tmp_path, merge)
    names = sorted(os.listdir(tmp_path))
    with pytest.raises(FileExistsError, match="another folder"):
        learn.save_pretrained(tmp_path, not merge)
    assert sorted(os.listdir(tmp_path)) == names
    assert (tmp_path / "README.md").read_text() == "my notes"
