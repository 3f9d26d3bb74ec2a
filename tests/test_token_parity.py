"""Every token must be the one that the installed fastai and spaCy give."""

import os
import pkgutil
import random
import re
from functools import cache
from importlib import import_module
from pydoc_data.topics import topics

import pytest
import spacy.lang
from engine_forms import FORMS, using
from fastai.text import core as fastai_text
from fastcore.basics import compose
from hypothesis import given, settings
from hypothesis import strategies as st
from stem_texts import texts_of_stems

from nlpdl import Tokenize
from nlpdl.io.readers import as_source
from nlpdl.text.counting import map_batches
from nlpdl.text.engine.language import language_class, splits_on_spaces
from nlpdl.text.rules import apply_default_rules
from nlpdl.text.splitters import spacy as splitter

RULES = pytest.mark.parametrize("rules", [None, []], ids=["default rules", "no rules"])
WHITESPACE = [char for char in map(chr, range(0x110000)) if char.isspace()]


@cache
def spacy_tokenizer(lang):
    return fastai_text.SpacyTokenizer(lang)


def fastai_tokens(texts, lang="en", rules=None):
    tokens = fastai_text.tokenize_texts(texts, n_workers=0, rules=rules, tok=spacy_tokenizer(lang))
    return [list(row) for row in tokens]


def check_parity(texts, lang="en", rules=None, alone=True, forms=FORMS):
    tok = Tokenize(lang=lang, rules=rules)
    expected = fastai_tokens(texts, lang, rules)
    for form in forms:
        with using(form):
            for text, ours, theirs in zip(texts, tok.batch(texts), expected, strict=True):
                assert ours == theirs, (form, text)
    for text, theirs in zip(texts, expected, strict=True):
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


# A word is an edge, a middle and an edge. Few choices, so that neighbours often repeat or match.
EDGES = [
    *["<br", "/>", "<br />", "@-@", "@.@", "@", "nbsp;", "&#10;", "&#32;", "&#1;", "&nbsp", "\\n"],
    *["\n", "\t", "\xa0", "\u2003", "\0", "...", "!!!", "/", "#", "\\", "amp;", "<unk>", "&"],
    *[":", ")", ":)", "(", "'", "’", ".", ",", "!", "-", "_", "3", "333", "aaa", "'s", "…", "😀"],
]
MIDDLES = [
    *["a", "A", "no", "No", "NO", "3", "xxrep", "xxwrep", "xxbos", "i", "dont", "'bout", "o", "D"],
    *["в", "т.ч.", "и", "т.", "д.", "нет", "ΟΔΟΣ", "İ", "𝐚", "ａ", "mr", "l'", "z.", "B.", "", ""],
    *["longer_than_eight", "longer_than_eighty", ")", ":"],
]
GAPS = [*[" "] * 16, "  ", "\n", " \n", "\n ", "\xa0", "nbsp;", "<br />", " @-@ ", ""]


def texts_aimed_at_joins(count, seed):
    rng = random.Random(seed)

    def edge():
        return rng.choice(EDGES) if rng.random() < 0.22 else ""

    def text():
        middles, gaps = rng.sample(MIDDLES, rng.randint(1, 3)), rng.choices(GAPS, k=8)
        words = [edge() + rng.choice(middles) + edge() for _ in range(rng.randint(1, 8))]
        return "".join(map(str.__add__, words, gaps)).removesuffix(rng.choice(["", " ", " "]))

    return [text() for _ in range(count)]


def tokens_of_part(part, batches, skipped):
    return [tokens for batch in batches for tokens in batch]


N_JOINS = int(os.environ.get("NLPDL_JOINS", 12_000))  # Set it to 1000000 after changing the engine


@pytest.mark.parametrize(
    ("lang", "rules", "share"), [("en", None, 0.7), ("ru", None, 0.15), ("en", [], 0.15)]
)
def test_joins_between_words_on_any_number_of_threads(lang, rules, share):
    count, tok = round(N_JOINS * share), Tokenize(lang=lang, rules=rules)
    for start in range(0, count, 50_000):
        texts = texts_aimed_at_joins(min(count - start, 50_000), f"{lang} {rules} {start}")
        expected, part_bytes = fastai_tokens(texts, lang, rules), len(texts) * 3
        for form, n_threads in [("arrow", 0), ("arrow", 3), ("kernels", 2), ("kernels", 7)]:
            with using(form):
                arguments = as_source(texts), tok, tokens_of_part, n_threads, None, False
                parts = list(map_batches(*arguments, part_bytes=part_bytes))
            for text, ours, theirs in zip(texts, sum(parts, []), expected, strict=True):
                assert ours == theirs, (form, n_threads, text)


@pytest.mark.parametrize("lang", ["en", "de", "fr", "it", "ru", "pl"])
def test_stems_with_every_ending(lang):
    stems = ["word", "Word", "WORD", "wOrd", "ab", "I", "sooo", "he", "Mr", "km", "amp", "xxbos"]
    marks = ["", *',.!?:)"']
    endings = [f"{s}{a}{b}" for s in ("", "'s", "'S") for a in marks for b in marks]
    texts = [" ".join(stem + ending for stem in stems) for ending in endings]
    check_parity([*texts, "ab ab ab, ab's", "ab" * 21 + ". " + "ab" * 20 + "."], lang, alone=False)


def names_in(lang):
    defaults = language_class(lang).Defaults
    rules = [*defaults.tokenizer_exceptions, *defaults.prefixes, *defaults.suffixes]
    return sorted({*re.findall("[a-z]+", " ".join([*rules, *defaults.infixes]).lower())})


@pytest.mark.parametrize("lang", ["en", "de", "fr", "es", "it", "nl", "ru", "pl", "sv"])
def test_words_that_go_through_templates(lang):
    texts = texts_of_stems(N_JOINS // (3 if lang == "en" else 15), lang, names_in(lang))
    check_parity(texts, lang, alone=False, forms=["kernels"])


def test_few_words_of_reviews_reach_the_rules_and_spacy(imdb_sample, monkeypatch):
    seen, general = [], splitter._tokenize_words

    def tokenize(language, has_rules, words):
        seen.append(len(words))
        return general(language, has_rules, words)

    monkeypatch.setattr(splitter, "_tokenize_words", tokenize)
    with using("kernels"):
        Tokenize().batch(imdb_sample.text)
    assert 0 < sum(seen) < len({*" ".join(imdb_sample.text).split()}) / 5


@pytest.mark.parametrize(
    "special", [[], ["xxbos no"], ["xxmaj no", "xxbos"], ["new york", "a-b"], ["qz-qz"]]
)
def test_special_tokens_of_ones_own(special):
    texts = ["no a-b a - b", "No new york", "NO new  york", "well-made qz-qz"]
    theirs = fastai_text.SpacyTokenizer(special_toks=special)
    expected = [list(row) for row in fastai_text.tokenize_texts(texts, n_workers=0, tok=theirs)]
    for form in FORMS:
        with using(form):
            assert Tokenize(special_toks=special).batch(texts) == expected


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
    check_parity(texts[:250] + texts_of_stems(100, lang, names_in(lang)), lang, alone=False)
    check_parity(texts[250:], lang, [], alone=False, forms=FORMS[1:])


@RULES
def test_pythons_manual(rules):
    check_parity([text[:1500] for text in topics.values()], rules=rules)


@pytest.mark.parametrize("lang", ["fr", "de", "ru", "es", "el", "hi"])
def test_spacys_example_sentences(lang):
    check_parity(import_module(f"spacy.lang.{lang}.examples").sentences, lang)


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
