"""What the factories of `TransformerDataLoaders` read, give and refuse."""

import json
import sys

import datasets
import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformer_cases import TASKS, make_dls, make_table, make_tokenizer, rows_of

from nlpdl import TokenCorpus, Tokenize
from nlpdl.pretrained.dataloaders import TransformerDataLoaders
from nlpdl.pretrained.tokenizer import ModelTokenizer

TABLE = make_table()


def with_cell(column, value, row=7):
    cells = TABLE[column].tolist()
    return TABLE.assign(**{column: pd.Series([*cells[:row], value, *cells[row + 1 :]])})


@pytest.mark.parametrize("task", ["pairs", "topics", "tags", "chats"])
def test_every_kind_of_table_gives_the_same_rows(task, tmp_path):
    TABLE.to_parquet(tmp_path / "t.parquet")
    TABLE.to_json(tmp_path / "t.json", orient="records", indent=1)
    TABLE.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    if task == "chats":
        TABLE.messages.to_json(tmp_path / "bare.json", orient="records")
    arrow = pyarrow.Table.from_pandas(TABLE)
    tables = [arrow, polars.from_arrow(arrow), datasets.Dataset(arrow), TABLE.to_dict("records")]
    tables += [TABLE.set_axis(range(50, 38, -1)), *sorted(tmp_path.iterdir())]
    if task != "topics":
        lists = {name: TABLE[name].map(json.dumps) for name in ("tokens", "tags", "messages")}
        TABLE.assign(**lists).to_csv(tmp_path / "t.csv", index=False)
        tables.append(str(tmp_path / "t.csv"))
    expected = rows_of(make_dls(task).valid)
    for table in tables:
        assert rows_of(make_dls(task, data=table).valid) == expected, table


def test_valid_is_a_share_a_column_or_data():
    dls = make_dls("classes", valid=0.25, seed=None)
    train, valid = (dl.items.index.tolist() for dl in dls.loaders)
    assert len(valid) == 3 and valid == sorted(valid) and sorted(train + valid) == list(range(12))
    assert make_dls("classes", valid=0.25, seed=None).valid.items.index.tolist() == valid
    assert make_dls("classes", valid=0.25, seed=1).valid.items.index.tolist() != valid
    flagged = TABLE.assign(held=["yes", "no", "no"] * 4)
    assert make_dls("classes", data=flagged, valid="held").valid.items.index.tolist() == [
        0,
        3,
        6,
        9,
    ]
    assert [len(dl.dataset) for dl in make_dls("classes", valid=TABLE[:2]).loaders] == [12, 2]
    assert len(make_dls("classes", valid=0).valid) == 0
    with pytest.raises(ValueError, match="a share below 1"):
        make_dls("classes", valid=20)


def test_classes_keep_their_ids_and_declared_order():
    def targets(table, **keywords):
        dls = make_dls("classes", data=table, **keywords)
        return list(dls.vocab), [target for _, target in rows_of(dls.valid)]

    numbered = pd.DataFrame({"text": ["yes", "no", "cat"], "label": [2, 0, 2]})
    assert targets(numbered) == ([0, 1, 2], [2, 0, 2])
    assert targets(numbered, classes=["z", "y", "x"]) == (["z", "y", "x"], [2, 0, 2])
    named = datasets.Dataset.from_pandas(numbered)
    named = named.cast_column("label", datasets.ClassLabel(names=["z", "y", "x"]))
    assert targets(named) == (["z", "y", "x"], [2, 0, 2])
    assert targets(numbered.assign(label=[True, False, True])) == ([False, True], [1, 0, 1])
    flags = [[1, 1], [0, 0], [0, 1]]
    assert targets(numbered.assign(label=["a; b", "", "b"]), label_delim=";") == (["a", "b"], flags)
    assert targets(numbered.assign(label=[[0, 1], [], [1]])) == ([0, 1], flags)
    columns = numbered.assign(a=[1, 0, 0], b=[1, 0, 1])
    assert targets(columns, label_col=["a", "b"]) == (["a", "b"], flags)

    tagged = datasets.Dataset.from_dict({"tokens": [["in", "Paris"]], "tags": [[0, 1]]})
    tagged = tagged.cast_column("tags", datasets.List(datasets.ClassLabel(names=["O", "B-city"])))
    assert list(make_dls("tags", data=tagged).vocab) == ["O", "B-city"]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_a_cut_keeps_the_special_tokens_and_is_what_the_budget_plans_on(family, side):
    tok = make_tokenizer(family, truncation_side=side)
    n_long = sum(len(tok(text).input_ids) > 12 for text in TABLE.text)
    dls = make_dls("classes", tok=tok, max_len=12, max_tokens=36, bs=None)
    assert dls.describe().loc["rows cut"].tolist() == [n_long, n_long]
    expected = tok(TABLE.text.tolist(), truncation=True, max_length=12).input_ids
    assert [inputs["input_ids"] for inputs, _ in rows_of(dls.valid)] == expected
    assert dls.valid.one_batch()[0]["input_ids"].shape == (3, 12)


def test_long_texts():
    tok = make_tokenizer("t5")
    labels = tok(text_target=TABLE.other.tolist(), truncation=True, max_length=8).input_ids
    rows = rows_of(make_dls("seq2seq", max_tokens=8, too_long="truncate").valid)
    assert [[id for id in targets if id >= 0] for _, targets in rows] == labels
    lengths = make_dls("classes").train_ds.lengths
    dls = make_dls("classes", max_len=20, too_long="skip")
    assert dls.describe().train["rows left out: too long"] == sum(lengths > 20)
    assert len(dls.train.get_idxs()) == sum(lengths <= 20)
    assert len(dls.test_dl(TABLE).get_idxs()) == 12
    with pytest.raises(ValueError, match=f"row {np.argmax(lengths > 20)}, .* max_len=20"):
        make_dls("classes", max_len=20, too_long="error")
    prompt = make_dls("chats", max_len=30).test_dl(["the cat " * 40]).one_batch()[0]["input_ids"]
    assert make_tokenizer("llama").decode(prompt[0]).endswith("<|im_start|>assistant\n")


def test_a_corpus_serves_a_language_model(tmp_path):
    tok = make_tokenizer("gpt2")
    corpus = TokenCorpus.from_texts(TABLE.text, Tokenize(tok), path=tmp_path / "store")
    assert rows_of(make_dls("causal", data=corpus).valid) == rows_of(make_dls("causal").valid)
    assert len(make_dls("causal", data=corpus, valid=0.25).valid_ds) == 3
    with pytest.raises(ValueError, match="another vocab"):
        make_dls("causal", "llama", data=corpus)
    for inputs, targets in rows_of(make_dls("causal", eos=True).valid):
        assert targets[len(inputs["input_ids"]) - 2] == tok.eos_token_id


def test_masks_are_new_in_each_epoch_and_fixed_in_validation():
    def masks(dl):
        return [np.flatnonzero(np.array(targets) >= 0).tolist() for _, targets in rows_of(dl)]

    dls = make_dls("masked", shuffle=False)
    first = masks(dls.train)
    assert first != masks(dls.train) and first == masks(make_dls("masked", shuffle=False).train)
    assert masks(dls.valid) == masks(dls.valid) == masks(dls.valid.new(bs=2))

    tok, texts = make_tokenizer("bert"), ["the cat sat on a dog " * 10] * 500
    inputs, targets = make_dls("masked", data=texts, mask=0.15, bs=500).one_batch()
    read, hidden = inputs["input_ids"][targets >= 0], targets[targets >= 0]
    assert len(hidden) / (500 * 60) == pytest.approx(0.15, abs=0.01)
    assert (read == tok.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.02)
    assert (read == hidden).float().mean() == pytest.approx(0.1, abs=0.02)
    assert (targets[:, [0, -1]] == -100).all()


TEMPLATES = {
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}": "yes<|im_end|>assistant<|im_end|>",
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} "
    "{{ m.content | trim }} </s>{% endif %}{% endfor %}": " yes </s>assistant </s>",
    "{% for m in messages %}{{ m.role }}:\n{{ m.content | trim }}\n###\n{% endfor %}": (
        "yes\n###assistant\n###"
    ),
    # Only the last answer has a preamble, so no shorter chat is a prefix of the whole.
    "{% for m in messages %}{{ m.role }}>{{ '<think>' if loop.last }}{{ m.content | upper | trim }}"
    "</s>{% endfor %}<|im_end|>": "YES</s>ASSISTANT</s>",
}


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_only_answers_and_their_ends_count(template):
    texts = {"user": ["yes", "assistant"], "assistant": [" yes\n", "assistant"]}
    chat = [{"role": role, "content": texts[role][turn]} for turn in (0, 1) for role in texts]
    tok = make_tokenizer("llama", chat_template=template)
    ((inputs, targets),) = rows_of(make_dls("chats", data=[chat], tok=tok).valid)
    assert inputs["input_ids"] == tok.apply_chat_template(chat)["input_ids"]
    counted = tok.decode([id for id in targets if id >= 0])
    assert counted.replace(" a", "a") == TEMPLATES[template]


def test_show_batch_marks_what_counts(capsys):
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}]
    make_dls("chats", data=[chat]).show_batch()
    assert r"cat<|im_end|>\n<|im_start|>assistant\n⟦dog<|im_end|>⟧\n" in capsys.readouterr().out
    words = pd.DataFrame({"tokens": [["in", "Paris"]], "tags": [["O", "B-city"]]})
    make_dls("tags", data=words).show_batch()
    assert "[CLS]⟦ in p⟧aris [SEP]  ['O', 'B-city']" in capsys.readouterr().out


def test_conll_columns_by_position(tmp_path):
    lines = ["1-2\tau\t_\t_", "1\tà\tà\tADP", "2\tle\tle\tDET"]
    (path := tmp_path / "a.conllu").write_text(
        "".join(x + "\t_" * 6 + "\n" for x in lines), "utf-8"
    )
    items = make_dls("tags", "roberta", data=path, words_col=1, tags_col=3).items
    assert items.values.tolist() == [[["à", "le"], ["ADP", "DET"]]]
    with pytest.raises(ValueError, match="only numbers the words"):
        make_dls("tags", data=path)


def test_a_word_without_tokens_moves_no_tag():
    table = pd.DataFrame({"tokens": [["in", "\u200b", "cat"]], "tags": [["O", "O", "B-pet"]]})
    with pytest.warns(UserWarning, match="1 words have no tokens"):
        assert make_dls("tags", data=table).one_batch()[1].tolist() == [[-100, 1, 0, -100]]


USER = {"role": "user", "content": "yes"}


@pytest.mark.parametrize(
    ("task", "column", "value", "message"),
    [
        ("classes", "text", None, "'text' is missing"),
        ("classes", "text", 5, "5 is not a text"),
        ("classes", "label", None, "'label' is missing"),
        ("pairs", "other", np.nan, "'other' is missing"),
        ("stars", "stars", np.inf, "the label 'inf'"),
        ("tags", "tags", ["O"] * 20, r"there are \d+ words but 20 tags"),
        ("seq2seq", "other", None, "'other' is missing"),
        ("chats", "messages", [USER], "the chat has no answer"),
        ("chats", "messages", [USER, {"role": "bot", "content": ""}], ".* unknown role 'bot'"),
        ("chats", "messages", [{"value": "yes"}], "message 0: it has no 'role'"),
        ("chats", "messages", [USER, {"role": "assistant"}], "message 1: the content"),
        ("chats", "messages", "Hello", "the messages must be a list"),
    ],
)
def test_a_bad_cell_is_named(task, column, value, message):
    with pytest.raises(ValueError, match=f"^in row 7, {message}"):
        make_dls(task, data=with_cell(column, value))
    with pytest.raises(ValueError, match=f"^in row 7 of the validation data, {message}"):
        make_dls(task, valid=with_cell(column, value))


@pytest.mark.parametrize(
    "chat", [[], [USER], [USER, {"role": "assistant", "content": "no", "weight": 0}]]
)
def test_a_chat_without_an_answer_may_be_skipped(chat):
    table = with_cell("messages", chat)
    with pytest.raises(ValueError, match=r'^in row 7, .*pass missing="skip"'):
        make_dls("chats", data=table)
    dls = make_dls("chats", data=table, missing="skip")
    assert dls.describe().loc["rows left out: missing value"].tolist() == [1, 1]
    assert dls.train_ds.items.index.tolist() == table.index.drop(table.index[7]).tolist()


def test_unsuitable_tokenizers_and_settings():
    with pytest.raises(ValueError, match="no chat template"):
        make_dls("chats", tok=make_tokenizer("llama", chat_template=None))
    with pytest.raises(ValueError, match="no mask token"):
        make_dls("masked", "gpt2")
    with pytest.raises(ValueError, match="in row 7, the text has no tokens"):
        make_dls("classes", "gpt2", data=with_cell("text", ""))
    with pytest.raises(ValueError, match="in row 0, the label '-1' may stand for no label"):
        make_dls("classes", data=TABLE.assign(label=range(-1, 11)))
    with pytest.raises(TypeError, match="did you mean shuffle"):
        make_dls("classes", shufle=False)
    with pytest.raises(ValueError, match="max_len must be at least 3"):
        make_dls("classes", max_len=2)


@pytest.mark.parametrize("task", TASKS)
def test_a_state_resumes_and_refuses_another_cut(task):
    dl, resumed = make_dls(task).train, make_dls(task, num_workers=int(task == "masked")).train
    assert not len(make_dls(task, valid=TABLE[:0]).valid)
    batches = iter(dl)
    next(batches)
    resumed.load_state_dict(state := json.loads(json.dumps(dl.state_dict())))
    torch.testing.assert_close(list(resumed), list(batches), rtol=0, atol=0)
    with pytest.raises(ValueError, match="data"):
        make_dls(task, max_len=200).train.load_state_dict(state)


def test_transformers_is_optional(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="pip install transformers"):
        TransformerDataLoaders.for_lm(["a text"], "gpt2")


def test_the_end_token_is_added_beside_token_types():
    tok = make_tokenizer("bert", eos_token="<|im_end|>")
    tok.backend_tokenizer.post_processor = TemplateProcessing("$A:1", "$A:1 $B:1")
    table = pd.DataFrame({"text": ["a cat", "dog<|im_end|>"]})
    first, second = (x for x, _ in rows_of(make_dls("causal", data=table, tok=tok, eos=True).valid))
    assert first["input_ids"] == tok.convert_tokens_to_ids(["a", "cat", "<|im_end|>"])
    assert second["input_ids"] == tok.convert_tokens_to_ids(["dog", "<|im_end|>"])
    texts = ModelTokenizer(tok).encode(table.text.tolist(), eos=True)
    assert texts.gather(texts.whole(), "token_type_ids", -1).tolist() == [[1, 1, 0], [1, 1, -1]]
    assert len(ModelTokenizer(tok).encode([], eos=True)) == 0
