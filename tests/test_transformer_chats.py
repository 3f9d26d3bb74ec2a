"""Chats from a file to batches and replies, however long they are."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_cases import make_dls, make_learner, make_tokenizer, rows_of

from nlpdl import load_pretrained
from nlpdl.corpus.core import TokenCorpus
from nlpdl.pretrained.chat.windows import ChatTexts

TOK = make_tokenizer("llama")


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def windows_of(dl):
    "The text that each window reads, and the text that counts in it."
    return [
        (TOK.decode(ids[mask > 0]), TOK.decode(targets[targets >= 0]))
        for inputs, batch in dl
        for ids, mask, targets in zip(
            inputs["input_ids"], inputs["attention_mask"], batch, strict=True
        )
    ]


ALPACA = [
    {"instruction": "007", "input": "", "output": "NA"},
    {"instruction": "the cat", "input": "sat", "output": "42"},
]
CHATS = [chat("007", "NA"), chat("the cat\n\nsat", "42")]


@pytest.mark.parametrize("form", ["alpaca", "sharegpt", "openai"])
@pytest.mark.parametrize("ending", ["json", "jsonl", "csv", "parquet"])
def test_every_form_and_file_gives_the_same_batches(form, ending, tmp_path):
    speakers = {"user": "human", "assistant": "gpt"}
    turns = [[{"from": speakers[m["role"]], "value": m["content"]} for m in x] for x in CHATS]
    forms = {"alpaca": ALPACA, "sharegpt": {"conversations": turns}, "openai": {"messages": CHATS}}
    table, path = pd.DataFrame(forms[form]), tmp_path / f"chats.{ending}"
    if ending.startswith("json"):
        table.to_json(path, orient="records", lines=ending == "jsonl")
    else:
        getattr(table, f"to_{ending}")(path, index=False)
    expected = rows_of(make_dls("chats", data=CHATS).valid)
    assert rows_of(make_dls("chats", data=path).valid) == expected


def test_the_tools_beside_a_chat_reach_the_template(tmp_path):
    tools = [{"type": "function", "function": {"name": "gauge"}}]
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"messages": CHATS[0], "tools": tools}))
    tok = make_tokenizer("llama", chat_template="{{ tools | tojson }}" + TOK.chat_template)
    ((text, _),) = windows_of(make_dls("chats", data=path, tok=tok).valid)
    assert text == tok.apply_chat_template(CHATS[0], tools, tokenize=False)
    with pytest.raises(ValueError, match="in row 0, the chat template leaves out the tools"):
        make_dls("chats", data=path)


def test_a_row_without_an_answer_is_an_error_or_skipped():
    rows = [*ALPACA, {"instruction": "yes", "input": "", "output": ""}]
    with pytest.raises(ValueError, match="in row 2, 'output' is missing"):
        make_dls("chats", data=rows)
    assert len(make_dls("chats", data=rows, missing="skip").train_ds) == 2


def test_only_answers_must_be_spelt_by_the_tokenizer():
    make_dls("chats", "bert", data=[chat("{cat}", "dog")])
    with pytest.raises(ValueError, match="in row 0, the tokenizer has only its unknown token"):
        make_dls("chats", "bert", data=[chat("cat", "{dog}")])


@settings(deadline=None)
@given(
    head=st.integers(1, 30),
    rounds=st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1, max_size=6),
    max_len=st.integers(2, 60),
)
def test_every_answer_counts_once_after_as_much_as_fits(head, rounds, max_len):
    edges = np.cumsum([head, *np.ravel(rounds)])
    counted = np.repeat([False, *[False, True] * len(rounds)], [head, *np.ravel(rounds)])
    corpus = TokenCorpus.from_ids([np.arange(len(counted))], fields={"counted": [counted]})
    questions = edges[:-1:2]
    texts = ChatTexts(corpus, questions=questions[None], answers=np.array([""]))
    windows = texts.answer_windows(max_len)
    positions = windows.positions()
    is_target = windows.counted() & counted[positions]
    assert positions[is_target].tolist() == np.flatnonzero(counted).tolist()
    assert windows.lengths.max() <= max_len and is_target.any(1).all()
    assert (positions - np.roll(positions, 1, 1) == 1)[is_target].all()
    for (n_head, size), (_, start) in zip(windows.sizes, windows.starts, strict=True):
        if start:
            assert n_head == min(head, max_len * 3 // 4, max_len - 2)
            assert all(n_head + start + size - q > max_len for q in questions[questions < start])


LONG = chat(*(f"{word}{n}" for n in range(12) for word in ("cat", "dog")), system="Paris")


def test_each_window_of_a_long_chat_is_a_chat_in_the_template():
    dls = make_dls("chats", data=[LONG], max_len=120)
    windows = windows_of(dls.train)
    answers = "".join(counted for _, counted in windows).split("<|im_end|>")[:-1]
    assert sorted(answers) == sorted(f"dog{n}" for n in range(12))
    parts = [[LONG[0], *LONG[a:b]] for a in range(1, 25, 2) for b in range(a + 2, 26, 2)]
    whole = {TOK.apply_chat_template(part, tokenize=False).rstrip() for part in parts}
    assert len(windows) > 3 and {text for text, _ in windows} <= whole
    assert dls.describe().loc["rows split into windows", "train"] == 1


def test_a_long_prompt_keeps_its_system_prompt_and_its_end():
    dls = make_dls("chats", max_len=120)
    (inputs,) = dls.test_dl([LONG[:-1], chat("the cat " * 99 + "sat", system="Paris")]).one_batch()
    texts = sorted(TOK.decode(ids[mask > 0]) for ids, mask in zip(*inputs.values(), strict=True))
    start = "<|im_start|>system\nParis<|im_end|>\n<|im_start|>user\n"
    assert all(text.startswith(start) for text in texts)
    ends = {text.removesuffix("<|im_end|>\n<|im_start|>assistant\n")[-5:] for text in texts}
    assert ends == {"cat11", "t sat"}


def test_the_loss_of_a_long_chat_is_the_mean_over_its_answers():
    learn = make_learner("chats", data=[LONG, CHATS[0]], max_len=120)
    probabilities, targets = learn.get_preds()
    chosen = probabilities[targets >= 0].gather(1, targets[targets >= 0, None])
    assert learn.validate()[0] == pytest.approx(-chosen.log().mean().item(), rel=1e-4)


def test_a_table_of_answered_chats_is_answered_anew(tmp_path):
    learn = make_learner("chats", data=ALPACA)
    learn.model.transformer.generation_config.max_new_tokens = 4
    expected = learn.generate([x[:1] for x in CHATS])
    assert learn.predict_df(ALPACA).prediction.tolist() == expected
    assert learn.predict("007") == expected[0]
    learn.save_pretrained(tmp_path)
    assert load_pretrained(tmp_path).predict_df(CHATS).prediction.tolist() == expected


@pytest.mark.parametrize("stop", ["<|im_start|>", "\n###"])
def test_a_reply_ends_where_the_template_says(stop):
    after_user = "{{ m.content }}" + stop if "#" in stop else "{{ m.content }}"
    before_user = "" if "#" in stop else "{{ '<|im_start|>' if m.role == 'user' }}"
    template = (
        "{% for m in messages %}" + before_user + "{{ m.role }}:" + after_user + "{% endfor %}"
    )
    tok = make_tokenizer("llama", chat_template=template)
    learn, written = make_learner("chats", tok=tok), []
    script = tok.encode(f"yes{stop}no no no no", add_special_tokens=False)

    def follow_script(ids, scores):
        written.append(script[len(written)])
        return torch.full_like(scores, -torch.inf).index_fill(1, torch.tensor(written[-1:]), 0)

    assert learn.generate("cat", logits_processor=[follow_script]) == ["yes"]
    assert tok.decode(written) == f"yes{stop}"
