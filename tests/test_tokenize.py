import os
import pickle
import random
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from fastai.text.core import BaseTokenizer, WordTokenizer
from fasttransform import Pipeline
from hypothesis import given
from hypothesis import strategies as st

from nlpdl import Tokenize
from nlpdl.text.engine import language
from nlpdl.text.rules import SPECIAL_TOKENS
from nlpdl.text.tokenize import stored_splitter
from nlpdl.text.tokens import TokenBatch

KINDS = pytest.mark.parametrize("kind", ["spacy", "space", "char"])
TEXTS = st.lists(st.text(st.sampled_from("ab|é好 \n\t\xa0\u2028\0") | st.characters(codec="utf-8")))


def made_up_texts(count, seed=0):
    rng = random.Random(seed)
    words = ["".join(rng.choices("abcdeÉЖ.,'-", k=rng.randint(1, 7))) for _ in range(3000)]
    return [" ".join(rng.choices(words, k=rng.randint(0, 400))) for _ in range(count)]


@given(TEXTS)
def test_space_char_and_delimiter_are_pythons(texts):
    for tok, expected in [
        (Tokenize("space"), [text.split() for text in texts]),
        (Tokenize("space", delimiter="|"), [text.split("|") for text in texts]),
        (Tokenize("char"), [list(text.strip()) for text in texts]),
    ]:
        assert tok.batch(texts) == [tok(text) for text in texts] == expected


def test_decoding_joins_as_the_text_was_split():
    for tok, text in [
        (Tokenize("space", delimiter="|"), "new york||paris"),
        (Tokenize("char"), "好 书"),
        (Tokenize("space"), "To be"),
    ]:
        pipeline = Pipeline([tok])
        assert pipeline.decode(pipeline(text)) == text
    assert Tokenize(sep="+").decode(["a", "b"]) == "a+b"


def test_space_and_char_apply_rules_when_asked():
    assert Tokenize("space", rules=[str.lower], post_rules=[str.title]).batch(["aB CD"]) == [
        ["Ab", "Cd"]
    ]
    assert Tokenize("char", rules=[str.upper])("ab") == ["A", "B"]


@KINDS
def test_threads_and_order_change_nothing(kind):
    texts, tok = made_up_texts(3500), Tokenize(kind)
    serial, threaded = tok.batch(texts, 0), tok.batch(texts, 3)
    assert threaded.tokens == serial.tokens and (threaded.ids == serial.ids).all()
    assert (threaded.offsets == serial.offsets).all()
    assert tok.batch(texts[:200][::-1]) == serial[:200][::-1]
    counted = Counter(token for tokens in serial for token in tokens)
    assert list(counted.items()) == list(zip(threaded.tokens, threaded.counts, strict=True))


def test_threads_may_share_a_tokenizer():
    tok, groups = Tokenize(), [made_up_texts(20, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tok.batch, groups)) == [[tok(text) for text in g] for g in groups]


def test_own_rules_run_in_processes_only_for_much_text():
    tok = Tokenize("space", rules=[lambda text: f"{os.getpid()} {text}"])
    assert {tokens[0] for tokens in tok.batch(["short"] * 10, 2)} == {str(os.getpid())}
    texts = [f"{row} " + "w" * 9000 for row in range(1000)]
    batch = tok.batch(texts, 2)
    assert str(os.getpid()) not in {tokens[0] for tokens in batch}
    assert [tokens[1:] for tokens in batch] == [text.split() for text in texts]


def test_a_segmenter_leaves_markers_whole():
    assert Tokenize(lang="zh")("好书!!!") == ["xxbos", "好", "书", "xxrep", "3", "!"]
    assert Tokenize(lang="zh", rules=[]).batch(["好书", ""]) == [["好", "书"], []]


@KINDS
def test_columns_generators_and_nothing(kind):
    tok, texts = Tokenize(kind), ["One text", "", "Two"]
    for column in (pd.Series(texts, index=[5, 3, 1]), pa.array(texts), iter(texts)):
        assert tok.batch(column) == [tok(text) for text in texts]
    assert tok.batch([]) == []


@pytest.mark.parametrize(
    "run",
    ["!" * 100_000, "a:" * 50_000, "!?" * 50_000, "AB" * 50_000 + "a", "😀🙃" * 20_000],
    ids=lambda run: ascii(run[:2]),
)
def test_a_long_run_loses_no_character(run):
    tok = Tokenize(rules=[])
    tokens = tok(f"before {run} after")
    assert "".join(tokens) == f"before{run}after"
    assert tok.batch(["first", f"before {run} after"])[1] == tokens
    assert Tokenize()(run)[0] == "xxbos"


def test_an_overlong_chunk_is_cut_alike_alone_and_in_a_batch():
    tok, text = Tokenize(), "see " + "!?" * 600 + " :) )"
    assert tok.batch([text] * 3) == [tok(text)] * 3


def test_one_document_of_two_million_characters():
    sentence = "It isn't short, Mr. Long."
    tok = Tokenize(rules=[])
    batch = tok.batch([" ".join([sentence] * 80_000)])
    assert batch == [tok(sentence) * 80_000]


def test_spacy_forgets_words_before_they_fill_memory(monkeypatch):
    monkeypatch.setattr(language, "_MOST_WORDS", 3000)
    english = language.Language("en", SPECIAL_TOKENS)
    for round_number in range(30):
        words = [f"{round_number}x{index}" for index in range(300)]
        assert english.split_each(words) == [[word] for word in words]
    assert len(english._known) < 3000


@KINDS
def test_bad_texts_are_refused_by_row(kind):
    tok = Tokenize(kind)
    with pytest.raises(TypeError, match="row 1 is missing"):
        tok.batch(["hi", None, ""])
    with pytest.raises(TypeError, match="row 1 is missing"):
        tok.batch(pd.Series(["hi", None]))
    with pytest.raises(TypeError, match="row 0 is of type bytes"):
        tok.batch([b"hi"])
    with pytest.raises(ValueError, match="row 1 has a lone surrogate"):
        tok.batch(["hi", "cut \ud83d"])
    with pytest.raises(TypeError, match="missing"):
        tok(None)
    with pytest.raises(TypeError, match="several texts"):
        tok.batch("one text")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tok": "words"}, "tok='words' is not"),
        ({"lang": "english"}, "no language 'english'"),
        ({"delimiter": ","}, "delimiter"),
        ({"tok": "space", "delimiter": ""}, "delimiter"),
        ({"rules": ["lower"]}, "rules must be functions"),
        ({"rules": [len]}, "gave int, not str"),
        ({"tok": lambda texts: texts}, "a list of tokens for each"),
    ],
)
def test_nonsense_is_refused(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Tokenize(**settings)("some text")


@KINDS
def test_pickles_stay_small_and_settings_round_trip(kind):
    tok, texts = Tokenize(kind), made_up_texts(20)
    batch = tok.batch(texts)
    assert len(pickle.dumps(tok)) < 2000
    for twin in (pickle.loads(pickle.dumps(tok)), Tokenize.from_settings(tok.settings())):
        assert twin.batch(texts) == batch and twin.fingerprint() == tok.fingerprint()


def test_a_pickle_keeps_every_argument_and_names_no_internals():
    for tok in (
        Tokenize(lang="de", special_toks=["a-b"], post_rules=[str.upper], sep="_"),
        Tokenize("space", delimiter="|", rules=[str.lower]),
        Tokenize(BaseTokenizer(), rules=[]),
    ):
        tok.split_idx = 1
        twin = pickle.loads(pickled := pickle.dumps(tok))
        assert twin.settings() == tok.settings() and twin.split_idx == 1
        assert twin("A-b|a-b z.B.", split_idx=1) == tok("A-b|a-b z.B.", split_idx=1)
        assert pickled.count(b"nlpdl") == 1


def test_a_tokenizer_class_gets_the_language_and_a_function_of_one_text_gets_advice():
    assert Tokenize(WordTokenizer, lang="fr", rules=[])("L'été") == ["L'", "été"]
    with pytest.raises(TypeError, match="map"):
        Tokenize(str.split)("a b")


def test_threads_leave_arrows_allocator_as_it_was():
    usual, tok = pa.default_memory_pool().backend_name, Tokenize("space")
    with ThreadPoolExecutor(4) as pool:
        assert len(set(map(len, pool.map(tok.batch, [made_up_texts(50)] * 40)))) == 1
    assert pa.default_memory_pool().backend_name == usual


def test_fingerprints_tell_settings_apart_and_never_vouch_for_own_code():
    others = [Tokenize(), Tokenize(lang="de"), Tokenize(rules=[]), Tokenize(post_rules=[])]
    assert len({tok.fingerprint() for tok in others}) == 4
    assert not any(tok.has_own_code for tok in others)
    for own in [
        Tokenize(rules=[str.lower]),
        Tokenize(post_rules=[str.lower]),
        Tokenize(BaseTokenizer),
    ]:
        assert own.has_own_code and Tokenize.from_settings(own.settings()) is None
        assert own.fingerprint() != own.fingerprint()
        assert own.fingerprint("a") == own.fingerprint("a") != own.fingerprint("b")


def test_a_fingerprint_is_the_same_in_a_new_process():
    script = """
import sys
from nlpdl import Tokenize
print(Tokenize("space", rules=[str.lower]).fingerprint("v1"))
assert not {"torch", "fastai", "spacy", "numba", "tokenizers", "sentencepiece"} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == Tokenize("space", rules=[str.lower]).fingerprint("v1")


@pytest.mark.parametrize("name", ["space", "char", "spacy"])
def test_a_function_with_a_splitters_name_is_not_restored_as_that_splitter(name):
    def function(texts):
        return [text.split("-") for text in texts]

    function.__qualname__ = name
    assert stored_splitter(Tokenize(function, rules=[str.lower]).settings()) is None
    assert stored_splitter(Tokenize(name, rules=[str.lower]).settings()).name == name


def test_a_batch_over_a_fixed_vocab_counts_the_tokens_that_occur():
    batch = TokenBatch(np.array([3, 1, 3]), np.array([0, 3]), list("abcde"))
    assert repr(batch) == "TokenBatch(1 texts, 3 tokens, 2 distinct)"
