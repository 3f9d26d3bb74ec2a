"""Tiny learners of every kind, and the questions that are put to them once they are stored.

The samples in `formats/0e10d92` were written by running this file with that release on the path:

    PYTHONPATH=RELEASE python tests/stored_learners.py tests/formats/0e10d92

A release's samples are never written again. Give the next release a folder of its own.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

import fastai.text.all as stock
import numpy as np
import pandas as pd
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import nlpdl
from nlpdl import Dialog, Turn

SENTENCE = "the a boat ferry left reached Oslo Bergen late early slow fine yes no"
WORDS = SENTENCE.split()
DIALOG_WORDS = ["user", "system", "assistant", "state", "port", "time", ":", "=", ";"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} : {{ m.content }} [END] {% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)
MAX_LEN = 24
LONG = " ".join(WORDS * 3)  # Longer than `MAX_LEN`, so it shows where a text is cut.
TEXTS = ["the ferry reached Oslo", "a slow boats left Bergen late", LONG]


def make_table(n_rows=24):
    "A column for every task."
    rng = np.random.default_rng(0)
    rows = [rng.choice(WORDS, rng.integers(2, 7)).tolist() for _ in range(n_rows)]
    replies = [" ".join(words[:2]) for words in rows]
    texts = [" ".join(words) for words in rows]
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        for text, reply in zip(texts, replies, strict=True)
    ]
    return pd.DataFrame(
        {
            "text": texts,
            "reply": replies,
            "label": [["short", "medium", "long"][len(words) // 2 - 1] for words in rows],
            "ports": [[port for port in ("Oslo", "Bergen") if port in words] for words in rows],
            "length": [len(words) / 2 for words in rows],
            "tokens": rows,
            "tags": [["B-port" if word.istitle() else "O" for word in words] for words in rows],
            "messages": chats,
        }
    )


def make_dialog(port, time):
    first = Turn([f"a ferry {port}"], [1.0], "yes", state={"port": port}, requested=["time"])
    state = {"port": port, "time": time}
    second = Turn([f"{time} boat"], [1.0], "time", state=state, requested=[])
    return Dialog(f"{port}-{time}", [first, second])


TABLE = make_table()
DIALOGS = [make_dialog(port, time) for port in ("Oslo", "Bergen") for time in ("late", "early")]

# For each kind: its factory and arguments, the model's family and head, and its outputs.
TRANSFORMERS = {
    "classes": ("for_labels", {}, "bert", "SequenceClassification", 3),
    "pairs": ("for_labels", {"pair_col": "reply"}, "bert", "SequenceClassification", 3),
    "multi_label": ("for_labels", {"label_col": "ports"}, "bert", "SequenceClassification", 2),
    "regression": ("for_labels", {"label_col": "length"}, "bert", "SequenceClassification", 1),
    "tags": ("for_tags", {}, "bert", "TokenClassification", 2),
    "seq2seq": (
        "for_seq2seq",
        {"text_col": "text", "target_col": "reply", "prefix": "state : "},
        *("t5", "Seq2SeqLM", 2),
    ),
    "causal": ("for_lm", {"eos": True}, "gpt2", "CausalLM", 2),
    "masked": ("for_lm", {"mask": 0.3}, "bert", "MaskedLM", 2),
    "chats": ("for_chats", {}, "gpt2", "CausalLM", 2),
    "dialogs": ("for_dialogs", {}, "t5", "Seq2SeqLM", 2),
}
FOLDERS = ["classes", "multi_label", "tags", "seq2seq", "causal", "chats"]
OTHERS = ["ulmfit_lm", "ulmfit_classifier", "ulmfit_bilm", "tracker"]


def make_tokenizer(family):
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    roles["eos_token"] = "[END]"
    tokens = [*roles.values(), *WORDS, *DIALOG_WORDS, "##s"]
    backend = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    single, pair = {
        "bert": ("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1"),
        "gpt2": ("$A", "$A $B"),
        "t5": ("$A [END]", "$A [END] $B [END]"),
    }[family]
    ids = [(token, tokens.index(token)) for token in roles.values()]
    backend.post_processor = processors.TemplateProcessing(single, pair, ids)
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if family == "bert" else [])]
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=names, chat_template=TEMPLATE, **roles
    )


def make_model(family, head, n_outputs):
    "One layer with a width of 8, and no dropout."
    tok = make_tokenizer(family)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"pad_token_id": tok.pad_token_id, "eos_token_id": tok.eos_token_id, "bos_token_id": None}
    own = {
        "bert": {"intermediate_size": 8, "max_position_embeddings": 64, "initializer_range": 0.3}
        | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
        "gpt2": {"n_positions": 64, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        "t5": {"d_kv": 4, "d_ff": 16, "num_decoder_layers": 1, "dropout_rate": 0.0}
        | {"decoder_start_token_id": tok.pad_token_id},
    }[family]
    config = tf.AutoConfig.for_model(
        family, vocab_size=len(tok), num_labels=n_outputs, **sizes, **ids, **own
    )
    return getattr(tf, f"AutoModelFor{head}").from_config(config)


def transformer_learner(kind, folder=None, **options):
    "A learner with new weights, or with the model and the tokenizer of a saved folder."
    factory, arguments, family, head, n_outputs = TRANSFORMERS[kind]
    data = DIALOGS if kind == "dialogs" else TABLE
    common = {"valid": data, "max_len": MAX_LEN, "bs": 8, "seed": 0, "device": "cpu"}
    make_dls = getattr(nlpdl.TransformerDataLoaders, factory)
    dls = make_dls(data, folder or make_tokenizer(family), **arguments, **common, **options)
    metrics = {"metrics": nlpdl.Bleu(max_new_tokens=4)} if kind == "seq2seq" else {}
    return nlpdl.transformer_learner(dls, folder or make_model(family, head, n_outputs), **metrics)


def other_learner(kind):
    if kind == "tracker":
        dls = nlpdl.DialogDataLoaders.from_files(DIALOGS * 4, DIALOGS, bs=4)
        return nlpdl.dialog_learner(dls, n_networks=2, size=8)
    small = {"emb_sz": 8, "n_hid": 8, "n_layers": 1}
    common = {"text_col": "text", "bs": 4, "seed": 0}
    if kind == "ulmfit_classifier":
        dls = nlpdl.TextDataLoaders.from_df(TABLE, label_col="label", **common)
        config = stock.awd_lstm_clas_config | small
        return stock.text_classifier_learner(dls, stock.AWD_LSTM, config=config, pretrained=False)
    make, direction = stock.language_model_learner, {}
    if kind == "ulmfit_bilm":
        make, direction = nlpdl.bilm_learner, {"lm_type": nlpdl.LanguageModelType.BiLM}
    dls = nlpdl.TextDataLoaders.from_df(TABLE, is_lm=True, seq_len=6, **common, **direction)
    config = stock.awd_lstm_lm_config | small
    metrics = [nlpdl.TokenAccuracy(), nlpdl.TokenPerplexity()]
    return make(dls, stock.AWD_LSTM, config=config, pretrained=False, metrics=metrics)


def _label(learn, item):
    label, _, outputs = learn.predict(item)
    return [list(label) if isinstance(label, stock.L) else label, outputs.tolist()]


def _entities(learn, text):
    keys = ("entity_group", "word", "start", "end")
    return [[*map(found.get, keys), float(found["score"])] for found in learn.predict(text)]


def predictions(kind, learn):
    if kind in ("classes", "multi_label", "regression", "ulmfit_classifier"):
        return [_label(learn, text) for text in TEXTS]
    if kind == "pairs":
        return [_label(learn, pair) for pair in zip(TEXTS, [LONG, "yes", LONG], strict=True)]
    if kind == "tags":
        return [_entities(learn, text) for text in TEXTS]
    if kind == "masked":
        return [learn.predict(f"[MASK] {text}") for text in TEXTS]
    if kind in ("dialogs", "tracker"):
        return [[[dict(x), x.requested] for x in states] for states in learn.track(DIALOGS)]
    if kind in ("ulmfit_lm", "ulmfit_bilm"):
        stock.set_seed(0)
        quiet = {"no_bar": True} if kind == "ulmfit_lm" else {}
        return [learn.predict(text, 3, temperature=0.05, **quiet) for text in TEXTS]
    return [learn.predict(text, max_new_tokens=4) for text in TEXTS]


def answers(kind, learn):
    "What a learner predicts, and for most kinds its loss and first metric on labelled rows."
    with learn.no_bar(), learn.no_logging():
        found = {"predictions": predictions(kind, learn)}
        if kind == "tracker" or (kind in TRANSFORMERS and kind != "dialogs"):
            rows = DIALOGS if kind == "tracker" else TABLE[:8]
            labelled = learn.dls.test_dl(rows, with_labels=True)
            found["validation"] = list(learn.validate(dl=labelled))[:2]
    return found


def fit(learn, n_epochs, *callbacks):
    with learn.no_bar(), learn.no_logging():
        learn.fit(n_epochs, 0.03, cbs=list(callbacks))
    return learn


def checkpointed_losses(path, *callbacks):
    "The loss at each step of a run of 6 steps, which resumes from `path` if that exists."
    learn, losses = transformer_learner("classes"), []
    record = stock.Callback(after_step=lambda _: losses.append(learn.loss.item()))
    fit(learn, 2, nlpdl.Checkpoint(path, every=2), record, *callbacks)
    return losses


def as_lists(batches):
    return [[inputs["input_ids"].tolist(), targets.tolist()] for inputs, targets in batches]


class _Interrupt(stock.Callback):
    def after_pred(self):
        if self.training and self.train_iter == 2:
            raise KeyboardInterrupt


def write_samples():
    "Write every sample into the working folder, beside what each must give when it is opened."
    expected = {"transformers": tf.__version__}
    for kind in [*TRANSFORMERS, *OTHERS]:
        stock.set_seed(0)
        learn = transformer_learner(kind) if kind in TRANSFORMERS else other_learner(kind)
        fit(learn, {"dialogs": 150, "tracker": 4}.get(kind, 15)).export(f"{kind}.pkl")
        expected[kind] = answers(kind, stock.load_learner(f"{kind}.pkl"))
        if kind in FOLDERS:
            learn.save_pretrained(kind)

    with suppress(KeyboardInterrupt):
        checkpointed_losses("checkpoint.pth", _Interrupt())
    interrupted = Path("checkpoint.pth").read_bytes()
    expected["checkpoint"] = checkpointed_losses("checkpoint.pth")
    Path("checkpoint.pth").write_bytes(interrupted)

    loader = transformer_learner("masked").dls.train
    batches = iter(loader)
    next(batches)
    Path("loader_state.json").write_text(json.dumps(loader.state_dict()) + "\n")
    expected["loader_state"] = as_lists(batches)
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in expected.items()]
    Path("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    write_samples()
