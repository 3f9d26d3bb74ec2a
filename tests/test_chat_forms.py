"""Rows of chats in the forms and files that people have."""

import json

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from nlpdl.io.frames import as_frame
from nlpdl.pretrained.chat.forms import as_chat


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(name, arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return say("assistant", "", tool_calls=[call])


def offer(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def as_json(value):
    "Unlike ==, this tells 3 from 3.0."
    return json.dumps(value, sort_keys=True)


ASK = say("user", "Add salt?")
PLAIN = [say("system", "Be brief."), say("user", "Add salt?\n\nsoup"), say("assistant", "No")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": PLAIN, "tools": float("nan"), "id": 7},
        {"messages": json.dumps(PLAIN), "tools": ""},
        {"messages": str(PLAIN)},
        {"messages": PLAIN[1:], "system": "Be brief."},
        {"messages": [say(m["role"].title(), [{"text": x} for x in m["content"]]) for m in PLAIN]},
        {
            "messages": [
                {"from": who, "value": message["content"]}
                for who, message in zip(["system", "human", "gpt"], PLAIN, strict=True)
            ]
        },
        {"system": "Be brief.", "instruction": "Add salt?", "input": "soup", "output": "No"},
        {"system": "Be brief.", "instruction": "Add salt?\n\nsoup", "input": None, "output": "No"},
    ],
)
def test_every_form_gives_the_same_messages(row):
    assert as_chat(row) == (PLAIN, None)


@pytest.mark.parametrize(
    "message",
    [
        calling("weigh", '{"grams": 2.0, "unit": null}') | {"content": None},
        calling("weigh", {"grams": 2.0, "unit": None}),
        {
            "from": "function_call",
            "value": '{"name":"weigh","arguments":{"grams":2.0,"unit":null}}',
        },
        say(
            "assistant",
            None,
            function_call={"name": "weigh", "arguments": '{"grams":2.0,"unit":null}'},
        ),
    ],
)
def test_a_call_keeps_the_arguments_that_the_user_wrote(message):
    expected = [ASK, calling("weigh", {"grams": 2.0, "unit": None})]
    assert as_json(as_chat({"messages": [ASK, message]}).messages) == as_json(expected)


ROWS = [
    {"messages": [ASK, calling("weigh", {"grams": 3})], "tools": [offer("weigh", "grams")]},
    {"messages": [ASK, calling("stir", {"pots": ["a"]})], "tools": [offer("stir", "pots")]},
    {"messages": [ASK, say("assistant", "No", weight=0), ASK], "tools": None},
]


@pytest.mark.parametrize("kind", ["arrow", "records of arrow", "datasets", "parquet", "csv"])
def test_tables_add_nothing_to_calls_and_tools(kind, tmp_path):
    data = pa.Table.from_pylist(ROWS)
    if kind == "records of arrow":
        data = data.to_pylist()
    elif kind == "datasets":
        pd.DataFrame(ROWS).to_json(path := tmp_path / "a.jsonl", orient="records", lines=True)
        data = datasets.Dataset.from_json(str(path), cache_dir=str(tmp_path))
    elif kind == "parquet":
        pd.DataFrame(ROWS).to_parquet(data := tmp_path / "a.parquet")
    elif kind == "csv":
        pd.DataFrame(ROWS).to_csv(data := tmp_path / "a.csv", index=False)
    chats = [as_chat(row) for row in as_frame(data).to_dict("records")]
    assert as_json(chats) == as_json([list(row.values()) for row in ROWS])


def test_a_tools_result_may_be_any_json():
    results = [say("tool", value) for value in ({"salt": "½"}, [], 0)]
    contents = [message["content"] for message in as_chat({"messages": results}).messages]
    assert contents == ['{"salt": "½"}', "[]", "0"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (None, "'messages' is missing"),
        ("Hello", "must be a list"),
        ([], "no messages"),
        ([ASK, {"content": "No"}], "message 1: it has no 'role'"),
        ([say("bot", "No")], "unknown role 'bot'"),
        ([say("user", None)], "must be a text"),
        ([say("user", [{"type": "image_url", "image_url": "a.png"}])], "text parts, not .*image"),
        ([say("assistant", "No", weight=0.5)], "weight must be 0 or 1"),
        ([calling("weigh", '{"grams": ')], "arguments must be an object"),
        ([calling(None, {})], "has no name"),
    ],
)
def test_a_faulty_chat_is_refused(messages, cause):
    with pytest.raises(ValueError, match=cause):
        as_chat({"messages": messages})
