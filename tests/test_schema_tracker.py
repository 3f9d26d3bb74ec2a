"""The tracker that an encoder gives: schemas, what it may read, its choices and its confidence."""

import copy
import json
import pickle
import re
import shutil

import pandas as pd
import pytest
import transformers as tf
from fastai.learner import load_learner
from fastai.torch_core import set_seed
from processes import run_python
from transformer_cases import check_ranks, check_resume, make_model, make_tokenizer, quiet_learner

from nlpdl import (
    Dialog,
    Dialogs,
    TransformerDataLoaders,
    Turn,
    load_pretrained,
    read_dialogs,
    score_dialogs,
)
from nlpdl.dialog.frames import History, answer_to, frames_of
from nlpdl.dialog.schema import Slot, read_schema, slots_of
from nlpdl.dialog.states import Act
from nlpdl.pretrained.tasks import state_choices

for_dialogs = TransformerDataLoaders.for_dialogs
SCHEMA = [
    {
        "service_name": "hotel",
        "description": "Book a room",
        "slots": [
            {"name": "name", "description": "Name of the hotel", "is_categorical": False},
            {"name": "city", "description": "City to stay in", "is_categorical": False},
            {"name": "stars", "description": "Rating", "possible_values": ["3", "4"]},
            {"name": "street", "description": "Address", "is_categorical": False},
        ],
        "intents": [{"required_slots": ["name", "city"], "optional_slots": {"stars": "3"}}],
    },
    {
        "service_name": "taxi",
        "description": "Order a ride",
        "slots": [
            {"name": "to", "description": "End of the ride", "is_categorical": False},
            {"name": "shared", "description": "With others", "possible_values": ["True", "False"]},
        ],
    },
]


def user(text, service, **values):
    state = {"active_intent": "Book", "slot_values": {k: [v] for k, v in values.items()}}
    actions = [{"act": "INFORM", "slot": slot, "values": [v]} for slot, v in values.items()]
    frame = {"service": service, "state": state, "actions": actions, "slots": []}
    return {"speaker": "USER", "utterance": text, "frames": [frame]}


def system(text, service, *acts):
    actions = [{"act": act, "slot": slot, "values": values} for act, slot, *values in acts]
    frame = {"service": service, "actions": actions, "service_call": {"parameters": {"stars": "4"}}}
    return {"speaker": "SYSTEM", "utterance": text, "frames": [frame]}


# Between them, these turns need every kind of choice.
HOTEL = {"city": "New  York", "stars": "dontcare"}
TURNS = [
    user("A room in New  York", "hotel", city="New  York"),
    system("How many stars ?", "hotel", ("REQUEST", "stars")),
    user("Any will do", "hotel", **HOTEL),
    system("I have one", "hotel", ("OFFER", "name", "Ritz")),
    user("Where is it ?", "hotel", **HOTEL),
    system("Not far", "hotel", ("INFORM", "street", "Elm Street")),
    user("Book it", "hotel", **HOTEL, name="Ritz"),
    system("Done", "hotel", ("NOTIFY_SUCCESS", "")),
    user("A taxi to there , alone", "taxi", to="Elm Street", shared="False"),
    system("Or to Oslo ?", "taxi"),
    user("Yes , and forget the rest", "taxi", to="Oslo"),
]


def write_corpus(folder, turns=TURNS):
    folder.mkdir(exist_ok=True)
    records = [{"dialogue_id": name, "turns": turns[:n]} for name, n in (("a", None), ("b", 5))]
    (folder / "dialogues_001.json").write_text(json.dumps(records))
    (folder / "schema.json").write_text(json.dumps(SCHEMA))
    return folder


def make_bert():
    roles = "slot said 9 earlier other new ongoing dontcare none value remove mentioned"
    words = re.findall(r"[a-z0-9]+|[?,]", json.dumps([SCHEMA, TURNS, roles]).lower())
    tokens = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])
    return tf.BertTokenizer(vocab={token: id for id, token in enumerate(tokens)})


def make_tracker(dialogs, family="bert", lora=None, **keywords):
    tok = make_bert() if family == "bert" else make_tokenizer(family)
    own = {"valid": dialogs, "seed": 0, "generative": False, "device": "cpu"}
    dls = for_dialogs(dialogs, tok, **own | keywords)
    sizes = {"vocab_size": len(tok), "hidden_size": 32, "initializer_range": 0.1}
    model = make_model(family, "TokenClassification", num_labels=dls.c, **sizes)
    return quiet_learner(dls, model, lora=lora)


@pytest.fixture(scope="module")
def dialogs(tmp_path_factory):
    return read_dialogs(write_corpus(tmp_path_factory.mktemp("corpus")))


@pytest.fixture(scope="module")
def learn(dialogs, tmp_path_factory):
    learn = make_tracker(dialogs, path=tmp_path_factory.mktemp("learner"))
    set_seed(0)
    learn.fit_one_cycle(80, 5e-3)
    return learn


def confidences(tracked):
    return [sure for states in tracked for state in states for sure in state.confidence.values()]


def assert_same(tracked, expected):
    assert tracked == expected and confidences(expected)
    assert confidences(tracked) == pytest.approx(confidences(expected), abs=1e-4)


def test_dialogs_keep_their_schema_and_the_systems_acts(dialogs):
    hotel = dialogs.schema["hotel"]
    assert hotel.description == "Book a room"
    assert hotel.slots["hotel-stars"] == Slot("Rating", ["3", "4"], is_open=False)
    assert hotel.slots["hotel-city"] == Slot("City to stay in", [], is_open=True)
    assert [slot.is_tracked for slot in hotel.slots.values()] == [True, True, True, False]
    assert dialogs[1:].schema == dialogs[[0]].schema == dialogs.schema
    assert pickle.loads(pickle.dumps(dialogs)).schema == dialogs.schema
    _, second, third, *_ = dialogs[0].turns
    assert second.acts == (Act("request", "hotel-stars"),) and second.services == ("hotel",)
    assert third.acts == (Act("offer", "hotel-name", "Ritz"),)


def test_with_an_ontology_alone_a_slots_name_is_its_description():
    dialog = Dialog("a", [Turn(["thai"], [1.0], state={"food": "thai"})])
    (service,) = Dialogs([dialog], {"food": ["greek", "thai"]}).schema.values()
    assert service.slots == {"food": Slot("food", ["greek", "thai"], is_open=False)}
    assert not Dialogs([dialog]).schema and not Dialogs([dialog])[:1].schema


@pytest.mark.parametrize(
    "schema",
    [
        {"slots": {"size": ["s", "l"], "to": "to"}},
        {"slots": {"size": {"possible_values": ("s", "l")}, "to": {}}},
        {"slots": [{"name": "size", "possible_values": ["s", "l"]}, "to"]},
        {"": {"slots": {"size": ["s", "l"], "to": {"is_categorical": False, "note": "extra"}}}},
    ],
)
def test_a_schema_may_be_written_in_short(schema):
    expected = {"size": Slot("size", ["s", "l"], is_open=False), "to": Slot("to", [], is_open=True)}
    assert slots_of(read_schema(schema).schema) == expected


def test_a_list_of_names_is_no_ontology_of_a_slot_called_slots():
    assert read_schema({"slots": ["size", "to"]}).values == {"size": [], "to": []}
    assert read_schema({"pizza": {"slots": ["to"]}}).values == {"pizza-to": []}
    assert read_schema({"slots": ["2"], "area": ["east"]}).values["slots"] == ["2"]


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ({"size": {"options": ["s"]}}, "slot 'size': its key 'options'"),
        ({"size": {"is_categorical": True, "values": ["s"]}}, "its key 'values'"),
        ({"size": {"desc": "Size", "possible_values": ["s"]}}, "its key 'desc'"),
        ({"size": {"is_categorical": "false"}}, "should be true or false"),
        ({"size": {"possible_values": "s, l"}}, "should be a list"),
        (["size", {"name": "size"}], "a name of its own"),
    ],
)
def test_a_slip_in_a_schema_is_an_error(slots, message):
    with pytest.raises(ValueError, match=message):
        Dialogs([], schema={"slots": slots})


def test_a_schema_in_place_of_an_ontology_is_an_error():
    with pytest.raises(ValueError, match="'description' should be a list.*schema="):
        Dialogs([], {"description": "Order a pizza", "slots": {"to": "Where to"}})


def test_a_turns_services_are_scored_as_frames():
    turn = Turn(["To Rome"], [1.0], state={"taxi-to": "Rome"}, services=("taxi", "hotel"))
    assert score_dialogs([Dialog("a", [turn])], [[{}]])["frame_joint_goal"] == 0.5
    table = pd.DataFrame([{"dialog": "a", "user": "To Rome", "turn_services": " taxi "}])
    described = Dialogs.from_df(table.assign(state=[turn.state]), schema=SCHEMA)
    assert score_dialogs(described, [[{}]])["frame_joint_goal"] == 0
    plain = Dialogs.from_df(table.assign(state=[{"to": "Rome"}]))
    assert plain[0].turns[0].services == ("taxi",)
    assert "frame_joint_goal" not in score_dialogs(plain, [[{}]])


def test_a_tables_acts_are_written_as_its_states_are():
    row = {"dialog": "a", "user": "Yes", "system_acts": '[["offer", "stars ", 4.0]]'}
    blank = Dialogs.from_df(pd.DataFrame([row | {"system_acts": " ", "turn_services": " "}]))
    assert (blank[0].turns[0].acts, blank[0].turns[0].services) == ((), ())
    assert Dialogs.from_df(pd.DataFrame([row]))[0].turns[0].acts == (Act("offer", "stars", "4"),)


def test_a_table_gives_acts_and_services_also_from_a_file(dialogs, tmp_path):
    rows = [
        {"dialog": "a", "user": turn.hypotheses[0], "system": turn.system, "state": turn.state}
        | {"system_acts": list(map(list, turn.acts)), "turn_services": list(turn.services)}
        for turn in dialogs[0].turns
    ]
    pd.DataFrame(rows).to_csv(tmp_path / "turns.csv")
    for data in pd.DataFrame(rows), tmp_path / "turns.csv":
        read = Dialogs.from_df(data, schema=SCHEMA)
        assert read == dialogs[:1] and read.schema == dialogs.schema
        for ours, theirs in zip(read[0].turns, dialogs[0].turns, strict=True):
            assert (ours.acts, ours.services) == (theirs.acts, theirs.services)


def test_it_learns_every_kind_of_choice(learn, dialogs):
    tracked = learn.track(dialogs)
    assert tracked == [[turn.state for turn in dialog.turns] for dialog in dialogs]
    assert tracked[0][-1] == {
        "hotel-city": "New  York",
        "hotel-stars": "dontcare",
        "hotel-name": "Ritz",
        "taxi-to": "Oslo",
    }
    assert learn.dls.describe().train["changes that no choice gives"] == 0
    assert learn.report().loc["all"].to_dict() == score_dialogs(dialogs, tracked)
    assert learn.report(dialogs[1:]).frame_joint_goal["all"] == 1


def test_confidence_covers_the_slots_considered_and_is_low_without_training(learn, dialogs):
    first, *_, last = learn.track(dialogs)[0]
    assert first.confidence.keys() == {"hotel-name", "hotel-city", "hotel-stars"}
    assert last.confidence.keys() == {*first.confidence, "taxi-to", "taxi-shared"}
    assert all(0.5 < sure <= 1 for sure in last.confidence.values())
    untrained = make_tracker(dialogs).track(dialogs)[0][0]
    assert 0 < untrained.confidence["hotel-city"] < 0.5


def test_a_conversation_gives_the_states_of_track(learn, dialogs):
    by_turn, by_parts, turns = learn.conversation(), learn.conversation(SCHEMA), dialogs[0].turns
    assert_same([list(map(by_turn.step, turns))], learn.track(dialogs[:1]))
    states = [
        by_parts.step(x.hypotheses[0], x.system, acts=list(map(tuple, x.acts)), services=x.services)
        for x in turns
    ]
    assert_same([states], learn.track(dialogs[:1]))
    states[-1].clear()  # The caller's copy is not the tracker's memory.
    assert by_parts.step(turns[-1])["hotel-name"] == "Ritz"


def test_a_frame_is_no_larger_after_many_turns(dialogs):
    history, sizes = History(), []
    for turn in dialogs[0].turns * 20:
        sizes.append(len(frames_of(turn, history, dialogs.schema)[0].entries))
        history.add(turn, turn.state)
    assert sizes[-6:] == sizes[6:12]


def blanked(turns):
    "Utterances without the user's acts, spans and states, or the service calls."
    turns = copy.deepcopy(turns)
    for turn in turns:
        kept = {"service", "actions"} if turn["speaker"] == "SYSTEM" else {"service"}
        turn["frames"] = [{key: x[key] for key in kept} for x in turn["frames"]]
    return turns


def test_it_reads_no_label(learn, dialogs, tmp_path):
    blank = read_dialogs(write_corpus(tmp_path, blanked(TURNS)))
    assert {turn.state for turn in blank[0].turns} == {None}
    assert_same(learn.track(blank), learn.track(dialogs))


@pytest.mark.parametrize("corpus", ["sgd", "multiwoz22"])
def test_it_reads_no_label_of_a_real_corpus(corpus, data, tmp_path):
    source = data / corpus / "dev"
    records = json.loads(min(source.glob("dialogues*")).read_text())[:3]
    for name in "whole", "blank":
        (tmp_path / name).mkdir()
        (tmp_path / name / "dialogues.json").write_text(json.dumps(records))
        shutil.copy(next((data / corpus).rglob("schema.json")), tmp_path / name)
        records = [record | {"turns": blanked(record["turns"])} for record in records]
    whole, blank = read_dialogs(tmp_path / "whole"), read_dialogs(tmp_path / "blank")
    services = [turn.services for dialog in whole for turn in dialog.turns]
    assert all(services) if corpus == "sgd" else not any(services)
    learn = make_tracker(whole)
    assert_same(learn.track(blank), learn.track(whole))


def test_it_tracks_a_service_from_its_schema_alone(learn):
    slots = {f"topping {n}": {"possible_values": ["ham", "figs"]} for n in range(20)}
    pizza = {"description": "Order a pizza", "slots": slots | {"street": "Where to deliver"}}
    state = learn.conversation(pizza).step("To Elm Street")
    assert state.confidence.keys() == pizza["slots"].keys()
    assert {state[slot] for slot in state.keys() & slots} <= {"ham", "figs", "dontcare"}
    assert state.get("street", "dontcare") in "To Elm Street dontcare"


def test_an_export_and_a_folder_track_as_the_learner_does(learn, dialogs, tmp_path):
    learn.export(tmp_path / "tracker.pkl")
    learn.save_pretrained(tmp_path / "tracker")
    assert b"Elm Street" not in (tmp_path / "tracker.pkl").read_bytes()
    for loaded in load_learner(tmp_path / "tracker.pkl"), load_pretrained(tmp_path / "tracker"):
        assert_same(loaded.track(list(dialogs)), learn.track(dialogs))


def test_batches_and_results_show_the_changes(learn):
    dl = learn.dls.valid.new(bs=9)
    shown = dict(dl.decode_batch(dl.one_batch()))
    assert shown["[CLS] [SEP] a room in new york [SEP]"] == "city=new york"
    assert shown["[CLS] done [SEP] a taxi to there, alone [SEP]"] == "to=elm street, shared=false"
    loader, batch, choices = learn.first_results(dl, 9)
    _, targets, predicted = zip(*loader.table(batch, choices, 9).rows, strict=True)
    assert predicted == targets


SUMMARY_SCRIPT = """
import transformers as tf

import nlpdl
from nlpdl.dialog.synthetic import synthetic_dialogs

tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "food"]
tok = tf.BertTokenizer(vocab={token: id for id, token in enumerate(tokens)})
dls = nlpdl.TransformerDataLoaders.for_dialogs(synthetic_dialogs(5), tok, generative=False)
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
config = tf.BertConfig(vocab_size=len(tok), num_hidden_layers=1, num_labels=dls.c, **sizes)
config.initializer_range = 0.3
print(nlpdl.transformer_learner(dls, tf.BertForTokenClassification(config)).summary())
"""


def test_summary_needs_no_import_from_fastai():
    assert "Total params" in run_python(SUMMARY_SCRIPT)


def test_the_loss_doesnt_depend_on_the_batches(dialogs):
    learn = make_tracker(dialogs)
    in_pairs = learn.validate(dl=learn.dls.valid.new(bs=2))
    assert list(in_pairs) == pytest.approx(list(learn.validate()), rel=1e-4)
    *_, losses = learn.get_preds(dl=learn.dls.valid.new(bs=2), with_loss=True)
    assert losses.numpy() == pytest.approx(learn.get_preds(with_loss=True)[-1].numpy(), rel=1e-4)


def test_it_resumes_and_trains_on_two_ranks(dialogs, tmp_path):
    check_resume(lambda: make_tracker(dialogs, bs=2), tmp_path / "checkpoints")
    check_ranks(lambda: make_tracker(dialogs, bs=2), tmp_path)


@pytest.mark.parametrize(("family", "lora"), [("roberta", None), ("bert", 2)])
def test_other_encoders_and_adapters_train(dialogs, family, lora):
    learn = make_tracker(dialogs, family, lora)
    before = learn.validate()[0]
    learn.fit(5, 5e-3)
    assert learn.validate()[0] < 0.9 * before and len(learn.track(dialogs)[0]) == 6


def test_without_a_schema_the_labels_values_are_listed():
    turns = [Turn(["nothing fancy"], [1.0], state={"price": "cheap"}), Turn([], [], state={})]
    learn = make_tracker([Dialog("a", turns)])
    assert learn.task.schema[""].slots == {"price": Slot("price", ["cheap"], is_open=True)}
    learn.fit(30, 5e-3)
    other_labels = Dialog("b", [Turn(x.hypotheses, x.scores, state={"a": "b"}) for x in turns])
    assert learn.track(Dialogs([other_labels])) == [[{"price": "cheap"}, {}]]


def test_all_hypotheses_count_for_a_listed_value():
    foods = [f"dish{letter * 5}" for letter in "abcdefghijklmnopqrstuvw"] + ["thai", "steakhouse"]
    schema = Dialogs([], {"food": foods}).schema
    turn = Turn(["hi food", "thai food", "a steak house"], [0.3, 0.2, 0.4])
    (frame,) = frames_of(turn, History(), schema)
    listed = [frame.entries[number] for number in frame.questions[0].entries[1:-1]]
    assert frame.user == "a steak house"
    assert [(entry.text, entry.role) for entry in listed] == [
        ("thai", "said 2"),
        ("steakhouse", ""),
    ]


def roles_of(values, turn):
    (frame,) = frames_of(turn, History(), Dialogs([], {"slot": values}).schema)
    listed = [frame.entries[number] for number in frame.questions[0].entries[1:-1]]
    return {entry.text: entry.role for entry in listed}


def test_negative_scores_are_logarithms():
    roles = roles_of(["thai", "greek"], Turn(["thai", "greek"], [-0.1, -2.2]))
    assert roles == {"thai": "said 8", "greek": "said 1"}
    assert roles_of(["thai"], Turn(["thai"], [0.0])) == {"thai": "said 9"}


@pytest.mark.parametrize(
    ("value", "text"),
    [("北京", "我想去北京玩"), ("서울", "서울에서 출발"), ("กรุงเทพ", "ไปกรุงเทพครับ")],
)
def test_a_listed_value_is_found_in_text_without_spaces(value, text):
    values = [value, *(f"city {number}" for number in range(30))]
    assert roles_of(values, Turn([text], [1.0])) == {value: "said 9"}


def test_silence_names_no_value():
    assert roles_of(["$", "$$"], Turn([""], [1.0])) == {"$": "", "$$": ""}


@pytest.mark.parametrize(
    ("value", "text", "start"), [("Рим", "В Рим, примерно в пять", 2), ("北京", "我想去北京玩", 3)]
)
def test_a_slot_without_values_takes_a_span_in_any_script(value, text, start):
    turn = Turn([text], [1.0], state={"to": value})
    (frame,) = frames_of(turn, History(), read_schema({"to": []}).schema)
    assert answer_to(frame.questions[0], frame, turn).span == (True, start, start + len(value))


@pytest.mark.parametrize("name", ["", "trip"])
def test_the_only_service_carries_values_between_its_own_slots(name):
    there, back = (f"{name}-{slot}".lstrip("-") for slot in ("there", "back"))
    turns = [
        Turn(["For two"], [1.0], state={there: "two"}),
        Turn(["The same back"], [1.0], state={there: "two", back: "two"}),
    ]
    schema = {"service_name": name, "slots": {"there": "Seats there", "back": "Seats back"}}
    dls = for_dialogs(Dialogs([Dialog("a", turns)], schema=schema), make_bert(), valid=0)
    assert dls.describe().train["changes that no choice gives"] == 0


def test_without_a_schema_a_slot_that_training_lacks_counts_as_wrong():
    train, valid = ([Dialog(x, [Turn(["Oslo"], [1.0], state={x: "Oslo"})])] for x in ("to", "via"))
    with pytest.warns(UserWarning, match=r"training had no slots \['via'\]"):
        learn = make_tracker(train, valid=valid)
    assert learn.track(valid)[0][0].confidence.keys() == {"to"}
    assert learn.report().joint_goal["all"] == 0


def test_labels_that_no_frame_asks_about_are_an_error(dialogs):
    forgetful = copy.deepcopy(dialogs[:1])
    del forgetful[0].turns[-1].state["hotel-city"]
    with pytest.raises(ValueError, match="turn 5 of dialog 'a' changes 'hotel-city'"):
        make_tracker(forgetful)
    with pytest.raises(ValueError, match="no slots to track"):
        make_tracker([Dialog("a", [Turn(["hello"], [1.0], state={})])])


def test_describe_counts_what_training_leaves_out(dialogs, monkeypatch):
    monkeypatch.setattr(state_choices, "_ENOUGH_UNCHANGED", 0)
    idle = Dialog("idle", [Turn(["hello"], [1.0], state={}, services=["taxi"])] * 10)
    odd = Dialog("odd", [Turn(["hello"], [1.0], state={"taxi-to": "Rome"}, services=["taxi"])])
    more = Dialogs([*dialogs, idle, odd], schema=SCHEMA)
    facts = for_dialogs(more, make_bert(), valid=more).describe()
    assert facts.loc["rows"].tolist() == [8 + 8 // 3, 20]
    assert facts.loc["rows left out: no change, and not in the sample"].tolist() == [10, 0]
    assert facts.loc["changes that no choice gives"].tolist() == [1, 1]


def test_the_entries_count_towards_max_len(dialogs):
    with pytest.raises(ValueError, match="more than max_len=18.*too_long="):
        make_tracker(dialogs, max_len=18)
    dls = make_tracker(dialogs, max_len=18, too_long="truncate").dls
    assert dls.one_batch()[0]["attention_mask"].shape[1] == 18
    assert dls.describe().train["tokens cut"] > 0
    longest = int(dls.describe().train["tokens in the longest row"])
    inputs, _ = make_tracker(dialogs, max_len=longest).dls.one_batch()
    assert inputs["attention_mask"].shape[1] == longest


def test_what_it_cannot_do_is_a_clear_error(learn, dialogs):
    with pytest.raises(ValueError, match="which services a turn concerns"):
        learn.conversation().step("A room")
    with pytest.raises(ValueError, match="the service 'bus', which is not in the schema"):
        learn.conversation().step("A ticket", services="bus")
    with pytest.raises(ValueError, match="an act should be like"):
        learn.conversation().step("Yes", acts=["offer"], services="taxi")
    with pytest.raises(ValueError, match="the slot 'to', which the schema calls 'taxi-to'"):
        learn.conversation().step("Yes", acts=[("offer", "to", "Oslo")], services="taxi")
    with pytest.raises(TypeError, match="Dialogs.from_df"):
        make_tracker(pd.DataFrame({"dialog": ["a"], "user": ["hello"]}))
    with pytest.raises(TypeError, match="no schema=; use Dialogs"):
        make_tracker(dialogs, schema=SCHEMA)
    with pytest.raises(TypeError, match="use track or conversation"):
        learn.predict("A room")
    with pytest.raises(ValueError, match="dialog 'a' has a label for the slot 'taxi-shared'"):
        make_tracker(Dialogs(dialogs, schema=SCHEMA[0]))
    with pytest.raises(TypeError, match="needs an encoder"):
        make_tracker(dialogs, "gpt2")
    with pytest.raises(TypeError, match="generative=True"):
        quiet_learner(learn.dls, make_model("t5", "Seq2SeqLM"))


def test_the_model_of_the_tokenizer_decides_the_kind_of_tracker(dialogs, tmp_path):
    for family, kind in ("bart", "StateChanges"), ("roberta", "StateChoices"):
        make_tokenizer(family).save_pretrained(tmp_path / family)
        make_model(family, "").config.save_pretrained(tmp_path / family)
        for tok in tmp_path / family, tf.AutoTokenizer.from_pretrained(tmp_path / family):
            assert type(for_dialogs(dialogs, tok).train.task).__name__ == kind
