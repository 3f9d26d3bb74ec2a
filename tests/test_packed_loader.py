"""PackedLoader, and a real transformer on its batches."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.text.all import Callback, CrossEntropyLossFlat, DataLoaders, Learner
from hypothesis import given, settings
from hypothesis import strategies as st
from recipes import recipes_in

from nlpdl import PackedLoader, Throughput, TokenCorpus, TokenPerplexity, packed_attention_mask


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 25), max_size=20), st.integers(1, 10), st.integers(1, 4), st.booleans()
)
def test_every_token_comes_once_with_its_position_and_target(lengths, seq_len, bs, shuffle):
    docs = [[100 * (doc + 1) + step for step in range(n)] for doc, n in enumerate(lengths)]
    loader = PackedLoader(docs, bs, seq_len, pad_idx=0, shuffle=shuffle, seed=0)
    n_batches, share, batches = len(loader), loader.padding_share, list(loader)
    assert len(batches) == n_batches
    assert all(
        part.dtype == torch.int64 and part.shape[1] == seq_len for b in batches for part in b
    )

    cells = [cell for batch in batches for cell in np.stack(batch, axis=-1).reshape(-1, 3).tolist()]
    expected = [
        [token, step % seq_len, (doc + [-100])[step + 1]]
        for doc in docs
        for step, token in enumerate(doc)
    ]
    n_padding = len(cells) - len(expected)
    assert sorted(cells) == [[0, 0, -100]] * n_padding + expected
    assert share == pytest.approx(n_padding / max(len(cells), 1))


def test_shuffling_changes_the_rows_and_who_meets():
    docs = [[doc + 2] * length for doc, length in enumerate([5, 3] * 20)]
    loader = PackedLoader(docs, bs=4, seq_len=8, shuffle=True, seed=0)
    first, second = ({tuple(row) for x, _, _ in loader for row in x.tolist()} for _ in range(2))
    assert len(first) == len(second) == 20 and len(first & second) < 6


def test_the_mask_keeps_documents_apart():
    positions = torch.tensor([[0, 1, 0, 1, 2, 0]])
    blocks = torch.block_diag(*(torch.ones(n, n) for n in (2, 3, 1))).bool()[None, None]
    assert torch.equal(packed_attention_mask(positions), blocks.tril())
    assert torch.equal(packed_attention_mask(positions, causal=False), blocks)
    added = packed_attention_mask(positions, dtype=torch.float16)
    assert torch.equal(added == 0, blocks.tril()) and added.min() == torch.finfo(torch.float16).min


class Bigrams(torch.nn.Embedding):
    def forward(self, input_ids, position_ids):
        return super().forward(input_ids)


def test_a_learner_takes_two_inputs_and_ignores_padding(capsys):
    texts = ["a b c d e", "a b", "c d e", "b c d e", "a"]
    corpus = TokenCorpus.from_texts([f"xxbos {text}" for text in texts], "space", min_freq=1)
    loader = PackedLoader(corpus, bs=2, seq_len=8, pad_idx=corpus.vocab.get("a"), shuffle=True)
    model = Bigrams(len(corpus.vocab), len(corpus.vocab))
    dls = DataLoaders(loader, loader.new(shuffle=False))
    learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=TokenPerplexity(), cbs=Throughput())
    with learn.no_bar(), learn.no_logging():
        learn.fit(2, 0.1)
        _, loss, perplexity, _, padding, _ = learn.final_record
        assert learn.get_preds()[0].shape == (3, 8, len(corpus.vocab))
        learn.show_results(shuffle=False)

    x, y = (torch.tensor(np.concatenate([doc[part] for doc in corpus])) for part in np.s_[:-1, 1:])
    expected = F.cross_entropy(model.weight[x], y).item()
    assert (loss, perplexity) == pytest.approx((expected, np.exp(expected)), rel=1e-5)
    assert padding == pytest.approx(1 - corpus.n_tokens / 24)
    assert "xxbos a b c d e" in capsys.readouterr().out
    decoded = dls.valid.decode_batch(dls.valid.one_batch(), max_n=2)
    assert decoded == [("xxbos a b c d e", "a b c d e"), ("xxbos a", "a")]


class AddMask(Callback):
    def before_batch(self):
        self.learn.xb = self.xb[0], packed_attention_mask(self.xb[1])


def test_throughput_counts_the_batch_before_callbacks_change_it():
    loader = PackedLoader([[2, 3, 4], [2, 3]], seq_len=8)
    dls, callbacks = DataLoaders(loader, loader), [AddMask(), Throughput()]
    learn = Learner(dls, Bigrams(5, 5), CrossEntropyLossFlat(), cbs=callbacks)
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    assert learn.final_record[-2] == 3 / 8


def test_on_distilgpt2_each_documents_loss_equals_its_loss_alone(imdb_sample):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    lengths = [21, 7, 13, 5, 9, 3]
    docs = [
        tokenizer.encode(text[:200])[:n] for text, n in zip(imdb_sample.text, lengths, strict=False)
    ]
    ((input_ids, position_ids, targets),) = PackedLoader(docs, bs=2, seq_len=32)

    def packed_losses(mask):
        logits = model(input_ids, position_ids=position_ids, attention_mask=mask).logits
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        pieces = losses.tensor_split((position_ids.flatten() == 0).nonzero().flatten().tolist())
        by_length = {len(piece): piece[:-1].mean().item() for piece in pieces}
        return [by_length[length] for length in lengths]

    with torch.no_grad():
        alone = [model(ids := torch.tensor([doc]), labels=ids).loss.item() for doc in docs]
        assert packed_losses(torch.ones_like(position_ids)) != pytest.approx(alone, abs=0.01)
        assert packed_losses(packed_attention_mask(position_ids)) == pytest.approx(alone, abs=1e-4)
        model.set_attn_implementation("eager")
        added = packed_attention_mask(position_ids, dtype=model.dtype)
        assert packed_losses(added) == pytest.approx(alone, abs=1e-4)
        names = globals() | locals()
        exec(*recipes_in("loaders/13_packed"), names)
    mean = np.average(alone, weights=np.array(lengths) - 1)
    assert names["loss"].item() == pytest.approx(mean, abs=1e-4)


def test_a_bad_batch_size_is_refused_at_once_under_either_name():
    for name in "bs", "batch_size":
        with pytest.raises(ValueError, match="bs must be at least 1"):
            PackedLoader([[2, 3]], **{name: 0})


def test_labels_for_tokens_are_packed_with_their_tokens_and_others_are_refused():
    docs = [[10, 11, 12, 13, 14], [20, 21], [30]]
    tags = [[0, 1, -100, 2, 1], [2, 0], [1]]
    wanted = dict(zip(sum(docs, []), sum(tags, []), strict=True)) | {1: -100}
    loader = PackedLoader(list(zip(docs, tags, strict=True)), bs=2, seq_len=4, shuffle=True)
    for ids, _, targets in loader:
        assert targets.flatten().tolist() == [wanted[token] for token in ids.flatten().tolist()]
    with pytest.raises(ValueError, match="one label for each of its tokens"):
        PackedLoader(list(zip(docs, [0, 1, 0], strict=True)))


def test_show_batch_can_return_the_documents_instead(capsys):
    *_, items = PackedLoader([[2, 3, 4], [5, 6]], seq_len=8).show_batch(show=False)
    assert list(items) == [("2 3 4", "3 4"), ("5 6", "6")] and not capsys.readouterr().out


def two_masks(mask, window):
    return {"full_attention": mask(), "sliding_attention": mask(window=window)}


MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
RECIPES = {  # The config's own settings, whether it is causal, its mask and its first position
    "llama": ({}, True, lambda mask: mask(), 0),
    "bert": ({}, False, lambda mask: mask(), 0),
    "roberta": ({}, False, lambda mask: mask(), 2),
    "mistral": ({"sliding_window": 3}, True, lambda mask: mask(window=3), 0),
    "gemma3_text": ({"sliding_window": 3, **MIXED}, True, lambda mask: two_masks(mask, 3), 0),
    "modernbert": ({"local_attention": 4, **MIXED}, False, lambda mask: two_masks(mask, 3), 0),
}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", RECIPES)
def test_each_documented_family_reads_a_packed_document_as_if_alone(family, attention):
    from transformers import AutoConfig, AutoModel

    own, causal, make_mask, first = RECIPES[family]
    sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16, "head_dim": 8}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, pad_token_id=1, initializer_range=0.5, **sizes, **own)
    torch.manual_seed(0)
    model = AutoModel.from_config(config, attn_implementation=attention).eval()
    docs = [torch.randint(2, 40, (length,)) for length in (9, 7, 5, 2)]
    ids, positions, _ = PackedLoader(docs, seq_len=12).one_batch()
    ids = ids.as_subclass(torch.Tensor)

    def error(mask, first):
        states = model(ids, position_ids=positions + first, attention_mask=mask)[0].flatten(0, 1)
        starts = (positions.flatten() == 0).nonzero().flatten().tolist()
        pieces = {len(piece): piece for piece in states.tensor_split(starts)}
        return max((pieces[len(doc)] - model(doc[None])[0][0]).abs().max() for doc in docs)

    mask = partial(packed_attention_mask, positions, causal=causal, dtype=model.dtype)
    assert error(make_mask(mask), first) < 1e-4
    assert (error(mask(), 0) < 1e-4) == (family in ("llama", "bert"))
