"""The manual's examples for real data and several processes, on less data and smaller models."""

import json
import shutil

import pytest
from fastai.text.all import awd_lstm_clas_config, awd_lstm_lm_config
from processes import run_on_two_ranks
from recipes import recipes_in
from training_cases import torchrun
from ulmfit_tools import TINY, made_up_reviews

import nlpdl

SMALL_MODEL = f"import fastai.text.all\nfastai.text.all.awd_lstm_lm_config.update({TINY})\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_ulmfit(tmp_path):
    for row, review in made_up_reviews(300).iterrows():
        folder = tmp_path / "imdb" / ("test" if review.is_valid else "train") / review.label
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{row}.txt").write_text(review.review)
    (recipe,) = recipes_in("tutorials/01_ulmfit")
    recipe = recipe.replace("untar_data(URLs.IMDB)", "Path('imdb')")
    recipe = recipe.replace("AWD_LSTM,", "AWD_LSTM, pretrained=False, config=next(configs),")
    names = {"configs": iter([awd_lstm_lm_config | TINY, awd_lstm_clas_config | TINY])}
    exec(recipe, names)
    assert names["learn"].predict("the film was fun")[0] in ("pos", "neg", "mixed")


def test_dstc2(data, tmp_path):
    source, config = data / "dstc2_traindev", tmp_path / "dstc2_traindev" / "scripts" / "config"
    shutil.copytree(source / "scripts" / "config", config, copy_function=shutil.copyfile)
    (tmp_path / "dstc2_traindev" / "data").symlink_to(source / "data")
    for flist in config.glob("*.flist"):
        calls = flist.read_text().split()[:4]
        flist.write_text("\n".join(calls))
    (tmp_path / "new_calls" / "first").mkdir(parents=True)
    shutil.copy(source / "data" / calls[0] / "log.json", tmp_path / "new_calls" / "first")

    names = {name: getattr(nlpdl, name) for name in ("DialogDataLoaders", "dialog_learner")}
    exec(recipes_in("tutorials/04_dialog")[0], names)
    assert list(map(len, names["states"])) == [len(nlpdl.read_dialogs("new_calls")[0].turns)]


def test_a_schema(data, tmp_path):
    for split in "train", "dev":
        (folder := tmp_path / "sgd" / split).mkdir(parents=True)
        shutil.copy(data / "sgd" / "dev" / "schema.json", folder)
        dialogs = json.loads(min((data / "sgd" / "dev").glob("dialogues*")).read_text())
        (folder / "dialogues_001.json").write_text(json.dumps(dialogs[:1]))
    _, training, own_service = recipes_in("tutorials/04_dialog")
    exec(training + own_service, names := {})
    assert names["conversation"].step("Thanks.").confidence.keys() == names["slots"].keys()


def test_two_processes(tmp_path):
    with_fastai, plain = recipes_in("tutorials/05_resume")
    (tmp_path / "texts.txt").write_text("\n".join(made_up_reviews(150).review))
    (tmp_path / "train.py").write_text(SMALL_MODEL + with_fastai)
    torchrun(tmp_path, "train.py")
    assert (tmp_path / "lm.pth").exists()

    (tmp_path / "plain.py").write_text(
        "import torch\nfrom nlpdl import *\n"
        "corpus, state, n_epochs = TokenCorpus.open('store'), None, 2\n"
        f"model = torch.nn.Linear(1, 1)\n{plain}\n"
        "assert (loader.epoch, loader.world_size, len(x)) == (2, 2, 16)"
    )
    run_on_two_ranks(tmp_path, "plain.py")
