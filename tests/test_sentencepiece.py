"""SentencePiece gives its own ids, and fastai's subwords train ULMFiT from raw text."""

import io
import pickle
import random
import shutil

import fastai.text.all as stock
import pandas as pd
import pytest
from corpora import as_lists
from engine_forms import FORMS, using
from huggingface_hub import hf_hub_download
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from subword_texts import awkward_texts, ids_of
from ulmfit_tools import tiny_classifier, tiny_lm

from nlpdl import TextDataLoaders, TokenCorpus, Tokenize

SENTENCE = "the cat sat on a mat and then the rat ate that hat , again"
LINES = [" ".join(random.Random(seed).choices(SENTENCE.split(), k=9)) for seed in range(200)]


def trained(**options):
    model = io.BytesIO()
    usual = {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    options.setdefault("model_type", "bpe")
    lines = iter(LINES + awkward_texts(200))
    SentencePieceTrainer.train(sentence_iterator=lines, model_writer=model, **usual | options)
    return model.getvalue()


@pytest.mark.parametrize(
    ("options", "uses_engine"),
    [
        ({}, True),
        ({"model_type": "char"}, True),
        ({"byte_fallback": True, "normalization_rule_name": "nfkc_cf"}, True),
        ({"normalization_rule_name": "identity", "remove_extra_whitespaces": False}, True),
        ({"user_defined_symbols": ["<mask>", "▁the"]}, True),
        ({"model_type": "unigram"}, True),
        ({"model_type": "unigram", "byte_fallback": True}, True),
        ({"model_type": "unigram", "user_defined_symbols": ["<mask>"]}, True),
        ({"model_type": "word"}, False),
        ({"split_by_whitespace": False}, False),
        ({"treat_whitespace_as_suffix": True}, False),
        ({"add_dummy_prefix": False}, False),
        ({"user_defined_symbols": ["a▁b"]}, False),
    ],
    ids=str,
)
def test_ids_are_the_processors_own(options, uses_engine):
    own = SentencePieceProcessor(model_proto=trained(**options), add_bos=True, add_eos=True)
    tok, texts = Tokenize(own), LINES + awkward_texts(1500)
    for form in FORMS:
        with using(form):
            assert ids_of(tok.batch(texts, 2)) == own.encode(texts)
    assert (tok.splitter.via == "the engine") == uses_engine


def test_own_normalization_rules_and_symbols_give_the_processors_ids(tmp_path):
    (tmp_path / "rules.tsv").write_text("74 20 61\t78\n")  # "t a" becomes "x"
    for options in [
        {"normalization_rule_tsv": str(tmp_path / "rules.tsv")},
        {"user_defined_symbols": ["at"]},
    ]:
        own = SentencePieceProcessor(model_proto=trained(**options))
        assert ids_of(Tokenize(own).batch(LINES)) == own.encode(LINES)


def test_ties_that_rounding_decides_fall_as_in_the_whole_text(imdb_sample):
    file = hf_hub_download("google-t5/t5-small", "spiece.model")
    own, tok = SentencePieceProcessor(file), Tokenize(file)
    unknown = ["好" * n + " Hmmm **** is it????" for n in range(0, 3000, 100)]
    texts = [*imdb_sample.text[:200], *unknown, " ".join(imdb_sample.text[:100])]
    expected = own.encode(texts)
    assert (
        len({tuple(ids[-12:]) for ids in expected[200:-1]}) > 1
    )  # The same words, cut in two ways
    for form in FORMS:
        with using(form):
            assert ids_of(tok.batch(texts, 2)) == expected
    assert tok.splitter.via == "the engine" and tok.splitter.rounding_check
    assert tok.special_ids() == (0, None, 1, 2, None)


def test_stores_and_pickles_hold_the_model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "cats.model").write_bytes(model := trained(model_type="bpe"))
    own, tok = SentencePieceProcessor(model_proto=model), Tokenize(folder)
    assert tok.fingerprint() == Tokenize(own).fingerprint() != Tokenize("space").fingerprint()
    TokenCorpus.from_texts(LINES, str(folder / "cats.model"), path=tmp_path / "store")
    shutil.rmtree(folder)

    corpus = TokenCorpus.open(tmp_path / "store")
    assert as_lists(corpus) == own.encode(LINES) and corpus.decode(0) == LINES[0]
    assert corpus.special_ids == (None, 1, 2, 0, None)
    for twin in (corpus.tokenizer, pickle.loads(pickle.dumps(tok))):
        assert twin("that cat") == own.encode_as_pieces("that cat")


def test_what_is_no_model_is_refused(tmp_path):
    for content in (b"", b"<html>"):
        (tmp_path / "a.model").write_bytes(content)
        with pytest.raises(ValueError, match="a.model is empty, damaged or not"):
            Tokenize(tmp_path / "a.model")
    with pytest.raises(FileNotFoundError, match="b.model"):
        Tokenize("somewhere/b.model")
    with pytest.raises(ValueError, match="enable_sampling"):
        Tokenize(SentencePieceProcessor(model_proto=trained(), enable_sampling=True))
    with pytest.raises(ValueError, match="no model yet"):
        Tokenize(stock.SubwordTokenizer(cache_dir=tmp_path))("text")


def test_ulmfit_with_subwords_from_raw_german_to_an_exported_classifier(data, tmp_path):
    "The label says whether a caption shows a man or a dog."
    captions = (data / "multi30k/raw/train.de").read_text(encoding="utf-8").splitlines()
    dogs = [text for text in captions if "Hund" in text and "Mann" not in text][:200]
    men = [text for text in captions if "Mann" in text and "Hund" not in text][:200]
    frame = pd.DataFrame({"text": dogs + men, "label": ["dog"] * 200 + ["man"] * 200})
    subwords = stock.SubwordTokenizer(lang="de", vocab_sz=400, cache_dir=tmp_path / "spm")
    tok = Tokenize(subwords)
    options = {"text_col": "text", "tok_tfm": tok, "path": tmp_path, "bs": 16, "seed": 0}

    lm = tiny_lm(TextDataLoaders.from_df(frame, is_lm=True, seq_len=30, **options))
    lm.fit(1, 1e-2)
    lm.save_encoder("encoder")
    fastais = stock.Tokenizer(subwords)
    assert tok.batch(frame.text) == [list(fastais(text)) for text in frame.text]
    assert tok.decode(tok("Ein Hund läuft.")) == "xxbos xxmaj ein xxmaj hund läuft."
    assert lm.dls.vocab[tok.special_ids(lm.dls.vocab).bos] == "▁xxbos"

    dls = TextDataLoaders.from_df(frame, label_col="label", text_vocab=lm.dls.vocab, **options)
    learn = tiny_classifier(dls, metrics=stock.accuracy).load_encoder("encoder")
    learn.unfreeze()
    learn.fit(4, 2e-2)
    assert learn.validate()[1] > 0.8
    learn.export()
    TokenCorpus.from_texts(dogs, tok, path=tmp_path / "store")
    shutil.rmtree(tmp_path / "spm")

    with pytest.warns(UserWarning, match="pickle"):
        loaded = stock.load_learner(tmp_path / "export.pkl")
    new = ["Ein brauner Hund rennt über die Wiese.", "Ein Mann liest eine Zeitung."]
    assert [loaded.predict(text)[0] for text in new] == ["dog", "man"]
    assert TokenCorpus.open(tmp_path / "store").tokenizer(new[0]) == tok(new[0])
