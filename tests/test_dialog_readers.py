import copy
import gzip
import json
import math
import shutil
import subprocess
import sys
import warnings
import zipfile

import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from dialog_files import (
    CONVLAB_ONTOLOGY,
    ONTOLOGY,
    convlab,
    multiwoz,
    statenet,
    user,
    woz,
    write,
    write_call,
    write_dstc,
)

from nlpdl import Dialog, Dialogs, Turn, read_dialogs

FORMATS = {"statenet": statenet([2, 2]), "woz": woz(), "sgd": multiwoz(), "convlab": convlab()}


def read(path, format, /, **options):
    return read_dialogs(path, ontology=ONTOLOGY if format == "statenet" else None, **options)


def test_a_flist_finds_its_calls_and_ontology(tmp_path):
    dialogs = read_dialogs(write_dstc(tmp_path))
    assert [dialog.id for dialog in dialogs] == ["b", "a"]
    assert dialogs.ontology == ONTOLOGY["informable"]
    labels = {"requested": ["phone"], "method": "byconstraints"}
    scores = [math.exp(-0.5), math.exp(-2)]
    assert dialogs[0].turns == [
        Turn(["thai food", "thai café"], scores, "welcomemsg", {"food": "thai"}, **labels),
        Turn([], [], "inform expl-conf hastv true", {"food": "thai", "area": "dontcare"}, **labels),
    ]


def test_normalized_scores_sum_to_one(tmp_path):
    first, second = read_dialogs(write_dstc(tmp_path), normalize=True)[0].turns
    assert first.scores == pytest.approx([0.817574, 0.182426], abs=1e-6) and second.scores == []


@pytest.mark.parametrize("folder", [".", "data", "data/march"])
def test_a_folder_gives_its_calls_sorted_without_hidden_ones(tmp_path, folder):
    listed = read_dialogs(write_dstc(tmp_path))
    write_call(tmp_path / "data/march/.ipynb_checkpoints/c")
    assert read_dialogs(tmp_path / folder) == listed[::-1]


def test_no_call_of_a_folder_is_passed_over(tmp_path):
    write_call(tmp_path / "elsewhere/b")
    write_call(tmp_path / "calls/a")
    (tmp_path / "calls/linked").symlink_to(tmp_path / "elsewhere")
    assert [dialog.id for dialog in read_dialogs(tmp_path / "calls")] == ["a", "b"]
    (tmp_path / "calls/a/log.json").unlink()
    with pytest.raises(FileNotFoundError, match="a has a label.json, but no log.json"):
        read_dialogs(tmp_path / "calls")


def test_no_json_file_of_a_folder_is_passed_over(tmp_path):
    for name in "a.json", "b.JSON", ".hidden.json", "c.json.gz":
        path = write(tmp_path / "train" / name, [{**multiwoz()[0], "dialogue_id": name[0]}])
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert [dialog.id for dialog in read_dialogs(tmp_path / "train")] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="holds no dialogs.*directly in a folder"):
        read_dialogs(tmp_path)


def test_a_dialog_whose_id_is_null_gets_its_position(tmp_path):
    path = write(tmp_path / "woz.json", [{**woz()[0], "dialogue_idx": None}] * 2)
    assert [dialog.id for dialog in read_dialogs(path)] == ["0", "1"]


def test_a_relative_flist_and_one_call(tmp_path, monkeypatch):
    flist = write_dstc(tmp_path)
    expected = read_dialogs(flist)
    monkeypatch.chdir(flist.parent)
    assert read_dialogs(flist.name) == expected
    assert read_dialogs("../../data/march/b") == expected[:1]
    assert read_dialogs("../../data/march/b/log.json") == expected[:1]


def test_a_flist_elsewhere_needs_root(tmp_path):
    flist = write_dstc(tmp_path / "corpus")
    moved = shutil.copy(flist, tmp_path / "mine.flist")
    with pytest.raises(FileNotFoundError, match="mine.flist.*march/b.*root="):
        read_dialogs(moved)
    for root in tmp_path / "corpus", tmp_path / "corpus/data":
        assert read_dialogs(moved, root=root) == read_dialogs(flist)


def test_a_flist_saved_on_windows(tmp_path):
    flist = write_dstc(tmp_path)
    expected = read_dialogs(flist)
    flist.write_bytes(b"\xef\xbb\xbfmarch\\b \r\n\r\nmarch/a/")
    assert read_dialogs(flist) == expected


def test_two_ontologies_are_told_apart_by_the_flist_or_refused(tmp_path):
    flist = write_dstc(tmp_path)
    third = {**ONTOLOGY["informable"], "hastv": [True, False]}
    write(flist.with_name("ontology_dstc3.json"), {"informable": third})
    assert "hastv" not in read_dialogs(flist).ontology
    dialogs = read_dialogs(shutil.copy(flist, flist.with_name("dstc3_test.flist")))
    assert dialogs.ontology["hastv"] == ["true", "false"]
    with pytest.raises(ValueError, match="several ontologies.*ontology="):
        read_dialogs(tmp_path / "data")


def test_calls_without_labels_load(tmp_path):
    write_call(tmp_path / "call", labels=False)
    [dialog] = read_dialogs(tmp_path)
    assert [turn.state for turn in dialog.turns] == [None, None]
    assert dialog.turns[0].hypotheses == ["thai food", "thai café"]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("log", lambda call: call["turns"][1].pop("input"), "turn 1: 'input' is missing"),
        ("label", lambda call: call["turns"][1].clear(), "turn 1: 'goal-labels' is missing"),
        ("label", lambda call: call["turns"].pop(), "1 turns have labels, but log.json has 2"),
        ("label", lambda call: call.update({"session-id": "z"}), "these are the labels of another"),
    ],
)
def test_a_broken_call_is_named(tmp_path, name, damage, message):
    flist, file = write_dstc(tmp_path), tmp_path / f"data/march/a/{name}.json"
    damage(content := json.loads(file.read_text(encoding="utf-8")))
    write(file, content)
    with pytest.raises(ValueError, match=f"{name}.json: dialog a: {message}"):
        read_dialogs(flist)


def test_statenet_labels_are_read_through_the_ontology(tmp_path):
    path = write(tmp_path / "turns.json", statenet([1] * 4))
    turns = [dialog.turns[0] for dialog in read(path, "statenet")]
    assert [turn.state.get("food") for turn in turns] == ["greek", "thai", "dontcare", None]
    state = {"food": "greek", "area": "dontcare"}
    heard = ["thai food", "food café"], [0.5, 0.25]
    assert turns[0] == Turn(*heard, "request slot food", state, ["phone"], "byconstraints")
    assert read_dialogs(path, ontology=ONTOLOGY["informable"]) == read(path, "statenet")
    with pytest.raises(ValueError, match="turns.json.*ontology="):
        read_dialogs(path)
    with pytest.raises(ValueError, match="dialog call-4: turn 0: the label of food is 4"):
        read(write(path, statenet([1] * 5)), "statenet")
    content = statenet([1])
    content[0]["turns"][0]["labelIdx"][0] = "0"
    with pytest.raises(ValueError, match="the label of food is '0', but .* whole numbers"):
        read(write(path, content), "statenet")


def test_woz(tmp_path):
    [dialog] = dialogs = read_dialogs(write(tmp_path / "woz.json", woz()))
    assert dialog.id == "7" and dialogs.ontology == {"area": [], "price range": ["cheap"]}
    state = {"price range": "cheap", "area": "dontcare"}
    assert dialog.turns[1] == Turn(
        ["Any. What's its number?"], [1], "Which area?", state, ["phone"]
    )


def test_state_accumulates_over_services_and_a_dash_splits_no_slot(tmp_path):
    [dialog] = read_dialogs(write(tmp_path / "dialogues_001.json", multiwoz()))
    assert [turn.system for turn in dialog.turns] == ["", "Anything else?"]
    assert [turn.state for turn in dialog.turns] == [
        {"hotel-area": "north"},
        {"hotel-area": "north", "taxi-leave-at": "12:00"},
    ]


def test_services_keep_their_slots_apart_and_a_frame_can_drop_one(tmp_path):
    turns = [
        user("a", Bus_1={"time": ["9"], "to": ["Ely"]}),
        user("b", Taxi_1={"time": ["8"]}),
        user("c", Bus_1={"time": ["9"]}),
    ]
    [dialog] = read_dialogs(write(tmp_path / "d.json", [{"dialogue_id": "x", "turns": turns}]))
    assert dialog.turns[1].state == {"Bus_1-time": "9", "Bus_1-to": "Ely", "Taxi_1-time": "8"}
    assert dialog.turns[2].state == {"Bus_1-time": "9", "Taxi_1-time": "8"}


def test_every_spelling_is_kept_and_a_label_changes_only_with_the_wish(tmp_path):
    times = [["noon"], ["12 pm", "noon"], ["1 pm", "one"]]
    turns = [user("a", Taxi_1={"time": spellings}) for spellings in times]
    [dialog] = read_dialogs(write(tmp_path / "d.json", [{"dialogue_id": "x", "turns": turns}]))
    assert [turn.state["Taxi_1-time"] for turn in dialog.turns] == ["noon", "noon", "1 pm"]
    assert dialog.turns[1].accepted("Taxi_1-time") == ["noon", "12 pm"]
    assert Dialogs([dialog], {"Taxi_1-time": ["one"]}).unknown_values == {
        ("Taxi_1-time", "noon"): 2
    }


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, json.dumps(content))
    return path


def test_convlab_is_read_zipped_or_not_with_its_splits_and_ontology(tmp_path):
    files = {"data/dialogues.json": convlab(), "data/ontology.json": CONVLAB_ONTOLOGY}
    for name, content in files.items():
        write(tmp_path / "plain" / name, content)
    write(tmp_path / "packed/dummy_data.json", convlab()[:1])
    dialogs = read_dialogs(zipped(tmp_path / "packed/data.zip", files))
    for path in "packed", "plain", "plain/data", "plain/data/dialogues.json":
        assert read_dialogs(tmp_path / path) == dialogs
    assert [dialog.split for dialog in dialogs] == ["train", "validation"]
    state = {"hotel-area": "west", "hotel-name": "café rouge"}
    assert dialogs[0].turns[1] == Turn(["Its number?"], [1], "Found.", state, ["hotel-phone"])
    assert dialogs[0].turns[1].accepted("hotel-area") == ["west", "north"]
    train = read_dialogs(tmp_path / "packed", split="train")
    assert train == dialogs[:1]
    assert train.ontology == {"hotel-area": ["north", "west"], "hotel-name": ["café rouge"]}
    with pytest.raises(ValueError, match="'dev', but the dialogs have .'train', 'validation'."):
        read_dialogs(tmp_path / "packed", split="dev")


@pytest.mark.parametrize(("content", "format"), [(convlab(), "sgd"), (multiwoz(), "convlab")])
def test_labels_of_another_format_are_never_passed_over(tmp_path, content, format):
    with pytest.raises(ValueError, match="so its format is"):
        read_dialogs(write(tmp_path / "d.json", content), format=format)


def test_a_slice_has_no_value_that_only_other_dialogs_had():
    dialogs = [Dialog(food, [Turn([], [], "", {"food": food})]) for food in ("thai", "greek")]
    assert Dialogs(dialogs)[:1].ontology == {"food": ["thai"]}
    assert Dialogs(dialogs, {"food": ["thai", "greek"]})[:1].ontology == {"food": ["thai", "greek"]}
    assert Dialogs(dialogs).new_empty().ontology == {"food": ["greek", "thai"]}


def test_archives_globs_and_urls_give_what_the_files_do(tmp_path):
    expected = read_dialogs(write_dstc(tmp_path / "dstc"))[::-1]
    archive = shutil.make_archive(str(tmp_path / "calls"), "zip", tmp_path, "dstc")
    assert read_dialogs(archive) == read_dialogs(tmp_path / "dstc/data/*/*") == expected
    assert read_dialogs(f"file://{tmp_path}/dstc") == expected
    plain = write(tmp_path / "woz.json", woz())
    fsspec.filesystem("memory").pipe("/dialogs/woz.json.gz", gzip.compress(plain.read_bytes()))
    for path in "memory://dialogs/woz.json.gz", zipped(tmp_path / "w.zip", {"w.json": woz()}):
        assert read_dialogs(path) == read_dialogs(plain)
    with pytest.raises(ValueError, match="has dialogs in .*dev and .*train"):
        read_dialogs(zipped(tmp_path / "all.zip", {"train/a.json": woz(), "dev/a.json": woz()}))


def test_no_message_holds_a_terminal_escape(tmp_path):
    red = "\x1b[31m"
    (tmp_path / red / "empty").mkdir(parents=True)
    (tmp_path / red / "list.flist").write_text(red)
    (tmp_path / red / "cut.json").write_text("[")
    write(tmp_path / red / "id.json", [{"dialogue_idx": red, "dialogue": [{}]}])
    for name in "empty", "list.flist", "cut.json", "id.json", "missing":
        with pytest.raises((ValueError, FileNotFoundError)) as error:
            read_dialogs(tmp_path / red / name)
        assert "\x1b" not in str(error.value) and r"\x1b" in str(error.value)
    path = write(tmp_path / "slot.json", [{"turns": [user("a", hotel={red: ["b"]})]}])
    with pytest.warns(UserWarning, match=r"hotel-\\x1b"):
        read_dialogs(path, ontology={"area": []})


ROWS = {
    "dialog": ["007", "7", "007"],
    "turn": [10, 0, 9],
    "user": ["NA", "", "For two, at the café"],
    "system": ["When?", None, ""],
    "state": [{"people": "2", "day": "dontcare"}, None, {"people": "2"}],
    "requested": [["phone"], [], []],
}


def test_a_table_has_a_row_for_each_turn(tmp_path):
    first = Turn(["For two, at the café"], [1], "", {"people": "2"})
    second = Turn(["NA"], [1], "When?", {"people": "2", "day": "dontcare"}, ["phone"])
    expected = Dialogs([Dialog("007", [first, second]), Dialog("7", [Turn([], [])])])
    frame = pd.DataFrame(ROWS)
    frame.to_csv(tmp_path / "turns.csv", index=False)
    frame.to_parquet(tmp_path / "turns.parquet")
    for data in frame, pa.table(ROWS), tmp_path / "turns.csv", tmp_path / "turns.parquet":
        assert Dialogs.from_df(data) == expected
    wide = frame.drop(columns="state").assign(people=[2, None, 2], day=["dontcare", None, ""])
    wide = wide.rename(columns={"user": "text"})
    assert Dialogs.from_df(wide, user_col="text", slot_cols=["people", "day"])[0] == expected[0]
    heard = pd.DataFrame({"dialog": [1], "user": [["thai", "hi"]], "scores": [[0.5, 0.25]]})
    assert Dialogs.from_df(heard)[0].turns == [Turn(["thai", "hi"], [0.5, 0.25])]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"dialog": ["a", None, "a"]}, {}, "row 1: the dialog's id is missing"),
        ({"turn": [0, 0, 0]}, {}, "row 2: dialog 007 has turn 0 twice"),
        ({"state": "people=2"}, {}, "row 2: the state should be an object, not 'people=2'"),
        ({"user": [["a", "b"]] * 3}, {}, "2 hypotheses, but 0 scores"),
        ({"score": [None, None, 0.4]}, {}, "row 0: the score is missing"),
        ({}, {"state_col": "belief"}, "state_col: .*belief"),
        ({}, {"text_col": "user"}, "no text_col="),
    ],
)
def test_a_broken_table_is_refused(change, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Dialogs.from_df(pd.DataFrame(ROWS | change), **options)


def test_a_spreadsheets_slots_and_values_are_those_of_the_clean_table(tmp_path):
    path = tmp_path / "turns.csv"
    rows = "Dialog,User,FOOD,People\na,Hi, cafe\u0301 ,\na ,For two,café,2.0\n"
    path.write_text(rows, encoding="utf-8")
    (dialog,) = Dialogs.from_df(path, slot_cols=["food", "people"])
    states = [{"food": "café"}, {"food": "café", "people": "2"}]
    assert [turn.state for turn in dialog.turns] == states
    path.write_text(rows + "Total,,,2\n", encoding="utf-8")
    with pytest.raises(ValueError, match="row 2: 'Total' marks a total"):
        Dialogs.from_df(path, slot_cols=["food", "people"])


def test_convlabs_woz_has_the_turns_of_the_original(data):
    ours = read_dialogs(data / "convlab/woz", split="validation")
    original = read_dialogs(data / "woz2/woz_validate_en.json")
    for dialog, other in zip(ours, original, strict=True):
        for turn, wanted in zip(dialog.turns, other.turns, strict=True):
            assert turn.state == {
                f"restaurant-{slot}": value for slot, value in wanted.state.items()
            }
            assert set(turn.requested) == {f"restaurant-{slot}" for slot in wanted.requested}
    assert len(read_dialogs(data / "convlab/multiwoz21")) == 10


def test_a_value_outside_the_ontology_is_kept_counted_and_reported(tmp_path):
    path = write(tmp_path / "woz.json", woz())
    with pytest.warns(UserWarning, match=r"woz.json.*Found 2.*price range='cheap' \(2\)"):
        dialogs = read_dialogs(path, ontology={"price range": ["dear"], "area": []})
    assert dialogs.unknown_values == {("price range", "cheap"): 2}
    assert dialogs[0].turns[0].state == {"price range": "cheap"}
    assert "outside the ontology: 2" in repr(dialogs)


@pytest.mark.parametrize("format", FORMATS)
def test_files_as_people_save_them(tmp_path, format):
    path = write(tmp_path / "dialogs.json", FORMATS[format])
    expected, text = read(path, format), path.read_text(encoding="utf-8")
    assert read_dialogs(path, ontology=expected.ontology, format=format) == expected
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read(path, format) == read(path, format, encoding="utf-8") == expected
    for encoding in "cp1252", "utf-16":
        path.write_bytes(text.encode(encoding))
        with pytest.raises(ValueError, match="dialogs.json.*encoding="):
            read(path, format)
        assert read(path, format, encoding=encoding) == expected
    (packed := tmp_path / "dialogs.json.gz").write_bytes(gzip.compress(text.encode()))
    assert read(packed, format) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"dialogue": [', "not valid JSON.*line 1"),
        ("", "not valid JSON"),
        ("[" * 200_000, "nested too deeply"),
        ("[" + "1" * 5000 + "]", "not valid JSON"),
        ("[]", "holds no dialogs"),
        ('{"MUL0001": {"log": []}}', "should be a list"),
        ('[{"text": "hello"}]', "not dialogs of a known format"),
        ('[{"dialogue": [{"asr": [["a", NaN]]}]}]', "dialog 0: turn 0: nan is not a valid score"),
    ],
    ids=range(8),
)
def test_other_files_are_refused_by_name(tmp_path, text, message):
    (path := tmp_path / "odd.json").write_text(text)
    with pytest.raises(ValueError, match=f"odd.json.*{message}"):
        read_dialogs(path)


@pytest.mark.parametrize("name", ["log.json", "label.json", "ontology*.json"])
def test_each_file_of_a_corpus_may_nest_500_levels_and_is_named_past_the_limit(tmp_path, name):
    flist = write_dstc(tmp_path)
    clean, file = read_dialogs(flist), min(tmp_path.rglob(name))
    fields = file.read_text("utf-8").removeprefix("{")

    def nest(depth):
        file.write_text('{"notes": ' + "[" * depth + "]" * depth + "," + fields, "utf-8")

    nest(500)
    assert read_dialogs(flist) == clean
    nest(10**6)
    with pytest.raises(ValueError, match=f"{file.name}: .* nested too deeply"):
        read_dialogs(flist)


def places(node, path=()):
    "The path of everything inside a JSON value."
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for key, child in children:
        yield (*path, key)
        if isinstance(child, dict | list):
            yield from places(child, (*path, key))


@pytest.mark.filterwarnings("ignore:.*outside the ontology")
@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_to_a_turn_is_read_or_located(tmp_path, format):
    key = "dialogue" if format == "woz" else "turns"
    n_refused = 0
    for *parents, last in places(FORMATS[format][0][key]):
        for wrong in None, -3, "text", [], [[]], {"a": 1}:
            content = copy.deepcopy(FORMATS[format])
            node = content[0][key]
            for parent in parents:
                node = node[parent]
            node[last] = wrong
            try:
                repr(read(write(tmp_path / "bad.json", content), format, format=format)[0])
            except ValueError as error:
                assert "bad.json: dialog " in str(error)
                assert f": turn {[*parents, last][0]}: " in str(error)
                n_refused += 1
    assert n_refused > 100


def test_text_stays_text_in_displays():
    script = "<script>alert(1)</script>"
    dialogs = Dialogs([Dialog(script, [Turn([script], [1.0], script, {script: script})])])
    for html in dialogs._repr_html_(), dialogs[0]._repr_html_():
        assert "<script>" not in html and "&lt;script&gt;alert(1)" in html


def test_reading_imports_no_torch():
    code = "import sys, nlpdl; nlpdl.read_dialogs, nlpdl.text2bow; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_dstc2_and_its_statenet_form_agree(data):
    config = data / "dstc2_traindev/scripts/config"
    dialogs = read_dialogs(config / "dstc2_dev.flist")
    assert (len(dialogs), dialogs.n_turns, dialogs.unknown_values) == (506, 3934, {})
    [file] = (data / "dstc2_statenet_format").glob("*.json")
    converted = read_dialogs(file, ontology=config / "ontology_dstc2.json")
    for ours, theirs in zip(dialogs[:20], converted, strict=True):
        for turn, other in zip(ours.turns, theirs.turns, strict=True):
            assert other.scores == pytest.approx(turn.scores)
            assert sorted(other.requested) == sorted(turn.requested)
            other.scores, other.requested = turn.scores, turn.requested
        assert ours == theirs


def test_the_written_corpora(data):
    with pytest.warns(UserWarning, match=r"area='center' \(3\)"):
        train = read_dialogs(data / "woz2/woz_train_en.json")
    assert (len(train), train.n_turns) == (600, 2536)
    assert list(train.ontology) == ["food", "price range", "area"]
    with warnings.catch_warnings(action="error"):
        assert read_dialogs(data / "woz2/woz_validate_en.json").n_turns == 830
        guided, multi = read_dialogs(data / "sgd/dev"), read_dialogs(data / "multiwoz22/train")
    assert (len(guided), len(multi)) == (238, 17)
    services = {slot.partition("-")[0] for slot in guided[128].turns[-1].state}
    assert services == {"Events_1", "RideSharing_1"}
    assert multi.ontology["hotel-pricerange"] == ["expensive", "cheap", "moderate"]


def test_a_glob_finds_the_ontology_near_any_match(tmp_path):
    ontology = {"price range": ["dear", "cheap"], "area": ["north"]}
    for folder in "abc":
        write(tmp_path / folder / "woz.json", woz())
    for folder in "ab":
        write(tmp_path / folder / "ontology.json", ontology)
        assert read_dialogs(tmp_path / "*/woz.json").ontology == ontology
    write(tmp_path / "c/ontology.json", ontology | {"area": ["west"]})
    with pytest.raises(ValueError, match="ontology.json and .*ontology.json differ.*ontology="):
        read_dialogs(tmp_path / "*/woz.json")
