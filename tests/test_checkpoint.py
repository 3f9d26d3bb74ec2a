import os
import shutil
import signal
from contextlib import suppress
from fractions import Fraction
from functools import partial
from pathlib import Path

import fastai.callback.hook  # noqa: F401 (it adds `summary`)
import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import OptimWrapper, ranger
from fastai.torch_core import set_seed
from processes import fresh_processes
from training_cases import as_lists, make_learner

from nlpdl import Checkpoint, LanguageModelLoader, WindowLR
from nlpdl.loaders.adapter.callback import NlpdlCallback
from nlpdl.training.checkpoint import read_checkpoint

FORMATS = Path(__file__).parent / "formats"


class Interrupt(Exception):
    pass


class StopAt(Callback):
    "Ends the run after so many training batches, counted over all fits."

    order, run_valid = 100, False

    def __init__(self, n_batches, kill=False):
        self.left, self.kill = n_batches, kill

    def after_batch(self):
        self.left -= 1
        if not self.left and self.kill:
            os.kill(os.getpid(), signal.SIGKILL)
        if not self.left:
            raise Interrupt("stopped")


def weights(learn):
    return {name: tensor.tolist() for name, tensor in learn.model.state_dict().items()}


def die_in_second_save():
    real_save, calls = torch.save, []

    def save(content, file):
        real_save(content, file)
        calls.append(file)
        if len(calls) == 2:
            file.truncate(file.tell() // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save


def training_script(kind, folder, death):
    set_seed(0)
    learn = make_learner(kind)
    callbacks = [Checkpoint(folder / "run.pth", every=3)]
    if death == "in a batch":
        callbacks.append(StopAt(5, kill=True))
    elif death == "in a save":
        die_in_second_save()
    learn.fit_one_cycle(3, 0.01, cbs=callbacks if death != "no checkpoint" else None)
    torch.save([weights(learn), as_lists(learn.recorder.losses)], folder / f"{death}.result")


@pytest.mark.parametrize("kind", ["language_model", "classifier", "dialog"])
def test_a_killed_run_ends_with_the_weights_of_an_unbroken_one(kind, tmp_path):
    def run(death):
        process = fresh_processes().Process(target=training_script, args=(kind, tmp_path, death))
        process.start()
        process.join(200)
        process.kill()
        return process.exitcode

    assert run("no checkpoint") == 0
    steps = []
    for death in ("in a batch", "in a save", "in a batch", "in a batch", "in a save"):
        assert run(death) == -signal.SIGKILL
        steps.append(torch.load(tmp_path / "run.pth")["shared"]["steps"])
    assert steps == [3, 6, 9, 12, 15]
    assert (tmp_path / "run.pth.partial").exists()
    assert run("never") == 0
    assert torch.load(tmp_path / "never.result") == torch.load(tmp_path / "no checkpoint.result")
    assert not (tmp_path / "run.pth.partial").exists()


def run_script(script, kind, *callbacks):
    set_seed(0)
    learn = make_learner(kind).add_cbs(callbacks)
    with suppress(Interrupt):
        script(learn)
    return learn


def test_resuming_after_any_batch(tmp_path):
    def script(learn):
        learn.fit_one_cycle(2, 0.01, cbs=[WindowLR(), GradientAccumulation(12)])

    unbroken = run_script(script, "language_model")
    for _ in range(unbroken.train_iter):
        run_script(script, "language_model", Checkpoint(tmp_path, every=1), StopAt(1))
    resumed = run_script(script, "language_model", Checkpoint(tmp_path, every=1), StopAt(1))
    assert weights(resumed) == weights(unbroken)
    assert resumed.recorder.values == unbroken.recorder.values
    assert resumed.recorder.lrs == unbroken.recorder.lrs
    assert resumed.recorder.hps == unbroken.recorder.hps


@pytest.mark.parametrize("opt_func", [ranger, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_other_optimizers_and_trackers_resume(opt_func, tmp_path):
    def script(learn):
        learn.opt_func = opt_func
        slow_down = ReduceLROnPlateau(min_delta=9, patience=2)
        learn.fit(9, 0.01, cbs=[slow_down, EarlyStoppingCallback(min_delta=9, patience=4)])

    unbroken = run_script(script, "translation")
    run_script(script, "translation", Checkpoint(tmp_path, 4), StopAt(unbroken.train_iter * 3 // 4))
    resumed = run_script(script, "translation", Checkpoint(tmp_path, 4))
    assert resumed.epoch == unbroken.epoch == 4 and weights(resumed) == weights(unbroken)


def test_a_script_with_several_fits_resumes_in_any_of_them(tmp_path, capsys):
    between = []

    def script(learn):
        learn.path = tmp_path
        learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
        learn.fit(1)
        between.append(learn.validate())
        learn.fine_tune(1)

    unbroken = run_script(script, "classifier")
    for stop in (6 + 14, 6 + 9, 999, 999):
        resumed = run_script(script, "classifier", Checkpoint(tmp_path / "a.pth", 2), StopAt(stop))
    assert weights(resumed) == weights(unbroken) and between == between[:1] * 5
    assert sorted(path.name for path in tmp_path.glob("*.pth")) == ["a-2.pth", "a-3.pth", "a.pth"]
    assert "a-3.pth: this fit has finished" in capsys.readouterr().out

    (tmp_path / "a.pth").unlink()
    run_script(script, "classifier", Checkpoint(tmp_path / "a.pth", 2))
    assert "finished" not in capsys.readouterr().out


def test_an_interrupted_learner_goes_on_in_the_same_process(tmp_path):
    unbroken = run_script(lambda learn: learn.fit_one_cycle(2), "language_model")

    def script(learn):
        with suppress(Interrupt):
            learn.fit_one_cycle(2, cbs=[Checkpoint(tmp_path, 4), StopAt(18)])
        learn.summary()
        learn.fit_one_cycle(2, cbs=Checkpoint(tmp_path, 4))

    assert weights(run_script(script, "language_model")) == weights(unbroken)


def test_progress_bars_logs_and_the_best_model_survive_a_resume(tmp_path):
    def script(folder, learn):
        learn.path = folder
        folder.mkdir(exist_ok=True)
        extras = [ProgressCallback(), CSVLogger(append=True), SaveModelCallback()]
        learn.fit_one_cycle(3, 0.3, cbs=extras)

    def epochs_logged(folder):
        rows = (folder / "history.csv").read_text().splitlines()
        return [row.split(",")[:-1] for row in rows if row[0].isdigit()]

    unbroken = run_script(partial(script, tmp_path / "unbroken"), "classifier")
    for stop in (25, 999, 999):
        callbacks = Checkpoint(f"{tmp_path}/saves/", 4), StopAt(stop)
        resumed = run_script(partial(script, tmp_path), "classifier", *callbacks)
    assert weights(resumed) == weights(unbroken) and (tmp_path / "saves/checkpoint.pth").exists()
    assert epochs_logged(tmp_path) == epochs_logged(tmp_path / "unbroken")
    assert not resumed.model.training and not unbroken.model.training


def test_a_finished_fit_ignores_the_best_model_of_a_later_one(tmp_path):
    def script(learn):
        learn.path = tmp_path
        learn.fit(1, 0.1, cbs=SaveModelCallback())
        learn.fit(2, 0.1, cbs=SaveModelCallback())

    unbroken = run_script(script, "translation")
    run_script(script, "translation", Checkpoint(tmp_path), StopAt(2 * len(unbroken.dls.train) + 1))
    assert weights(run_script(script, "translation", Checkpoint(tmp_path))) == weights(unbroken)


def test_a_learner_older_than_its_loaders_resumes(tmp_path):
    def script(learn):
        learn.remove_cb(NlpdlCallback).fit_one_cycle(2)

    run_script(script, "translation", Checkpoint(tmp_path, 4), StopAt(5))
    resumed = run_script(script, "translation", Checkpoint(tmp_path, 4))
    assert weights(resumed) == weights(run_script(script, "translation"))


def test_a_users_callback_is_saved_or_refused_at_once(tmp_path):
    class Tally(Callback):
        run_valid = False

        def __init__(self, total):
            self.total = total

        def after_loss(self):
            self.total += 1

        def state_dict(self):
            return {"total": self.total}

        def load_state_dict(self, state):
            self.total = state["total"]

    sample_fit(tmp_path, Tally(0), StopAt(8))
    sample_fit(tmp_path, tally := Tally(0))
    assert tally.total == 10
    with pytest.raises(TypeError, match="can't hold a Fraction"):
        sample_fit(tmp_path / "other.pth", Tally(Fraction(0)))


def sample_fit(path, *callbacks, n_epoch=2, lr=0.1, wd=None, width=8, bs=2):
    set_seed(0)
    train = LanguageModelLoader([np.arange(41) % 8], bs=bs, seq_len=4)
    learn = Learner(
        DataLoaders(train, train.new()), torch.nn.Embedding(8, width), CrossEntropyLossFlat()
    )
    with learn.no_bar(), learn.no_logging(), suppress(Interrupt):
        learn.fit(n_epoch, lr, wd, cbs=[Checkpoint(path, every=7), *callbacks])
    return learn


@pytest.fixture
def sample(tmp_path):
    "Written by `sample_fit`, stopped after its seventh batch."
    return Path(shutil.copy(FORMATS / "checkpoint_v1.pth", tmp_path))


def test_a_version_1_checkpoint_resumes(sample, tmp_path, capsys):
    resumed = sample_fit(sample)
    assert "continuing in epoch 1, after 7 steps" in capsys.readouterr().out
    unbroken = sample_fit(tmp_path / "new.pth")
    assert torch.allclose(resumed.model.weight, unbroken.model.weight, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n_epoch": 3}, "n_epoch was 2 and is now 3"),
        ({"lr": 0.2}, "lr was 0.1 and is now 0.2"),
        ({"wd": 0.5}, "wd was 0.01 and is now 0.5"),
        ({"width": 9}, r"shape of weight was \[8, 8\] and is now \[8, 9\]"),
        ({"bs": 4}, "world_size was 2 and is now 4"),
    ],
)
def test_a_checkpoint_of_another_fit_is_refused(sample, change, message):
    with pytest.raises(ValueError, match=message):
        sample_fit(sample, **change)


def test_a_damaged_foreign_or_newer_file_is_refused_and_kept(sample):
    whole, content = sample.read_bytes(), torch.load(sample)
    at = whole.index(content["shared"]["model"]["weight"].numpy().tobytes())
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for damaged in (b"", whole[:100], whole[:-30], flipped):
        sample.write_bytes(damaged)
        with pytest.raises(ValueError, match="checkpoint_v1.pth is truncated, damaged"):
            sample_fit(sample)
        assert sample.read_bytes() == damaged
    for other, message in [
        (content | {"version": 3}, "format version 3.*upgrade nlpdl"),
        ({key: value for key, value in content.items() if key != "loader"}, "lacks loader"),
        (content | {"follows": "another"}, "belongs to a script's later fit"),
        (content["shared"]["model"], "not written by Checkpoint"),
    ]:
        torch.save(other, sample)
        with pytest.raises(ValueError, match=message):
            sample_fit(sample)


def test_no_changed_byte_changes_what_is_read(sample):
    whole, expected, n_refused = sample.read_bytes(), repr(read_checkpoint(sample)), 0
    rng = np.random.default_rng(0)
    directory = whole.index(b"PK\1\2")  # No checksum covers the archive's directory.
    for at in [*rng.integers(len(whole), size=100), *range(directory, directory + 400)]:
        sample.write_bytes(whole[:at] + bytes([whole[at] ^ 0x11]) + whole[at + 1 :])
        try:
            assert repr(read_checkpoint(sample)) == expected, at
        except ValueError as error:
            assert "is truncated, damaged" in str(error)
            n_refused += 1
    assert n_refused > 100


def test_a_loader_that_cannot_resume_is_refused(tmp_path):
    loader = TfmdDL([(torch.tensor(1), torch.tensor(1))] * 4, bs=2, num_workers=0)
    learn = Learner(DataLoaders(loader, loader), torch.nn.Embedding(2, 2), CrossEntropyLossFlat())
    with learn.no_bar(), pytest.raises(TypeError, match="a TfmdDL can't resume"):
        learn.fit(1, cbs=Checkpoint(tmp_path))
    with pytest.raises(ValueError, match="every must be at least 1"):
        Checkpoint(tmp_path, every=0)


def test_another_recipe_is_another_fit(tmp_path):
    def fit(*callbacks, dropout=0.1, **loss):
        model = torch.nn.Sequential(torch.nn.Embedding(6, 6), torch.nn.Dropout(dropout))
        loader = LanguageModelLoader([[2, 3, 4, 5] * 5], bs=2, seq_len=5)
        learn = Learner(DataLoaders(loader, loader.new()), model, CrossEntropyLossFlat(**loss))
        learn.fit(1, cbs=[Checkpoint(tmp_path), *callbacks])

    fit(GradientAccumulation(4))
    fit(GradientAccumulation(4))
    for change, message in [
        (partial(fit, GradientAccumulation(8)), r"n_acc=4\) and is now .*n_acc=8"),
        (fit, "gradient_accumulation was .* and is now None"),
        (partial(fit, GradientAccumulation(4), dropout=0.2), "1.p was 0.1 and is now 0.2"),
        (partial(fit, GradientAccumulation(4), label_smoothing=0.1), "the loss was"),
        (partial(fit, GradientAccumulation(4), weight=torch.ones(6)), "the loss was"),
    ]:
        with pytest.raises(ValueError, match=message):
            change()


class Tempered(torch.nn.Module):
    def __init__(self, t=1.0, activation=torch.nn.Tanh, squash=torch.sin):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Embedding(6, 6), activation())
        self.temperature, self.squash, self.n_calls = t, squash, 0

    def forward(self, x):
        self.n_calls += 1
        return self.squash(self.layers(x)) / self.temperature


def small_learner(model):
    loader = LanguageModelLoader([[2, 3, 4, 5] * 5], bs=2, seq_len=3, seed=0)
    return Learner(DataLoaders(loader, loader.new()), model, CrossEntropyLossFlat())


def test_a_models_settings_are_compared_but_not_its_counters(tmp_path):
    def two_fits(**settings):
        learn = small_learner(Tempered(**settings))
        for _ in range(2):
            learn.fit(1, cbs=Checkpoint(tmp_path))
        return weights(learn)

    assert two_fits() == two_fits()
    for settings, message in [
        ({"t": 2.0}, "model.temperature was 1.0 and is now 2.0"),
        ({"activation": torch.nn.Sigmoid}, "model.layers.1 was Tanh and is now Sigmoid"),
        ({"squash": torch.cos}, "model.squash was sin and is now cos"),
    ]:
        with pytest.raises(ValueError, match=message):
            two_fits(**settings)


class Logits(torch.nn.Module):
    def __init__(self, transformer):
        super().__init__()
        self.transformer = transformer

    def forward(self, x):
        return self.transformer(input_ids=x.as_subclass(torch.Tensor)).logits


def lora_fit(path, *callbacks, base_seed=0, n_head=2, **lora):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    set_seed(base_seed)
    config = transformers.GPT2Config(
        vocab_size=6, n_positions=8, n_embd=8, n_layer=2, n_head=n_head
    )
    base = transformers.GPT2LMHeadModel(config)
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **lora)
    learn = small_learner(Logits(peft.get_peft_model(base, lora)))
    with suppress(Interrupt):
        learn.fit(2, 0.1, cbs=[Checkpoint(path, every=2), *callbacks])
    return weights(learn)


def test_a_checkpoint_of_adapters_holds_only_them_and_resumes_exactly(tmp_path):
    lora_fit(path := tmp_path / "run.pth", StopAt(5))
    saved = read_checkpoint(path)["shared"]["model"]
    assert len(saved) == 4 and all("lora_" in name for name in saved)
    for change, message in [
        ({"base_seed": 1}, "the checksum of the frozen weight .*wte.weight was"),
        ({"lora_alpha": 64}, "lora_alpha was 8 and is now 64"),
        ({"use_rslora": True}, "use_rslora was False and is now True"),
        ({"n_head": 4}, "n_head was 2 and is now 4"),
    ]:
        with pytest.raises(ValueError, match=f"another fit: .*{message}"):
            lora_fit(path, **change)
    assert lora_fit(path) == lora_fit(tmp_path / "unbroken.pth")


def test_a_base_that_trains_for_a_while_is_saved(tmp_path):
    class Thaw(Callback):
        def before_batch(self):
            self.model.transformer.get_input_embeddings().requires_grad_(self.train_iter == 0)

    lora_fit(tmp_path / "run.pth", Thaw(), StopAt(5))
    assert lora_fit(tmp_path / "run.pth", Thaw()) == lora_fit(tmp_path / "unbroken.pth", Thaw())


def test_a_full_disk_is_named_and_leaves_the_earlier_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = tmp_path / "run.pth", resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(Callback):
        def before_batch(self):
            if self.train_iter == 2:
                resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size // 2, limits[1]))

    try:
        with pytest.raises(OSError, match=r"could not write .*run.pth \(File too large\)"):
            make_learner("language_model").fit(1, cbs=[Checkpoint(path, every=2), FillDisk()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and read_checkpoint(path)["shared"]["steps"] == 2


def test_the_bptt_of_window_lr_is_compared_if_the_checkpoint_has_it(tmp_path):
    def run(bptt, *callbacks):
        def script(learn):
            learn.fit(1, 0.01, cbs=WindowLR(bptt))

        return run_script(script, "language_model", *callbacks)

    run(5, Checkpoint(path := tmp_path / "run.pth", every=1), StopAt(2))
    for other in 9, None:
        with pytest.raises(ValueError, match=f"bptt of WindowLR was 5 and is now {other}"):
            run(other, Checkpoint(path))
    content = torch.load(path)
    del content["recipe"]["the bptt of WindowLR"]
    torch.save(content, path)
    assert weights(run(5, Checkpoint(path))) == weights(run(5))
