"""What counts in a chat, in each of the real templates that TRL ships and in some odd ones."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformer_cases import make_tokenizer

from nlpdl.pretrained.chat.forms import Chat
from nlpdl.pretrained.chat.template import write_chat
from nlpdl.pretrained.chat.writer import ChatWriter

TRL = find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else None
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja")) if TRL else []
needs_trl = pytest.mark.skipif(not TRL, reason="needs TRL's templates: pip install --no-deps trl")


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, **arguments):
    "An answer that calls a tool, and the tool's result."
    function, id = {"name": name, "arguments": arguments}, f"call0000{number}"
    calls = [{"id": id, "type": "function", "function": function}]
    result = say("tool", f"Result{number}", tool_call_id=id, name=name)
    return say("assistant", "", tool_calls=calls), result


SYSTEM = say("system", "Rules0")
PLAIN = [
    say(role, f"{text}{n}")
    for n in (1, 2)
    for role, text in [("user", "Ask"), ("assistant", "Say")]
]
WITH_CALLS = [PLAIN[0], *call(1, "gauge", at="Pier1"), *call(2, "gauge", at="Pier2"), *PLAIN[1:]]
_PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "Where"}}}
_GAUGE = {"name": "gauge", "description": "Offer0", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": _GAUGE}]


# What some templates write at the end of a prompt, but not before the same answer in a chat.
ONLY_IN_PROMPTS = r"(\s|</?think>|<\|channel>thought|<channel\|>|<｜tool▁outputs▁end｜>)*"


@cache
def _tokenizer():
    return make_tokenizer("llama")


def writer_of(template):
    "All writers share one tokenizer, so only the latest one can be used."
    _tokenizer().chat_template = template
    return ChatWriter(_tokenizer())


def real_writer(name):
    return writer_of((FOLDER / f"{name}.jinja").read_text("utf-8"))


def learned(writer, messages, tools=None):
    text, _, answers = write_chat(writer, Chat(messages, tools))
    return [text[start:end] for start, end in answers]


def words_in(text):
    return re.findall(r"(?:Rules|Offer|Ask|Say|Pier|Result)\d", text)


def check_rule(writer, messages, tools=None):
    "Each answer holds its own words and no others, follows its whole prompt, and ends in a stop."
    text, questions, answers = write_chat(writer, Chat(messages, tools))
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (start, end) in zip(turns, answers, strict=True):
        answer = text[start:end]
        assert words_in(answer) == words_in(str(messages[turn]))
        assert answer.endswith(tuple(writer.stops))
        assert sum(map(answer.count, writer.stops)) == 1
        # The slow way: write the whole prompt, and follow it from the message before the answer.
        before = words_in(messages[turn - 1]["content"])[-1]
        prompt = writer.prompt(Chat(messages[:turn], tools)).rpartition(before)[2]
        given = text[:start].rpartition(before)[2]
        assert prompt.startswith(given)
        assert re.fullmatch(ONLY_IN_PROMPTS, prompt[len(given) :])
    assert [text[at : at + 4] for at in questions[1:]] == ["Ask2"][: len(questions) - 1]
    return text


@needs_trl
@pytest.mark.parametrize("name", NAMES)
def test_the_rule_holds_for_a_real_template(name):
    writer = real_writer(name)
    text = check_rule(writer, PLAIN)
    assert text.startswith(writer.write(Chat(PLAIN))) and "Ask1" in text
    check_rule(writer, PLAIN[:2])
    for messages, tools in [([SYSTEM, *PLAIN], None), (WITH_CALLS, None), (WITH_CALLS, TOOLS)]:
        try:
            written = writer.write(Chat(messages, tools))
        except ValueError:
            written = ""
        wanted = set(words_in(str([messages, tools])))
        if wanted - {"Rules0"} <= set(words_in(written)):
            assert set(words_in(check_rule(writer, messages, tools))) == wanted
        else:
            with pytest.raises(ValueError, match="template (refuses|leaves out)"):
                write_chat(writer, Chat(messages, tools))


@needs_trl
@pytest.mark.parametrize(
    ("name", "answers"),
    [
        ("qwen3", ["Say1<|im_end|>", "<think>\n\n</think>\n\nSay2<|im_end|>"]),
        ("olmo3_instruct", ["Say1<|im_end|>", "Say2</s>"]),
        ("glm4moe", [f"\n<think></think>\nSay{n}<|user|>" for n in (1, 2)]),
        ("phi3", ["Say1<|end|>", "Say2<|end|>"]),
        ("cohere2", [f"Say{n}<|END_RESPONSE|><|END_OF_TURN_TOKEN|>" for n in (1, 2)]),
        ("mistral_7b_v0_3", [" Say1</s>", " Say2</s>"]),
        ("idefics3", [" Say1<end_of_utterance>", " Say2<end_of_utterance>"]),
    ],
)
def test_answers_in_well_known_templates(name, answers):
    assert learned(real_writer(name), [SYSTEM, *PLAIN]) == answers


@needs_trl
@pytest.mark.parametrize(
    ("name", "end"),
    [
        ("gemma4", "<tool_call|><|tool_response>"),
        ("glm4moe", "</tool_call><|observation|>"),
        ("gptoss", '{"at": "Pier1"}<|call|>'),
        ("mistral_nemo", '"call00001"}]</s>'),
        ("qwen2_5", '{"name": "gauge", "arguments": {"at": "Pier1"}}\n</tool_call><|im_end|>'),
    ],
)
def test_a_call_ends_with_what_stops_it(name, end):
    for messages in (WITH_CALLS, WITH_CALLS[:2]):
        assert learned(real_writer(name), messages, TOOLS)[0].endswith(end)


@needs_trl
def test_a_second_call_that_the_template_drops_is_refused():
    first, second = call(1, "gauge")[0], call(2, "radar")[0]
    both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
    with pytest.raises(ValueError, match="leaves out a tool call in message 1"):
        learned(real_writer("gptoss"), [PLAIN[0], both])


@needs_trl
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n_messages", [2, len(WITH_CALLS)])
def test_text_beside_a_call_is_written_or_the_chat_is_refused(name, n_messages):
    writer = real_writer(name)
    messages = [PLAIN[0], WITH_CALLS[1] | {"content": "Say0\n"}, *WITH_CALLS[2:n_messages]]
    try:
        written = writer.write(Chat(messages))
    except ValueError:
        written = ""
    if set(words_in(str(messages))) <= set(words_in(written)):
        assert write_chat(writer, Chat(messages)).text.startswith(written)
    else:
        with pytest.raises(ValueError, match="template (refuses|leaves out)"):
            write_chat(writer, Chat(messages))


def test_a_dropped_text_beside_a_call_is_refused_for_training_but_not_in_a_prompt():
    calls = "{% for c in m.tool_calls %}[{{ c.function.name }}]{% endfor %}<|im_end|>"
    both = CHATML.replace("<|im_end|>", calls)
    messages = [PLAIN[0], WITH_CALLS[1] | {"content": "Wait."}, WITH_CALLS[2]]
    assert learned(writer_of(both), messages) == ["Wait.[gauge]<|im_end|>"]
    writer = writer_of(both.replace("{{ m.content }}", "{{ m.content if not m.tool_calls }}"))
    with pytest.raises(ValueError, match="leaves out the text beside the tool call in message 1"):
        learned(writer, messages)
    assert "Result1" in write_chat(writer, Chat(messages), as_prompt=True).text


@needs_trl
@pytest.mark.parametrize(
    ("name", "thought"),
    [("qwen3", "<think>\nHm\n</think>\n\n"), ("gemma4", "<|channel>thought\nHm\n<channel|>")],
)
def test_a_template_may_drop_the_reasoning_before_a_call(name, thought):
    thinking = [PLAIN[0], WITH_CALLS[1] | {"content": thought}, *WITH_CALLS[2:]]
    assert learned(real_writer(name), thinking) == learned(real_writer(name), WITH_CALLS)


@needs_trl
def test_commands_and_thoughts_keep_their_effect():
    thinking = say("assistant", "<think>\nHm\n</think>\n\nSay1")
    result = say("user", "<tool_response>\n41\n</tool_response>")
    answers = learned(real_writer("qwen3"), [PLAIN[0], thinking, result, thinking])
    assert answers == [thinking["content"] + "<|im_end|>"] * 2
    quiet = [say("system", "/no_think"), *PLAIN[:2]]
    assert learned(real_writer("smollm3"), quiet) == ["Say1<|im_end|>"]


CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


@pytest.mark.parametrize(
    ("turns", "answers"),
    [
        ("assistant:Hi user:Hi assistant:Hi", ["Hi", "Hi"]),
        ("system:Hi assistant:a user:b", ["a"]),
        ("user:a user:b assistant:c assistant:d", ["c", "d"]),
        ("user: assistant: user:a assistant:b", ["", "b"]),
        ("user:<|im_end|> assistant:a<|im_end|>b", ["a<|im_end|>b"]),
        ("user:7305922 assistant:9071846352", ["9071846352"]),
    ],
)
def test_odd_orders_and_contents(turns, answers):
    messages = [say(*turn.split(":")) for turn in turns.split()]
    assert learned(writer_of(CHATML), messages) == [f"{text}<|im_end|>" for text in answers]


def test_an_answer_of_weight_zero_is_only_read():
    messages = [PLAIN[0], PLAIN[1] | {"weight": 0}, *PLAIN[2:]]
    assert learned(writer_of(CHATML), messages) == ["Say2<|im_end|>"]


def test_a_template_that_hides_the_messages_is_refused():
    counts = CHATML.replace("{{ m.content }}", "{{ m.content | length }}:{{ m.content }}")
    with pytest.raises(ValueError, match="rewrites a message"):
        learned(writer_of(counts), PLAIN)


@pytest.mark.parametrize("round_", [PLAIN[:2], call(1, "gauge")], ids=["questions", "calls"])
def test_the_text_that_is_written_grows_linearly_with_the_turns(round_):
    calls = "{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}<|im_end|>"
    writer, sizes = writer_of(CHATML.replace("<|im_end|>", calls)), []
    write = writer.write
    writer.write = lambda *args, **kwargs: sizes.append(len(text := write(*args, **kwargs))) or text
    text, _, answers = write_chat(writer, Chat([SYSTEM, PLAIN[0], *round_ * 200]))
    assert len(answers) == 200 and sum(sizes) < 10 * len(text)
