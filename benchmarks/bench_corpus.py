"""Large corpora

The text is 330 MB of reviews in 25 zstd shards of JSON Lines. Each build runs once, in a new
process, and includes loading GPT-2's tokenizer. datatrove gives the same ids, and runs a task on
each core. It is measured only if `NLPDL_DATATROVE_PYTHON` names a Python that has it, with a
version of tokenizers before 1.0, since it fails with that one. The last two rows mix three stores
of short documents, and are the best of three runs.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa

import nlpdl
from benchmarks.harness import Result, best_time, in_new_process, require_equal
from benchmarks.large_text import write_large_text
from nlpdl import TokenCorpus

N_SHARDS = 25
STORE_DOCUMENTS = (5_000_000, 3_000_000, 2_000_000)
LOADERS = {
    "LanguageModelLoader": {"bs": 64, "seq_len": 72},
    "TokenBudgetLoader": {"max_tokens": 4096},
    "PackedLoader": {"bs": 8, "seq_len": 512},
}


def write_shards(folder: Path) -> float:
    "Fill `folder` with shards, and return the megabytes of their text."
    text = write_large_text(folder.with_suffix(".txt")).read_bytes()
    lines = text.decode().split("\n")[:-1]
    size = len(lines) // N_SHARDS
    folder.mkdir()
    for n in range(N_SHARDS):
        records = (json.dumps({"text": line}) + "\n" for line in lines[n * size : (n + 1) * size])
        with pa.output_stream(folder / f"{n:02}.jsonl.zst") as stream:
            stream.write("".join(records).encode())
    return len(text) / 1e6


def build(shards: list[Path], tokenizer: str, store: Path, n_workers: int | None = None) -> float:
    start = time.perf_counter()
    TokenCorpus.from_texts(
        shards, tokenizer, eos=True, path=store, n_workers=n_workers, progress=False
    )
    return time.perf_counter() - start


def datatrove_seconds(python: str, shards: Path, tokenizer: str, ours: TokenCorpus) -> float:
    output, script = shards.with_name("datatrove"), Path(__file__).with_name("datatrove_peer.py")
    done = subprocess.run(
        [python, script, shards, tokenizer, output], capture_output=True, check=True
    )
    # Its tasks take the shards in turn, and each writes one file.
    files, by_shard = sorted(output.glob("*.ds")), np.arange(len(ours)).reshape(N_SHARDS, -1)
    for task, file in enumerate(files):
        ids = ours.gather(by_shard[task :: len(files)].ravel())
        require_equal(np.array_equal(ids, np.fromfile(file, np.uint16)), True, "GPT-2 ids")
    require_equal(sum(file.stat().st_size for file in files), ours.ids.nbytes, "the number of ids")
    return float(done.stdout.split()[-1])


def building(root: Path) -> Iterator[Result]:
    from huggingface_hub import hf_hub_download

    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    size = write_shards(root / "shards")
    shards = sorted((root / "shards").iterdir())
    in_new_process(build, shards[:-1], tokenizer, root / "grown")
    adding = in_new_process(build, shards, tokenizer, root / "grown")
    whole = in_new_process(build, shards, tokenizer, root / "whole")
    alone = in_new_process(build, shards, tokenizer, root / "alone", 0)
    stores = [TokenCorpus.open(root / name) for name in ("whole", "grown", "alone")]
    require_equal(len({store.fingerprint() for store in stores}), 1, "stores")

    result = Result("Shards to GPT-2 ids on disk", size / whole, "MB/s")
    if python := os.environ.get("NLPDL_DATATROVE_PYTHON"):
        seconds = datatrove_seconds(python, root / "shards", tokenizer, stores[0])
        result.peer, result.peer_value = "datatrove", size / seconds
    else:
        print(
            "Skipped datatrove: set NLPDL_DATATROVE_PYTHON to a Python that has it.",
            file=sys.stderr,
        )
    yield result
    yield Result("The same on one thread", size / alone, "MB/s")
    start = time.perf_counter()
    stores[0].save(root / "copy")
    yield Result("Writing those ids to a store", size / (time.perf_counter() - start), "MB/s")
    yield Result("Adding the 25th shard", adding, "s", "building all 25", whole)


def short_documents(n_documents: int, path: Path) -> TokenCorpus:
    rng = np.random.default_rng(n_documents)
    lengths = rng.lognormal(3, 0.6, n_documents).astype(np.int64).clip(1, 1000)
    TokenCorpus.from_flat(rng.integers(2, 50_000, lengths.sum(), np.uint16), lengths).save(path)
    return TokenCorpus.open(path)


def batch_rates(make: Callable[[TokenCorpus], Any], corpora: list[TokenCorpus]) -> list[float]:
    "Batches a second from each corpus, after the epoch has been planned."
    epochs = [iter(make(corpus)) for corpus in corpora]
    for batches in epochs:
        next(batches)
    return [500 / best_time(partial(take, batches, 500)) for batches in epochs]


def take(batches: Iterator[Any], count: int) -> None:
    require_equal(sum(1 for _ in islice(batches, count)), count, "the number of batches")


def mixing(root: Path) -> Iterator[Result]:
    stores = [short_documents(n, root / str(n)) for n in STORE_DOCUMENTS]
    TokenCorpus.concat(stores).save(root / "one")
    one = TokenCorpus.open(root / "one")

    def mix() -> TokenCorpus:
        return TokenCorpus.mix(
            [TokenCorpus.open(root / str(n)) for n in STORE_DOCUMENTS], [4, 3, 3]
        )

    lengths = one.lengths
    making, sorting = best_time(mix), best_time(lengths.argsort)
    yield Result("Mixing ten million documents", making, "s", "argsort of their lengths", sorting)
    rates = {
        name: batch_rates(partial(getattr(nlpdl, name), shuffle=True, **options), [mix(), one])
        for name, options in LOADERS.items()
    }
    print("Batches a second from the mixture and from one store:", rates, file=sys.stderr)
    mixed, single = min(rates.values(), key=lambda pair: pair[0] / pair[1])
    yield Result(
        "Its batches, in the worst of three loaders", mixed, "batches/s", "one store", single
    )


def run() -> Iterator[Result]:
    for measure in (building, mixing):
        with TemporaryDirectory() as folder:
            yield from measure(Path(folder))
