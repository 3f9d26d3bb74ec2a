"""Subword tokenizers

These are warm calls: the tokenizers and kernels are loaded, but have seen none of the words. Each
figure is the best of three runs. IMDB and the Chinese reviews are read from a list, and the 330 MB
from a file. Where nlpdl writes a store, gigatoken also writes its ids to disk, while tokenizers
keeps them in memory. nlpdl calls the same version of tokenizers as its peer, and with 1.0 it runs
without gigatoken. tokenizers 1.0 is timed on 25,000 texts. The slower peers, tokenizers 0.23 and
sentencepiece, are timed only once, on 2,500 texts, and nlpdl twice beside them.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.harness import Result, best_time, imdb_texts, megabytes, require_equal
from benchmarks.large_text import chinese_texts, write_large_text

FILES = {
    "GPT-2": ("openai-community/gpt2", "tokenizer.json"),
    "RoBERTa": ("FacebookAI/roberta-base", "tokenizer.json"),
    "BERT": ("google-bert/bert-base-uncased", "tokenizer.json"),
    "Multilingual BERT": ("google-bert/bert-base-multilingual-cased", "tokenizer.json"),
    "T5": ("google-t5/t5-small", "tokenizer.json"),
    "SmolLM2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json"),
    "SentencePiece": ("google-t5/t5-small", "spiece.model"),
}
CLASSIC, COMPILED, GIGATOKEN = "tokenizers 0.23", "tokenizers 1.0", "gigatoken"
IMDB, LARGE, STORED, CHINESE = "IMDB", "330 MB", "330 MB to disk", "30 MB of Chinese"
COMPARISONS = [
    ("GPT-2", IMDB, CLASSIC),
    *[
        (model, text, peer)
        for peer, texts in [(GIGATOKEN, (IMDB, LARGE, STORED)), (COMPILED, (IMDB, STORED))]
        for text in texts
        for model in ("GPT-2", "RoBERTa")
    ],
    *[(model, IMDB, COMPILED) for model in ("BERT", "T5")],
    *[(model, text, CLASSIC) for text in (IMDB, STORED) for model in ("BERT", "T5")],
    ("SmolLM2", IMDB, CLASSIC),
    ("Multilingual BERT", CHINESE, CLASSIC),
    ("SentencePiece", IMDB, "sentencepiece"),
]


def peer_encoder(peer: str, file: str) -> Callable[[Any], Any]:
    "The peer's fastest way through a list of texts, or for gigatoken also through a file."
    if peer == "sentencepiece":
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(file).encode_as_numpy
    if peer == GIGATOKEN:
        from gigatoken import TextFileSource, Tokenizer

        loaded = Tokenizer(file)
        return lambda texts: (
            loaded.encode_files(TextFileSource([texts], "\n"))
            if isinstance(texts, Path)
            else loaded.encode_batch(texts)
        )
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(file)
    return loaded.compile().encode_batch if peer == COMPILED else loaded.encode_batch_fast


def our_tokenizer(file: str) -> Any:
    from nlpdl import Tokenize

    tok = Tokenize(file)
    if tok.splitter.via == GIGATOKEN:
        tok.engine().load()
    return tok


def save(rows: Any, folder: str) -> None:
    "Put gigatoken's ids and offsets safely on the disk."
    with open(Path(folder, "ids"), "wb") as file:
        file.write(rows.layout.content.data.astype("uint16").data)
        file.write(rows.layout.offsets.data.data)
        file.flush()
        os.fsync(file.fileno())


def seconds(load: Callable[[], Any], work: Callable[[Any, str], object]) -> float:
    "One run of `work`, with a tokenizer that has just been loaded and an empty folder."
    tokenizer = load()
    with TemporaryDirectory() as folder:
        return best_time(lambda: work(tokenizer, folder), repeats=1)


def source_and_sample(text: str, n_sampled: int, large: Path) -> tuple[Any, float, list[str]]:
    "What nlpdl reads, its megabytes, and texts from all over it."
    if text in (LARGE, STORED):
        with large.open(encoding="utf-8", newline="\n") as lines:
            sample = [line[:-1] for line in islice(lines, 0, None, 250_000 // n_sampled)]
        return large, large.stat().st_size / 1e6, sample
    texts = imdb_texts() if text == IMDB else chinese_texts()
    return texts, megabytes(texts), texts[:: len(texts) // n_sampled]


def compare(model: str, text: str, peer: str, large: Path) -> Result:
    from nlpdl import TokenCorpus
    from nlpdl.text.engine.steps import load_kernels
    from nlpdl.text.splitters import huggingface

    if peer == COMPILED:
        sys.path.insert(0, os.environ["NLPDL_TOKENIZERS_1"])
        huggingface.has_gigatoken = lambda: False
    load_kernels()
    file, is_fast = hf_hub_download(*FILES[model]), peer in (GIGATOKEN, COMPILED)
    source, size, sample = source_and_sample(text, 25_000 if is_fast else 2500, large)

    rows = peer_encoder(peer, file)(sample[:1000])
    theirs = [row.ids if hasattr(row, "ids") else row.tolist() for row in rows]
    ours = TokenCorpus.from_texts(sample[:1000], our_tokenizer(file), progress=False)
    inner = slice(1, -1) if (model, peer) == ("RoBERTa", GIGATOKEN) else slice(None)  # No <s>, </s>
    require_equal([ids[inner].tolist() for ids in ours], theirs, model)

    def build(tok: Any, folder: str) -> None:
        TokenCorpus.from_texts(source, tok, path=folder if text == STORED else None, progress=False)

    def encode(encoder: Any, folder: str) -> None:
        rows = encoder(source if peer == GIGATOKEN else sample)
        if (peer, text) == (GIGATOKEN, STORED):
            save(rows, folder)

    our_times, their_times = [], []
    for turn in range(3 if is_fast else 2):
        our_times.append(seconds(lambda: our_tokenizer(file), build))
        if is_fast or not turn:
            their_times.append(seconds(lambda: peer_encoder(peer, file), encode))
    their_rate = (size if peer == GIGATOKEN else megabytes(sample)) / min(their_times)
    return Result(f"{model}, {text}", size / min(our_times), "MB/s", peer, their_rate)


def run() -> Iterator[Result]:
    with TemporaryDirectory() as folder:
        large = write_large_text(Path(folder, "large.txt"))
        for model, text, peer in COMPARISONS:
            if peer != COMPILED or os.environ.get("NLPDL_TOKENIZERS_1"):
                # Not in a process of multiprocessing's, where gigatoken keeps to one thread.
                command = [sys.executable, "-m", __name__, model, text, peer, str(large)]
                yield Result(**json.loads(subprocess.check_output(command)))


if __name__ == "__main__":
    print(json.dumps(asdict(compare(*sys.argv[1:4], Path(sys.argv[4])))))
