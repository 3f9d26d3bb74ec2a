"""Subword tokenizers.

Each comparison runs in a process of its own. Kernels and tokenizers are loaded, no word has been
met, and each side has its best of two runs. IMDB and the Chinese reviews go from a list to a corpus
in memory. The 330 MB go from a file to a store; gigatoken reads that file too, but keeps its ids in
memory. The other peers encode a sample from a list: 2,500 texts for tokenizers 0.23, and otherwise
25,000. Beside tokenizers 1.0, nlpdl has only that library. SentencePiece has T5's unigram model.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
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
    "SentencePiece": ("google-t5/t5-small", "spiece.model"),
}
CLASSIC, COMPILED, GIGATOKEN = "tokenizers 0.23", "tokenizers 1.0", "gigatoken"
IMDB, LARGE, CHINESE = "IMDB", "330 MB", "30 MB of Chinese"
COMPARISONS = [
    ("GPT-2", IMDB, CLASSIC),
    *[
        (model, text, peer)
        for peer in (GIGATOKEN, COMPILED)
        for text in (IMDB, LARGE)
        for model in ("GPT-2", "RoBERTa")
    ],
    *[(model, text, CLASSIC) for text in (IMDB, LARGE) for model in ("BERT", "T5")],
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


def best_rate(size: float, load: Callable[[], Any], work: Callable[[Any], object]) -> float:
    "Megabytes a second, with a tokenizer that is loaded anew for each run."
    loaded = [load(), load()]
    runs = iter(loaded)
    return size / best_time(lambda: work(next(runs)), repeats=2)


def compare(model: str, text: str, peer: str, large: Path) -> Result:
    from nlpdl import TokenCorpus
    from nlpdl.text.engine.steps import load_kernels
    from nlpdl.text.splitters import huggingface

    if peer == COMPILED:
        sys.path.insert(0, os.environ["NLPDL_TOKENIZERS_1"])
        huggingface.has_gigatoken = lambda: False
    load_kernels()
    file, is_large = hf_hub_download(*FILES[model]), text == LARGE
    readers = {IMDB: imdb_texts, CHINESE: chinese_texts}
    texts = large.read_text("utf-8").split("\n")[:-1] if is_large else readers[text]()
    size, sample = megabytes(texts), texts[:: len(texts) // (2500 if peer == CLASSIC else 25_000)]

    rows = peer_encoder(peer, file)(sample[:1000])
    theirs = [row.ids if hasattr(row, "ids") else row.tolist() for row in rows]
    ours = TokenCorpus.from_texts(sample[:1000], our_tokenizer(file), progress=False)
    inner = slice(1, -1) if (model, peer) == ("RoBERTa", GIGATOKEN) else slice(None)  # No <s>, </s>
    require_equal([ids[inner].tolist() for ids in ours], theirs, model)

    def build(tok: Any) -> None:
        with TemporaryDirectory() as folder:
            source, path = (large, folder) if is_large else (texts, None)
            TokenCorpus.from_texts(source, tok, path=path, progress=False)

    our_rate = best_rate(size, lambda: our_tokenizer(file), build)
    source, size = (large, size) if is_large and peer == GIGATOKEN else (sample, megabytes(sample))
    rate = best_rate(size, lambda: peer_encoder(peer, file), lambda encode: encode(source))
    return Result(f"{model}, {text}", our_rate, "MB/s", peer, rate)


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
