import json

import pytest
from dialog_files import act, user, write, write_call

from benchmarks.dstc_baselines import focus, logs_of, one_best
from nlpdl import Dialog, Dialogs, Turn, read_dialogs
from nlpdl.dialog.scores import score_dialogs
from nlpdl.dialog.states import TrackedState


def tracked(state, requested, method=None):
    state = TrackedState(state)
    state.requested, state.method = requested, method
    return state


def test_each_score_of_a_worked_case():
    turns = [
        Turn([], [], "", {"food": "thai"}, [], "byconstraints"),
        Turn([], [], "", {"food": "thai", "area": "dontcare"}, ["phone", "addr"], "byname"),
        Turn([], [], "", {"food": "greek"}, ["phone"], "byname"),
        Turn([], []),
    ]
    states = [
        tracked({"food": "Thai", "area": "none"}, [], "byconstraints"),
        tracked({"food": "thai"}, ["addr", "phone"], "finished"),
        tracked({"food": "thai", "area": "north"}, [], "finished"),
        tracked({"food": "thai"}, []),
    ]
    dialogs = Dialogs([Dialog("a", turns)], {"food": [], "area": [], "name": []})
    goals = {"joint_goal": 1 / 3, "slot_accuracy": 6 / 9, "slot_f1": 4 / 8}
    assert score_dialogs(dialogs, [states]) == pytest.approx(
        goals | {"requested": 2 / 3, "method": 1 / 3}
    )
    assert score_dialogs(dialogs, [list(map(dict, states))]) == pytest.approx(goals)


def test_states_that_dont_fit_the_dialogs_are_refused():
    dialogs = [Dialog("a", [Turn([], [], "", {})])]
    for states, message in ([], "1 dialogs, but states for 0"), ([[]], "1 turns, but 0 states"):
        with pytest.raises(ValueError, match=message):
            score_dialogs(dialogs, states)
    with pytest.raises(TypeError, match="is None, not a dict"):
        score_dialogs(dialogs, [[None]])
    with pytest.raises(ValueError, match="no turn .* has labels"):
        score_dialogs([Dialog("a", [Turn([], [])])], [[{}]])


def test_a_frame_scores_its_own_service_with_partial_credit_for_open_slots(tmp_path):
    turns = [
        user("a", Bus_1={"to": ["New York"], "seats": ["12"]}),
        user("b", Taxi_1={"time": ["noon"]}),
    ]
    turns[1]["frames"][0]["state"]["requested_slots"] = ["fare"]
    path = write(tmp_path / "d.json", [{"dialogue_id": "x", "turns": turns}])
    seats = {"name": "seats", "possible_values": ["1", "12"]}
    schema = [
        {"service_name": "Bus_1", "slots": [{"name": "to"}, seats]},
        {"service_name": "Taxi_1", "slots": [{"name": "time"}]},
    ]
    dialogs = read_dialogs(path, ontology=schema)

    def scores(seats):
        bus = {"Bus_1-to": "york, new!!x", "Bus_1-seats": seats}
        second = tracked(bus | {"Taxi_1-time": "noon"}, ["Taxi_1-fare", "Taxi_1-time"])
        return score_dialogs(dialogs, [[tracked(bus, []), second]])

    likeness = round(2 * len("new york") / len("new york" + "new x york"), 2)
    assert scores("12")["frame_joint_goal"] == pytest.approx((likeness + 1) / 2)
    assert scores("1")["frame_joint_goal"] == 0.5 and scores("12")["joint_goal"] == 0
    assert scores("1")["frame_average_goal"] == pytest.approx((likeness / 2 + 1) / 2)
    assert scores("1")["frame_requested_f1"] == pytest.approx((1 + 2 / 3) / 2)


def test_schedule_2_waits_for_a_sign_of_each_slot(tmp_path):
    write_call(tmp_path)
    log = json.loads((tmp_path / "log.json").read_text("utf-8"))
    signs = [act("request", ("slot", "phone"))], [act("inform", ("this", "dontcare"))]
    for turn, acts in zip(log["turns"], signs, strict=True):
        turn["input"]["live"]["slu-hyps"] = [{"slu-hyp": acts, "score": 1}]
    log["turns"][1]["output"]["dialog-acts"] = [
        act("inform", ("phone", "1")),
        act("request", ("slot", "area")),
    ]
    states = [tracked({}, ["phone"], "none"), tracked({"area": "dontcare"}, [], "byconstraints")]
    scores = score_dialogs(read_dialogs(write(tmp_path / "log.json", log)), [states])
    for name, share in ("slot_accuracy", 0.5), ("requested", 0.5), ("method", 0.5):
        assert (scores[name], scores[f"schedule_2_{name}"]) == (share, 1)


def test_the_challenges_trackers_get_their_known_scores(data):
    flist = data / "dstc2_traindev/scripts/config/dstc2_dev.flist"
    dialogs, logs = read_dialogs(flist), logs_of(flist)
    assert sum(bool(turn.mentioned.slots) for dialog in dialogs for turn in dialog.turns) == 3836
    assert round(score_dialogs(dialogs, map(one_best, logs))["joint_goal"], 4) == 0.5076
    scores = score_dialogs(dialogs, map(focus, logs))
    assert round(scores["joint_goal"], 4) == 0.6159
    assert round(scores["schedule_2_joint_goal"], 4) == 0.6121


def test_any_accepted_spelling_of_schema_guided_values_is_perfect(data):
    dialogs = read_dialogs(data / "sgd/dev")
    states = [[{s: t.spellings[s][-1] for s in t.state} for t in d.turns] for d in dialogs]
    assert states != [[turn.state for turn in dialog.turns] for dialog in dialogs]
    assert set(score_dialogs(dialogs, states).values()) == {1}
