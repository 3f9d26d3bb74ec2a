"""Every token must be the one that the installed fastai and spaCy give."""

import pkgutil
import random
import re
from functools import cache

import pytest
import spacy.lang
from fastai.text import core as fastai_text
from fastcore.basics import compose
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import Tokenize
from nlpdl.text.engine.language import language_class, splits_on_spaces
from nlpdl.text.rules import apply_default_rules

RULES = pytest.mark.parametrize("rules", [None, []], ids=["default rules", "no rules"])
FILLER = "enough text for the engine to take the batch " * 50
WHITESPACE = [char for char in map(chr, range(0x110000)) if char.isspace()]


@cache
def spacy_tokenizer(lang):
    return fastai_text.SpacyTokenizer(lang)


def fastai_tokens(texts, lang="en", rules=None):
    tokens = fastai_text.tokenize_texts(texts, n_workers=0, rules=rules, tok=spacy_tokenizer(lang))
    return [list(row) for row in tokens]


def check_parity(texts, lang="en", rules=None, alone=True):
    tok = Tokenize(lang=lang, rules=rules)
    batch = tok.batch([FILLER, *texts])[1:]
    for text, ours, theirs in zip(texts, batch, fastai_tokens(texts, lang, rules), strict=True):
        assert ours == theirs, text
        assert not alone or tok(text) == theirs, text


ACROSS_WHITESPACE = [
    *["", " ", "\n", "a ", " a", "  a  ", "a<br />b", "a @-@ b", "1 @.@ 5", "a<brnbsp;/>b"],
    *["a&#10;b", "no\nno\tno!", "i i i'm", "a a a b b b", "a a a  b b b", "aaa a a", "333 3"],
    *[
        "a \nb",
        "a\n b",
        "a\xa0b",
        "a\n/b",
        "AB/Cd",
        "a:) )",
        "a:) x",
        "' 'bout?!",
        "(vs.",
        "x/a a a",
    ],
    *[
        "ΟΔΟΣ ΟΔΟΣ.",
        "İstanbul",
        "\0a\0",
        "xxbos xxmaj, (xxup)",
        "😀😀😀😀 😀",
        "wait.... what",
        "A",
    ],
    *["longerword longerword longerword", "longerword1 longerword2 longerword3", "US$5 5km 10am"],
    *["10.0.0.1:80/a-b", "88.12.13.14:8080/a-b", "ab.cd:123456/a-b", "a" + "bc" * 40 + ".com/a-b"],
]


@RULES
def test_cases_that_look_across_whitespace(rules):
    check_parity(ACROSS_WHITESPACE, rules=rules)
    check_parity([f"a{space}b {space}C{space * 3}d{space} " for space in WHITESPACE], rules=rules)


def test_special_cases_that_hold_a_space():
    assert Tokenize(lang="ru")("в т.ч.") == ["xxbos", "в▁т.ч."]
    check_parity(["Все, в т.ч. мы", "в  т.ч.", "в\nт.ч.", "и т. д.", "в", "т.ч."], "ru")


FRAGMENTS = [
    *"aAbIsдÉΣ0137.,:;'’\"()!?-/#\\&<>@$%_=*…°😀",
    *[" "] * 8,
    *[
        "  ",
        "\n",
        "\t",
        "\xa0",
        "\u2028",
        "\x1c",
        "no",
        "No",
        "NO",
        "no ",
        "a a ",
        "he",
        "'s",
        "n't",
    ],
    *["<br />", "&amp;", "&lt;", "&#10;", "nbsp;", "#39;", "quot;", "\\n", " @-@ ", " @.@ ", "..."],
    *[
        "<unk>",
        ":)",
        "e.g.",
        "mr.",
        "km",
        "12",
        "www.",
        ".com",
        "http://",
        "xxbos",
        "l'",
        "т.ч.",
        "в",
    ],
]
TEXTS = st.one_of(
    st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join),
    st.text(max_size=30),
)


@settings(max_examples=600)
@given(TEXTS)
def test_rules_are_fastais(text):
    assert apply_default_rules(text) == compose(*fastai_text.defaults.text_proc_rules)(text)


@RULES
@pytest.mark.parametrize("lang", ["en", "fr", "de", "ru"])
@settings(max_examples=40)
@given(texts=st.lists(TEXTS, min_size=10, max_size=20))
def test_generated_strings(lang, rules, texts):
    check_parity(texts, lang, rules)


def awkward_texts(lang, count, seed=0):
    "Strings glued from the language's special cases, the letters in its patterns, and other words."
    defaults, rng = language_class(lang).Defaults, random.Random(seed)
    patterns = [*defaults.prefixes, *defaults.suffixes, *defaults.infixes]
    if defaults.token_match:
        patterns.append(defaults.token_match.__self__.pattern)
    named = sorted({run for p in patterns for run in re.findall(r"[^\W\d]+", p) if len(run) < 13})
    cases = sorted(defaults.tokenizer_exceptions)
    pools = [
        cases,
        [piece for case in cases for piece in re.findall(r"\w+|\W", case)],
        named,
        named,
        ["word", "is", "sax", "WORD", "Word", "слово", "λόγος", "été", "שלום", "汉字", "ab" * 32],
        ["7", "10", "127", "99", "2016", "123456", "1.5", "21.3.4.5", "www.ab.cd", "://", "@"],
        ".,-'’",
        ".,-'’\"():;!?$%°+*/<>=–—‐‑…«»„“·&_~²\u0301",
        [" ", " ", " ", " ", "\n", "  ", "\xa0"],
        " ",
    ]
    return [
        "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randint(1, 9)))
        for _ in range(count)
    ]


LANGUAGES = [module.name for module in pkgutil.iter_modules(spacy.lang.__path__) if module.ispkg]


@pytest.mark.parametrize("lang", list(filter(splits_on_spaces, LANGUAGES)))
def test_every_language(lang):
    texts = awkward_texts(lang, 500)
    check_parity(texts[:250], lang, alone=False)
    check_parity(texts[250:], lang, [], alone=False)


@RULES
def test_reviews(imdb_sample, rules):
    check_parity(list(imdb_sample.text[:250]), rules=rules)


@pytest.mark.parametrize("lang", ["fr", "de", "ru"])
def test_sentences(data, lang):
    check_parity((data / "ud" / f"{lang}_gsd.txt").read_text("utf-8").split("\n"), lang)


def test_wikitext_as_lines_and_as_one_document(data):
    text = (data / "wikitext-2" / "valid.txt").read_text("utf-8")[:300_000]
    check_parity([*text.split("\n"), text], alone=False)


def test_fastais_own_rules_are_recognised_and_edits_to_them_obeyed(monkeypatch):
    stock = list(fastai_text.defaults.text_proc_rules)
    assert Tokenize(rules=stock).settings() == Tokenize().settings()
    assert "custom" not in Tokenize().settings()
    monkeypatch.setattr(fastai_text.defaults, "text_proc_rules", stock[:-3])
    assert Tokenize()("Keep CASE") == ["Keep", "CASE"]
    check_parity(ACROSS_WHITESPACE)


def test_own_rules():
    check_parity(ACROSS_WHITESPACE, rules=[str.swapcase, fastai_text.replace_rep])


@RULES
@pytest.mark.parametrize("make", [fastai_text.BaseTokenizer, lambda: spacy_tokenizer("de")])
def test_tokenizer_objects(make, rules):
    theirs = fastai_text.tokenize_texts(ACROSS_WHITESPACE, n_workers=0, rules=rules, tok=make())
    tok = Tokenize(make(), rules=rules)
    assert tok.batch(ACROSS_WHITESPACE) == [list(row) for row in theirs]
    assert [tok(text) for text in ACROSS_WHITESPACE] == [list(row) for row in theirs]
