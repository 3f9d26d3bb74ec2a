"""What release 0e10d92 stored opens, and gives what it gave then."""

import json
import shutil
import traceback
from pathlib import Path

import pytest
import transformers
from fastai.learner import load_learner
from stored_learners import (
    FOLDERS,
    OTHERS,
    TRANSFORMERS,
    answers,
    as_lists,
    checkpointed_losses,
    predictions,
    transformer_learner,
)

from nlpdl import load_pretrained

SAMPLES = Path(__file__).parent / "formats" / "0e10d92"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore:load_learner")


def roughly(expected):
    "`expected`, with a tolerance on each float in it."
    if isinstance(expected, dict):
        return {key: roughly(value) for key, value in expected.items()}
    if isinstance(expected, list):
        return [roughly(value) for value in expected]
    return pytest.approx(expected, rel=1e-3, abs=1e-4) if isinstance(expected, float) else expected


def arose_in_transformers(error):
    "Whether transformers raised the error, or lacks a module or a class that the pickle names."
    innermost = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return "transformers" in innermost.parent.parts or "'transformers." in str(error)


def load(kind):
    "An export also pickles classes of transformers, which that library is free to change."
    try:
        return load_learner(SAMPLES / f"{kind}.pkl")
    except Exception as error:
        if transformers.__version__ != EXPECTED["transformers"] and arose_in_transformers(error):
            pytest.skip(f"transformers can't unpickle its version {EXPECTED['transformers']}")
        raise


@pytest.mark.parametrize("kind", [*TRANSFORMERS, *OTHERS])
def test_an_export_predicts_what_it_did(kind):
    assert answers(kind, load(kind)) == roughly(EXPECTED[kind])


@pytest.mark.parametrize("kind", FOLDERS)
def test_a_saved_folder_predicts_what_its_learner_did(kind):
    learn = transformer_learner(kind, SAMPLES / kind, too_long="truncate")
    assert answers(kind, learn) == roughly(EXPECTED[kind])


@pytest.mark.parametrize("kind", FOLDERS)
def test_load_pretrained_opens_a_saved_folder(kind):
    "The folder knows neither the limit on length nor the prefix, so only short texts can agree."
    learn = load_pretrained(SAMPLES / kind, task="Causal" if kind == "causal" else None)
    if kind == "seq2seq":
        learn.task.prefix = "state : "
    assert predictions(kind, learn)[:2] == roughly(EXPECTED[kind]["predictions"][:2])


def test_a_transformers_run_resumes_from_its_checkpoint(tmp_path):
    path = shutil.copy(SAMPLES / "checkpoint.pth", tmp_path)
    assert checkpointed_losses(path) == roughly(EXPECTED["checkpoint"])


def test_a_transformers_loader_resumes_from_its_state():
    loader = transformer_learner("masked").dls.train
    loader.load_state_dict(json.loads((SAMPLES / "loader_state.json").read_text()))
    assert as_lists(loader) == EXPECTED["loader_state"]
