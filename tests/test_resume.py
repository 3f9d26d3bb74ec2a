"""Epochs, states and ranks, for every loader and sampler."""

import json
import pickle
import random
from collections import Counter
from functools import partial
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.torch_core import set_seed
from training_cases import LOADERS, as_lists, make_loader, make_turn_iter

from nlpdl import LanguageModelLoader, LanguageModelType

FORMATS = Path(__file__).parent / "formats"
EVERY_KIND = [*LOADERS, "sampler", "turn_iter"]
BATCH_PLANS = [kind for kind in EVERY_KIND if kind != "language_model"]


@pytest.fixture
def make(kind, tmp_path):
    return partial(make_turn_iter, tmp_path) if kind == "turn_iter" else partial(make_loader, kind)


def epoch(loader):
    return as_lists(list(loader))


def state_after(loader, n_batches):
    batches = iter(loader)
    assert len(list(islice(batches, n_batches))) == n_batches
    return json.loads(json.dumps(loader.state_dict())), batches


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_resuming_anywhere_equals_the_unbroken_run(make):
    for first_epoch in (0, 1):
        probe = make(seed=3)
        probe.set_epoch(first_epoch)
        for n_batches in (0, 1, len(probe) // 2, len(probe)):
            unbroken, resumed = make(seed=3), make()
            unbroken.set_epoch(first_epoch)
            state, rest = state_after(unbroken, n_batches)
            resumed.load_state_dict(state)
            assert state["batches"] == n_batches and resumed.state_dict() == state
            assert len(resumed) == len(probe)
            assert epoch(resumed) == epoch(rest)
            assert [epoch(resumed), epoch(resumed)] == [epoch(unbroken), epoch(unbroken)]


@pytest.mark.parametrize("kind", LOADERS)
def test_other_data_cannot_be_assigned_under_a_plan(make):
    loader = make()
    with pytest.raises(AttributeError, match=r"new\(dataset\)"):
        loader.dataset = make(data_seed=1).dataset


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_only_a_whole_pass_moves_to_the_next_epoch(make):
    loader, other = make(seed=3), make(seed=3)
    next(iter(loader))
    n_batches, first = len(loader), epoch(loader)
    assert first == epoch(other) and len(first) == n_batches
    other = make()
    other.load_state_dict(loader.state_dict())
    assert epoch(other) == epoch(loader) != first
    loader.set_epoch(0)
    assert epoch(loader) == first


@pytest.mark.parametrize("kind", LOADERS)
def test_looking_does_not_use_up_a_pending_resume(make):
    state, rest = state_after(make(seed=3), 2)
    resumed, expected = make(), epoch(rest)
    resumed.load_state_dict(state)
    resumed.show_batch(max_n=1)
    assert as_lists(resumed.one_batch()) == expected[0]
    assert resumed.state_dict() == state
    next(iter(resumed))
    resumed.set_epoch(0)
    assert epoch(resumed) == expected


@pytest.mark.parametrize("kind", LOADERS)
def test_workers_change_neither_batches_nor_states(make):
    state, rest = state_after(make(seed=3, num_workers=2), 3)
    expected = epoch(make(seed=3))[3:]
    assert state["batches"] == 3 and epoch(rest) == expected
    resumed = make(num_workers=1, pin_memory=True)
    resumed.load_state_dict(state)
    batches = list(resumed)
    assert as_lists(batches) == expected
    assert list(map(type, batches[0])) == list(map(type, resumed.one_batch()))


def test_random_transforms_in_workers_repeat_after_a_resume():
    def make(**keywords):
        return make_loader(
            "language_model", after_item=lambda x: x + random.randrange(99), **keywords
        )

    state, rest = state_after(make(num_workers=2), 3)
    resumed = make(num_workers=1)
    resumed.load_state_dict(state)
    assert epoch(resumed) == epoch(rest)


@pytest.mark.parametrize("kind", LOADERS)
def test_resuming_gathers_no_skipped_batch(make, monkeypatch):
    state, _ = state_after(make(seed=3), 4)
    resumed, asked = make(), []
    resumed.load_state_dict(state)
    n_batches, gather = len(resumed), resumed.gather
    monkeypatch.setattr(resumed, "gather", lambda *given: asked.append(given[1]) or gather(*given))
    list(resumed)
    assert asked == list(range(4, n_batches))


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_state_from_other_data_or_settings_is_refused(make):
    state = make(seed=3).state_dict()
    with pytest.raises(ValueError, match="(data|lengths) was"):
        make(data_seed=1).load_state_dict(state)
    with pytest.raises(ValueError, match="(bs|_size|max_sentences|max_rows) was .* and is now 3"):
        make(bs=3).load_state_dict(state)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_set_seed_governs_the_seed_and_iterating_draws_nothing(make):
    def seeded(seed):
        set_seed(seed)
        loader = make()
        before = (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            torch.get_rng_state().tolist(),
        )
        batches = epoch(loader)
        after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        assert after == before
        return batches

    assert seeded(1) == seeded(1) != seeded(2)


@pytest.mark.parametrize("kind", LOADERS)
def test_new_and_pickle_keep_settings_seed_and_epoch(make):
    loader = make(num_workers=None, process=False)
    loader.set_epoch(2)
    copies = [loader.new(), pickle.loads(pickle.dumps(loader))]
    assert [epoch(copy) for copy in copies] == [epoch(loader)] * 2
    assert loader.new(device="meta").one_batch()[0].is_meta
    assert len(loader.new(loader.dataset.new_empty())) == 0


@pytest.mark.parametrize("kind", LOADERS)
def test_every_loader_reports_padding_and_plots_its_shapes(make, kind):
    import matplotlib.pyplot as plt

    loader = make(seed=0)
    assert (0 < loader.padding_share < 0.6) == (kind != "language_model")
    axes = loader.plot_shapes()
    drawn = {(rows, width) for width, rows in axes.collections[0].get_offsets().tolist()}
    plt.close(axes.figure)
    assert drawn == {tuple(batch[0].shape[:2]) for batch in loader}


@pytest.mark.parametrize("world_size", [2, 3, 50])
@pytest.mark.parametrize("kind", BATCH_PLANS)
def test_ranks_take_even_steps_and_repeat_only_to_fill_the_last(make, world_size):
    whole = epoch(make(seed=3))
    ranks = [make(seed=3, rank=rank, world_size=world_size) for rank in range(min(world_size, 3))]
    n_steps = -(-len(whole) // world_size)
    for rank, loader in enumerate(ranks):
        assert len(loader) == n_steps
        assert epoch(loader) == (whole * world_size)[rank : n_steps * world_size : world_size]


@pytest.mark.parametrize("kind", [kind for kind in BATCH_PLANS if kind != "turn_iter"])
def test_validation_ranks_see_every_batch_once(make):
    whole = epoch(make(shuffle=False))
    for rank in range(4):
        loader = make(shuffle=False, rank=rank, world_size=4)
        assert len(loader) == len(whole[rank::4]) and epoch(loader) == whole[rank::4]


@pytest.mark.parametrize("kind", BATCH_PLANS)
def test_a_state_resumes_on_another_number_of_ranks(make):
    whole = epoch(make(seed=3))
    states = [state_after(make(seed=3, rank=rank, world_size=2), 2)[0] for rank in range(2)]
    assert states[0] == states[1]
    ranks = [make(rank=rank, world_size=3) for rank in range(3)]
    for loader in ranks:
        loader.load_state_dict(states[0])
    rest = list(chain.from_iterable(zip(*map(epoch, ranks), strict=True)))
    assert rest[: len(whole) - 4] == whole[4:] and len(rest) < len(whole) - 4 + 3


@pytest.mark.parametrize("lm_type", LanguageModelType)
def test_language_model_ranks_hold_the_rows_of_one_wider_loader(lm_type):
    def ranks(bs, world_size):
        own = {"bs": bs, "world_size": world_size, "lm_type": lm_type, "bptt": 5, "shuffle": True}
        documents = np.arange(600).reshape(40, 15)
        return [
            LanguageModelLoader(documents, rank=rank, seed=1, **own) for rank in range(world_size)
        ]

    def joined(loaders):
        steps = zip(*loaders, strict=True)
        return [[torch.cat(parts).tolist() for parts in zip(*step, strict=True)] for step in steps]

    whole = joined(ranks(6, 1))
    assert joined(ranks(3, 2)) == whole
    targets = np.concatenate([y for _, y in whole], axis=1)
    first_direction = targets[..., 0] if lm_type is LanguageModelType.BiLM else targets
    assert set(Counter(first_direction.ravel()).values()) == {1}

    state, _ = state_after(ranks(3, 2)[1], 4)
    for loader in (resumed := ranks(2, 3)):
        loader.load_state_dict(state)
    assert joined(resumed) == whole[4:]
    with pytest.raises(ValueError, match=r"bs \* world_size was 6 and is now 9"):
        ranks(3, 3)[0].load_state_dict(state)


def test_ranks_without_a_seed_or_a_process_group_still_agree():
    ranks = [make_loader("translation", rank=rank, world_size=2) for rank in range(2)]
    assert {index for loader in ranks for index in loader.get_idxs()} == set(range(37))
    assert ranks[0].seed == ranks[1].seed


def sample_loader():
    documents = [range(start, start + 10) for start in range(0, 120, 10)]
    return LanguageModelLoader(documents, bs=2, bptt=8, max_len=2, shuffle=True)


def test_a_version_1_state_resumes_at_the_same_batch():
    loader = sample_loader()
    loader.load_state_dict(json.loads((FORMATS / "loader_state_v1.json").read_text()))
    assert next(iter(loader))[0].tolist() == [[54, 55, 56, 57, 58], [33, 34, 35, 36, 37]]


@pytest.mark.parametrize("kind", ["classifier", "shapes", "translation", "packed", "sampler"])
def test_version_1_states_of_batch_plans_resume_at_the_same_batch(kind):
    "A planner that deals another order would make saved states skip and repeat items."
    sample = json.loads((FORMATS / "batch_plan_states_v1.json").read_text())[kind]
    loader = make_loader(kind)
    loader.load_state_dict(sample["state"])
    assert as_lists(next(iter(loader))[0]) == sample["next"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2.*upgrade nlpdl"),
        ({"version": None}, "not a loader's state"),
        ({"batches": None}, "lacks batches"),
        ({"epoch": -1}, "epoch must be at least 0"),
        ({"seed": "7"}, "seed must be a whole number"),
        ({"settings": []}, "damaged"),
        ({"batches": 999}, "at batch 999 of an epoch that has"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(change, message):
    loader = sample_loader()
    state = {k: v for k, v in (loader.state_dict() | change).items() if v is not None}
    with pytest.raises((TypeError, ValueError), match=message):
        loader.load_state_dict(state)
        list(loader)


@pytest.mark.parametrize("kind", ["classifier", "packed", "dialog"])
def test_a_users_random_order_resumes_or_is_refused(make):
    def with_order(permutation):
        return make(seed=3, get_idxs=lambda: permutation(12))

    loader, resumed = with_order(np.random.permutation), with_order(np.random.permutation)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(loader.state_dict())
    assert epoch(resumed) == epoch(batches)
    assert epoch(resumed) == epoch(loader)

    first, second = (with_order(np.random.default_rng(seed).permutation) for seed in range(2))
    next(iter(first))
    with pytest.raises(ValueError, match="another order"):
        second.load_state_dict(first.state_dict())
    assert second.state_dict()["batches"] == 0
