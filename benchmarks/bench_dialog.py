"""Dialog batches

One shuffled epoch of DSTC2's training split through `DialogLoader`, at `bs=32` with its default
vocab and buckets.

The peer is the plain way to serve such data, in numpy: every turn's two bags of words are computed
once and kept as dense arrays, and each batch is copied from them into zeros and turned into float32
tensors. It follows the same plan, and must first give the same tensors. It is timed with float64
arrays, which `nbest_text2bow` returns and StateNet's iterator keeps, and again with float32.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch

import nlpdl
from benchmarks.harness import Result, best_time, data_path, require_equal

Arrays = tuple[np.ndarray, np.ndarray, np.ndarray]  # A dialog's user bags, system bags and labels


def dense_dialog(dialog: nlpdl.Dialog, dl: nlpdl.DialogLoader) -> Arrays:
    classes = {slot: [*dl.ontology[slot], "dontcare", "none"] for slot in dl.slots}
    turns = dialog.turns
    return (
        np.array([nlpdl.nbest_text2bow(turn.hypotheses, turn.scores, dl.vocab) for turn in turns]),
        np.array([nlpdl.text2bow(turn.system, dl.vocab) for turn in turns]),
        np.array(
            [[classes[s].index(turn.state.get(s, "none")) for s in classes] for turn in turns]
        ),
    )


def dense_epoch(
    dense: Sequence[Arrays], order: Iterable[int], shapes: Iterable[tuple[int, int]]
) -> Iterator[tuple[torch.Tensor, ...]]:
    indices = iter(order)
    bags, _, states = dense[0]
    for rows, width in shapes:
        user, system = (np.zeros((rows, width, bags.shape[1]), bags.dtype) for _ in range(2))
        labels = np.full((rows, width, states.shape[1]), -100)
        for row, index in enumerate(islice(indices, rows)):
            for batch, part in zip((user, system, labels), dense[index], strict=True):
                batch[row, : len(part)] = part
        yield torch.from_numpy(user).float(), torch.from_numpy(system).float(), torch.tensor(labels)


def _drain(batches: Iterable) -> None:
    for _ in batches:
        pass


def run() -> Iterator[Result]:
    dialogs = nlpdl.read_dialogs(data_path("dstc2_traindev/scripts/config/dstc2_train.flist"))
    dl = nlpdl.DialogLoader(dialogs, bs=32, shuffle=True, seed=0)
    dense = [dense_dialog(dialog, dl) for dialog in dialogs]
    order, padding = dl.get_idxs(), 100 * dl.padding_share
    shapes = [tuple(labels.shape[:2]) for *_, labels in dl]
    dl.set_epoch(0)
    n_turns = 0
    for ours, theirs in zip(dl, dense_epoch(dense, order, shapes), strict=True):
        require_equal(all(map(torch.equal, ours, theirs)), True, "a batch of dialogs")
        n_turns += int((ours[2][..., 0] != -100).sum())

    once = sorted(order) == list(range(1612))
    yield Result("Dialogs in an epoch", len(order), "dialogs", target="1,612, once each", met=once)
    yield Result("Turns in an epoch", n_turns, "turns", target="11,677", met=n_turns == 11677)
    yield Result("Padded turns", padding, "%", target="< 6%", met=padding < 6)
    yield Result("Batches in an epoch", len(dl), "batches", target="≤ 60", met=len(dl) <= 60)

    stored = sum(part.nbytes for part in dl._features.arrays()) / 1e6
    plain = sum(part.nbytes for arrays in dense for part in arrays) / 1e6
    task = f"Stored features, vocab of {len(dl.vocab):,}"
    yield Result(task, stored, "MB", "dense float64", plain, "< 12 MB", stored < 12)

    seconds = best_time(lambda: _drain(dl), 9)
    peer = best_time(lambda: _drain(dense_epoch(dense, order, shapes)), 9)
    yield Result(
        "An epoch", seconds, "s", "dense float64", peer, "ratio ≤ 0.2", seconds <= peer / 5
    )
    dense = [(*(bags.astype(np.float32) for bags in arrays[:2]), arrays[2]) for arrays in dense]
    peer = best_time(lambda: _drain(dense_epoch(dense, order, shapes)), 9)
    yield Result("An epoch", seconds, "s", "dense float32", peer)
