"""Small tokenizers, two-layer models and tables for the tests of pretrained transformers."""

import multiprocessing
import os
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as tf
from fastai.callback.core import Callback
from fastai.torch_core import set_seed
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from training_cases import LOOPBACK

from nlpdl import Checkpoint
from nlpdl.pretrained.dataloaders import TransformerDataLoaders
from nlpdl.pretrained.learner import transformer_learner

_TEXT = "the a cat dog sat ran on in Paris London yes no good bad film slowly unbelievable ,"
WORDS = _TEXT.split()
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The special tokens, what is added to a text and to a pair, and the side for padding.
_STYLES = {
    "bert": (
        {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"},
        ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "right",
    ),
    "roberta": (
        {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "mask": "<mask>"},
        ("<s> $A </s>", "<s> $A </s> </s> $B </s>"),
        "right",
    ),
    "gpt2": ({"eos": "<|endoftext|>"}, ("$A", "$A $B"), "right"),
    "llama": ({"unk": "<unk>", "bos": "<s>", "eos": "</s>"}, ("<s> $A", "<s> $A <s> $B"), "left"),
    "t5": ({"pad": "<pad>", "eos": "</s>"}, ("$A </s>", "$A </s> $B </s>"), "right"),
}
_STYLE_OF = {"mistral": "llama", "bart": "roberta", "m2m_100": "roberta", "xlnet": "t5"}


@cache
def _definition(style):
    special, (single, pair), _ = _STYLES[style]
    added = [*special.values(), "<|im_start|>", "<|im_end|>"]
    if style == "bert":
        letters = sorted(set("".join(WORDS).lower() + "?.!"))
        vocab = dict.fromkeys([*added, *WORDS[:8], "un", *letters, *(f"##{x}" for x in letters)])
        backend = Tokenizer(models.WordPiece({x: id for id, x in enumerate(vocab)}))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
    else:
        backend = Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=style == "roberta")
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        own = {"special_tokens": added, "initial_alphabet": alphabet, "show_progress": False}
        backend.train_from_iterator([" ".join(WORDS)], trainers.BpeTrainer(vocab_size=300, **own))
    ids = [(token, backend.token_to_id(token)) for token in added]
    backend.add_special_tokens(added)
    backend.post_processor = processors.TemplateProcessing(single, pair, ids)
    return backend.to_str()


def make_tokenizer(family, **options):
    style = _STYLE_OF.get(family, family)
    special, _, side = _STYLES[style]
    names = ["input_ids", *["token_type_ids"] * (style == "bert"), "attention_mask"]
    own = {"padding_side": side, "model_input_names": names, "chat_template": CHATML}
    own |= {f"{role}_token": token for role, token in special.items()}
    backend = Tokenizer.from_str(_definition(style))
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **own | options)


def make_model(family, head, **options):
    "Weights are large, so that a wrong mask or position changes the logits by much."
    tok = make_tokenizer(family)
    own = {f"{role}_token_id": getattr(tok, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    own |= {"vocab_size": len(tok), "hidden_size": 16, "num_attention_heads": 2}
    own |= {"num_hidden_layers": 2}
    wide = {"intermediate_size": 32, "initializer_range": 0.3, "max_position_embeddings": 258}
    two_stacks = {"decoder_layers": 2, "decoder_attention_heads": 2, "init_std": 0.3}
    two_stacks |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": 256}
    own |= {
        "gpt2": {"initializer_range": 0.3, "n_positions": 256},
        "llama": wide | {"num_key_value_heads": 1},
        "mistral": wide | {"num_key_value_heads": 1, "sliding_window": 4},
        "t5": {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 2, "decoder_start_token_id": 0},
        "bart": two_stacks,
        "m2m_100": two_stacks,
        "xlnet": {"d_model": 16, "n_head": 2, "d_head": 8, "d_inner": 32, "initializer_range": 0.3},
    }.get(family, wide)
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **own | options)
    return getattr(tf, f"AutoModelFor{head}" if head else "AutoModel").from_config(config).eval()


def make_table(n=12):
    "A column for every task, with texts of many lengths."
    rng = np.random.default_rng(0)

    def words():
        return rng.choice(WORDS, rng.integers(2, 12)).tolist()

    def chat(turns):
        roles = ["user", "assistant"] * turns
        return [{"role": role, "content": " ".join(words()[:4])} for role in roles]

    tokens = [words() for _ in range(n)]
    return pd.DataFrame(
        {
            "text": [" ".join(row) for row in tokens],
            "other": [" ".join(words()) for _ in range(n)],
            "label": [["bad", "good", "so-so"][row % 3] for row in range(n)],
            "topics": [["art", "news", "sport"][: row % 4] for row in range(n)],
            "stars": rng.random(n) * 5,
            "tokens": tokens,
            "tags": [["B-city" if word.istitle() else "O" for word in row] for row in tokens],
            "messages": [chat(1 + row % 2) for row in range(n)],
        }
    )


# For each task: its factory, that one's arguments, its head, its outputs and a model that suits it.
TASKS = {
    "classes": ("for_labels", {}, "SequenceClassification", 3, "bert"),
    "pairs": ("for_labels", {"pair_col": "other"}, "SequenceClassification", 3, "bert"),
    "topics": ("for_labels", {"label_col": "topics"}, "SequenceClassification", 3, "bert"),
    "stars": ("for_labels", {"label_col": "stars"}, "SequenceClassification", 1, "bert"),
    "tags": ("for_tags", {}, "TokenClassification", 2, "bert"),
    "seq2seq": ("for_seq2seq", {"text_col": "text", "target_col": "other"}, "Seq2SeqLM", 2, "t5"),
    "causal": ("for_lm", {}, "CausalLM", 2, "gpt2"),
    "masked": ("for_lm", {"mask": 0.3}, "MaskedLM", 2, "bert"),
    "chats": ("for_chats", {}, "CausalLM", 2, "llama"),
}


def make_dls(task, family=None, data=None, **keywords):
    "Loaders that validate on their training table."
    factory, arguments, _, _, usual = TASKS[task]
    data = make_table() if data is None else data
    own = {"tok": make_tokenizer(family or usual), "valid": data, "bs": 5, "seed": 0}
    return getattr(TransformerDataLoaders, factory)(data, **arguments | own | keywords)


def quiet_learner(dls, model, **options):
    learn = transformer_learner(dls, model, **{"precision": "float32"} | options)
    learn.logger = lambda values: None
    return learn.remove_cb(learn.progress)


def _as_rank(work, folder, rank):
    import fastai.distributed  # noqa: F401 (it adds `distrib_ctx`)

    os.environ.update(LOOPBACK, RANK=str(rank), WORLD_SIZE="2", HF_HOME=str(folder))
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    torch.save(work(), folder / f"rank{rank}.pth")


def in_two_ranks(work, folder):
    "What `work()` gives in each of two processes of one group. Forking spares them the imports."
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=_as_rank, args=(work, folder, rank)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    return [torch.load(folder / f"rank{rank}.pth", weights_only=False) for rank in range(2)]


def make_learner(task, family=None, model=None, metrics=(), **keywords):
    _, _, head, n_outputs, usual = TASKS[task]
    options = {
        "lora": keywords.pop("lora", None),
        "precision": keywords.pop("precision", "float32"),
    }
    dls = make_dls(task, family, **{"device": "cpu"} | keywords)
    model = model or make_model(family or usual, head, num_labels=n_outputs)
    learn = transformer_learner(dls, model, **options)
    learn.metrics = [*learn.metrics, *metrics]
    learn.logger = lambda values: None
    return learn.remove_cb(learn.progress)


def rows_of(dl):
    "For each item in the table's order, its inputs and its targets without padding."
    rows, order = [], dl.get_idxs()
    for inputs, targets in dl:
        for row, length in enumerate(inputs["attention_mask"].sum(1)):
            own = {name: x[row, :length].tolist() for name, x in inputs.items() if name != "labels"}
            rows.append((own, targets[row].tolist()))
    return [rows[position] for position in np.argsort(order)]


class _Interrupt(Callback):
    def after_pred(self):
        if self.training and self.train_iter == 5:
            raise InterruptedError("stopped")


def check_resume(make, folder):
    "A `fit_default` of `make()` that is interrupted ends with the weights of an unbroken one."

    def fit(*callbacks):
        learn = make()
        set_seed(0)
        learn.fit_default(2, cbs=callbacks)
        return learn

    with pytest.raises(InterruptedError):
        fit(Checkpoint(folder, every=2), _Interrupt())
    resumed, unbroken = fit(Checkpoint(folder, every=2)), fit()
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
    assert resumed.recorder.final_record[1:] == unbroken.recorder.final_record[1:]


def check_ranks(make, folder):
    "Two ranks train `make()` to the same weights, and score them as one process does."

    def work():
        learn = make()
        with learn.distrib_ctx():
            learn.fit(1, 1e-3)
            return learn.model.state_dict(), list(learn.validate()), learn.report()

    first, second = in_two_ranks(work, folder)
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    alone = make()
    before = alone.validate()[0]
    alone.model.load_state_dict(first[0])
    for _, record, report in (first, second):
        assert record == pytest.approx(list(alone.validate()), rel=1e-4) and record[0] != before
        pd.testing.assert_frame_equal(report, alone.report(), rtol=1e-4)
