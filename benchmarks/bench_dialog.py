"""Dialog batches

One shuffled epoch of DSTC2's training split runs through `DialogLoader` at `bs=32`. The peer keeps
every turn's bags of words as dense float32 arrays, and copies each batch from them. It follows the
same plan, and must first give the same tensors.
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
    for ours, theirs in zip(dl, dense_epoch(dense, order, shapes), strict=True):
        require_equal(all(map(torch.equal, ours, theirs)), True, "a batch of dialogs")

    dense = [(*(bags.astype(np.float32) for bags in arrays[:2]), arrays[2]) for arrays in dense]
    seconds = best_time(lambda: _drain(dl), 9)
    peer = best_time(lambda: _drain(dense_epoch(dense, order, shapes)), 9)
    yield Result("An epoch", seconds, "s", "dense arrays", peer)
    stored = sum(part.nbytes for part in dl._features.arrays()) / 1e6
    plain = sum(part.nbytes for arrays in dense for part in arrays) / 1e6
    yield Result("Stored features", stored, "MB", "dense arrays", plain)
    yield Result("Padded turns", padding, "%")
