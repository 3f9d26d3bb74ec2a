"""`read_table` and its helpers, which stand behind `TextDataLoaders.from_csv`."""

import csv

import pandas as pd
import pytest

from nlpdl.io.columns import find_column
from nlpdl.io.frames import as_frame, drop_missing, parse_flags, read_table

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
    ours, theirs = read_table(path, "text"), pd.read_csv(path)
    assert list(ours.pop("text")) == ["007", "NA", "a\0b"]
    pd.testing.assert_frame_equal(ours, theirs.drop(columns="text"))


def test_labels_lose_their_spaces_and_na_is_a_label_among_words(save):
    frame = read_table(save("text,region\na, EU \nb,NA\nc,None\n"))
    assert list(frame["region"]) == ["EU", "NA", "None"]


def test_accents_are_composed_in_labels_and_left_alone_in_texts(save):
    frame = read_table(save("text,label\ne\u0301,e\u0301\nb,é\n"), columns=[1])
    assert frame.to_numpy().tolist() == [["e\u0301", "é"], ["b", "é"]]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["pos", "neg", "POS"], "'pos' and 'POS' are different labels"),
        (["pos", "neg", "pos."], "'pos' and 'pos.' are different labels"),
        (["1", "2", "\uff11"], "'1' and '\uff11' are different labels"),
        (["1", "2", "1", "2", "#DIV/0!"], "'#DIV/0!' is no number"),
        (["1", "2", "1", "2", "1,200"], "'1,200' is no number"),
        (["1", "2", "1", "2", "\uff15"], "'\uff15' is no number"),
    ],
)
def test_a_mistyped_label_is_kept_with_a_warning(save, labels, message):
    path = save("text,label\n" + "".join(f'a,"{label}"\n' for label in labels))
    with pytest.warns(UserWarning, match=f"column 'label' .*{message}"):
        assert list(read_table(path, columns=[1])["label"]) == labels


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
    frame = read_table(save(content), 0, columns=[1], **options)
    assert frame.to_numpy().tolist() == [["Warm", 5], ["Dull", 1]]


def test_a_first_row_of_data_is_not_lost_to_the_header(save):
    with pytest.raises(ValueError, match="header=None"):
        read_table(save("Warm,pos\nDull,neg\nFine,pos\n"), 0, columns=[1])


def test_a_table_without_rows_or_a_needed_column_is_refused(save):
    with pytest.raises(ValueError, match="a header but no rows"):
        read_table(save("text,label\n"))
    with pytest.raises(ValueError, match="no column 'stars'; the columns are 'text', 'label'"):
        read_table(save("text,label\na,b\n"), "text", columns=["stars"])


def test_an_exact_name_wins_and_a_tie_is_refused():
    assert find_column(["Text", "text"], "text") == "text"
    assert find_column(["a", " Is Valid "], "is_valid") == " Is Valid "
    with pytest.raises(ValueError, match="more than one"):
        find_column(["Text", "TEXT"], "text")


def test_flags_in_every_spelling(save):
    spellings = ["True", "TRUE", " true", "1", "yes", "False", "FALSE", "false", "0", "no"]
    path = save("text,is_valid\n" + "".join(f"a,{flag}\n" for flag in spellings))
    frame = read_table(path, columns=["is_valid"])
    assert parse_flags(frame["is_valid"]).tolist() == [True] * 5 + [False] * 5
    assert parse_flags(pd.Series([1.0, 0.0])).tolist() == [True, False]
    with pytest.raises(ValueError, match="row 1, 'is_valid' is 'valid'"):
        parse_flags(pd.Series(["true", "valid"], name="is_valid"))
    with pytest.raises(ValueError, match="row 1, 'is_valid' is missing"):
        parse_flags(pd.Series([True, None], name="is_valid"))


def test_skipping_gives_the_frame_of_a_file_without_those_rows(save):
    clean = read_table(save("text,label,ok\na,1,True\nd,0,False\n"))
    gappy = read_table(save("text,label,ok\na,1,True\n,0,True\nc\nd,0,False\n"), columns=[1])
    with pytest.raises(ValueError, match=r"row 1, column 'text' \(and in 1 more\)"):
        drop_missing(gappy, [0, 1])
    with pytest.warns(UserWarning, match="skipped 2 rows"):
        pd.testing.assert_frame_equal(drop_missing(gappy, [0, "Label"], "skip"), clean)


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
