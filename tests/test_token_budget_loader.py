"""TokenBudgetLoader: its batches, and what a real fastai Learner makes of them."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.all import (
    AWD_LSTM,
    CategoryBlock,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    Datasets,
    IndexSplitter,
    Learner,
    Pad_Chunk,
    TensorCategory,
    TensorMultiCategory,
    TensorText,
    TextBlock,
    TfmdLists,
    Transform,
    accuracy,
    load_learner,
    pad_input_chunk,
    set_seed,
    text_classifier_learner,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import TokenAccuracy, TokenBudgetLoader, TokenCorpus, TokenPerplexity

PAD = 1
TINY = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


def documents(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 20, length).tolist() for length in lengths]


def unpadded(rows):
    return [[token for token in row if token != PAD] for row in rows.tolist()]


def quiet(learn):
    learn.remove_cb(learn.progress)
    learn.logger = lambda *_: None
    return learn


class BagOfWords(torch.nn.Module):
    "Its output doesn't depend on padding."

    def __init__(self, n_out):
        super().__init__()
        self.bag = torch.nn.EmbeddingBag(20, n_out, mode="sum", padding_idx=PAD)

    def forward(self, x):
        return self.bag(x.as_subclass(torch.Tensor))


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20)), min_size=1, max_size=30),
    st.sampled_from(["right", "left", "chunks"]),
    st.booleans(),
)
def test_pairs_come_once_each_side_at_its_own_width(pairs, padding, shuffle):
    sides = [documents(lengths, seed) for seed, lengths in enumerate(zip(*pairs, strict=True))]
    corpora = map(TokenCorpus.from_ids, sides)
    options = {"padding": padding, "seq_len": 4, "shuffle": shuffle, "training": False, "seed": 0}
    loader = TokenBudgetLoader(*corpora, max_tokens=48, **options)
    order, n_batches, share = loader.get_idxs(), len(loader), loader.padding_share
    batches = list(loader)

    assert sorted(order) == list(range(len(pairs))) and len(batches) == n_batches
    for side, tensors in zip(sides, zip(*batches, strict=True), strict=True):
        assert sum(map(unpadded, tensors), []) == [side[index] for index in order]
        for tensor in tensors:
            step, longest = 4 if padding == "chunks" else 1, max(1, *map(len, unpadded(tensor)))
            assert type(tensor) is TensorText and tensor.dtype == torch.int64
            assert tensor.numel() <= 48 and tensor.shape[1] == -(-longest // step) * step
    cells = torch.cat([tensor.flatten() for batch in batches for tensor in batch])
    assert share == pytest.approx(float((cells == PAD).double().mean()))


@pytest.mark.parametrize(
    ("targets", "kind", "dtype"),
    [
        ([2, 0, 1], TensorCategory, torch.int64),
        ([0.5, 1.5, -2.0], torch.Tensor, torch.float32),
        ([[1, 0], [1, 1], [0, 0]], TensorMultiCategory, torch.float32),
    ],
)
def test_labels_follow_their_texts(targets, kind, dtype):
    ((_, y),) = TokenBudgetLoader(documents([2, 9, 5]), targets, bs=3)
    assert (type(y), y.dtype) == (kind, dtype)
    assert y.tolist() == [targets[1], targets[2], targets[0]]


def test_each_side_is_padded_with_its_own_vocabs_id():
    source = TokenCorpus.from_ids([[2, 2], [2]], ["<unk>", "<pad>", "a"])
    target = TokenCorpus.from_ids([[1, 1], [1]], ["[PAD]", "b"])
    x, y = TokenBudgetLoader(source, target, bs=2).one_batch()
    assert (x[1].tolist(), y[1].tolist()) == ([2, 1], [1, 0])
    assert TokenBudgetLoader(source, target, bs=2, target_pad_idx=-100).one_batch()[1][1, 1] == -100


def test_texts_that_are_too_long():
    docs, labels = documents([3, 12, 4, 9]), [0, 1, 2, 3]
    with pytest.raises(
        ValueError, match=r'item 1 has 12 tokens.*max_tokens=8.*too_long="truncate"'
    ):
        TokenBudgetLoader(docs, labels, max_tokens=8)

    def served(too_long, message):
        with pytest.warns(UserWarning, match=message):
            loader = TokenBudgetLoader(docs, labels, max_tokens=8, too_long=too_long)
        assert loader.n_too_long == 2
        return {int(k): row for x, y in loader for k, row in zip(y, unpadded(x), strict=True)}

    assert served("truncate", "truncated 2 of 4") == {k: docs[k][:8] for k in labels}
    assert served("skip", "skipped 2 of 4") == {0: docs[0], 2: docs[2]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass max_tokens, bs or shapes"),
        ({"bs": 2, "padding": "middle"}, "padding must be"),
        ({"bs": 2, "too_long": "cut"}, "too_long must be"),
        ({"bs": 2, "max_token": 9}, "did you mean max_tokens"),
        ({"shapes": [(2, 8)], "padding": "chunks"}, "shapes= adds rows of padding"),
        ({"shapes": [(2, 8)], "targets": [0.5, 1.5]}, "float targets"),
        ({"shapes": [(2, 8)], "max_tokens": 12}, "more tokens than max_tokens"),
        ({"shapes": [(2, 2)]}, "item 0 has 3 tokens, more than the widest shape"),
        ({"max_tokens": 1, "too_long": "skip", "targets": [[2], [2, 2]]}, "leaves nothing"),
        ({"max_tokens": 64, "padding": "chunks"}, "can't hold one segment"),
        ({"bs": 2, "padding": "chunks"}, "item 1 is empty"),
        ({"bs": 2, "padding": "left", "before_batch": Pad_Chunk()}, "contradicts Pad_Chunk"),
        ({"bs": 2, "targets": [[2], [2, 2]], "target_pad_idx": 1.5}, "target_pad_idx must be"),
        ({"bs": 2, "targets": [1]}, "2 texts but 1 targets"),
    ],
)
def test_bad_settings_are_named_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TokenBudgetLoader([[2, 3, 4], []], **options)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_filler_rows_are_marked_whatever_the_type_of_the_labels(dtype):
    pipelines = [[lambda n: torch.full([2 - n], 5)], [lambda n: torch.tensor(n, dtype=dtype)]]
    _, labels = TokenBudgetLoader(Datasets([0, 1], pipelines), shapes=[(3, 4)]).one_batch()
    assert labels.tolist() == [0, 1, -100]


def test_a_vocab_without_padding_needs_pad_idx():
    corpus = TokenCorpus.from_ids([[0, 1], [1]], ["a", "b"])
    with pytest.raises(ValueError, match="pass pad_idx="):
        TokenBudgetLoader(corpus, bs=2)
    assert TokenBudgetLoader(corpus, bs=2, pad_idx=0).one_batch()[0].tolist() == [[0, 1], [1, 0]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_tensor_has_a_declared_shape(shuffle):
    source, target = documents([5, 2, 3, 1, 9, 4, 2]), documents([9, 2, 1, 3, 2, 4, 3], seed=1)
    shapes = [(3, 10), (8, 4)]
    loader = TokenBudgetLoader(source, TokenCorpus.from_ids(target), shapes=shapes, shuffle=shuffle)
    order, batches = loader.get_idxs(), list(loader)
    assert all(x.shape == y.shape and x.shape in shapes for x, y in batches)
    rows = [pair for x, y in batches for pair in zip(unpadded(x), unpadded(y), strict=True)]
    assert [pair for pair in rows if pair[0]] == [(source[i], target[i]) for i in order]
    assert {token for x, y in rows if not x for token in y} == {-100}


@pytest.mark.parametrize("limit", [{"max_tokens": 16}, {"bs": 4}, {"bs": 1}])
def test_no_training_batch_of_chunks_has_a_single_row(limit):
    docs = documents([16, 15, 14, 9, 8, 8, 3, 2, 1])
    loader = TokenBudgetLoader(docs, padding="chunks", seq_len=4, shuffle=True, **limit)
    batches = [unpadded(x) for (x,) in loader]
    assert min(map(len, batches)) > 1 and sorted(sum(batches, [])) == sorted(docs)
    assert all(batch == sorted(batch, key=len, reverse=True) for batch in batches)
    assert min(len(x) for (x,) in loader.new(shuffle=False)) == 1


@given(st.lists(st.integers(1, 32), min_size=2, max_size=30), st.booleans())
def test_a_joined_row_passes_the_budget_by_little(lengths, given_order):
    order = {"get_idxs": lambda: range(len(lengths))} if given_order else {}
    options = {"padding": "chunks", "seq_len": 2, "shuffle": True, "seed": 0, **order}
    shapes = [x.shape for (x,) in TokenBudgetLoader(documents(lengths), max_tokens=32, **options)]
    assert sum(rows for rows, _ in shapes) == len(lengths)
    assert all(rows > 1 for rows, _ in shapes)
    assert sum(rows > max(32 // width, 2) for rows, width in shapes) <= 1
    assert given_order or all((rows - 2) * width <= 32 for rows, width in shapes)


def test_a_long_text_does_not_widen_a_batch_of_short_ones():
    docs = documents([1000] + [4] * 500)
    loader = TokenBudgetLoader(docs, max_tokens=1000, padding="chunks", seq_len=4, shuffle=True)
    assert loader.one_batch()[0].shape == (2, 1000)


def test_get_preds_is_in_input_order():
    docs = documents([2, 9, 5])
    loader = TokenBudgetLoader(docs, ["A", "B", "C"], max_tokens=10, shuffle=True)
    model = BagOfWords(3)
    learn = quiet(Learner(DataLoaders(loader, loader.new(shuffle=False)), model))
    alone = torch.cat([model(torch.tensor([doc])) for doc in docs]).softmax(dim=1)
    for preds, targets in (learn.get_preds(), learn.get_preds(0), learn.get_preds(dl=loader)):
        assert targets.tolist() == [0, 1, 2]
        assert torch.allclose(preds.as_subclass(torch.Tensor), alone)


def test_filler_rows_count_for_nothing_in_a_classifier():
    docs, labels = documents([3, 8, 2, 7, 4]), [0, 1, 1, 0, 1]

    def trained(**limit):
        set_seed(0)
        loader = TokenBudgetLoader(docs, labels, **limit)
        learn = quiet(Learner(DataLoaders(loader, loader.new()), BagOfWords(2), metrics=accuracy))
        learn.fit(2, 0.1)
        return learn, learn.final_record, *learn.get_preds(with_loss=True)

    _, *plain = trained(max_tokens=16)
    learn, *filled = trained(shapes=[(2, 8), (7, 4)])
    for ours, theirs in zip(filled, plain, strict=True):
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-5)
    assert len(learn.get_preds(with_input=True)[0]) == 5
    assert len(learn.dls.valid.decode_batch(list(learn.dls.valid)[-1])) == 3


def test_padding_and_filler_count_for_nothing_in_tagging():
    lengths = [3, 8, 2, 7, 4]
    words, tags = documents(lengths), documents(lengths, seed=1)
    model, loss = torch.nn.Embedding(20, 20), CrossEntropyLossFlat(ignore_index=PAD)
    logits, flat = model(torch.tensor(sum(words, []))).detach(), torch.tensor(sum(tags, []))
    entropy = torch.nn.functional.cross_entropy(logits, flat)
    expected = [entropy, entropy.exp(), (logits.argmax(dim=1) == flat).double().mean()]
    for limit in ({"bs": 2}, {"shapes": [(2, 8), (7, 4)]}):
        loader = TokenBudgetLoader(words, TokenCorpus.from_ids(tags), **limit)
        metrics = [TokenPerplexity(), TokenAccuracy()]
        learn = quiet(Learner(DataLoaders(loader, loader), model, loss, metrics=metrics))
        np.testing.assert_allclose(learn.validate(), expected, rtol=1e-5)


def test_get_preds_of_target_texts_is_in_input_order_without_the_skipped():
    words = documents([2, 9, 30, 5])
    with pytest.warns(UserWarning, match="skipped 1 of 4"):
        loader = TokenBudgetLoader(
            words, TokenCorpus.from_ids(words), max_tokens=10, too_long="skip"
        )
        dls = DataLoaders(loader, loader.new(num_workers=2))
        learn = quiet(
            Learner(dls, torch.nn.Embedding(20, 20), CrossEntropyLossFlat(ignore_index=PAD))
        )
        preds, targets = learn.get_preds()
    assert sorted(loader.get_idxs()) == [0, 1, 3] and preds.shape == (3, 9, 20)
    assert [row[row > PAD].tolist() for row in targets] == [words[0], words[1], words[3]]


@pytest.mark.parametrize(
    ("targets", "shown"), [([["a", "b"], ["b"]], "a;b"), ([0.25, 1.5], "0.25"), (None, "5 6")]
)
def test_every_kind_of_target_is_shown(targets, shown, capsys):
    TokenBudgetLoader([[2, 3, 4], [5, 6]], targets, bs=2).show_batch()
    assert shown in capsys.readouterr().out


def test_drop_last_drops_only_where_bs_is_the_only_limit():
    docs, options = documents([3, 4, 5]), {"shuffle": True, "drop_last": True}
    assert list(TokenBudgetLoader(docs, bs=4, **options)) == []
    assert len(TokenBudgetLoader(docs, bs=2, **options).get_idxs()) == 2
    assert len(TokenBudgetLoader(docs, bs=2, max_tokens=10, **options).get_idxs()) == 3


class Doubled(Transform):
    def encodes(self, ids: TensorText):
        return ids.repeat_interleave(2)


def test_a_users_transforms_see_unpadded_items():
    docs, labels = [[2], [3, 4]], [0, 1]
    x, y = TokenBudgetLoader(docs, labels, shapes=[(3, 4)], after_item=Doubled()).one_batch()
    assert x.tolist() == [[3, 3, 4, 4], [2, 2, 1, 1], [1, 1, 1, 1]] and y.tolist() == [1, 0, -100]
    assert (type(x), type(y)) == (TensorText, TensorCategory)
    with pytest.raises(ValueError, match="don't fit the shape"):
        TokenBudgetLoader(docs, labels, shapes=[(3, 2)], after_item=Doubled()).one_batch()

    docs = documents([80, 3])
    x, _ = TokenBudgetLoader(docs, labels, bs=2, before_batch=pad_input_chunk).one_batch()
    assert x[1].tolist() == [PAD] * 72 + docs[1] + [PAD] * 5


def test_transforms_and_fixed_shapes_work_on_a_dataset_without_n_inp():
    pairs = TfmdLists([(TensorText([2]), 0), (TensorText([3, 4]), 1)], [])
    x, y = TokenBudgetLoader(pairs, shapes=[(3, 4)], after_item=Doubled()).one_batch()
    assert x.tolist() == [[3, 3, 4, 4], [2, 2, 1, 1], [1, 1, 1, 1]] and y.tolist() == [1, 0, -100]


def test_a_given_order_is_obeyed():
    docs, order = documents([2, 9, 5, 7]), [2, 0, 1, 3, 3]
    for padding in ("right", "chunks"):
        loader = TokenBudgetLoader(docs, bs=3, padding=padding, seq_len=4, get_idxs=lambda: order)
        assert [row for (x,) in loader for row in unpadded(x)] == [docs[index] for index in order]
    assert [len(x) for (x,) in loader] == [2, 1, 2]


def test_a_pickled_loader_holds_no_plan():
    loader = TokenBudgetLoader(documents([3] * 2000), max_tokens=30, shuffle=True)
    unplanned = len(pickle.dumps(loader))
    order = loader.get_idxs()
    assert len(pickle.dumps(loader)) == unplanned
    assert pickle.loads(pickle.dumps(loader)).get_idxs() == order


@pytest.fixture(scope="module")
def stock_block():
    "fastai's own TextBlock, and 90 texts of 1 to 59 words."
    rng = np.random.default_rng(0)
    words = ["good", "bad", "film", "plot", "<script>", "very", "the"]
    texts = [" ".join(rng.choice(words, length)) for length in rng.integers(1, 60, 90)]
    frame = pd.DataFrame({"text": texts, "label": rng.choice(["neg", "pos"], 90)})
    block = DataBlock(
        (TextBlock.from_df("text", seq_len=8, n_workers=0), CategoryBlock),
        get_x=ColReader("text"),
        get_y=ColReader("label"),
        splitter=IndexSplitter(range(30)),
    )
    return block, frame


def test_it_serves_fastais_own_text_block(stock_block):
    block, frame = stock_block
    theirs = block.dataloaders(frame, bs=8, num_workers=0)
    ours = block.dataloaders(frame, bs=8, dl_type=TokenBudgetLoader)
    assert [len(x) for x, _ in ours.train] == [8] * len(theirs.train)
    assert ours.valid.get_idxs() == theirs.valid.get_idxs()
    for (x, y), (their_x, their_y) in zip(ours.valid, theirs.valid, strict=True):
        assert x.shape[1] % 8 == 0 and unpadded(x) == unpadded(their_x) and torch.equal(y, their_y)
        assert (type(x), type(y)) == (type(their_x), type(their_y))
    decoded = [dls.valid.decode_batch(dls.valid.one_batch()) for dls in (ours, theirs)]
    assert decoded[0] == decoded[1]


@pytest.mark.parametrize("limit", [{"bs": 8}, {"max_tokens": 200}])
def test_a_texts_probabilities_are_the_same_alone_and_in_a_batch(
    stock_block, limit, tmp_path, capsys
):
    block, frame = stock_block
    dls = block.dataloaders(frame, path=tmp_path, dl_type=TokenBudgetLoader, **limit)
    learn = text_classifier_learner(dls, AWD_LSTM, 8, TINY, pretrained=False, max_len=32)
    quiet(learn).fit(1, 0.01)
    texts = frame.text[:30].tolist()
    alone = torch.stack([learn.predict(text)[2] for text in texts])
    reversed_order = dls.valid.new(get_idxs=lambda: list(range(30))[::-1])
    for loader in (dls.valid, dls.valid.new(shuffle=True), dls.test_dl(texts), reversed_order):
        assert (learn.get_preds(dl=loader)[0] - alone).abs().max() < 1e-5

    dls.show_batch(max_n=2)
    dls.show_batch(max_n=2, unique=True)
    learn.show_results(max_n=2)
    shown = capsys.readouterr().out
    assert shown.count("xxbos") == 6 and "predicted" in shown and "xxpad" not in shown

    learn.logger = print
    learn.export()
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    assert (loaded.predict(texts[0])[2] - alone[0]).abs().max() < 1e-5


@pytest.mark.parametrize("padding", ["right", "left"])
def test_a_real_token_with_the_padding_id_is_shown(padding):
    texts = [[1, 2, 1, 4, 1], [1, 5, 1], [6, 1], [7]]
    dl = TokenBudgetLoader(texts, bs=2, pad_idx=1, padding=padding)

    def shown(batch):
        return [row[0] for row in dl.table(batch, None, 9).rows]

    first, expected = shown(dl.one_batch()), ["1 2 1 4 1", "1 5 1", "6 1", "7"]
    batches = [shown(batch) for batch in dl]
    assert first == batches[0] and sorted(batches[0] + batches[1]) == expected
    assert shown((TensorText([[8, 9], [8, 1]]),)) == ["8 9", "8"]
