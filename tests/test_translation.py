"""The translation tutorial's model and its recipe for real data, on Multi30k."""

import re
from itertools import islice
from pathlib import Path

import nbformat
import numpy as np

import nlpdl

TUTORIAL = Path(__file__).parents[1] / "nbs" / "tutorials" / "03_translation.ipynb"


def test_the_validation_loss_falls_on_multi30k(data, tmp_path, monkeypatch):
    for name, n_lines in [("train.en", 3000), ("train.de", 3000), ("val.en", 300), ("val.de", 300)]:
        with open(data / "multi30k" / "raw" / name, "rb") as file:
            (tmp_path / name).write_bytes(b"".join(islice(file, n_lines)))
    monkeypatch.chdir(tmp_path)

    cells = [cell.source for cell in nbformat.read(TUTORIAL, as_version=4).cells]
    (imports,) = (cell for cell in cells if cell.startswith("import "))
    (model,) = (cell for cell in cells if cell.startswith("class Translator"))
    (recipe,) = re.findall(r"```python\n(.*?)```", cells[-1], flags=re.DOTALL)
    names = {"read_texts": nlpdl.read_texts, "Tokenize": nlpdl.Tokenize}
    exec("\n".join([imports, model, "set_seed(0)", recipe]), names)

    learn, target = names["learn"], names["target"]
    learn.dls.train.max_tokens = 1024
    with learn.no_bar():
        before = learn.validate()[0]
        learn.fit_one_cycle(3, 1e-2)
    losses = [before] + [valid_loss for _, valid_loss, *_ in learn.recorder.values]
    assert losses == sorted(losses, reverse=True)

    # Knowing only how frequent each word is gives this loss.
    counts = np.bincount(np.concatenate([doc[1:] for doc in target]))
    shares = counts[counts > 0] / counts.sum()
    assert losses[-1] < -(shares @ np.log(shares)) - 1
