"""split, unique, concat, mix and windows, and the loaders on what they give."""

import json
import pickle
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from corpora import as_lists, sentences
from hypothesis import given
from hypothesis import strategies as st

import nlpdl
from nlpdl import TokenCorpus, Tokenize
from nlpdl.corpus import contents, sampling

documents = st.lists(st.lists(st.sampled_from([0, 1, 300]), max_size=3), max_size=12)


def source(mark, n_documents, mean_length):
    "Documents that start with `mark` and their own number."
    lengths = np.random.default_rng(mark).geometric(1 / mean_length, n_documents)
    return TokenCorpus.from_ids([mark, row, *[9] * n] for row, n in enumerate(lengths))


def marks(corpus, position=0):
    return corpus.gather(range(len(corpus)), position, 1)


def test_a_document_keeps_its_side_in_any_corpus_and_any_type():
    docs = [[a, b] for a in range(60) for b in range(60)]
    train, valid = TokenCorpus.from_ids(docs).split(0.1)
    assert sorted(as_lists(train) + as_lists(valid)) == docs and 310 < len(valid) < 410
    grown = TokenCorpus.from_ids([*docs[::-1], [70_000], *docs])
    held_out = [doc for doc in as_lists(grown.split(0.1)[1]) if len(doc) == 2]
    assert held_out == as_lists(valid[::-1]) + as_lists(valid)


def test_the_ids_of_a_view_are_those_of_its_documents():
    corpus = TokenCorpus.from_ids([[1, 2], [], [3], [4, 5, 6]])
    joined = TokenCorpus.concat([corpus, TokenCorpus.from_ids([[700]])])
    for view in (corpus, corpus[:1], corpus[::-1], corpus[[3, 3]], corpus[:0], joined):
        assert view.ids.tolist() == [id for doc in as_lists(view) for id in doc]
        spans = zip(view.starts, view.lengths, strict=True)
        assert [view.ids[at : at + n].tolist() for at, n in spans] == as_lists(view)


@pytest.mark.parametrize("min_freq", [1, 3])
def test_a_document_keeps_its_side_when_the_vocab_is_counted_again(min_freq):
    def sides(texts):
        corpus = TokenCorpus.from_texts(texts, "space", min_freq=min_freq)
        return [set(map(side.decode, range(len(side)))) for side in corpus.split(0.3)], corpus.vocab

    (train, valid), vocab = sides(sentences(300))
    (new_train, new_valid), new_vocab = sides(sentences(100, 1) + sentences(300))
    assert vocab[:50] != new_vocab[:50] and len(valid & new_valid) > 10
    assert not train & new_valid and not valid & new_train
    assert valid <= new_valid or min_freq > 1


def test_seeds_give_independent_splits_and_shares_nested_ones():
    corpus = TokenCorpus.from_ids([n] for n in range(20_000))
    first, second, wider = (
        set(marks(corpus.split(share, seed=seed)[1]).tolist())
        for share, seed in [(0.2, 0), (0.2, 1), (0.3, 0)]
    )
    assert 700 < len(first & second) < 900 and first < wider
    assert [len(corpus.split(share)[1]) for share in (0, 1)] == [0, 20_000]


def test_the_sides_are_the_same_in_every_release():
    corpus = TokenCorpus.from_ids([n, 7, n] for n in range(30))
    assert marks(corpus.split(0.2)[1]).tolist() == [3, 8, 17, 22]
    words = TokenCorpus.from_ids(corpus, [f"w{n}" for n in range(30)])
    assert marks(words.split(0.2)[1]).tolist() == [3, 5, 8, 10]


@pytest.mark.parametrize("share", [-0.1, 5, True, "0.1", float("nan")])
def test_a_split_needs_a_share(share):
    with pytest.raises(ValueError, match="share from 0 to 1"):
        TokenCorpus.from_ids([[1]]).split(share)


@given(documents, st.booleans())
def test_unique_keeps_each_first_even_when_all_hashes_collide(docs, collides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(contents, "_RUN_TOKENS", 3)
        if collides:
            patch.setattr(sampling, "document_hashes", lambda view, seed: np.zeros(len(view)))
        kept = as_lists(TokenCorpus.from_ids(docs).unique())
    assert kept == list(map(list, dict.fromkeys(map(tuple, docs))))


@given(st.lists(documents, min_size=1, max_size=3), st.data())
def test_concatenations_of_views_act_like_lists(sources, data):
    pool = [(TokenCorpus.from_ids(docs, fields={"tags": docs}), docs) for docs in sources]
    for _ in range(3):
        chosen = data.draw(st.lists(st.sampled_from(pool), min_size=1, max_size=3))
        cuts = [data.draw(st.just(slice(None)) | st.slices(len(docs))) for _, docs in chosen]
        corpus = TokenCorpus.concat(c[cut] for (c, _), cut in zip(chosen, cuts, strict=True))
        docs = sum((docs[cut] for (_, docs), cut in zip(chosen, cuts, strict=True)), [])
        pool.append((corpus, docs))
        copy, backward = pickle.loads(pickle.dumps(corpus)), np.arange(len(docs))[::-1]
        assert as_lists(corpus) == as_lists(copy) == docs
        assert copy.fingerprint() == corpus.fingerprint()
        for field in [None, "tags"]:
            assert copy.gather(backward, field=field).tolist() == sum(docs[::-1], [])


def test_joined_stores_keep_their_tokenizer_and_pickle_as_paths(tmp_path):
    vocab, tok = ["xxunk", "xxeos", *"abc"], Tokenize("char")
    for name in ["ab", "cc"]:
        TokenCorpus.from_texts([name] * 5000, tok, vocab=vocab, eos=True, path=tmp_path / name)
    both = TokenCorpus.concat(TokenCorpus.open(tmp_path / name) for name in ["ab", "cc"])
    assert len(sent := pickle.dumps(both)) < 2000
    both.save(tmp_path / "both")
    for corpus in [pickle.loads(sent), both.unique(), TokenCorpus.open(tmp_path / "both")]:
        assert (corpus.decode(0), corpus.decode(-1)) == ("abxxeos", "ccxxeos")
        assert corpus.tokenizer("ba") == ["b", "a"] and corpus.special_ids.eos == 1 and corpus.eos


@pytest.mark.parametrize("make", [TokenCorpus.concat, lambda both: TokenCorpus.mix(both, [1, 1])])
def test_different_vocabs_and_fields_are_refused(make):
    corpus = TokenCorpus.from_ids([[0]], ["a", "b"])
    for other in [TokenCorpus.from_ids([[0]], ["b", "a"]), TokenCorpus.from_ids([[0]])]:
        with pytest.raises(ValueError, match="different vocabs"):
            make([corpus, other])
    with pytest.raises(ValueError, match="different fields"):
        make([corpus, corpus.with_fields(tags=[[1]])])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make", [TokenCorpus.concat, lambda both: TokenCorpus.mix(both, [1, 1])])
def test_joining_documents_with_and_without_an_end_token_is_refused(make):
    options = {"tok": "space", "vocab": ["<unk>", "</s>", "a"]}
    ended = TokenCorpus.from_texts(["a"], eos=True, **options)
    with pytest.raises(ValueError, match="corpus 0 lack the end token.*eos=True"):
        make([TokenCorpus.from_texts(["a a"], **options), ended])
    assert as_lists(make([TokenCorpus.from_ids([[2, 1]], ended.vocab), ended])) == [[2, 1]] * 2


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("n_tokens", [None, 20_000, 1_000_000])
def test_a_mixture_has_its_shares_throughout_and_repeats_only_what_is_used_up(n_tokens):
    sources, shares = [source(0, 5000, 10), source(1, 40, 200), source(2, 900, 50)], [0.6, 0.3, 0.1]
    mixed = TokenCorpus.mix(sources, [6, 3, 1], n_tokens=n_tokens)
    assert mixed.n_tokens == pytest.approx(n_tokens or sum(c.n_tokens for c in sources), rel=0.01)
    facts = dict(pickle.loads(pickle.dumps(mixed)).summary().rows)
    for mark, (corpus, share) in enumerate(zip(sources, shares, strict=True)):
        own = (mixed.lengths * (marks(mixed) == mark)).cumsum()
        assert own[-1] == pytest.approx(share * mixed.n_tokens, rel=0.01)
        assert np.abs(own - share * mixed.lengths.cumsum()).max() < mixed.lengths.max()
        numbers = marks(mixed, 1)[marks(mixed) == mark]
        for one_pass in np.split(numbers, range(len(corpus), len(numbers), len(corpus))):
            assert len(set(one_pass)) == len(one_pass)
        assert f"{own[-1] / corpus.n_tokens:.2f} passes" in facts[f"source {mark}"]


def test_a_mixture_depends_on_its_seed_alone_and_leaves_out_a_weight_of_zero():
    sources = [source(0, 300, 5), source(1, 300, 5), source(2, 9, 5)[:0]]
    first, again, other = (TokenCorpus.mix(sources, [1, 0, 0], seed=seed) for seed in (1, 1, 2))
    assert first.fingerprint() == again.fingerprint() != other.fingerprint()
    assert Counter(marks(first).tolist()).keys() == {0}


def test_a_mixture_that_misses_its_shares_is_refused():
    with pytest.raises(ValueError, match="not 50.00%"):
        TokenCorpus.mix([source(0, 1, 900), source(1, 100, 5)], [1, 1], n_tokens=50)


@pytest.mark.parametrize("weights", [[1], [1, -1, 0], [0, 0, 0], [1, np.nan, 0], [1, 1, 1]])
def test_impossible_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        TokenCorpus.mix([source(0, 9, 5), source(1, 9, 5), source(2, 9, 5)[:0]], weights)


def test_the_memory_of_views_follows_documents_and_not_tokens(tmp_path):
    corpus = TokenCorpus.from_flat(np.ones(20_000_000, np.uint8), [200_000] * 100)
    other = pickle.loads(pickle.dumps(corpus))
    tracemalloc.start()
    mixed = TokenCorpus.mix([corpus, TokenCorpus.concat([other, corpus])], [1, 2])
    mixed.windows(1024)[5]
    making = tracemalloc.get_traced_memory()[1]
    mixed[:100].export(tmp_path / "train", "nanogpt")
    exporting = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert making < 200_000 and exporting < 10_000_000


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    first = TokenCorpus.from_texts(
        sentences(90), "space", min_freq=1, path=tmp_path_factory.mktemp("a")
    )
    second = TokenCorpus.from_texts(sentences(60, 1) * 2, "space", vocab=first.vocab)
    return {
        "split": first.split(0.3)[0],
        "unique": second.unique(),
        "concat": TokenCorpus.concat([first[::2], second]),
        "mix": TokenCorpus.mix([first, second], [2, 1]),
    }


LOADERS = {
    "LanguageModelLoader": {"bs": 3, "seq_len": 11},
    "TokenBudgetLoader": {"max_tokens": 64},
    "PackedLoader": {"bs": 2, "seq_len": 16},
}


@pytest.mark.parametrize("view", ["split", "unique", "concat", "mix"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_treats_a_view_as_a_copy_and_resumes_on_each_rank(views, view, kind):
    def listed(batches):
        return [[part.tolist() for part in batch] for batch in batches]

    def loader(corpus, rank):
        options = {"shuffle": True, "seed": 1, "rank": rank, "world_size": 2}
        return getattr(nlpdl, kind)(corpus, **LOADERS[kind], **options)

    corpus = views[view]
    for rank in range(2):
        expected = listed(loader(TokenCorpus.from_ids(corpus, corpus.vocab), rank))
        running, resumed = loader(corpus, rank), loader(pickle.loads(pickle.dumps(corpus)), rank)
        batches = iter(running)
        first = listed([next(batches), next(batches)])
        resumed.load_state_dict(json.loads(json.dumps(running.state_dict())))
        assert first + listed(resumed) == expected
    with pytest.raises(ValueError, match="data"):
        loader(corpus[::-1], 1).load_state_dict(running.state_dict())


@given(documents, st.integers(1, 5))
def test_windows_are_the_joined_documents_cut_up(docs, seq_len):
    corpus, joined = TokenCorpus.from_ids(docs)[::-1], sum(docs[::-1], [])
    if len(joined) < seq_len:
        with pytest.raises(ValueError, match="fewer than seq_len"):
            corpus.windows(seq_len)
        return
    expected = [joined[n : n + seq_len] for n in range(0, len(joined) - seq_len + 1, seq_len)]
    windows = pickle.loads(pickle.dumps(corpus.windows(seq_len)))
    for name in ["input_ids", "labels"]:
        assert [item[name].tolist() for item in windows] == expected


def test_windows_train_and_resume_under_the_trainer_of_transformers(tmp_path):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    # Each id decides the next, so there is much to learn.
    cycles = [TokenCorpus.from_ids([ids * n for n in range(5, 25)]) for ids in ([0, 1, 2], [3, 4])]
    windows = TokenCorpus.mix(cycles, [3, 2]).windows(16)

    def train(**resuming):
        torch.manual_seed(0)
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=50, **sizes))
        pace = {"max_steps": 24, "save_steps": 20, "logging_steps": 6, "learning_rate": 0.05}
        arguments = TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **pace)
        trainer = Trainer(model, arguments, train_dataset=windows)
        trainer.train(**resuming)
        return model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    unbroken, losses = train()
    resumed, _ = train(resume_from_checkpoint=str(tmp_path / "checkpoint-20"))
    assert losses[-1] < losses[0] / 2
    assert all(map(torch.equal, unbroken.parameters(), resumed.parameters()))


def test_splitting_a_side_again_with_its_seed_is_refused():
    train, _ = TokenCorpus.from_ids([[n] for n in range(200)]).split(0.2)
    with pytest.raises(ValueError, match="another seed="):
        train.split(0.2)
    assert len(train.split(0.2, seed=1)[1]) > 10


def test_an_export_leaves_no_index_of_an_earlier_one(tmp_path):
    TokenCorpus.from_ids([[1, 2], [3]]).export(tmp_path / "ids")
    TokenCorpus.from_ids([[4], [5, 6]]).export(tmp_path / "ids", "nanogpt")
    assert [path.name for path in tmp_path.iterdir()] == ["ids.bin"]
