"""Fine-tuning with nlpdl, and the same with transformers' `Trainer`, as its manual writes it."""

import json
import random
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from fastai.callback.schedule import ParamScheduler, SchedLin
from fastai.callback.training import GradientClip

import nlpdl
from benchmarks.harness import data_path, imdb_files

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
# A chat template for a model that has none
SPEAKERS = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def reviews(n: int) -> pd.DataFrame:
    "Some IMDB reviews, drawn at random, with 1 for a positive one."
    files = pd.Series(imdb_files()).sample(n, random_state=0)
    texts = [file.read_text(encoding="utf-8") for file in files]
    return pd.DataFrame({"text": texts, "label": [int(x.parent.name == "pos") for x in files]})


def wikitext_lines() -> pd.DataFrame:
    "The paragraphs and headings of WikiText-2's validation text."
    text = data_path("wikitext-2", "valid.txt").read_text(encoding="utf-8")
    return pd.DataFrame({"text": [line for line in text.split("\n") if line.strip()]})


def sgd_chats(*folder: str, n_files: int | None = None) -> pd.DataFrame:
    "Each dialog as a chat that ends at a random answer, in random order."
    files = sorted(data_path(*folder or ("sgd", "dev")).glob("dialogues_*.json"))[:n_files]
    roles = {"USER": "user", "SYSTEM": "assistant"}
    rng, chats = random.Random(0), []
    for dialog in (x for file in files for x in json.loads(file.read_text(encoding="utf-8"))):
        turns = dialog["turns"][: 2 * rng.randint(1, len(dialog["turns"]) // 2)]
        messages = [{"role": roles[x["speaker"]], "content": x["utterance"]} for x in turns]
        chats.append([{"role": "system", "content": "Help with bookings."}, *messages])
    return pd.DataFrame({"messages": chats}).sample(frac=1, random_state=0)


def small_llama(tok: Any) -> Any:
    "A Llama of MiniLM-L6's size, with random weights."
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
    config = transformers.LlamaConfig(vocab_size=len(tok), num_hidden_layers=6, **sizes)
    config.tie_word_embeddings = True
    return transformers.LlamaForCausalLM(config)


def fit_learner(dls: Any, model: Any, n_epochs: int, lr: float, **options: Any) -> Any:
    "With `Trainer`'s defaults: fused AdamW, no weight decay, clipping and a falling rate."
    learn = nlpdl.transformer_learner(dls, model, wd=0, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(n_epochs, cbs=[ParamScheduler({"lr": SchedLin(lr, 0)}), GradientClip(1.0)])
    return learn


def fit_trainer(
    rows: list[dict],
    collator: Any,
    model: Any,
    n_epochs: int,
    lr: float,
    bs: int,
    callbacks: list | None = None,
    **options: Any,
) -> Any:
    with TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            num_train_epochs=n_epochs,
            learning_rate=lr,
            per_device_train_batch_size=bs,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
            **options,
        )
        trainer = transformers.Trainer(model, arguments, collator, rows, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer


def trainer_rows(dl: Any, is_causal: bool = False) -> list[dict]:
    "The rows of one of nlpdl's loaders as `Trainer`'s examples, so that both read the same ids."
    rows, order = [], dl.get_idxs()
    for inputs, targets in dl:
        for row, length in enumerate(inputs["attention_mask"].sum(1)):
            example = {name: x[row, :length].tolist() for name, x in inputs.items()}
            labels = targets[row, :length] if targets.ndim == 2 else targets[row]
            # A causal model shifts its labels itself.
            rows.append(example | {"labels": (labels.roll(1) if is_causal else labels).tolist()})
    return [rows[position] for position in np.argsort(order)]


def xquad() -> pd.DataFrame:
    "A row for each of XQuAD's English questions."
    articles = json.loads(data_path("xquad", "xquad.en.json").read_bytes())["data"]
    table = pd.json_normalize(articles, ["paragraphs", "qas"], ["title", ["paragraphs", "context"]])
    return table.rename(columns={"paragraphs.context": "context"})


def question_windows(tok: Any, question: str, context: str) -> list:
    "The tokenizer's own windows over a context."
    options = {"truncation": "only_second", "max_length": 512, "stride": 128}
    return tok(question, context, return_overflowing_tokens=True, **options).encodings


def plain_answer(model: Any, tok: Any, question: str, context: str) -> str:
    "The span of up to 30 tokens that has the highest logits in any window."
    candidates = []
    for window in question_windows(tok, question, context):
        inputs = {"input_ids": window.ids, "token_type_ids": window.type_ids}
        known = inputs.keys() & tok.model_input_names
        output = model(**{x: torch.tensor([inputs[x]], device=model.device) for x in known})
        starts, ends = output.start_logits[0].tolist(), output.end_logits[0].tolist()
        inside = [n for n, part in enumerate(window.sequence_ids) if part == 1]
        offsets = window.offsets
        for number, first in enumerate(inside):
            for last in inside[number : number + 30]:
                candidates.append((starts[first] + ends[last], offsets[first][0], offsets[last][1]))
    _, start, end = max(candidates)
    return context[start:end]


def banking77() -> pd.DataFrame:
    "The questions and their intents, in random order."
    return pd.read_csv(data_path("banking77", "train.csv")).sample(frac=1, random_state=0)


def multi30k(split: str) -> pd.DataFrame:
    "English captions and their German translations."
    files = {name: data_path("multi30k", "raw", f"{split}.{name}") for name in ("en", "de")}
    lines = {
        name: file.read_text(encoding="utf-8").strip().split("\n") for name, file in files.items()
    }
    return pd.DataFrame(lines)
