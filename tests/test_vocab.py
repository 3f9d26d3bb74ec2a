"""Vocab as fastai's list, and Vocab.build."""

import json
import pickle
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from corpora import sentences
from fastai.text.data import Numericalize, make_vocab
from fastai.text.learner import match_embeds
from fastcore.foundation import L
from fastcore.xtras import is_listy
from hypothesis import example, given
from hypothesis import strategies as st

from nlpdl import TokenCorpus, Tokenize, Vocab
from nlpdl.text import counting
from nlpdl.text.vocab import fastai_vocab

WORDS = st.sampled_from([*"abcdefghijkl", "xxbos", "xxunk", "xxfake"])


@given(
    st.lists(WORDS, max_size=60),
    st.integers(0, 4),
    st.integers(1, 30),
    st.none() | st.lists(WORDS, max_size=4),
)
def test_fastai_vocab_is_fastais(words, min_freq, max_vocab, special):
    counts = Counter(words)
    ours = fastai_vocab(list(counts), list(counts.values()), min_freq, max_vocab, special)
    assert ours == make_vocab(counts, min_freq, max_vocab, special)


@pytest.mark.parametrize("is_given", [False, True])
def test_corpus_ids_are_fastais_even_for_xxfake(is_given):
    texts = ["a xxfake b a", "b c xxfake a"]
    corpus = TokenCorpus.from_texts(texts, "space", min_freq=2)
    theirs = Numericalize(corpus.vocab if is_given else None, min_freq=2)
    theirs.setup([text.split() for text in texts])
    if is_given:
        corpus = TokenCorpus.from_texts(texts, "space", vocab=corpus.vocab)
    assert corpus.vocab == theirs.vocab
    assert [doc.tolist() for doc in corpus] == [theirs(text.split()).tolist() for text in texts]


def test_a_vocab_goes_where_a_list_does():
    tokens = ["xxunk", "xxpad", "a", "xxfake", "xxfake"]
    vocab = Vocab(tokens)
    assert is_listy(vocab) and L(vocab) == tokens and L(vocab, ["neg", "pos"])[0] is vocab
    assert vocab.index("a") == 2 and vocab[torch.tensor(2)] == "a" and vocab[1:3] == tokens[1:3]
    assert vocab + ["b"] == [*tokens, "b"] and json.loads(json.dumps(vocab)) == tokens
    assert vocab.w2i == Numericalize(tokens).o2i

    def embeddings(old, new):
        weights = {"0.encoder.weight": torch.arange(5.0)[:, None]}
        return match_embeds(weights, old, new)["0.encoder.weight"].tolist()

    new = ["a", "new", "xxfake"]
    assert embeddings(vocab, Vocab(new)) == embeddings(tokens, new) == [[2], [2], [4]]


def test_a_vocab_pickles_whole():
    vocab = pickle.loads(pickle.dumps(Vocab(["a", "_", "?"], counts=[3, -1, 0], unk="?", pad="_")))
    assert (vocab.unk_idx, vocab.pad_idx, vocab.w2c) == (2, 1, {"a": 3, "_": -1, "?": 0})


def test_tokens_stay_text_in_a_notebook():
    page = Vocab(["<script>alert(1)</script>"])._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page


@pytest.mark.parametrize("tokens", ["vocab.txt", {"a": 1, "b": 0}, {"a", "b"}, ["a", 7]])
def test_tokens_without_a_plain_order_are_refused(tokens):
    with pytest.raises(TypeError, match="vocab"):
        Vocab(tokens)


def test_min_freq_is_inclusive():
    vocab = Vocab.build(["a b a"], min_freq=2, reserved=["<unk>"])
    assert vocab == ["<unk>", "a"] and vocab.get("b") == vocab.unk_idx == 0


def test_an_unseen_word_gets_the_unknown_id_or_an_error():
    assert Vocab.build(["a"], reserved=["<pad>", "<unk>"]).get("unseen") == 1
    assert Vocab.build(["a"], reserved=["pad", "unk"], unk="unk").get("unseen") == 1
    assert Vocab.build(["a"], unk="?", pad="_") == ["?", "_", "a"]
    with pytest.raises(KeyError, match="'unseen' is not in the vocab"):
        Vocab.build(["a"], reserved=["<pad>"]).get("unseen")


def test_reserved_tokens_come_first_and_the_cap_is_hard(tmp_path):
    (tmp_path / "reserved.txt").write_text("[PAD]\nc\n")
    vocab = Vocab.build(["d b c c c a", "a e"], reserved=tmp_path / "reserved.txt", max_vocab=5)
    assert vocab == ["[PAD]", "c", "a", "d", "b"]
    assert vocab.w2c == {"[PAD]": -1, "c": -1, "a": 2, "d": 1, "b": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_vocab": 1, "reserved": ["a", "b"]}, "2 reserved tokens"),
        ({"reserved": ["a", "b", "a"]}, "'a' more than once"),
        ({"max_vocab": 0}, "max_vocab must be at least 1"),
        ({"min_freq": 0.5}, "min_freq must be a whole number"),
        ({"n_workers": -1}, "n_workers"),
    ],
)
def test_senseless_settings_are_named(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Vocab.build(["a"], **settings)


def test_every_line_counts_however_the_work_is_split(tmp_path, monkeypatch):
    rng = random.Random(0)
    lines = [f"é{i} " + " ".join(f"w{rng.randrange(300)}" for _ in range(9)) for i in range(900)]
    whole, first, second = (tmp_path / name for name in ("whole.txt", "b.txt", "a.txt"))
    for file, share in [(whole, lines), (first, lines[:400]), (second, lines[400:])]:
        file.write_text("\n".join(share), encoding="utf-8")
    expected = Counter(" ".join(lines).split()).most_common()

    monkeypatch.setattr(counting, "PART_BYTES", 3000)
    with ThreadPoolExecutor(3) as threads:
        for workers in [{"n_workers": 0}, {"n_workers": 3}, {"executor": threads}]:
            for source in [str(whole), [first, second], lines, iter(lines)]:
                assert list(Vocab.build(source, **workers).w2c.items()) == expected


SPACES = [chr(code) for code in range(0x110000) if chr(code).isspace()]


@given(
    st.lists(st.text(st.sampled_from([*SPACES, *"aaabbé😀\0\u200b\u180e\ufeff" * 3]), max_size=9))
)
@example([f"a{space}b" for space in SPACES])
def test_words_are_counted_as_python_splits_them(texts):
    expected = Counter(word for text in texts for word in text.split()).most_common()
    assert list(Vocab.build(texts).w2c.items()) == expected


def test_threads_count_as_one_does(monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", 1000)
    texts = sentences(300)
    expected = Counter(" ".join(texts).split()).most_common()
    assert list(Vocab.build(texts, n_workers=3).w2c.items()) == expected


def test_counting_obeys_rules_and_delimiters():
    assert Vocab.build(["A a"], Tokenize("space", rules=[str.lower])).w2c == {"a": 2}
    assert Vocab.build(["A a"], Tokenize("space", post_rules=[str.upper])).w2c == {"A": 2}
    assert Vocab.build(["a b|c"], Tokenize("space", delimiter="|")) == ["a b", "c"]


def test_a_lone_surrogate_is_named_by_its_row_in_the_source(monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", 200)
    with pytest.raises(ValueError, match="row 50 has a lone surrogate"):
        Vocab.build([*sentences(50), "a\ud800"])
    with ThreadPoolExecutor(2) as threads, pytest.raises(ValueError, match="row 50 has a lone"):
        Vocab.build([*sentences(50), "a\ud800"], executor=threads)


def test_characters_of_chinese_reviews(data):
    folder = data / "tencentpretrain"
    file, reserved = folder / "corpora/book_review_cls.txt", folder / "models/reserved_vocab.txt"
    vocab = Vocab.build(file, "char", reserved=reserved, min_freq=2)
    lines = file.read_text(encoding="utf-8").split("\n")
    counts = Counter(char for line in lines for char in line.strip())
    assert vocab[:104] == reserved.read_text().split() and vocab.unk_idx == 100
    assert vocab[104:] == [char for char, count in counts.most_common() if count >= 2]
