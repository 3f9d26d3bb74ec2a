"""From 25,000 reviews through one epoch of batches

`TextDataLoaders` builds loaders for IMDB, and every training batch is drawn. fastai gets a worker
process on each core, which is its fastest setting, and nlpdl has its defaults. Each side is timed
on its first call in a new process. Memory is the peak growth of the process and its workers.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import (
    Result,
    Usage,
    data_path,
    imdb_files,
    imdb_texts,
    in_new_process,
    measure,
    require_equal,
)

OPTIONS = {"nlpdl": {}, "fastai": {"num_workers": os.cpu_count()}}


def factories(library: str) -> Any:
    "That library's `TextDataLoaders`, with the imports done."
    import fastai.text.all
    import spacy  # noqa: F401

    if library == "fastai":
        return fastai.text.all.TextDataLoaders
    import nlpdl

    return nlpdl.TextDataLoaders


def drain(loader: Any) -> None:
    "Draw every batch."
    for _ in loader:
        pass


def _from_df(library: str) -> tuple[Usage, Any]:
    import pandas as pd

    loaders = factories(library)
    df = pd.DataFrame({"text": imdb_texts(), "label": [path.parent.name for path in imdb_files()]})
    with measure() as usage:
        dls = loaders.from_df(df, is_lm=True, seed=0, **OPTIONS[library])
        drain(dls.train)
    return usage, (dls.vocab, len(dls.train), dls.valid.one_batch()[0].tolist())


def _from_folder(library: str) -> tuple[Usage, Any]:
    loaders = factories(library)
    with tempfile.TemporaryDirectory() as scratch:
        # fastai writes its tokens beside the folder that it is given.
        path = Path(scratch, "reviews")
        path.symlink_to(data_path("aclImdb", "train").resolve())
        with measure() as usage:
            dls = loaders.from_folder(path, valid_pct=0.2, seed=0, **OPTIONS[library])
            drain(dls.train)
        # fastai takes the files in the file system's order, so its split and its ties differ.
        decoded = {
            str(file.relative_to(path)): tuple(map(str, dataset.decode(dataset[row])))
            for dataset in (dls.train_ds, dls.valid_ds)
            for row, file in enumerate(dataset.items)
            if file.name.startswith("12")
        }
    return usage, (sorted(dls.vocab[0]), len(dls.train), decoded)


def run() -> Iterator[Result]:
    "Time and memory of both ways in."
    tasks = {"DataFrame, language model": _from_df, "Folder, classifier": _from_folder}
    for task, work in tasks.items():
        ours, our_data = in_new_process(work, "nlpdl")
        theirs, their_data = in_new_process(work, "fastai")
        require_equal(our_data, their_data, task)
        yield Result(f"{task}: time", ours.seconds, "s", "fastai", theirs.seconds)
        yield Result(f"{task}: memory", ours.added_mb, "MB", "fastai", theirs.added_mb)
