"""Epochs under a token budget, through the sampler for plain PyTorch."""

import json
import subprocess
import sys
from itertools import combinations, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import run_on_two_ranks

from nlpdl import TokenBudgetSampler

LENGTHS = np.random.default_rng(0).lognormal(4, 0.6, 4000).astype(int) + 1


def shuffled(lengths=LENGTHS, **options):
    return TokenBudgetSampler(lengths, **{"max_tokens": 1024, "shuffle": True, "seed": 0} | options)


@given(
    st.lists(st.integers(0, 30), max_size=80),
    st.sampled_from([None, 30, 64, 200]),
    st.sampled_from([1, 5, 8, 1000]),
    st.integers(1, 4),
    st.booleans(),
)
def test_every_item_comes_once_within_the_limits(lengths, max_tokens, bs, multiple, shuffle):
    sampler = shuffled(lengths, max_tokens=max_tokens, bs=bs, bsz_mult=multiple, shuffle=shuffle)
    n_batches = len(sampler)
    for _ in range(2):
        batches = list(sampler)
        cells = [len(batch) * max(1, *(lengths[index] for index in batch)) for batch in batches]
        assert len(batches) == n_batches
        assert sorted(sum(batches, [])) == list(range(len(lengths)))
        assert all(0 < len(batch) <= bs for batch in batches)
        assert all(len(batch) < multiple or len(batch) % multiple == 0 for batch in batches)
        assert not max_tokens or max(cells, default=0) <= max_tokens
        assert not shuffle or not cells or cells[0] == max(cells)


@pytest.mark.parametrize(
    ("lengths", "limit"),
    [(LENGTHS, {}), (np.arange(100, 900), {"max_tokens": None, "bs": 8})],
    ids=["many ties", "no ties"],
)
def test_epochs_have_new_neighbours_and_no_sawtooth(lengths, limit):
    sampler = shuffled(lengths, **limit)
    epochs = [list(sampler) for _ in range(3)]
    pairs = [{pair for b in epoch for pair in combinations(sorted(b), 2)} for epoch in epochs]
    for first, second in combinations(pairs, 2):
        assert len(first & second) < 0.45 * len(first)
    for epoch in epochs:
        widths = np.array([lengths[batch].max() for batch in epoch])
        assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.3
    assert 0 < sampler.padding_share < 0.03


def test_a_gap_in_the_lengths_costs_no_padding():
    sampler = shuffled([1] * 100 + [100] * 2, max_tokens=100)
    assert (len(sampler), sampler.padding_share) == (3, 0)


def test_drop_last_leaves_out_other_items_in_each_epoch():
    sampler = shuffled(max_tokens=None, bs=64, drop_last=True)
    epochs = [list(sampler) for _ in range(2)]
    assert {len(batch) for epoch in epochs for batch in epoch} == {64}
    dropped = [set(range(4000)) - set(sum(epoch, [])) for epoch in epochs]
    assert len(dropped[0]) == len(dropped[1]) == 4000 % 64
    assert len(dropped[0] & dropped[1]) < 5


def test_the_order_is_pinned():
    "Saved states name a place in this order, so it must not change between releases."
    assert list(shuffled([3, 9, 2, 4, 3, 8, 2, 5, 4, 3], max_tokens=10)) == [
        [7, 3],
        [6],
        [1],
        [0, 4, 2],
        [8, 9],
        [5],
    ]


def test_long_items_are_refused_or_counted():
    with pytest.raises(ValueError, match="item 1 has 5,310 tokens, more than max_tokens=4096"):
        TokenBudgetSampler([3, 5310], 4096)
    with pytest.raises(ValueError, match="can't truncate"):
        TokenBudgetSampler([3, 5310], 4096, too_long="truncate")
    with pytest.warns(UserWarning, match="skipped 1 of 3 items"):
        sampler = TokenBudgetSampler([3, 5310, 4], 4096, too_long="skip")
    assert (list(sampler), sampler.n_too_long) == ([[2, 0]], 1)


@pytest.mark.parametrize("taken", [0, 5, len(shuffled())])
def test_resume(taken):
    unbroken, broken, resumed = shuffled(), shuffled(), shuffled(seed=None)
    head = list(islice(broken, taken))
    resumed.load_state_dict(json.loads(json.dumps(broken.state_dict())))
    resumed.set_epoch(0)
    assert head + list(resumed) == list(unbroken)
    assert list(resumed) == list(unbroken)


def test_a_state_for_other_batches_is_refused():
    state = shuffled().state_dict()
    with pytest.raises(ValueError, match="max_tokens was 1024 and is now 2048"):
        shuffled(max_tokens=2048).load_state_dict(state)
    with pytest.raises(ValueError, match="lengths was"):
        shuffled(LENGTHS[::-1]).load_state_dict(state)


def test_seven_batches_on_three_ranks():
    ranks = [shuffled([5] * 14, max_tokens=10, rank=rank, world_size=3) for rank in range(3)]
    batches = [list(rank) for rank in ranks]
    assert [len(rank) for rank in ranks] == [len(steps) for steps in batches] == [3, 3, 3]
    assert {index for steps in batches for batch in steps for index in batch} == set(range(14))


@pytest.mark.parametrize("n_workers", [0, 2])
@pytest.mark.parametrize("taken", [3, None], ids=["mid-epoch", "after the epoch"])
def test_torchdata_resumes_it(n_workers, taken):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(seed):
        sampler = shuffled(LENGTHS[:200], seed=seed)
        options = {"batch_sampler": sampler, "collate_fn": list, "num_workers": n_workers}
        return StatefulDataLoader(range(200), **options)

    unbroken, broken, resumed = shuffled(LENGTHS[:200]), make(0), make(1)
    head = list(islice(broken, taken))
    resumed.load_state_dict(broken.state_dict())
    assert head + (list(resumed) if taken else []) == list(unbroken)
    assert list(resumed) == list(unbroken)


UNDER_ACCELERATE = """
import json, os, sys
from accelerate import Accelerator
from torch.utils.data import DataLoader
from nlpdl import TokenBudgetSampler

accelerator = Accelerator(cpu=True)
sampler = TokenBudgetSampler([5] * 14, max_tokens=10, shuffle=True)
alone = list(sampler)
loader = accelerator.prepare(DataLoader(range(14), batch_sampler=sampler, collate_fn=list))
epochs = []
for epoch in (3, 4, 3):
    loader.set_epoch(epoch)
    epochs.append(list(loader))

def unprepared(seed):
    sampler = TokenBudgetSampler([5] * 14, max_tokens=10, shuffle=True, seed=seed)
    return sampler, DataLoader(range(14), batch_sampler=sampler, collate_fn=list)

(first, unbroken), (second, resumed) = unprepared(0), unprepared(1)
first.set_epoch(2)
next(batches := iter(unbroken))
second.load_state_dict(first.state_dict())
assert list(resumed) == list(batches) != [] and list(resumed) == list(unbroken)

with open(f"rank{accelerator.process_index}.json", "w") as file:
    json.dump({"alone": alone, "epochs": epochs, "len": len(loader)}, file)
accelerator.wait_for_everyone()
"""


def test_two_processes_share_an_epoch_with_and_without_accelerate(tmp_path):
    (tmp_path / "train.py").write_text(UNDER_ACCELERATE)
    run_on_two_ranks(tmp_path, "train.py")
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))

    assert first["len"] == second["len"] == 4
    for ours, theirs in [
        (first["alone"], second["alone"]),
        *zip(first["epochs"], second["epochs"], strict=True),
    ]:
        assert len(ours) == len(theirs) == 4
        assert sorted(sum(ours + theirs[:-1], [])) == list(range(14))
    assert first["epochs"][0] == first["epochs"][2] != first["epochs"][1]


def test_under_accelerate_a_state_is_exact_or_refused():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState
    from torch.utils.data import DataLoader

    def make(prepare):
        sampler = shuffled(LENGTHS[:200])
        return sampler, prepare(DataLoader(range(200), batch_sampler=sampler, collate_fn=list))

    accelerator = Accelerator(cpu=True)
    try:
        (sampler, loader), (other, resumed) = make(lambda own: own), make(lambda own: own)
        sampler.set_epoch(2)
        next(batches := iter(loader))
        other.load_state_dict(state := sampler.state_dict())
        rest = list(batches)
        assert list(resumed) == rest

        sampler, loader = make(accelerator.prepare)
        sampler.load_state_dict(state)
        with pytest.raises(ValueError, match=r"discard the state of epoch 2.*set_epoch\(2\)"):
            next(iter(loader))
        loader.set_epoch(2)
        assert next(batches := iter(loader)) == rest[0]
        with pytest.raises(ValueError, match="reads ahead"):
            sampler.state_dict()
        assert list(batches) == rest[1:] and sampler.state_dict()["epoch"] == 3

        accelerator.dataloader_config.use_stateful_dataloader = True
        (_, loader), (_, resumed) = make(accelerator.prepare), make(accelerator.prepare)
        next(batches := iter(loader))
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == list(batches)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_a_small_job_loads_no_fastai_torch_or_compiler():
    script = (
        "import sys, nlpdl; lengths = [3, 5, 4] * 10_000;"
        "list(nlpdl.TokenBudgetSampler(lengths, 64, shuffle=True));"
        "nlpdl.batch_fixed_shapes(range(30_000), lengths, nlpdl.best_shapes(lengths, 64, 2));"
        "nlpdl.pack_sequences(lengths, 16);"
        "print(sorted({'fastai', 'torch', 'numba'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
