"""Subword tokenizers.

Kernels and tokenizers are loaded, no word has been met, and each side has its best of two runs.
The 330 MB go from a file to a store. Peers encode a sample in memory: 2,500 reviews for
tokenizers 0.23, and otherwise 25,000. SentencePiece has T5's unigram model. nlpdl encodes new words
with tokenizers 1.0 in that peer's row, and otherwise with 0.23.
"""

import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.harness import (
    Result,
    best_time,
    imdb_texts,
    in_new_process,
    megabytes,
    require_equal,
)
from benchmarks.large_text import write_large_text

FILES = {
    "GPT-2": ("openai-community/gpt2", "tokenizer.json"),
    "BERT": ("google-bert/bert-base-uncased", "tokenizer.json"),
    "T5": ("google-t5/t5-small", "tokenizer.json"),
    "SentencePiece": ("google-t5/t5-small", "spiece.model"),
}
CLASSIC, COMPILED = "tokenizers 0.23", "tokenizers 1.0"


def peer_encoder(peer: str, file: str) -> Callable[[list[str]], Any]:
    "The peer's fastest way through a list of texts."
    if peer == "sentencepiece":
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(file).encode_as_numpy
    if peer == "gigatoken":
        import gigatoken

        return gigatoken.Tokenizer(file).encode_batch
    from tokenizers import Tokenizer

    loaded = Tokenizer.from_file(file)
    return loaded.compile().encode_batch if peer == COMPILED else loaded.encode_batch_fast


def best_rate(size: float, load: Callable[[], Any], work: Callable[[Any], object]) -> float:
    "Megabytes a second, with a tokenizer that is loaded anew for each run."
    loaded = [load(), load()]
    return size / best_time(lambda: work(loaded.pop()), repeats=2)


def compare(model: str, peer: str, large: Path | None = None) -> Result:
    if peer == COMPILED:
        sys.path.insert(0, os.environ["NLPDL_TOKENIZERS_1"])
    from nlpdl import TokenCorpus, Tokenize
    from nlpdl.text.engine.steps import load_kernels

    load_kernels()
    file = hf_hub_download(*FILES[model])
    texts = imdb_texts() if large is None else large.read_text("utf-8").split("\n")[:-1]
    size, step = megabytes(texts), len(texts) // (2500 if peer == CLASSIC else 25_000)
    sample = texts[::step]

    rows = peer_encoder(peer, file)(sample[:1000])
    theirs = [row.ids if hasattr(row, "ids") else row.tolist() for row in rows]
    ours = TokenCorpus.from_texts(sample[:1000], file, progress=False)
    require_equal([ids.tolist() for ids in ours], theirs, model)

    def build(tok: Any) -> None:
        with TemporaryDirectory() as folder:
            TokenCorpus.from_texts(large or texts, tok, path=large and folder, progress=False)

    our_rate = best_rate(size, lambda: Tokenize(file), build)
    rate = best_rate(megabytes(sample), lambda: peer_encoder(peer, file), lambda f: f(sample))
    return Result(f"{model}, {'330 MB' if large else 'IMDB'}", our_rate, "MB/s", peer, rate)


def run() -> Iterator[Result]:
    for model in ("GPT-2", "BERT", "T5"):
        yield in_new_process(compare, model, CLASSIC)
    yield in_new_process(compare, "SentencePiece", "sentencepiece")
    with TemporaryDirectory() as folder:
        large = write_large_text(Path(folder, "large.txt"))
        for model in ("GPT-2", "BERT", "T5"):
            yield in_new_process(compare, model, CLASSIC, large)
        yield in_new_process(compare, "SentencePiece", "sentencepiece", large)
    if os.environ.get("NLPDL_TOKENIZERS_1"):
        yield in_new_process(compare, "GPT-2", COMPILED)
    if find_spec("gigatoken"):
        yield in_new_process(compare, "GPT-2", "gigatoken")
