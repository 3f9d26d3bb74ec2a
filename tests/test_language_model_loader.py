import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.data.block import DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import ColReader, ColSplitter
from fastai.learner import load_learner
from fastai.metrics import Perplexity, accuracy
from fastai.text import data as fastai_text
from fastai.text.data import LMDataLoader, LMTensorText, TensorText
from fastai.text.learner import language_model_learner
from fastai.text.models import AWD_LSTM, awd_lstm_lm_config
from fastai.torch_core import set_seed
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import LanguageModelLoader, LanguageModelType, TokenCorpus
from nlpdl.plans.windows import window_lengths

TINY = {**awd_lstm_lm_config, "emb_sz": 8, "n_hid": 8, "n_layers": 1}
WORDS = ["the", "cat", "dog", "sat", "ran", "on", "a", "mat", "<b>", "fast"]


def counting(lengths):
    "Documents in which every token is its own position in the unshuffled stream."
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def whole_rows(loader):
    xs, ys = zip(*loader, strict=True)
    return torch.cat(xs, dim=1).numpy(), torch.cat(ys, dim=1).numpy()


def texts(n):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(3, 20))) for _ in range(n)]


def learner(dls, **kwargs):
    learn = language_model_learner(dls, AWD_LSTM, config=TINY, pretrained=False, **kwargs)
    return learn.remove_cb(learn.progress)


@pytest.fixture(scope="module")
def corpus():
    return TokenCorpus.from_texts(texts(60), min_freq=1)


@settings(max_examples=60)
@given(
    lengths=st.lists(st.integers(0, 60), min_size=1, max_size=30).filter(lambda x: sum(x) > 7),
    bs=st.integers(1, 7),
    bptt=st.integers(1, 30),
    shuffle=st.booleans(),
    lm_type=st.sampled_from([LanguageModelType.FwdLM, LanguageModelType.BwdLM]),
)
def test_rows_continue_and_every_target_comes_once(lengths, bs, bptt, shuffle, lm_type):
    documents = counting(lengths)
    loader = LanguageModelLoader(documents, bs, bptt, lm_type, shuffle, seed=0)
    n_batches, batches = len(loader), list(loader)
    assert len(batches) == n_batches
    x, y = whole_rows(batches)
    assert (x[:, 1:] == y[:, :-1]).all()
    if lm_type is LanguageModelType.BwdLM:
        x, y = y[:, ::-1], x[:, ::-1]
    stream = np.append(x[0, 0], y)
    assert (x.ravel() == stream[:-1]).all()
    assert len(set(stream)) == len(stream) > sum(lengths) - bs
    jumps = np.flatnonzero(np.diff(stream) != 1)
    assert set(stream[jumps] + 1) | set(stream[jumps + 1]) <= {0, *np.cumsum(lengths)}
    assert shuffle or not len(jumps)


def test_a_long_epoch_crosses_many_gathered_blocks():
    x, y = whole_rows(LanguageModelLoader(counting([7, 0, 300, 41] * 800), bs=16, seed=1))
    assert (x.ravel() == np.arange(x.size)).all() and (y == x + 1).all()


@pytest.mark.parametrize("lengths", [[30, 1, 44, 26], [17], [9, 9, 9, 2]])
@pytest.mark.parametrize(("bs", "seq_len"), [(4, 6), (2, 7), (1, 72), (3, 1)])
def test_fixed_windows_equal_fastai(lengths, bs, seq_len):
    documents = [TensorText(document) for document in counting(lengths)]
    ours = list(LanguageModelLoader(documents, bs=bs, seq_len=seq_len))
    theirs = list(LMDataLoader(documents, bs=bs, seq_len=seq_len))
    assert [[part.tolist() for part in b] for b in ours] == [
        [part.tolist() for part in b] for b in theirs
    ]
    assert [(type(part), part.dtype) for part in ours[0]] == [
        (LMTensorText, torch.int64),
        (TensorText, torch.int64),
    ]


def test_bidirectional_batches_stack_both_directions():
    def batches(lm_type, **kwargs):
        documents = counting([40, 90, 33])
        return list(LanguageModelLoader(documents, 3, 10, lm_type, True, seed=5, **kwargs))

    forward, backward, both = map(batches, LanguageModelType)
    flat = batches(LanguageModelType.BiLM, flatten_y=True)
    for one, other, (x, y), (_, flat_y) in zip(forward, backward, both, flat, strict=True):
        assert torch.equal(x, torch.stack([one[0], other[0]], dim=2))
        assert torch.equal(y, torch.stack([one[1], other[1]], dim=2))
        assert torch.equal(flat_y, y.view(-1, 2))
    assert torch.equal(
        batches(LanguageModelType.FwdLM, flatten_y=True)[0][1], forward[0][1].view(-1)
    )


def test_window_lengths_follow_their_distribution():
    rng = np.random.default_rng(0)
    lengths = window_lengths(10**6, 70, max_len=25, p_bptt=0.8, longest_first=True, rng=rng)
    usual, halved = lengths[lengths > 52], lengths[lengths <= 52]
    assert lengths[0] == lengths.max() == 95 and lengths[:-1].min() >= 5
    assert len(usual) / len(lengths) == pytest.approx(0.8, abs=0.02)
    assert [usual.mean(), usual.std(), halved.mean()] == pytest.approx([70, 5, 35], abs=0.3)


def test_no_training_window_has_one_token():
    for row_length in range(2, 200):
        rng = np.random.default_rng(row_length)
        lengths = window_lengths(row_length, 6, max_len=1, p_bptt=0.9, longest_first=True, rng=rng)
        assert lengths.sum() == row_length and lengths.min() >= 2 and lengths.max() <= 7
    loader = LanguageModelLoader([range(19)], bs=2, seq_len=4, shuffle=True)
    assert [x.shape[1] for x, _ in loader] == [4, 5]


def test_epochs_differ_and_only_the_first_starts_with_the_longest_window():
    loader = LanguageModelLoader(counting([20] * 200), bs=2, shuffle=True, seed=0)
    first, second = list(loader), list(loader)
    assert first[0][0].shape[1] == 95 > second[0][0].shape[1]
    assert (whole_rows(first)[0] != whole_rows(second)[0]).mean() > 0.9


@pytest.mark.parametrize("name", ["bs", "batch_size"])
def test_setting_the_batch_size_plans_anew(name):
    loader = LanguageModelLoader([range(401)], bs=4, seq_len=10)
    assert len(loader) == 10
    setattr(loader, name, 8)
    assert (loader.bs, len(loader), whole_rows(loader)[0].shape) == (8, 5, (8, 50))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"bs": 100}, "100 tokens, too few for bs=100"),
        ({"bs": 50, "rank": 0, "world_size": 2}, "too few for bs=50 on each of 2 ranks"),
        ({"bs": 0}, "bs must be at least 1"),
        ({"bs": 2.5}, "bs must be a whole number"),
        ({"bptt": 0}, "bptt must be at least 1"),
        ({"seq_len": -1}, "seq_len must be at least 1"),
        ({"max_len": -1}, "max_len must be at least 0"),
        ({"p_bptt": 1.5}, "p_bptt must be a probability"),
        ({"lm_type": "backward"}, "lm_type must be"),
        ({"seqlen": 5}, "did you mean seq_len="),
        ({"rank": 2, "world_size": 2}, "rank=2 must be less than world_size=2"),
        ({"world_size": 2}, "needs rank="),
        ({"create_item": print}, "can't obey create_item="),
    ],
)
def test_nonsense_is_refused_by_name(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LanguageModelLoader([range(100)], **{"bs": 2, **keywords})


def test_narrow_numpy_integers_are_settings_like_any_other():
    def batches(bs, bptt):
        return whole_rows(LanguageModelLoader([range(999)], bs, bptt, seed=0))[0].tolist()

    assert batches(np.uint8(3), np.uint8(250)) == batches(3, 250)


def test_an_epoch_never_copies_the_corpus():
    corpus = TokenCorpus.from_ids([np.arange(40_000) % 1000] * 200)
    LanguageModelLoader([range(100)], bs=2)  # Whatever a first loader imports isn't counted.
    tracemalloc.start()
    n_targets = sum(y.numel() for _, y in LanguageModelLoader(corpus, shuffle=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert n_targets > corpus.n_tokens - 65
    assert peak < corpus.ids.nbytes / 4


def test_batches_share_no_memory():
    batches = iter(LanguageModelLoader([range(100)], bs=2, seq_len=5))
    x, y = next(batches)
    x.zero_()
    assert y[0].tolist() == [1, 2, 3, 4, 5]
    y.zero_()
    assert next(batches)[0][0].tolist() == [5, 6, 7, 8, 9]


def test_users_transforms_are_obeyed():
    loader = LanguageModelLoader(
        [range(13)],
        bs=2,
        seq_len=3,
        flatten_y=True,
        after_item=lambda ids: ids + 100,
        before_batch=lambda samples: samples[::-1],
        after_batch=lambda ids: -ids,
    )
    x, y = loader.new().one_batch()
    assert x.tolist() == [[-106, -107, -108], [-100, -101, -102]]
    assert y.tolist() == [-107, -108, -109, -101, -102, -103]
    assert (type(x), type(y)) == (LMTensorText, TensorText)


@pytest.mark.parametrize("lm_type", LanguageModelType)
def test_batches_show_in_reading_order(lm_type, capsys):
    corpus = TokenCorpus.from_texts(["one two three four five"], "space", min_freq=1)
    loader = LanguageModelLoader(corpus, bs=1, lm_type=lm_type, flatten_y=True)
    loader.show_batch()
    shown = capsys.readouterr().out
    assert "one two three four" in shown and "four three" not in shown
    loader.show_batch(reading_order=False, unique=True)
    assert ("five four three" in capsys.readouterr().out) == (lm_type != LanguageModelType.FwdLM)


@pytest.mark.parametrize("lm_type", LanguageModelType)
def test_results_show_in_reading_order(lm_type, capsys):
    corpus = TokenCorpus.from_texts(["one two three four five"], "space", min_freq=1)
    loader = LanguageModelLoader(corpus, bs=1, lm_type=lm_type, flatten_y=True)
    x, y = loader.one_batch()
    loader.show_results((x, y), x.as_subclass(torch.Tensor))
    last = capsys.readouterr().out.strip().splitlines()[-1]
    expected = "one two three four" if lm_type is LanguageModelType.FwdLM else "two three four five"
    assert last.count(expected) == 2


@pytest.mark.parametrize("flatten_y", [False, True])
def test_validation_and_predictions_count_each_token_once(corpus, flatten_y):
    train = LanguageModelLoader(corpus, bs=4, bptt=30, flatten_y=flatten_y, shuffle=True, seed=0)
    dls = DataLoaders(train, train.new(shuffle=False))
    learn = learner(dls, metrics=[Perplexity(), accuracy])
    learn.fit(1, 0.05)
    preds, targets, losses = learn.get_preds(with_loss=True)
    assert targets.tolist() == whole_rows(dls.valid.new(flatten_y=False))[1].tolist()
    by_token = -preds.gather(2, targets[..., None].as_subclass(torch.Tensor))[..., 0].log()
    assert losses.tolist() == pytest.approx(by_token.mean(1).tolist(), abs=1e-5)
    right = (preds.argmax(2).numpy() == targets.numpy()).mean()
    expected = [by_token.mean().item(), by_token.mean().exp().item(), right]
    assert list(learn.validate()) == pytest.approx(expected, rel=1e-5)


def test_generation_and_export_need_no_corpus(corpus, tmp_path, capsys):
    train = LanguageModelLoader(corpus, bs=8, bptt=20, shuffle=True, rank=0, world_size=2)
    learn = learner(DataLoaders(train, train.new(shuffle=False), path=tmp_path))
    set_seed(0)
    generated = learn.predict("the cat", n_words=3, no_bar=True)
    assert generated.startswith("the cat")
    learn.show_results(max_n=2)
    assert "predicted" in capsys.readouterr().out
    learn.export()
    assert corpus.ids.tobytes()[:40] not in pickle.dumps(learn.dls.new_empty())
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner(tmp_path / "export.pkl")
    set_seed(0)
    assert loaded.predict("the cat", n_words=3, no_bar=True) == generated
    assert loaded.dls.test_dl(texts(30)).world_size == 1
    with pytest.raises(ValueError, match="too few for bs=8"):
        loaded.get_preds(dl=loaded.dls.test_dl(["the cat"]))


def test_serves_fastais_own_text_block(capsys):
    frame = pd.DataFrame({"text": texts(40), "is_valid": [False] * 30 + [True] * 10})

    def loaders(**kwargs):
        block = fastai_text.TextBlock.from_df("text", is_lm=True, seq_len=9, n_workers=0)
        data = DataBlock(block, get_x=ColReader("text"), splitter=ColSplitter())
        return data.dataloaders(frame, bs=4, **kwargs)

    ours, theirs = loaders(dl_type=LanguageModelLoader, val_bs=3), loaders(val_bs=3)
    assert isinstance(ours.valid, LanguageModelLoader) and ours.vocab == theirs.vocab
    assert [y.tolist() for _, y in ours.valid] == [y.tolist() for _, y in theirs.valid]
    assert ours.decode_batch(ours.valid.one_batch()) == theirs.decode_batch(
        theirs.valid.one_batch()
    )
    learn = learner(ours)
    learn.fit(1)
    assert learn.predict("a dog", n_words=2, no_bar=True).startswith("a dog")
    _, _, samples, outs = learn.dls.show_results(b := ours.one_batch(), b[1], show=False)
    assert [sample[1] for sample in samples] == [out[0] for out in outs]
    with pytest.raises(ValueError, match="too few for bs=500"):
        loaders(dl_type=LanguageModelLoader, val_bs=500)


def test_a_tiny_validation_set_gets_fewer_rows():
    train = LanguageModelLoader([range(500)], bs=64, shuffle=True)
    valid = train.new([range(10)], bs=64, shuffle=False, drop_last=False)
    assert [y.tolist() for _, y in valid] == [[[target] for target in range(1, 10)]]
