"""The manual's recipes for real translation data, on Multi30k and IWSLT14."""

from itertools import islice

import numpy as np
from recipes import cells_of, recipes_in

from nlpdl import TokenBudgetLoader, TokenCorpus, Vocab


def test_fairseqs_files_go_into_a_loader(data, tmp_path, monkeypatch):
    (tmp_path / "data-bin").symlink_to(data / "fairseq" / "iwslt14.tokenized.de-en")
    monkeypatch.chdir(tmp_path)
    names = {"Vocab": Vocab, "TokenCorpus": TokenCorpus}
    exec(*recipes_in("guides/01_migration"), names)

    english = Vocab.load("data-bin/dict.en.txt", format="fairseq")
    source, target = names["source"], TokenCorpus.open_indexed("data-bin/valid.de-en.en", english)
    loader = TokenBudgetLoader(source, target, max_tokens=4096, bsz_mult=8, shuffle=True)
    counts = np.sum([[int((side != 1).sum()) for side in batch] for batch in loader], axis=0)
    assert counts.tolist() == [source.n_tokens, target.n_tokens]


def test_the_validation_loss_falls_on_multi30k(data, tmp_path, monkeypatch):
    for name, n_lines in [("train.en", 3000), ("train.de", 3000), ("val.en", 300), ("val.de", 300)]:
        with open(data / "multi30k" / "raw" / name, "rb") as file:
            (tmp_path / name).write_bytes(b"".join(islice(file, n_lines)))
    monkeypatch.chdir(tmp_path)

    cells, (recipe,) = cells_of("tutorials/03_translation"), recipes_in("tutorials/03_translation")
    (imports,) = (cell for cell in cells if cell.startswith("import "))
    (model,) = (cell for cell in cells if cell.startswith("class Translator"))
    names = {}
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
