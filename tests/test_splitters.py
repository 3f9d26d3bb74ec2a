"""A tokenizer from outside the package gets stores, exports, fitting and special ids."""

import json
import multiprocessing
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from corpora import as_lists, sentences
from fastai.learner import load_learner
from ulmfit_tools import made_up_reviews, tiny_classifier

from nlpdl import Splitter, TextDataLoaders, TokenCorpus, Tokenize, Vocab
from nlpdl.text import counting


class Endings(Splitter):
    "Cuts the commonest endings off words."

    name = "endings"

    def __init__(self, endings=None):
        self.endings, self.needs_fit = endings, endings is None

    def fit(self, texts):
        assert self.endings is None, "fitted twice"
        counts = Counter(word[-2:] for text in texts for word in text.split() if len(word) > 3)
        self.endings = [ending for ending, _ in counts.most_common(3)]

    def split(self, text):
        tokens = []
        for word in text.split():
            is_cut = len(word) > 3 and word[-2:] in self.endings
            tokens += [word[:-2], f"+{word[-2:]}"] if is_cut else [word]
        return [*tokens, "STOP"]

    def join(self, tokens):
        return " ".join(tokens).replace(" +", "")

    def roles(self):
        return {"bos": None, "eos": "STOP"}

    def settings(self):
        return {"endings": self.endings}


TEXTS = ["she walked and talked", "he walked slowly"] * 3


def test_its_store_opens_with_it(tmp_path):
    built = TokenCorpus.from_texts(TEXTS, Endings(), path=tmp_path)
    corpus = TokenCorpus.open(tmp_path)
    assert as_lists(corpus) == as_lists(built)
    assert corpus.decode(0) == "she walked and talked STOP"
    assert corpus.tokenizer("we jumped") == ["we", "jump", "+ed", "STOP"]
    assert corpus.special_ids == (1, None, corpus.vocab.get("STOP"), 0, None)


def test_opening_a_store_imports_nothing_that_it_names(tmp_path):
    TokenCorpus.from_texts(TEXTS, Endings(), path=tmp_path / "store")
    (stored,) = (tmp_path / "store").glob("tokenizer-*")
    assert __name__ not in stored.read_text()
    (tmp_path / "endings.py").write_text("raise SystemExit('imported')")
    script = "from nlpdl import TokenCorpus as T; c = T.open('store'); print(len(c)); c.tokenizer"
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert run.stdout.split() == [b"6"] and b"no splitter is named 'endings'" in run.stderr


def test_it_is_own_code_so_its_store_is_reused_only_under_a_key():
    tok = Tokenize(Endings(["ed"]))
    assert tok.fingerprint() != tok.fingerprint()
    assert tok.fingerprint("v1") == Tokenize(Endings(["ed"])).fingerprint("v1")
    assert tok.fingerprint("v1") != Tokenize(Endings(["ly"])).fingerprint("v1")


def test_it_travels_in_an_export(tmp_path):
    dls = TextDataLoaders.from_df(
        made_up_reviews(), text_col="review", label_col="label", tok_tfm=Endings(), bs=8
    )
    learn = tiny_classifier(dls)
    learn.export(tmp_path / "export.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    ours, theirs = (x.dls.test_dl(["a GREAT story"]).one_batch()[0] for x in (learn, loaded))
    assert ours.tolist() == theirs.tolist() and dls.vocab[0].index("STOP") in ours


def test_a_subclass_without_a_name_of_its_own_is_not_restored_as_its_parent():
    class Shouted(Endings):
        def split(self, text):
            return super().split(text.upper())

    class Impostor(Endings):
        name = "space"

    for kind in (Shouted, Impostor):
        settings = json.loads(json.dumps(Tokenize(kind(["ed"])).settings()))
        assert Tokenize.from_settings(settings) is None
    assert Tokenize.from_settings(Tokenize("space").settings())("a b") == ["a", "b"]


class Counting:
    "A tokenizer in fastai's style that notes how many texts it was set up with."

    def __init__(self):
        self.setups = []

    def setup(self, items, rules):
        self.setups.append(len(items))

    def __call__(self, texts):
        return [[*text.split(), str(self.setups)] for text in texts]


@pytest.mark.parametrize("build", [Vocab.build, TokenCorpus.from_texts])
def test_a_tokenizer_is_fitted_once_and_on_all_the_texts(build, monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", 500)
    tok = Tokenize(Counting(), rules=[])
    with ThreadPoolExecutor(2) as threads:
        built = build(sentences(200), tok, executor=threads)
    assert "[200]" in getattr(built, "vocab", built)
    assert (
        pickle.loads(pickle.dumps(tok)).batch(["new"]) == tok.batch(["new"]) == [["new", "[200]"]]
    )


def test_fitting_sees_the_texts_after_the_rules_and_waits_through_a_pickle():
    tok = pickle.loads(pickle.dumps(Tokenize(Endings(), rules=[str.upper])))
    assert tok.batch([]) == [] and tok.needs_fit
    assert tok.batch(["walked"]) == [["WALK", "+ED", "STOP"]]


def stop_at_blank(text):
    return next(iter(text.split()))


class Stopping(Splitter):
    def split(self, text):
        return [stop_at_blank(text)]


class Forgetful(Splitter):
    def split(self, text):
        return [text]

    def batch(self, texts, n_workers):
        return super().batch(list(map(stop_at_blank, texts)), n_workers)


@pytest.mark.parametrize(
    "settings",
    [
        {"tok": "space", "rules": [stop_at_blank]},
        {"tok": "space", "delimiter": "|", "post_rules": [stop_at_blank]},
        {"tok": lambda texts: map(list, map(stop_at_blank, texts)), "rules": []},
        {"tok": Stopping()},
        {"tok": Forgetful()},
    ],
)
def test_own_code_that_stops_early_never_loses_texts(settings, tmp_path):
    with pytest.raises((RuntimeError, TypeError), match="StopIteration|1 results for 3 texts"):
        TokenCorpus.from_texts(["a", " ", "b"], Tokenize(**settings), path=tmp_path)
    with pytest.raises(FileNotFoundError):
        TokenCorpus.open(tmp_path)


def test_a_lambda_reaches_a_spawned_worker():
    tok = Tokenize("space", rules=[lambda text: text[::-1]])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(tok, ["ab cd"]) == ["dc", "ba"]


@pytest.mark.parametrize(
    ("vocab", "expected"),
    [
        (["xxunk", "xxpad", "xxbos", "xxeos"], (1, 2, 3, 0, None)),
        (["<s>", "<pad>", "</s>", "<unk>", "<unk>", "<mask>"], (1, 0, 2, 3, 5)),
        (Vocab(["<pad>", "_", "?"], pad="_", unk="?"), (1, None, None, 2, None)),
        (["!", '"'], (None,) * 5),
        (None, (None,) * 5),
    ],
)
def test_special_ids_of_word_vocabs(vocab, expected):
    assert Tokenize("space").special_ids(vocab) == expected
