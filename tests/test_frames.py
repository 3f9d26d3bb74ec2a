"""`as_frame`, which gives every factory its table."""

import csv
import json
import zipfile
from unittest.mock import patch

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import read_texts
from nlpdl.io import delimited
from nlpdl.io.columns import find_column
from nlpdl.io.frames import as_frame
from nlpdl.io.options import ReadOptions
from nlpdl.io.rows import parse_flags

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def save(tmp_path):
    def save(content):
        (tmp_path / "a.csv").write_bytes(content.encode())
        return tmp_path / "a.csv"

    return save


def test_other_columns_have_the_names_and_types_that_pandas_gives(save):
    path = save(
        ",text,n,n,score,flag,kind,tags,gap\n"
        "0,007,1,01,0.5,TRUE,pos,1 2,3\n"
        "1,NA,2,02,1e3,false,7,3,NA\n"
        "2,a\0b,3,03,2,True,neg,4,\n"
    )
    ours, theirs = as_frame(path, "text"), pd.read_csv(path)
    assert list(ours.pop("text")) == ["007", "NA", "a\0b"]
    pd.testing.assert_frame_equal(ours, theirs.drop(columns="text"))


def test_labels_lose_their_spaces_and_na_is_a_label_among_words(save):
    frame = as_frame(save("text,region\na, EU \nb,NA\nc,None\n"))
    assert list(frame["region"]) == ["EU", "NA", "None"]


def test_accents_are_composed_in_labels_and_left_alone_in_texts(save):
    frame = as_frame(save("text,label\ne\u0301,e\u0301\nb,é\n"), 0, other_cols=[1])
    assert frame.to_numpy().tolist() == [["e\u0301", "é"], ["b", "é"]]


def test_labels_stay_as_written_and_codes_stay_apart(save):
    frame = as_frame(save("text,label,code\na,007,1.1\nb,,1.10\n"), "text", label_cols="label")
    assert frame.to_numpy().tolist() == [["a", "007", "1.1"], ["b", "", "1.10"]]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("review,stars\nWarm,5\nDull,1\n", {}),
        ("\ufeffMay\r\n\r\nreview;stars\r\nWarm;5\r\n;\r\nDull;1", {}),
        ("review\tstars\nWarm\t5\nDull\t1\n", {"delimiter": "\t", "quoting": csv.QUOTE_NONE}),
        ("Warm,5\nDull,1\n", {"header": None}),
        ("0,1\nWarm,5\nDull,1\n", {}),
        ("By,me\n\n1st,2\nWarm,5\nDull,1\n", {"header": 1}),
    ],
)
def test_columns_by_position(save, content, options):
    frame = as_frame(save(content), 0, other_cols=[1], **options)
    assert frame.to_numpy().tolist() == [["Warm", 5], ["Dull", 1]]


def test_a_first_row_of_data_is_not_lost_to_the_header(save):
    with pytest.raises(ValueError, match="header=None"):
        as_frame(save("Warm,pos\nDull,neg\nFine,pos\n"), 0, other_cols=[1])


def test_a_table_without_rows_or_a_needed_column_is_refused(save):
    with pytest.raises(ValueError, match="a header but no rows"):
        as_frame(save("text,label\n"))
    with pytest.raises(ValueError, match="no column 'stars'; the columns are 'text', 'label'"):
        as_frame(save("text,label\na,b\n"), "stars")


def test_an_exact_name_wins_and_a_tie_is_refused():
    assert find_column(["Text", "text"], "text") == "text"
    assert find_column(["a", " Is Valid "], "is_valid") == " Is Valid "
    with pytest.raises(ValueError, match="more than one"):
        find_column(["Text", "TEXT"], "text")


def test_flags_in_every_spelling(save):
    spellings = ["True", "TRUE", " true", "1", "yes", "False", "FALSE", "false", "0", "no"]
    path = save("text,is_valid\n" + "".join(f"a,{flag}\n" for flag in spellings))
    frame = as_frame(path, other_cols=["is_valid"])
    assert parse_flags(frame["is_valid"]).tolist() == [True] * 5 + [False] * 5
    assert parse_flags(pd.Series([1.0, 0.0])).tolist() == [True, False]
    with pytest.raises(ValueError, match="row 1, 'is_valid' is 'valid'"):
        parse_flags(pd.Series(["true", "valid"], name="is_valid"))
    with pytest.raises(ValueError, match="row 1, 'is_valid' is missing"):
        parse_flags(pd.Series([True, None], name="is_valid"))


def test_a_text_with_a_line_break_and_no_quotes_is_refused(save):
    with pytest.raises(ValueError, match="line 2 .* has 1 cell, "):
        as_frame(save("text,label\nTwo\nlines,a b\n"), "text", label_cols="label")


def test_several_files_are_one_table(tmp_path):
    folder = tmp_path / "shards"
    folder.mkdir()
    (folder / "a.csv").write_text("text,label\nWarm,pos\n")
    (folder / "b.tsv").write_text("Label\tText\nneg\tDull\n")
    (folder / "c.jsonl").write_text('{"text": "Fine", "label": "pos"}\n')
    paths = sorted(folder.iterdir())
    with zipfile.ZipFile(tmp_path / "shards.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    for source in folder, folder / "*", paths, list(map(str, paths)), tmp_path / "shards.zip":
        frame = as_frame(source, "text", label_cols="label")
        assert frame.to_numpy().tolist() == [["Warm", "pos"], ["Dull", "neg"], ["Fine", "pos"]]


RECORDS = [{"text": "Warm", "label": "pos"}, {"text": "Dull", "label": "neg"}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "value",
    [RECORDS, {"version": "1", "names": ["a"], "data": RECORDS}, pd.DataFrame(RECORDS).to_dict()],
    ids=["array", "under a key", "pandas' default"],
)
def test_the_records_of_a_json_file_are_found(tmp_path, value, indent):
    (path := tmp_path / "a.json").write_text(json.dumps(value, indent=indent))
    assert as_frame(path, "text").to_dict("records") == RECORDS
    assert list(read_texts(path)) == ["Warm", "Dull"]


def test_json_that_is_one_record_or_several_tables(tmp_path):
    path, chat = tmp_path / "a.json", [{"role": "user", "content": "Hi"}]
    for record in {"messages": chat}, {"text": "Rome", "spans": [[0, 4, "city"]]}:
        path.write_text(json.dumps(record))
        assert as_frame(path, "text").to_dict("records") == [record]
    path.write_text(json.dumps([chat, chat]))
    assert as_frame(path).to_numpy().tolist() == [chat, chat]
    path.write_text(json.dumps({"train": RECORDS, "test": RECORDS}))
    with pytest.raises(ValueError, match=r"under each of \['train', 'test'\]"):
        as_frame(path, "text")


def test_columns_are_found_inside_objects_and_the_table_is_left_alone():
    table = pd.DataFrame({"translation": [{"en": "Yes", "de": "Ja"}, {"en": "No"}]})
    frame = as_frame(table, ["en", "de"])
    assert frame["en"].tolist() == ["Yes", "No"] and frame["de"].isna().tolist() == [False, True]
    assert list(table.columns) == ["translation"]


def test_a_workbook_is_called_one(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="workbook; save it as CSV"):
        as_frame(tmp_path / "a.xlsx")


def test_every_kind_of_table_is_the_same_frame(tmp_path):
    import datasets
    import polars

    columns = {"text": ["007", "2024-05-01"], "stars": [5, 1]}
    expected, dataset = pd.DataFrame(columns), datasets.Dataset.from_dict(columns)
    expected.to_csv(tmp_path / "a.csv.zip", index=False)
    expected.to_csv(tmp_path / "a.csv.tar.gz", index=False)
    expected.to_json(tmp_path / "a.json", orient="records")
    expected.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    expected.to_parquet(tmp_path / "a.parquet")
    tables = [columns, expected.to_dict("records"), dataset, dataset.to_iterable_dataset()]
    tables += [polars.DataFrame(columns), polars.LazyFrame(columns), dataset.data.table]
    for table in [*tables, *tmp_path.iterdir()]:
        assert as_frame(table, "text").to_dict("list") == columns
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        as_frame(datasets.DatasetDict(train=dataset))


def test_classes_keep_their_names_and_order_in_a_dataset_and_its_parquet_file(tmp_path):
    from datasets import ClassLabel, Dataset, Features, List

    kinds = {"label": ClassLabel(names=["pos", "neg"]), "tags": List(ClassLabel(names=["O", "X"]))}
    dataset = Dataset.from_dict({"label": [0, 1, -1], "tags": [[0], [1, 0], []]}, Features(kinds))
    dataset = dataset.select([2, 1, 0])
    dataset.to_parquet(tmp_path / "a.parquet")
    for frame in (as_frame(dataset), as_frame(tmp_path / "a.parquet")):
        assert frame["label"].cat.codes.tolist() == [-1, 1, 0]
        assert list(frame["label"].cat.categories) == ["pos", "neg"]
        assert frame.attrs["class_names"] == {"tags": ["O", "X"]}


USUAL_CELLS = ["a", "b c", "", "NA", " é", '"a,b"', '"x\ny"', '"x\r\ny"', '"a ""b"""', '""']
ODD_CELLS = ['a"b', '"a"b', '"a', "a\rb", "label", "\x01", "\0", "\x1c", " ", "\ufeff", "a,b", "\n"]
CELLS = st.sampled_from(USUAL_CELLS * 5 + ODD_CELLS)


@settings(max_examples=300)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS).map(",".join), max_size=4),
    end=st.sampled_from(["\n", "\r\n"]),
    options=st.sampled_from([{}, {"header": None}, {"quoting": csv.QUOTE_NONE}]),
)
def test_arrow_reads_a_file_only_as_the_csv_module_does(rows, end, options, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    path.write_bytes(end.join(["text,label", "one,two", *rows]).encode())

    def columns():
        try:
            file = delimited.DelimitedFile(str(path), ReadOptions(**options), ["text"], True)
            return [column.to_pylist() for column in delimited.whole_columns(file, 0)]
        except ValueError as error:
            return str(error)

    with patch.object(delimited, "_regular_table", lambda file: None):
        expected = columns()
    assert columns() == expected
