"""Real gloo processes on the loopback interface."""

import os
import shutil
from pathlib import Path

import fastai.distributed  # noqa: F401 (it adds `distrib_ctx`)
import pytest
import torch
from fastai.callback.core import Callback
from processes import fresh_processes, run_on_two_ranks
from training_cases import (
    LOADERS,
    LOOPBACK,
    as_lists,
    gradient_of_one_batch,
    make_learner,
    make_loader,
    make_turn_iter,
    uneven_size,
)

from nlpdl import Checkpoint


def launch(folder):
    run_on_two_ranks(folder, Path(__file__).with_name("distributed_script.py"), folder)
    return [torch.load(folder / f"rank{rank}.pth", weights_only=False) for rank in range(2)]


def in_turn(ranks):
    return [batch for step in zip(*ranks, strict=True) for batch in step]


def two_epochs_on_two_ranks(loader, streams):
    epochs = [as_lists(list(loader)) for _ in range(2)]
    assert streams or len(epochs[0]) % 2, "the batches should divide unevenly"
    return [batch for epoch in epochs for batch in (epoch if streams else epoch + epoch[:1])]


def check_equal_weights(ranks):
    first, second = (
        {name: t.tolist() for name, t in rank["model"].items() if "running" not in name}
        for rank in ranks
    )
    assert first == second and ranks[0]["seed"] == ranks[1]["seed"]


def check_fastai(kind, ranks):
    check_equal_weights(ranks)
    streams = kind == "language_model"
    wider = {"bs": 8} if streams else {}
    alone = make_learner(kind, n=uneven_size(kind), seed=ranks[0]["seed"], **wider)
    expected = [batch[0] for batch in two_epochs_on_two_ranks(alone.dls.train, streams)]
    seen = [rank["batches"] for rank in ranks]
    assert ([a + b for a, b in zip(*seen, strict=True)] if streams else in_turn(seen)) == expected

    alone.model.load_state_dict(ranks[0]["model"])
    for rank in ranks:
        assert rank["record"] == pytest.approx(list(alone.validate()), rel=1e-5), kind
        for ours, theirs in zip(rank["predictions"], alone.get_preds(with_loss=True), strict=True):
            assert ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-5), kind
    if kind == "classifier":
        assert torch.allclose(ranks[0]["all alone"], alone.get_preds()[0], atol=1e-6)
        assert torch.allclose(ranks[0]["alone"], alone.predict("w1 w2 w3")[2], atol=1e-6)


def check_plain_loop(kind, ranks, folder):
    check_equal_weights(ranks)
    seed, seen = ranks[0]["seed"], [rank["batches"] for rank in ranks]
    own = {"n": uneven_size(kind, folder), "seed": seed}
    if kind == "language_model":
        joined = [[a[0] + b[0], a[1] + b[1]] for a, b in zip(*seen, strict=True)]
        assert joined == two_epochs_on_two_ranks(make_loader(kind, bs=8, **own), True)
    else:
        alone = make_turn_iter(folder, **own) if kind == "turn_iter" else make_loader(kind, **own)
        assert in_turn(seen) == two_epochs_on_two_ranks(alone, False), kind


def check_resuming_on_one_rank(folder, seed):
    seen = []

    class Seen(Callback):
        def before_batch(self):
            if self.training:
                seen.append(self.x.tolist())

    path = shutil.copy(folder / "classifier.midway", folder / "alone.pth")
    make_learner("classifier").fit_one_cycle(3, 0.02, cbs=[Checkpoint(path), Seen()])
    loader = make_loader("classifier", seed=seed)
    epochs = [[x.tolist() for x, _ in loader] for _ in range(3)]
    assert seen == epochs[1][2 * (7 - -(-len(epochs[0]) // 2)) :] + epochs[2]


def test_two_processes_train_as_one_does(tmp_path):
    "One test, since each launch costs seconds."
    ranks = launch(tmp_path)
    assert len(list(tmp_path.glob("tokenized by *"))) == 1
    assert ranks[0]["mapped"] == ranks[1]["mapped"] != []
    assert ranks[0]["callbacks"] == ranks[1]["callbacks"]
    for kind in LOADERS:
        check_fastai(kind, [rank["fastai"][kind] for rank in ranks])
    for kind in ranks[0]["plain"]:
        check_plain_loop(kind, [rank["plain"][kind] for rank in ranks], tmp_path)
    gradient = gradient_of_one_batch(ranks[0]["accumulated"][0] + ranks[1]["accumulated"][0])
    for rank in ranks:
        assert torch.allclose(rank["accumulated"][1], gradient, atol=1e-6)
        assert all(resumed == unbroken for resumed, unbroken in rank["resumed"].values())
        assert "ranks 0 and 1 differ in data" in rank["other data"]
        assert "the ranks don't all see the same" in rank["unshared"]
    check_resuming_on_one_rank(tmp_path, ranks[0]["fastai"]["classifier"]["seed"])


def five_items():
    torch.manual_seed(0)
    return make_learner("classifier", n_valid=5, bs=2)


def validate_on_rank(rank, world_size, folder):
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=world_size)
    learn = five_items()
    with learn.distrib_ctx(cpu=True):
        results = [len(learn.dls.valid), list(learn.validate()), learn.get_preds()]
    torch.save(results, folder / str(rank))
    torch.distributed.barrier()


@pytest.mark.parametrize("steps", [[3], [2, 1], [1, 1, 1, 0]])
def test_ranks_validate_five_items_as_one_process_does(steps, tmp_path):
    processes = [
        fresh_processes().Process(target=validate_on_rank, args=(rank, len(steps), tmp_path))
        for rank in range(len(steps))
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(100)
            assert process.exitcode == 0
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()
    results = [torch.load(tmp_path / str(rank), weights_only=False) for rank in range(len(steps))]
    assert [n_steps for n_steps, _, _ in results] == steps
    alone = five_items()
    for _, record, (preds, targets) in results:
        assert record == pytest.approx(list(alone.validate()), rel=1e-5)
        assert torch.allclose(preds, alone.get_preds()[0]) and targets.tolist() == [0, 1, 0, 1, 0]
