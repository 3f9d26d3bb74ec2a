"""Hugging Face tokenizers give their own ids, vocab and text."""

import json
import os
import pickle
import subprocess
import sys
import unicodedata
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import numpy as np
import pytest
import tokenizers
from corpora import as_lists
from engine_forms import FORMS, using
from huggingface_hub import hf_hub_download
from stem_texts import texts_of_stems
from subword_texts import awkward_texts, ids_of

from nlpdl import TokenCorpus, Tokenize, Vocab
from nlpdl.corpus.store import scratch_folder, write_store
from nlpdl.text.splitters import backends, gigatoken, huggingface

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
ROBERTA, T5 = "FacebookAI/roberta-base", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHINESE, MARKS = [*"一不书鿿䷿㐀，。\uf900の"], [*'!?"():;/*_', "\u037e", "\u0338", "\u088f"]
IS_CLASSIC = not hasattr(tokenizers.Tokenizer, "compile")


def ready(tokenizer):
    return tokenizer if IS_CLASSIC else tokenizer.compile()


@pytest.fixture(autouse=True)
def gigatoken_from_the_first_byte(monkeypatch):
    monkeypatch.setattr(gigatoken, "_LEAST_BYTES", 0)


def via(tok):
    return repr(tok).partition(" via ")[2]


def check_every_path(own, texts, tok=None):
    "Compare each path that this tokenizer can take with its own ids, and name the fastest."
    expected, tok = [encoding.ids for encoding in own.encode_batch(texts)], tok or Tokenize(own)
    toks = [tok]
    if via(tok) == "gigatoken":
        with patch.object(huggingface, "has_gigatoken", lambda: False):
            toks.append(Tokenize.from_settings(tok.settings()))
            assert via(toks[1]) != "gigatoken" and toks[1].fingerprint() == tok.fingerprint()
    for one in toks:
        for form in FORMS if via(one) == "the engine" else FORMS[:1]:
            with using(form):
                for text, ours, theirs in zip(
                    texts, ids_of(one.batch(texts)), expected, strict=True
                ):
                    assert ours == theirs, (via(one), form, text)
    return via(tok)


@pytest.fixture(scope="module")
def texts(imdb_sample):
    return ["", " ", "Naïve 😀 日本語\n\ttabs\0", "a<|endoftext|>b [SEP]", *imdb_sample.text[:60]]


@pytest.fixture(params=[GPT2, BERT])
def tokenizer(request, data):
    return tokenizers.Tokenizer.from_file(hf_hub_download(request.param, "tokenizer.json"))


def test_ids_vocab_and_text_are_the_tokenizers_own(tokenizer, texts, tmp_path):
    own = ready(tokenizer)
    expected = [encoding.ids for encoding in own.encode_batch(texts)]
    corpus = TokenCorpus.from_texts(texts, own, path=tmp_path, n_workers=2)
    assert as_lists(corpus) == expected and corpus.ids.itemsize == 2
    assert corpus.vocab.w2i == own.get_vocab()
    assert len(pickle.dumps(corpus)) < 2000

    decoded = [own.decode(ids, skip_special_tokens=False) for ids in expected]
    for copy in [corpus, TokenCorpus.open(tmp_path)]:
        assert [copy.decode(i) for i in range(len(texts))] == decoded

    tok = pickle.loads(pickle.dumps(Tokenize(tokenizer)))
    assert tok(texts[2]) == [own.id_to_token(i) for i in expected[2]]
    assert tok.fingerprint() == Tokenize(tokenizer).fingerprint()
    counts = Counter(own.id_to_token(i) for ids in expected for i in ids)
    assert Vocab.build(texts, tok).w2c == counts
    assert as_lists(TokenCorpus.from_texts(texts, tok, n_workers=0)) == expected
    with ThreadPoolExecutor(1) as thread:
        assert as_lists(TokenCorpus.from_texts(texts, tok, executor=thread)) == expected


def test_padding_and_truncation_are_set_aside_and_left_alone(tokenizer, texts):
    expected = [encoding.ids for encoding in ready(tokenizer).encode_batch(texts)]
    if IS_CLASSIC:
        tokenizer.enable_truncation(8)
        tokenizer.enable_padding(length=8)
    else:
        tokenizer.truncation = tokenizers.Truncation(8)
        tokenizer.padding = tokenizers.Padding(length=8)
    assert as_lists(TokenCorpus.from_texts(texts, tokenizer)) == expected
    assert {len(encoding.ids) for encoding in ready(tokenizer).encode_batch(texts)} == {8}


def test_skipped_ids_another_vocab_and_a_changed_tokenizer(tmp_path):
    def word_level(ids):
        made = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="?"))
        made.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return made

    for b in [5, 4]:
        corpus = TokenCorpus.from_texts(
            ["b a c"], word_level({"a": 0, "?": 2, "b": b}), path=tmp_path
        )
        assert as_lists(corpus) == [[b, 0, 2]]
        assert (len(corpus.vocab), corpus.vocab.unk_idx) == (b + 1, 2)
    other = TokenCorpus.from_texts(["b a b"], corpus.tokenizer, vocab=["xxunk", "b"])
    assert as_lists(other) == [[1, 0, 1]] and other.decode(0) == "b xxunk b"


def test_a_store_built_with_a_users_rule_keeps_the_decoder(tmp_path):
    pieces = {"[UNK]": 0, "token": 1, "##ize": 2}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(pieces))
    made.decoder = tokenizers.decoders.WordPiece()
    TokenCorpus.from_texts(["Tokenize"], Tokenize(made, rules=[str.lower]), path=tmp_path)
    assert TokenCorpus.open(tmp_path).decode(0) == "tokenize"


def test_a_definition_that_tokenizers_cannot_read_leaves_the_ids_usable(tmp_path):
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    settings = Tokenize(made).settings() | {"definition": '{"version": "99.0"}'}
    with scratch_folder(tmp_path) as scratch:
        pieces = [(np.array([0]), np.array([1]))]
        write_store(scratch, pieces, np.dtype("u1"), Vocab(["a"]), settings)
    corpus = TokenCorpus.open(tmp_path)
    assert corpus.vocab[corpus[0][0]] == "a"
    with pytest.raises(ValueError, match="release of tokenizers"):
        corpus.decode(0)


@pytest.mark.parametrize(
    ("name", "special", "path"),
    [
        (GPT2, (None, 50256, 50256, None, None), "gigatoken"),
        (ROBERTA, (1, 0, 2, 3, 50264), "gigatoken"),
        (BERT, (0, 101, 102, 100, 103), "the engine"),
        ("google-bert/bert-base-multilingual-cased", (0, 101, 102, 100, 103), "the engine"),
        (T5, (0, None, 1, 2, None), "the engine"),
        ("FacebookAI/xlm-roberta-base", (1, 0, 2, 3, 250001), "the engine"),
        (SMOL, (2, 1, 2, 0, None), "the engine"),
    ],
)
def test_every_path_gives_a_pretrained_tokenizers_ids(name, special, path, texts):
    "MiniLM's definition is BERT's, and DistilGPT2's is GPT-2's."
    tok, texts = Tokenize(name), texts[:15] + awkward_texts(1000, CHINESE + MARKS)
    own = ready(tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")))
    assert check_every_path(own, texts, tok) == path and tok.special_ids() == special


BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split(pattern):
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def replace(pattern, content):
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def in_turn(key, *steps):
    return {"type": "Sequence", key: list(steps)}


def home_made(normalizer=None, pre=METASPACE, **added):
    "A tokenizer with a piece for every character, and some pieces that reach across spaces."
    letters = sorted({*"".join(awkward_texts(500)), "书", *map(chr, range(33, 324))})
    merges = [[a, b] for a in "a.▁Ġ " for b in "▁Ġ a"] + [["好", "书"]]
    tokens = ["<unk>", *letters, *map("".join, merges)]
    vocab = {token: i for i, token in enumerate(tokens)}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    extra = [{"content": "[SEP]"}, {"content": "<mask>", **added}]
    definition = {
        "version": "1.0",
        "added_tokens": [plain | {"id": len(vocab) + i} | token for i, token in enumerate(extra)],
        "normalizer": normalizer,
        "pre_tokenizer": pre,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>"},
    }
    return ready(tokenizers.Tokenizer.from_str(json.dumps(definition)))


STRIP = {"type": "Strip", "strip_left": False, "strip_right": True}
BERT_NORMALIZER = {"type": "BertNormalizer", "strip_accents": None}
BERT_NORMALIZER |= dict.fromkeys(["clean_text", "handle_chinese_chars", "lowercase"], True)
AS_BERT = {"normalizer": BERT_NORMALIZER, "pre": {"type": "BertPreTokenizer"}}
SAFE = {
    "metaspace": {},
    "prefix space": {"pre": BYTES | {"add_prefix_space": True}, "normalizer": {"type": "NFKC"}},
    "llama 3": {"pre": in_turn("pretokenizers", split(LLAMA_3), BYTES | {"use_regex": False})},
    "collapsing": {
        "normalizer": in_turn(
            "normalizers", {"type": "NFKD"}, {"type": "StripAccents"}, STRIP, replace(" {2,}", "▁")
        )
    },
    "stripping token": {"lstrip": True, "rstrip": True},
    "gpt-2": {"pre": BYTES, "normalizer": {"type": "NFKC"}},
    "token across punctuation": {"pre": BYTES, "content": "b.a"},
    "lowered token": {
        "pre": BYTES,
        "normalizer": {"type": "Lowercase"},
        "content": "b.a",
        "normalized": True,
    },
    "whole word token": {"single_word": True},
    "token of spaces": {"content": "  "},
    "bert": AS_BERT | {"lstrip": True, "rstrip": True},
    "bert, token across punctuation": AS_BERT | {"content": "b.a", "normalized": True},
    "bert, Chinese token": AS_BERT | {"content": "好书"},
    "bert, whole word token": AS_BERT | {"single_word": True},
    "bert, Chinese kept together": AS_BERT
    | {"normalizer": BERT_NORMALIZER | {"handle_chinese_chars": False}},
}
UNSAFE = {
    "no cut": {"pre": METASPACE | {"split": False}},
    "no pattern": {"pre": BYTES | {"use_regex": False}},
    "cut after spaces": {"pre": split(r"\S+ ?")},
    "prepending": {"normalizer": {"type": "Prepend", "prepend": "▁"}},
    "replacing across": {"normalizer": replace("a b", "b")},
    "stripping left": {"normalizer": STRIP | {"strip_left": True}},
    "token of two words": {"content": "a b"},
    "two words if normalized": {
        "content": "a\xa0b",
        "normalized": True,
        "normalizer": {"type": "NFKC"},
    },
}


@pytest.mark.parametrize("case", [*SAFE, *UNSAFE])
def test_the_engine_is_used_only_where_it_is_exact(case, monkeypatch):
    monkeypatch.setattr(backends._Tokenizers1, "has_fast_bpe", False)
    own = home_made(**(SAFE | UNSAFE)[case])
    texts = awkward_texts(1500, ["a b", "a a", "b.a", "B.A", "好书", "书"])
    assert check_every_path(own, texts) == ("the engine" if case in SAFE else "tokenizers")
    if case in UNSAFE and IS_CLASSIC:  # A text on which word by word would be wrong
        assert own.encode("a b a a").ids != [
            i for word in ("a", " b", " a", " a") for i in own.encode(word).ids
        ]


def byte_level(pre=BYTES, normalizer=None, model=None, **added):
    "A piece for every byte, and merges that show whether a text was cut after a, 1, . or a space."
    alphabet = [*map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])]
    merges = [[a, b] for a in "a1.'ĠĊ" for b in alphabet]
    vocab = {token: i for i, token in enumerate([*alphabet, *map("".join, merges), "the"])}
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    extra = [{"content": "</s>"}, {"content": "<mask>", **added}]
    tokens = [plain | {"id": len(vocab) + i, "special": True} | t for i, t in enumerate(extra)]
    definition = {"version": "1.0", "added_tokens": tokens, "pre_tokenizer": pre}
    definition["normalizer"] = normalizer
    definition["model"] = {"type": "BPE", "vocab": vocab, "merges": merges} | (model or {})
    return ready(tokenizers.Tokenizer.from_str(json.dumps(definition)))


def by_pattern(pattern, **options):
    return in_turn("pretokenizers", split(pattern) | options, BYTES | {"use_regex": False})


QWEN_2 = {"pre": by_pattern(LLAMA_3.replace("{1,3}", "")), "normalizer": {"type": "NFC"}}
FOR_GIGATOKEN = {
    "gpt-2": {},
    "llama 3": {"pre": by_pattern(LLAMA_3), "model": {"ignore_merges": True}},
    "qwen 2": QWEN_2,
    "normalized token": QWEN_2 | {"normalized": True, "lstrip": True},
    "stripping token": {"lstrip": True, "rstrip": True},
}
NOT_FOR_GIGATOKEN = {
    "no pattern": {"pre": BYTES | {"use_regex": False}},
    "another pattern": {"pre": by_pattern(r"\S+ ?")},
    "another behavior": {"pre": by_pattern(LLAMA_3, behavior="MergedWithNext")},
    "a further step": {
        "pre": in_turn("pretokenizers", {"type": "Digits", "individual_digits": True}, BYTES)
    },
    "lower case": {"normalizer": {"type": "Lowercase"}},
    "whole word token": {"single_word": True},
    "overlapping token": {"content": "a<", "normalized": True},
}


@pytest.mark.parametrize("case", [*FOR_GIGATOKEN, *NOT_FOR_GIGATOKEN])
def test_gigatoken_is_used_only_where_it_is_exact(case):
    own = byte_level(**(FOR_GIGATOKEN | NOT_FOR_GIGATOKEN)[case])
    texts = awkward_texts(
        1500, [*MARKS, "a.", ".a", "'S", "'ſ", "'ll", "1111", "\u212a", "\u1100\u1161"]
    )
    assert (check_every_path(own, texts) == "gigatoken") == (case in FOR_GIGATOKEN)


@pytest.mark.parametrize("name", [GPT2, ROBERTA, SMOL])
def test_byte_level_bpe_is_cut_between_letters_and_marks(name, data, monkeypatch):
    monkeypatch.setattr(huggingface, "has_gigatoken", lambda: False)
    own = ready(tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")))
    around = ["a<s>b", "<|im_start|>a", "'ll", "'re.", "a.é", "é.a", ".\u0301", "a\n", "1.a"]
    texts = texts_of_stems(1000, 0) + awkward_texts(1000, [*around, *MARKS, "a.", ".a"])
    assert check_every_path(own, texts, tok := Tokenize(own)) == "the engine"
    assert b"," in tok.splitter._methods.cuts.marks


def test_gigatoken_is_exact_with_a_prefix_space_and_special_tokens_that_are_split():
    check_every_path(own := byte_level(BYTES | {"add_prefix_space": True}), awkward_texts(1500))
    settings = Tokenize(own).settings()
    settings["options"] = settings["options"] | {"split_special": True}
    assert "<mask>" not in Tokenize.from_settings(settings).batch(["a<mask>"])[0]


@pytest.mark.parametrize("case", ["gpt-2", "qwen 2"])
def test_gigatoken_is_exact_on_every_character(case):
    "The libraries know different versions of Unicode. A text has characters of one category."
    by_category = {}
    for character in map(chr, [*range(0x3500), *range(0xA000, 0xAC20), *range(0xF900, 0x1FC00)]):
        by_category.setdefault(unicodedata.category(character), []).append(character)
    texts = [
        "".join(f"a{c} 1{c} .{c}{c} " for c in characters[start : start + 50])
        for category, characters in by_category.items()
        for start in range(0, len(characters), 500 if category == "Cn" else 50)
    ]
    own = byte_level(**FOR_GIGATOKEN[case])
    assert via(tok := Tokenize(own)) == "gigatoken"
    assert ids_of(tok.batch(texts)) == [encoding.ids for encoding in own.encode_batch(texts)]


def test_gigatoken_is_loaded_only_for_much_text_and_forgets_its_words_after_more(monkeypatch):
    monkeypatch.setattr(gigatoken, "_LEAST_BYTES", 1500)
    monkeypatch.setattr(gigatoken, "_MOST_BYTES", 2500)
    tok, libraries = Tokenize(byte_level()), []
    for _ in range(5):
        assert tok.batch(["a " * 500]) == [tok("a " * 500)]
        libraries.append(tok.engine()._library)
    assert libraries[0] is None and libraries[1] is libraries[3] is not libraries[4]


def test_a_file_or_a_folder_and_the_roles_that_its_config_names(tmp_path, monkeypatch):
    (tmp_path / "char").mkdir()
    file = tmp_path / "char" / "tokenizer.json"
    file.write_text("\ufeff" + Tokenize(home_made()).settings()["definition"], encoding="utf-8")
    config = {"eos_token": {"content": "."}, "pad_token": "b", "bos_token": None}
    file.with_name("tokenizer_config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    for place in [file, file.parent, "./char", "char/tokenizer.json"]:
        tok = pickle.loads(pickle.dumps(Tokenize(place)))
        assert tok("a b") == Tokenize(home_made())("a b")
        assert tok.special_ids()[:3] == (tok.vocab.get("b"), None, tok.vocab.get("."))
    assert Tokenize("char")("ab") == ["a", "b"]

    file.write_text('{"a": 0}')
    with pytest.raises(ValueError, match="can't read .*tokenizer.json"):
        Tokenize(file)
    for place in [tmp_path, "missing.json", "char/missing.json"]:
        with pytest.raises(FileNotFoundError, match="no tokenizer file"):
            Tokenize(place)


def test_settings_that_name_only_unk_and_pad_still_give_every_role(tokenizer):
    settings = Tokenize(tokenizer).settings()
    settings["options"] = {"unk": None, "pad": None, "split_special": False}
    found = Tokenize.from_settings(settings).special_ids()
    assert found in [(None, 50256, 50256, None, None), (0, 101, 102, 100, 103)]


@pytest.mark.parametrize("name", [GPT2, BERT, T5, "bytes"])
def test_transformers_tokenizers(name, texts, tmp_path):
    from transformers import AutoTokenizer, ByT5Tokenizer

    own = ByT5Tokenizer() if name == "bytes" else AutoTokenizer.from_pretrained(name)
    own.add_special_tokens({"pad_token": "<filler>"})
    expected = own(texts)["input_ids"]
    own(texts, truncation=True, max_length=8, padding=True)  # This stays set inside the tokenizer
    corpus = TokenCorpus.from_texts(texts, own, path=tmp_path)
    assert as_lists(corpus) == expected
    ends = own.bos_token_id or own.cls_token_id, own.eos_token_id or own.sep_token_id
    assert corpus.special_ids == (own.pad_token_id, *ends, own.unk_token_id, own.mask_token_id)
    assert (corpus.vocab.pad_idx, corpus.vocab.unk_idx) == (own.pad_token_id, own.unk_token_id)
    assert pickle.loads(pickle.dumps(corpus)).decode(5) == own.decode(expected[5])


@pytest.mark.skipif(not IS_CLASSIC, reason="the other tests already ran on tokenizers 1.0")
def test_the_same_with_tokenizers_1(data):
    if not (folder := os.environ.get("NLPDL_TOKENIZERS_1")):
        pytest.skip("needs tokenizers 1.0: set NLPDL_TOKENIZERS_1 to a folder that holds it")
    # transformers doesn't run with tokenizers 1.0.
    script = (
        "import pytest, sys, tokenizers; assert tokenizers.__version__.startswith('1.');"
        "options = ['-q', '-pno:cacheprovider', '-k', 'not transformers and not xlm'];"
        "sys.exit(pytest.main([sys.argv[1], *options]))"
    )
    paths = os.pathsep.join(filter(None, [os.path.abspath(folder), os.environ.get("PYTHONPATH")]))
    command, environment = (
        [sys.executable, "-c", script, __file__],
        os.environ | {"PYTHONPATH": paths},
    )
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout and "failed" not in result.stdout
