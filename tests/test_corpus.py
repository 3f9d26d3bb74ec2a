"""TokenCorpus in memory: building, indexing, views and display."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from corpora import as_lists, sentences
from fastcore.foundation import L
from hypothesis import given
from hypothesis import strategies as st

from nlpdl import Splitter, TokenCorpus, Tokenize, Vocab
from nlpdl.corpus import contents
from nlpdl.text import counting

DOCS = [[1, 2], [], [3], [4, 5, 6], [7]]


@pytest.mark.parametrize("tok", ["spacy", "space", "char"])
def test_the_corpus_is_the_same_however_it_is_built(tok, tmp_path, monkeypatch):
    texts, tok = [*sentences(300), "", " "], Tokenize(tok)
    expected = TokenCorpus.from_texts(texts, tok)
    assert as_lists(expected) == [[expected.vocab.get(t) for t in tok(text)] for text in texts]

    monkeypatch.setattr(counting, "PART_BYTES", 4000)
    with ThreadPoolExecutor(2) as threads:
        for options in [{"n_workers": 0}, {"executor": threads}, {"path": tmp_path}]:
            for vocab in [None, list(expected.vocab)]:
                corpus = TokenCorpus.from_texts(iter(texts), tok, vocab=vocab, **options)
                assert corpus.vocab == expected.vocab and as_lists(corpus) == as_lists(expected)
                assert corpus.fingerprint() == expected.fingerprint()


@pytest.mark.parametrize("n_words", [2**16 - 1, 2**16, 2**16 + 9])
def test_a_batch_may_have_more_tokens_than_two_bytes_can_number(n_words, tmp_path):
    words = [f"w{number}" for number in range(n_words)]
    texts = [" ".join(words), " ".join(words[-12:])]
    for path in (None, tmp_path):
        corpus = TokenCorpus.from_texts(texts, "space", min_freq=1, max_vocab=None, path=path)
        assert [corpus.decode(0), corpus.decode(1)] == texts


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("texts", [[], ["", ""]])
def test_a_corpus_may_be_empty(texts, is_stored, tmp_path):
    corpus = TokenCorpus.from_texts(texts, "space", path=tmp_path if is_stored else None)
    assert (len(corpus), corpus.n_tokens, len(corpus[[]])) == (len(texts), 0, 0)
    assert corpus.lengths.tolist() == [0] * len(texts) and "<img" in corpus._repr_html_()


@pytest.mark.parametrize("kind", [list, iter, pd.Series])
def test_a_missing_text_names_its_row_in_the_whole_source(kind, monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", 200)
    with pytest.raises((TypeError, ValueError), match="row 77"):
        TokenCorpus.from_texts(kind([*sentences(77), None, ""]), "space")


@pytest.mark.parametrize("vocab", [None, ["a", "b", "xxeos"]])
def test_eos_ends_each_document_once(vocab):
    texts = ["a b", "", "a xxeos", "xxeos b"]
    corpus = TokenCorpus.from_texts(texts, "space", vocab=vocab, min_freq=1, eos=True)
    assert list(map(corpus.decode, range(4))) == ["a b xxeos", "xxeos", "a xxeos", "xxeos b xxeos"]
    assert corpus.eos and corpus[1].tolist() == [corpus.special_ids.eos]


def test_eos_needs_an_end_token():
    with pytest.raises(ValueError, match="needs an end token"):
        TokenCorpus.from_texts(["a"], "space", vocab=["a"], eos=True)
    with pytest.raises(TypeError, match="True or False"):
        TokenCorpus.from_texts(["a"], "space", eos="</s>")


def test_a_splitter_with_a_vocab_and_no_ids_of_its_own_gets_that_vocabs_ids():
    class Words(Splitter):
        vocab = Vocab(["<unk>", "a", "b"])

        def split(self, text):
            return text.split()

    assert as_lists(TokenCorpus.from_texts(["b a c"], Words())) == [[2, 1, 0]]


def test_a_vocab_without_an_unknown_token_refuses_new_words():
    with pytest.raises(KeyError, match="'c' is not in the vocab"):
        TokenCorpus.from_texts(["a c"], "space", vocab=["a", "b"])


@pytest.mark.parametrize(("size", "itemsize"), [(256, 1), (257, 2), (65536, 2), (65537, 4)])
def test_ids_take_the_narrowest_type(size, itemsize):
    vocab = Vocab(map(str, range(size)))
    made = TokenCorpus.from_ids([[size - 1]]), TokenCorpus.from_ids([[size - 1]], vocab)
    for corpus in [*made, TokenCorpus.from_texts([vocab[-1]], "space", vocab=vocab)]:
        assert corpus.ids.itemsize == itemsize
        assert corpus[0].dtype == np.int64 and corpus[0].tolist() == [size - 1]


def test_from_ids_takes_any_sequences_of_integers():
    docs = [(1, 2), np.array([3], np.uint64), torch.tensor([4]), L(5, 6), [], range(2), [2**40]]
    expected = [[1, 2], [3], [4], [5, 6], [], [0, 1], [2**40]]
    assert as_lists(TokenCorpus.from_ids(iter(docs))) == expected


@pytest.mark.parametrize(
    "doc", [[-1], [2], [0.5], ["a"], "text", None, 1, [[0]], [0, [1]], [2**70]]
)
def test_from_ids_names_the_bad_document(doc):
    with pytest.raises((TypeError, ValueError), match="document 2 "):
        TokenCorpus.from_ids([[0], [], doc], ["a", "b"])


@pytest.mark.filterwarnings("ignore:the ids of a view")
@given(st.data())
def test_views_of_views_act_like_lists(data):
    corpus, expected = TokenCorpus.from_ids(DOCS), DOCS
    for _ in range(3):
        n = len(expected)
        if n == 0 or data.draw(st.booleans()):
            index = data.draw(st.slices(n))
            expected = expected[index]
        else:
            index = data.draw(st.lists(st.integers(-n, n - 1), max_size=6))
            expected = [expected[i] for i in index]
        corpus = corpus[index]
        assert as_lists(corpus) == as_lists(pickle.loads(pickle.dumps(corpus))) == expected
        spans = zip(corpus.starts, corpus.lengths, strict=True)
        assert [corpus.ids[start : start + length].tolist() for start, length in spans] == expected
        assert corpus.n_tokens == sum(map(len, expected))


@pytest.mark.parametrize("longest", [9, 900])
def test_ids_and_fields_are_gathered_alike_from_views_pickles_and_stores(longest, tmp_path):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, longest, 30)
    ids, tags = rng.integers(0, 300, lengths.sum()), rng.integers(-100, 200, lengths.sum())
    view = TokenCorpus.from_flat(ids, lengths, fields={"tags": tags})[::-2]
    view.save(tmp_path)
    rows = rng.integers(0, len(view), 40)
    starts = view.lengths[rows] // 3
    for corpus in [view, TokenCorpus.open(tmp_path)]:
        for field, values in [(None, ids), ("tags", tags)]:
            docs = np.split(values, lengths.cumsum()[:-1])[::-2]
            expected = [docs[row][n : 2 * n] for row, n in zip(rows, starts, strict=True)]
            found = pickle.loads(pickle.dumps(corpus)).gather(rows, starts, starts, field)
            assert found.tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize("stretch", [([0], 0, 3), ([0], 3), ([2], -1, 1), ([0], 0, -1), ([5],)])
def test_a_stretch_never_leaves_its_document(stretch):
    with pytest.raises(IndexError):
        TokenCorpus.from_ids(DOCS).gather(*stretch)


@pytest.mark.parametrize("rows", [[0.5], [True, False]])
def test_gather_takes_no_floats_or_masks_for_rows(rows):
    with pytest.raises(TypeError, match="rows"):
        TokenCorpus.from_ids(DOCS).gather(rows)


@pytest.mark.parametrize("fields", [{"tags": [1]}, {"tags": [0.5, 1]}, {"../tags": [1, 2]}])
def test_a_field_needs_a_plain_name_and_an_integer_for_each_token(fields):
    with pytest.raises((TypeError, ValueError), match="tags"):
        TokenCorpus.from_flat([1, 2], [2], fields=fields)


def test_indices_come_in_many_types():
    corpus = TokenCorpus.from_ids(DOCS)
    mask = np.array([True, False, False, True, False])
    for index in [L(0, 3), (0, 3), torch.tensor([0, 3]), np.uint8([0, 3]), range(0, 4, 3), mask]:
        assert as_lists(corpus[index]) == [DOCS[0], DOCS[3]]
    assert as_lists(corpus[torch.tensor([3])]) == [DOCS[3]]
    for index in [3, -2, np.uint8(3), torch.tensor(3)]:
        assert corpus[index].tolist() == DOCS[3]


@pytest.mark.parametrize("index", [5, -6, [0, 5], [-6], [True], np.uint64([2**64 - 1]), [0.0], 1.0])
def test_bad_indices_are_refused(index):
    with pytest.raises((IndexError, TypeError)):
        TokenCorpus.from_ids(DOCS)[index]


def test_a_corpus_cannot_be_changed_through_what_it_hands_out():
    corpus = TokenCorpus.from_ids([[2**40]])
    corpus[0][0] = 0
    assert corpus[0][0] == 2**40
    assert not any(array.flags.writeable for array in (corpus.ids, corpus.starts, corpus.lengths))


def test_fingerprints_tell_data_apart():
    corpus = TokenCorpus.from_ids([[1, 2], [3]])
    others = [TokenCorpus.from_ids(docs) for docs in ([[1], [2, 3]], [[1, 2], [4]])]
    others += [TokenCorpus.from_ids(corpus, list(letters)) for letters in ("abcd", "abce")]
    others += [corpus.with_fields(tags=[[0, 0], [n]]) for n in (0, 1)]
    assert len({c.fingerprint() for c in [corpus, corpus[:1], corpus[::-1], *others]}) == 9
    assert corpus[::-1].fingerprint() == corpus[[1, 0]].fingerprint()


@pytest.mark.parametrize("index", [slice(None), slice(40, 90), slice(None, None, -3), [7, 7], []])
def test_saving_a_view_writes_only_its_documents(index, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_RUN_TOKENS", 16)
    view = TokenCorpus.from_texts(sentences(100), "space")[index]
    view.save(tmp_path)
    stored = TokenCorpus.open(tmp_path)
    assert as_lists(stored) == as_lists(view) and len(stored.ids) == view.n_tokens


def test_the_display_shows_size_coverage_and_lengths():
    corpus = TokenCorpus.from_texts(["a a b", "a", "c c c c"], "space", vocab=["<unk>", "a"])
    facts = dict(corpus[:2].summary().rows)
    assert (facts["documents"], facts["tokens"]) == ("2", "4")
    assert facts["coverage"].startswith("75.00%") and facts["lengths"].startswith("1 to 3")
    assert "37.50%" in corpus._repr_html_() and "<img" in corpus._repr_html_()


def test_decoding_needs_a_vocab():
    with pytest.raises(ValueError, match="no vocab"):
        TokenCorpus.from_ids(DOCS).decode(0)


def test_the_imdb_sample_has_fastais_sizes(imdb_sample):
    corpus = TokenCorpus.from_texts(imdb_sample.text)
    assert len(corpus.vocab) == 7080
    assert corpus[~imdb_sample.is_valid].n_tokens == 252_254
    assert corpus[imdb_sample.is_valid].n_tokens == 66_159
