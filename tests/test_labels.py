"""The one reader of labels: the same cells give the same targets, or an error with the cause."""

import json
import pickle
from dataclasses import asdict

import datasets
import pandas as pd
import pytest

from nlpdl.io.frames import as_frame
from nlpdl.io.labels import LabelScheme, has_label, read_labels

TEXTS = ["NA", "007", 'A "fine",\nwarm; film', "Dull"]
WEATHER = ["heat", "flood", "drought"]


def read(data, columns=("label",), **options):
    "The labelled texts, the kind of labels, the classes and the targets."
    table = as_frame(data, "text", label_cols=columns)
    table = table[has_label(table, columns, **options)]
    scheme = read_labels([table], columns, **options)
    targets = scheme.encode(table, columns)
    assert targets.dtype == ("int64" if scheme.kind == "class" else "float32")
    for stored in (
        LabelScheme(**json.loads(json.dumps(asdict(scheme)))),
        pickle.loads(pickle.dumps(scheme)),
    ):
        assert stored == scheme and (stored.encode(table, columns) == targets).all()
    return table["text"].tolist(), scheme.kind, scheme.classes, targets.tolist()


def table_of(cells):
    columns = cells if isinstance(cells, dict) else {"label": cells}
    return pd.DataFrame(columns).assign(text=lambda table: (TEXTS * 9)[: len(table)]), list(columns)


def every_form(table, folder):
    table.to_csv(folder / "a.csv", index=False)
    table.to_csv(folder / "b.csv", index=False, sep=";")
    table.to_csv(folder / "a.tsv", index=False, sep="\t")
    table.to_json(folder / "a.jsonl", orient="records", lines=True)
    table.to_parquet(folder / "a.parquet")
    pd.read_parquet(folder / "a.parquet").to_csv(folder / "arrays.csv", index=False)
    return [table, *folder.iterdir()]


CASES = {
    "names": (
        ["pos", " neg", "NA", "None"],
        {},
        "class",
        ["NA", "None", "neg", "pos"],
        [3, 2, 0, 1],
    ),
    "accents": (["é", "e\u0301", "a"], {}, "class", ["a", "é"], [1, 1, 0]),
    "signs": (["+", "-"], {}, "class", ["+", "-"], [0, 1]),
    "ids": ([0, 2], {}, "class", [0, 1, 2], [0, 2]),
    "ids as strings": (["0", "2"], {}, "class", [0, 1, 2], [0, 2]),
    "ids with a gap": ([1, 0, None], {}, "class", [0, 1], [1, 0]),
    "no ids": ([110, 2_000_000_000, 9], {}, "class", [9, 110, 2_000_000_000], [1, 2, 0]),
    "negative": ([1, -1], {}, "class", [-1, 1], [1, 0]),
    "leading zeros": (["007", "07"], {}, "class", ["007", "07"], [0, 1]),
    "truth values": ([True, False, None], {}, "class", [False, True], [1, 0]),
    "named ids": ([2, 0, -1], {"classes": WEATHER}, "class", WEATHER, [2, 0]),
    "a dash": (["heat", "flood", "-"], {"classes": WEATHER}, "class", WEATHER, [0, 1]),
    "digit names": ([1, 2], {"classes": ["1", "2", "3"]}, "class", ["1", "2", "3"], [0, 1]),
    "codes": (["1.10", "1.1"], {"classes": ["1.1", "1.10"]}, "class", ["1.1", "1.10"], [1, 0]),
    "floats": ([4.0, 1.0], {}, "number", None, [4, 1]),
    "decimal commas": (["7,5", "3", "NA"], {}, "number", None, [7.5, 3]),
    "lists": ([["b", "it's"], [], ["b"]], {}, "multi", ["b", "it's"], [[1, 1], [0, 0], [1, 0]]),
    "lists of ids": ([[0, 2], [1]], {}, "multi", [0, 1, 2], [[1, 0, 1], [0, 1, 0]]),
    "lists of flags": ([[1, 0], [0, 1]], {}, "multi", [0, 1], [[1, 0], [0, 1]]),
    "lists of floats": ([[0.5, 1.0], [2.0, -1.0]], {}, "number", None, [[0.5, 1], [2, -1]]),
    "ids in one cell": (
        ["0, 2", "1", ""],
        {"classes": WEATHER, "delimiter": ","},
        "multi",
        WEATHER,
        [[1, 0, 1], [0, 1, 0], [0, 0, 0]],
    ),
    "flags by name": (
        [{"a": 1.0, "b": 0.0}, {"b": 1.0, "a": 0.0}, {"a": 1.0, "b": None}],
        {"classes": ["b", "a"]},
        "multi",
        ["b", "a"],
        [[0, 1], [1, 0]],
    ),
    "columns of flags": (
        {"a": [1, 0, None], "b": ["no", "YES", "no"]},
        {},
        "multi",
        ["a", "b"],
        [[1, 0], [0, 1]],
    ),
    "columns of numbers": ({"a": [1, 3], "b": [0.5, 0]}, {}, "number", None, [[1, 0.5], [3, 0]]),
}


@pytest.mark.parametrize("case", CASES)
def test_one_table_is_read_alike_in_every_form(tmp_path, case):
    cells, options, kind, classes, targets = CASES[case]
    table, columns = table_of(cells)
    for data in every_form(table, tmp_path):
        expected = TEXTS[: len(targets)], kind, classes, targets
        assert read(data, columns, **options) == expected, data


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["pos", "neg", "pos", "POS"], "row 3, the label 'POS' may be 'pos'.*classes="),
        (["pos", "neg", "pos", "pos."], "'pos.' may be 'pos'"),
        (["pos", "neg", "-"], "row 2, the label '-' may stand for no label"),
        (["pos", "neg", "Total"], "'Total' may stand for no label"),
        ([0, 1, -1], "'-1' may stand for no label.*classes="),
        (["a", "b", "a;b"], "label_delim="),
        (["0,2", "1"], "label_delim="),
        (["1,200", "3,400"], "decimal comma"),
        (["85%", "90%"], "with a unit"),
        (["1", "2", "1", "2", "two"], "'two' is no number"),
        (["1.2", "1.10"], "'1.10' may be a code.*classes="),
        ([[1, 1, 0], [0, 1]], "flags must be equally long"),
        ([[0.5, 1.0], [2.0]], "row 1, the label has 1 numbers, not 2"),
        ([1.5, 1e39], "row 1, .* finite number"),
        ([f"A text of kind {n}" for n in range(10)], "label_col= may name a wrong column"),
        (["pos", "pos"], "two or more distinct classes"),
    ],
)
def test_labels_in_doubt_are_refused_in_every_form(tmp_path, cells, message):
    for data in every_form(table_of(cells)[0], tmp_path):
        with pytest.raises(ValueError, match=message):
            read(data)


def test_a_flag_that_a_row_lacks_is_neither_on_nor_off():
    with pytest.raises(ValueError, match="row 1, 'b' has a value in some rows but not in all"):
        read(table_of([{"a": 1, "b": 0}, {"a": 0}])[0])


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 3, 1, 2]])
def test_a_row_of_totals_is_refused(order):
    table = pd.DataFrame({"text": ["a", "b", "c", "Total"], "label": [1, 0, 1, 2]})
    with pytest.raises(ValueError, match=f"row {order.index(3)}, 'Total' marks a total"):
        read(table.iloc[order])


def test_declared_classes_keep_their_order_and_minus_one_is_no_label():
    names = datasets.ClassLabel(names=["2", "1", "unused"])
    features = {"text": datasets.Value("string"), "label": names, "many": datasets.List(names)}
    rows = {"text": TEXTS[:3], "label": [1, 0, -1], "many": [[1], [0, 1], []]}
    table = datasets.Dataset.from_dict(rows, datasets.Features(features))
    assert read(table) == (TEXTS[:2], "class", names.names, [1, 0])
    assert read(table, ["many"])[2:] == (names.names, [[0, 1, 0], [1, 1, 0], [0, 0, 0]])


def test_a_later_table_is_encoded_alike_and_its_errors_name_the_users_row():
    scheme = read_labels([table_of(["b", "a"])[0], table_of(["c"])[0]], ["label"])
    later = table_of(["c", "a", "d"])[0]
    assert scheme.encode(later[:2], ["label"]).tolist() == [2, 0]
    later.attrs = {"rows": [4, 7, 9], "name": "the test set"}
    with pytest.raises(ValueError, match="in row 9 of the test set, 'd' is neither"):
        scheme.encode(later, ["label"])
