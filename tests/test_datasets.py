"""`Numericalize`, and corpora as fastai datasets."""

import pickle
import random
import shutil

import fastai.text.all as stock
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ulmfit_tools import (
    assert_same_batches,
    items_of,
    made_up_reviews,
    shown_rows,
    tiny_classifier,
    tiny_lm,
)

from nlpdl import (
    LanguageModelLoader,
    Numericalize,
    TextDataLoaders,
    TokenAccuracy,
    TokenBudgetLoader,
    TokenCorpus,
    Tokenize,
    Vocab,
)
from nlpdl.loaders.arrays import as_corpus, as_targets
from nlpdl.loaders.datasets import as_dataset
from nlpdl.loaders.fields import TokenLabels
from nlpdl.loaders.pipelines import entries

REVIEWS = made_up_reviews()
TEXTS = REVIEWS.review.tolist()


@pytest.fixture(scope="module")
def corpus():
    return TokenCorpus.from_texts(TEXTS)


@given(
    st.lists(st.lists(st.sampled_from([*"abcdefgh", "xxbos", "xxfake"]), min_size=1), min_size=2),
    st.integers(1, 4),
    st.integers(1, 20),
    st.randoms(),
)
def test_vocab_and_ids_are_fastais(texts, min_freq, max_vocab, random):
    rows = random.sample(range(len(texts)), len(texts))
    splits = [rows[1:], rows[:1]]
    theirs = stock.TfmdLists(texts, stock.Numericalize(None, min_freq, max_vocab), splits=splits)
    for items, start in (texts, []), (list(map(" ".join, texts)), [Tokenize("space")]):
        transforms = [*start, Numericalize(None, min_freq, max_vocab)]
        ours = stock.TfmdLists(items, transforms, splits=splits)
        assert ours.vocab == theirs.vocab
        assert [ids.tolist() for ids in ours.train] == [ids.tolist() for ids in theirs.train]


def test_behind_fastais_tokenizer():
    def build(numericalize):
        tokenizer = stock.Tokenizer.from_df("review", n_workers=0)
        pipeline = [stock.ColReader("text"), tokenizer, numericalize]
        return stock.Datasets(REVIEWS, [pipeline], splits=stock.ColSplitter()(REVIEWS))

    ours, theirs = build(Numericalize()), build(stock.Numericalize())
    assert ours.vocab == theirs.vocab and items_of(ours) == items_of(theirs)
    assert ours.decode(ours[0]) == theirs.decode(theirs[0])
    assert [(ids.tolist(),) for ids in as_corpus(ours.valid)] == items_of(theirs.valid)


def test_setup_on_a_batch_of_tokens():
    batch, ours, theirs = Tokenize().batch(TEXTS), Numericalize(), stock.Numericalize()
    ours.setup(batch)
    theirs.setup(list(batch))
    assert ours.vocab == theirs.vocab


@pytest.mark.parametrize("vocab", [None, ["xxunk", "a", "xxfake", "xxfake"]])
def test_a_literal_xxfake_gets_fastais_id_also_after_pickling(vocab):
    tokens = ["a", "xxfake"] * 3
    ours, theirs = Numericalize(vocab), stock.Numericalize(vocab)
    lists = stock.TfmdLists([" ".join(tokens)], [Tokenize("space"), ours])
    theirs.setup([tokens])
    for ids in lists[0], ours(tokens), pickle.loads(pickle.dumps(ours))(tokens):
        assert ids.tolist() == theirs(tokens).tolist()


def test_setup_on_texts_that_are_not_tokenized_is_refused():
    with pytest.raises(TypeError, match="lists of tokens.*TfmdLists"):
        stock.Pipeline([Tokenize(), Numericalize()]).setup(TEXTS)


def test_unknown_words_leave_no_trace_and_an_empty_text_is_int64():
    numericalize = Numericalize(["xxunk", "xxpad", "film"])
    assert numericalize(["film", "new", "newer"]).tolist() == [2, 0, 0]
    assert len(numericalize.o2i) == 3
    assert numericalize([]).dtype == torch.int64


def test_the_unknown_token_is_the_vocabs_also_after_pickling():
    numericalize = Numericalize(Vocab(["_", "a", "?"], unk="?", pad="_"))
    assert pickle.loads(pickle.dumps(numericalize))(["a", "b"]).tolist() == [1, 2]
    assert Numericalize(["_unk_", "a"])(["b"]).tolist() == [0]
    with pytest.raises(KeyError, match="'b'"):
        Numericalize(Vocab(["a"]))(["b"])


@pytest.mark.parametrize("tokens", ["not tokens", None, [1, 2]])
def test_only_tokens_are_numericalized(tokens):
    with pytest.raises(TypeError, match="tokens"):
        Numericalize(["xxunk"])(tokens)


def test_subclasses_and_transforms_for_one_split_are_obeyed():
    class Shifted(Numericalize):
        def encodes(self, tokens: list):
            return stock.TensorText([self.o2i[token] + 100 for token in tokens])

    lists = stock.TfmdLists(["a a a"], [Tokenize("space"), Shifted()])
    assert as_corpus(lists)[0].tolist() == [109] * 3

    upper = stock.Transform(lambda text: text.upper(), split_idx=0)
    pipeline = [upper, Tokenize("space"), Numericalize(["xxunk", "a", "A"])]
    lists = stock.TfmdLists(["a", "a"], pipeline, splits=[[0], [1]])
    assert (as_corpus(lists.train)[0].tolist(), as_corpus(lists.valid)[0].tolist()) == ([2], [1])


@pytest.mark.parametrize(
    "targets, expected, kind",
    [
        ([2, 0, 2], [2, 0, 2], stock.TensorCategory),
        (np.array([True, False, True]), [1, 0, 1], stock.TensorCategory),
        (torch.tensor([-1, 1, 1]), [0, 1, 1], stock.TensorCategory),
        (pd.Series(["b", "a", "b"], [7, 8, 9]), [1, 0, 1], stock.TensorCategory),
        (
            pd.Series(pd.Categorical(["b", "a", "b"], ["c", "b", "a"])),
            [1, 2, 1],
            stock.TensorCategory,
        ),
        ([1, -100, 0], [1, -100, 0], stock.TensorCategory),
        ([1, -100, -1], [1, -100, 0], stock.TensorCategory),
        (pa.array([2, 0, 2]), [2, 0, 2], stock.TensorCategory),
        (pa.chunked_array([["b"], ["a", "b"]]), [1, 0, 1], stock.TensorCategory),
        (pa.DictionaryArray.from_arrays([1, 2, 1], list("cba")), [1, 2, 1], stock.TensorCategory),
        (pa.array([["b"], ["a", "b"], []]), [[0, 1], [1, 1], [0, 0]], stock.TensorMultiCategory),
        (pa.array([[1], [0, -100], [2]]), [[1], [0, -100], [2]], TokenLabels),
        (polars.Series([0.5, 1, 2]), [0.5, 1, 2], torch.Tensor),
        ([0.5, 1, 2], [0.5, 1, 2], torch.Tensor),
        (np.array([[0.5, 1]] * 3), [[0.5, 1]] * 3, torch.Tensor),
        ([[0, 1], [1, 1], [0, 0]], [[0, 1], [1, 1], [0, 0]], stock.TensorMultiCategory),
        ([["b"], ["a", "b"], []], [[0, 1], [1, 1], [0, 0]], stock.TensorMultiCategory),
        ([[5, 6], [7], [8]], [[5, 6], [7], [8]], TokenCorpus),
    ],
)
def test_kinds_of_targets(targets, expected, kind):
    dataset = as_dataset([[3], [4, 5], [6]], targets)
    column = as_targets(dataset)
    assert type(column) is kind and [value.tolist() for value in entries(column)] == expected
    assert [target for _, target in items_of(dataset)] == expected


@pytest.mark.parametrize(
    "targets, message",
    [
        ([0], "2 texts but 1 targets"),
        (["a", None], "item 1"),
        (["a", np.nan], "item 1"),
        ([[1], None], "item 1"),
        (pa.array([1, None]), "item 1"),
    ],
)
def test_bad_targets(targets, message):
    with pytest.raises(ValueError, match=message):
        as_dataset([[3], [4]], targets)


def test_pairs_of_ids_and_labels():
    dataset = as_dataset([(torch.tensor([3, 4]), 1), (torch.tensor([5]), 0)])
    assert items_of(dataset) == [([3, 4], 1), ([5], 0)]


def test_a_corpus_without_a_vocab_iterates_and_shows():
    loader = LanguageModelLoader(TokenCorpus.from_ids([range(9)]), bs=2, seq_len=4)
    assert [x.tolist() for x, _ in loader] == [[[0, 1, 2, 3], [4, 5, 6, 7]]]
    assert shown_rows(loader.show_batch)[0] == ["0 1 2 3", "1 2 3 4"]
    with pytest.raises(ValueError, match="vocab"):
        stock.DataLoaders(loader, loader).test_dl(["a text"])


def exported(learn, path):
    learn.export(path / "export.pkl")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = stock.load_learner(path / "export.pkl")
    assert not any(len(loader.dataset) for loader in loaded.dls)
    return loaded


def test_a_language_model_on_a_bare_corpus(corpus, tmp_path):
    loaders = [LanguageModelLoader(part, bs=4, bptt=20) for part in (corpus[:30], corpus[30:])]
    learn = tiny_lm(stock.DataLoaders(*loaders))
    learn.fit(1)
    assert shown_rows(learn.dls.show_batch)[0][0].startswith("xxbos")
    assert exported(learn, tmp_path).predict("GREAT film", 2, no_bar=True).startswith("GREAT film")


def test_a_classifier_on_stores_that_are_then_deleted(corpus, tmp_path):
    corpus[:30].save(tmp_path / "data" / "train")
    corpus[30:].save(tmp_path / "data" / "valid")
    stores, labels = (tmp_path / "data" / "train", tmp_path / "data" / "valid"), REVIEWS.label
    dls = TextDataLoaders.from_corpus(*stores, labels[:30], labels[30:], bs=4)
    learn = tiny_classifier(dls)
    learn.fit(1)
    probabilities, targets = learn.get_preds()
    assert [dls.vocab[1][target] for target in targets] == labels[30:].tolist()
    assert np.allclose(learn.get_preds(dl=dls.test_dl(corpus[30:]))[0], probabilities)
    assert shown_rows(learn.show_results, max_n=1)[0][1] in set(labels)
    assert len(shown_rows(stock.Interpretation.from_learner(learn).plot_top_losses, 6)) == 6
    learn.export(tmp_path / "export.pkl")
    shutil.rmtree(tmp_path / "data")
    with pytest.warns(UserWarning, match="pickle"):
        learn = stock.load_learner(tmp_path / "export.pkl")
    assert np.allclose(learn.predict(TEXTS[30])[2], probabilities[0], atol=1e-5)


def test_a_classifier_with_class_ids(corpus, tmp_path):
    loader = TokenBudgetLoader(corpus, REVIEWS.long.to_numpy(), bs=4, padding="chunks")
    learn = tiny_classifier(stock.DataLoaders(loader, loader))
    label, index, probabilities = exported(learn, tmp_path).predict(TEXTS[0])
    assert label == str(int(index)) and len(probabilities) == 2


@pytest.mark.parametrize("backwards", [False, True])
def test_from_corpus_equals_from_df(corpus, backwards):
    options = {"bs": 4, "seed": 1, "backwards": backwards}
    mask = REVIEWS.is_valid.to_numpy()
    dls = TextDataLoaders.from_corpus(corpus[~mask], corpus[mask], **options)
    expected = TextDataLoaders.from_df(REVIEWS, is_lm=True, valid_col="is_valid", **options)
    assert_same_batches(dls.train, expected.train)
    assert_same_batches(dls.valid, expected.valid)
    assert dls.test_dl(["the film"]).items[0].equal(expected.test_dl(["the film"]).items[0])


def test_from_corpus_pads_source_and_target_apart(corpus):
    titles = TokenCorpus.from_texts(REVIEWS.title)
    dls = TextDataLoaders.from_corpus(corpus[:30], corpus[30:], titles[:30], titles[30:], bs=10)
    x, y = dls.valid.one_batch()
    assert (x.shape[1], y.shape[1]) == (corpus[30:].lengths.max(), titles[30:].lengths.max())


def test_corpora_with_other_vocabs_are_refused(corpus):
    other = TokenCorpus.from_texts(TEXTS[30:])
    with pytest.raises(ValueError, match="vocab"):
        TextDataLoaders.from_corpus(corpus, other)
    with pytest.raises(ValueError, match="vocab"):
        TextDataLoaders.from_corpus(corpus, corpus, bs=2).test_dl(other)


def test_a_filtered_series_of_ids_is_read_by_position():
    ids = pd.Series([[2, 3, 4], [5, 6]], index=[7, 9])
    x, y = LanguageModelLoader(ids, bs=1, seq_len=4).one_batch()
    assert (x.tolist(), y.tolist()) == ([[2, 3, 4, 5]], [[3, 4, 5, 6]])


@pytest.mark.parametrize(
    "labels",
    [[[1, -100, 0], [2]], [[0, 1], [1, 1]], [[4, 2], [0, 3]], np.array([[0, -100], [1, 1]])],
    ids=["ragged", "flags", "classes", "array"],
)
def test_labels_for_each_token_stay_beside_the_ids(labels):
    texts, expected = [[7] * len(row) for row in labels], [list(row) for row in labels]
    by_row = [[lambda row: stock.TensorText(texts[row])], [lambda row: torch.tensor(labels[row])]]
    for dataset in (
        as_dataset(texts, labels),
        as_dataset(list(zip(texts, labels, strict=True))),
        as_dataset(TokenCorpus.from_ids(texts, fields={"labels": labels})),
        stock.Datasets([0, 1], by_row),
    ):
        column = as_targets(dataset)
        assert isinstance(column, TokenLabels) and items_of(dataset)[1] == (texts[1], expected[1])
        assert column.corpus.gather([0, 1], field=column.field).tolist() == sum(expected, [])


def test_labels_for_each_token_must_be_as_many_as_the_tokens():
    with pytest.raises(ValueError, match="document 1 has 1 tokens, but 3 labels"):
        as_dataset([[3, 4], [5]], [[0, 1], [-100, 0, 1]])


def test_tags_have_the_same_ids_in_both_splits():
    corpus = TokenCorpus.from_texts(["Ann left Oslo", "to Oslo", "Oslo"], "space", min_freq=1)
    tags = [["PER", "O", "LOC"], ["O", "LOC"], ["PER"]]
    dls = TextDataLoaders.from_corpus(corpus[:2], corpus[2:], tags[:2], tags[2:], bs=2)
    assert list(dls.vocab[1]) == ["LOC", "O", "PER"]
    assert sorted(dls.one_batch()[1].tolist()) == [[1, 0, -100], [2, 1, 0]]
    assert dls.valid.one_batch()[1].tolist() == [[2]]
    assert dls.valid.decode_batch(dls.valid.one_batch()) == [("Oslo", ["PER"])]
    with pytest.raises(ValueError, match="backwards"):
        TextDataLoaders.from_corpus(corpus, corpus, tags, tags, backwards=True)


def test_a_store_without_its_tokenizer_asks_for_it(tmp_path):
    letters = Tokenize(lambda texts: map(list, texts), rules=[])
    expected = TokenCorpus.from_texts(["abc", "cba"] * 5, letters, path=tmp_path / "s")[0].tolist()
    stores = [tmp_path / "s"] * 2
    with pytest.raises(ValueError, match="tok_tfm="):
        TextDataLoaders.from_corpus(*stores, bs=2).test_dl(["abc"])
    dls = TextDataLoaders.from_corpus(*stores, tok_tfm=letters, bs=2)
    assert dls.test_dl(["abc"]).dataset[0][0].tolist() == expected


def test_targets_of_both_splits_as_a_frame_or_a_categorical(corpus):
    flags = pd.DataFrame({"sport": [0, 1, 1, 0, 0, 1], "art": [1, 1, 0, 0, 1, 0]})
    dls = TextDataLoaders.from_corpus(corpus[:4], corpus[4:6], flags[:4], flags[4:], bs=2)
    assert as_targets(dls.valid_ds).tolist() == [[0, 1], [1, 0]]
    sizes = pd.Categorical(["small", "large"] * 3, ["small", "medium", "large"])
    dls = TextDataLoaders.from_corpus(corpus[:4], corpus[4:6], sizes[:4], sizes[4:], bs=2)
    assert as_targets(dls.valid_ds).tolist() == [0, 2]


def test_a_text_whose_target_is_ignored_has_no_class_and_counts_for_nothing():
    corpus = TokenCorpus.from_texts(["a b", "b c", "c a", "a a"], min_freq=1)
    labels = [1, -100, 0, 1]
    dls = TextDataLoaders.from_corpus(corpus, corpus, labels, labels, bs=4)
    assert list(dls.vocab[1]) == [0, 1]
    assert [row[1] for row in shown_rows(dls.valid.show_batch)] == ["1", "", "0", "1"]
    learn = tiny_classifier(dls)
    learn.metrics = TokenAccuracy()
    labelled = TextDataLoaders.from_corpus(corpus, corpus[[0, 2, 3]], labels, [1, 0, 1], bs=4)
    assert list(learn.validate()) == pytest.approx(list(learn.validate(dl=labelled.valid)))


def test_a_batch_without_any_target_leaves_the_training_loss_a_number():
    corpus = TokenCorpus.from_texts(["a b"] * 8, min_freq=1)
    labels = [0, 1] + [-100] * 6
    learn = tiny_classifier(TextDataLoaders.from_corpus(corpus, corpus, labels, labels, bs=2))
    learn.fit(1)
    assert np.isfinite(learn.recorder.values[0]).all()


def test_ids_may_be_an_arrow_array():
    assert items_of(as_dataset(pa.array([[3, 4], [5]]), [0, 1])) == [([3, 4], 0), ([5], 1)]


def rarely_shout(text):
    return text.upper() if random.random() < 1e-9 else text


def shuffle_in_place(tokens, rng=random.Random(0)):  # noqa: B008
    rng.shuffle(tokens)
    return tokens


class DropInTraining(stock.Transform):
    split_idx = 0

    def encodes(self, ids):
        return ids[torch.rand(len(ids)) < 0.9]


@pytest.mark.parametrize(
    ("place", "transform"), [(0, rarely_shout), (1, shuffle_in_place), (2, DropInTraining())]
)
def test_a_random_transform_in_a_pipeline_is_refused(place, transform):
    pipeline = [Tokenize(), Numericalize(min_freq=1)]
    pipeline.insert(place, transform)
    with pytest.raises(ValueError, match="is random.*after_item="):
        stock.Datasets(["a fine old film"] * 9, [pipeline]).dataloaders(dl_type=TokenBudgetLoader)


def test_a_transform_that_changes_its_input_is_not_taken_for_a_random_one():
    def add_mark(tokens):
        tokens.append("!")
        return tokens

    dataset = stock.Datasets(["a film"] * 3, [[Tokenize(), add_mark, Numericalize(min_freq=1)]])
    assert as_corpus(dataset).decode(2) == "xxbos a film !"


def test_transforms_may_pass_iterators_to_each_other():
    pipeline = [
        lambda text: iter(text.split()),
        lambda words: list(words),
        Numericalize(["xxunk", "a", "film"]),
    ]
    assert as_corpus(stock.Datasets(["a film"] * 3, [pipeline]))[2].tolist() == [1, 2]


def test_a_huge_class_id_is_refused_before_it_fills_memory():
    with pytest.raises(ValueError, match="2,000,000,000.*Categorical"):
        as_dataset([[2], [3]], [1, 2 * 10**9])
    assert as_dataset([[2], [3]], pd.Categorical([1, 2 * 10**9]))[1][1] == 1
