"""One document of 10 MB

The document is made of IMDB's reviews, and is compared with its own first tenth. Each run makes the
loaders and one epoch of batches in a new process. A classifier or a tagger with one small layer
then also predicts the document. For the chat, the document is cut into turns of 500 characters, and
read in windows of 1,024 tokens. Speeds count CPU time, and memory is the peak growth of the heap.
"""

import re
import time
from collections.abc import Iterator

import pandas as pd
import torch
import transformers

from benchmarks.harness import Result, imdb_texts, in_new_process, measure
from nlpdl import TransformerDataLoaders, transformer_learner

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = "a tenth of it"


def narrow() -> transformers.BertConfig:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return transformers.BertConfig(num_hidden_layers=1, **sizes)


def classify(text: str) -> None:
    table = pd.DataFrame({"text": [text, "Short."], "label": ["long", "short"]})
    dls = TransformerDataLoaders.for_labels(table, MINILM, valid=0, device="cpu")
    assert sum(int(inputs["attention_mask"].sum()) for inputs, _ in dls.train) > len(text) / 6
    transformer_learner(dls, transformers.BertForSequenceClassification(narrow())).predict(text)


def model_language(text: str) -> None:
    dls = TransformerDataLoaders.for_lm([text], GPT2, valid=[text], device="cpu")
    for dl in dls.loaders:
        assert sum(int((targets >= 0).sum()) for _, targets in dl) == dl.dataset.n_tokens - 1


def tag(text: str) -> None:
    spans = [[*found.span(), "work"] for found in re.finditer(r"(?<= )film(?= )", text)]
    table = pd.DataFrame({"tokens": [text], "tags": [spans]})
    dls = TransformerDataLoaders.for_tags(table, MINILM, valid=0, device="cpu")
    assert sum(int((targets == 0).sum()) for _, targets in dls.train) == len(spans)
    transformer_learner(dls, transformers.BertForTokenClassification(narrow())).predict(text)


def chat(text: str) -> None:
    turns = [text[start : start + 500] for start in range(0, len(text), 500)]
    roles = ["user", "assistant"] * (len(turns) // 2)
    messages = [{"role": role, "content": x} for role, x in zip(roles, turns, strict=True)]
    dls = TransformerDataLoaders.for_chats([messages], SMOLLM, valid=0, max_len=1024, device="cpu")
    end = dls.train.task.tokenizer.own.eos_token_id
    assert sum(int((targets == end).sum()) for _, targets in dls.train) == len(turns) // 2


WORK = {"A classifier": classify, "A language model": model_language}
WORK |= {"A tagger": tag, "A chat": chat}


def costs(name: str, text: str) -> tuple[float, float]:
    torch.set_num_threads(1)
    WORK[name](text[:20_000])  # Loads the libraries
    start = time.process_time()
    with measure() as usage:
        WORK[name](text)
    return len(text) / 1e6 / (time.process_time() - start), usage.added_mb


def run() -> Iterator[Result]:
    text = " ".join(imdb_texts()[:9000])[: 10**7]
    for name in WORK:
        small, large = (in_new_process(costs, name, part) for part in (text[: 10**6], text))
        yield Result(name, large[0], "MB/s", PEER, small[0])
        yield Result("Its memory", large[1], "MB", PEER, small[1])
