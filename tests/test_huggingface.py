"""Hugging Face tokenizers give their own ids, vocab and text."""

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

from nlpdl import TokenCorpus, Tokenize, Vocab
from nlpdl.corpus.store import scratch_folder, write_store

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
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


@pytest.mark.parametrize("name", [GPT2, BERT, "bytes"])
def test_transformers_tokenizers(name, texts, tmp_path):
    from transformers import AutoTokenizer, ByT5Tokenizer

    own = ByT5Tokenizer() if name == "bytes" else AutoTokenizer.from_pretrained(name)
    own.add_special_tokens({"pad_token": "<filler>"})
    expected = own(texts)["input_ids"]
    own(texts, truncation=True, max_length=8, padding=True)  # This stays set inside the tokenizer
    corpus = TokenCorpus.from_texts(texts, own, path=tmp_path)
    assert as_lists(corpus) == expected
    assert (corpus.vocab.pad_idx, corpus.vocab.unk_idx) == (own.pad_token_id, own.unk_token_id)
    assert pickle.loads(pickle.dumps(corpus)).decode(5) == own.decode(expected[5])


@pytest.mark.skipif(not IS_CLASSIC, reason="the other tests already ran on tokenizers 1.0")
def test_the_same_with_tokenizers_1(data):
    if not (folder := os.environ.get("NLPDL_TOKENIZERS_1")):
        pytest.skip("needs tokenizers 1.0: set NLPDL_TOKENIZERS_1 to a folder that holds it")
    # transformers doesn't run with tokenizers 1.0.
    script = (
        "import pytest, sys, tokenizers; assert tokenizers.__version__.startswith('1.');"
        "sys.exit(pytest.main([sys.argv[1], '-q', '-pno:cacheprovider', '-k', 'not transformers']))"
    )
    paths = os.pathsep.join(filter(None, [os.path.abspath(folder), os.environ.get("PYTHONPATH")]))
    command, environment = (
        [sys.executable, "-c", script, __file__],
        os.environ | {"PYTHONPATH": paths},
    )
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "7 passed" in result.stdout
