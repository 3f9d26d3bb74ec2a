"""Hugging Face tokenizers give their own ids, vocab and text."""

import json
import os
import pickle
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
from corpora import as_lists
from huggingface_hub import hf_hub_download
from subword_texts import awkward_texts, ids_of

from nlpdl import TokenCorpus, Tokenize, Vocab
from nlpdl.corpus.store import scratch_folder, write_store
from nlpdl.text.splitters import backends

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
ROBERTA, T5 = "FacebookAI/roberta-base", "google-t5/t5-small"
IS_CLASSIC = not hasattr(tokenizers.Tokenizer, "compile")


def ready(tokenizer):
    return tokenizer if IS_CLASSIC else tokenizer.compile()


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
    ("name", "special"),
    [
        (GPT2, (None, 50256, 50256, None, None)),
        (BERT, (0, 101, 102, 100, 103)),
        (ROBERTA, (1, 0, 2, 3, 50264)),
        (T5, (0, None, 1, 2, None)),
        ("FacebookAI/xlm-roberta-base", (1, 0, 2, 3, 250001)),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", (2, 1, 2, 0, None)),
    ],
)
def test_the_shortcut_gives_a_pretrained_tokenizers_ids(name, special, texts):
    "MiniLM's definition is BERT's, and DistilGPT2's is GPT-2's."
    tok, texts = Tokenize(name), texts[:15] + awkward_texts(1000)
    is_fast_by_itself = not IS_CLASSIC and '"merges"' in tok.settings()["definition"]
    assert (tok.engine() is None) == is_fast_by_itself and tok.special_ids() == special
    own = ready(tokenizers.Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")))
    assert ids_of(tok.batch(texts)) == [encoding.ids for encoding in own.encode_batch(texts)]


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
    letters = sorted({*"".join(awkward_texts(500)), *map(chr, range(33, 324))})
    merges = [[a, b] for a in "a.▁Ġ " for b in "▁Ġ a"]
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
    "token across punctuation": {"pre": BYTES, "content": "b.a"},
    "lowered token": {
        "pre": BYTES,
        "normalizer": {"type": "Lowercase"},
        "content": "b.a",
        "normalized": True,
    },
    "whole word token": {"single_word": True},
    "token of spaces": {"content": "  "},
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
def test_the_shortcut_is_taken_only_where_it_is_exact(case, monkeypatch):
    monkeypatch.setattr(backends._Compiled, "has_fast_bpe", False)
    own, texts = (
        home_made(**(SAFE | UNSAFE)[case]),
        awkward_texts(1500, ["a b", "a a", "b.a", "B.A"]),
    )
    tok = Tokenize(own)
    expected = [encoding.ids for encoding in own.encode_batch(texts)]
    assert ids_of(tok.batch(texts, 0)) == expected
    assert (tok.splitter.engine() is not None) == (case in SAFE)
    if case in UNSAFE and IS_CLASSIC:  # A text on which word by word would be wrong
        assert own.encode("a b a a").ids != [
            i for word in ("a", " b", " a", " a") for i in own.encode(word).ids
        ]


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
