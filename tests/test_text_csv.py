"""`from_csv` beside fastai's, and on files as people save them."""

import csv

import fastai.text.all as stock
import pytest
from ulmfit_tools import assert_same_data, items_of, made_up_reviews

from nlpdl import TextDataLoaders

REVIEWS = made_up_reviews(20)[["label", "review", "is_valid"]]
REVIEWS.loc[:4, "review"] = ["NA", "null", "007", 'A "fine"\nfilm; née Noël, 1', "a\u2028b\x85c"]
COLUMNS = {"text_col": "review", "label_col": "label", "valid_col": "is_valid"}
OPTIONS = COLUMNS | {"bs": 2, "min_freq": 1}
CLEAN = REVIEWS.to_csv(index=False)


def from_bytes(folder, content, **options):
    (folder / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return TextDataLoaders.from_csv(folder, **OPTIONS | options)


def with_flags(true, false):
    return REVIEWS.assign(is_valid=REVIEWS.is_valid.map({True: true, False: false})).to_csv()


FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": REVIEWS.to_csv(index=False, lineterminator="\r\n"),
    "no last newline": CLEAN.rstrip(),
    "semicolons": REVIEWS.to_csv(index=False, sep=";"),
    "tabs": REVIEWS.to_csv(index=False, sep="\t"),
    "all quoted": REVIEWS.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "blank rows": CLEAN.replace("True\n", "True\n\n,,\n"),
    "title": "Reviews of May\n\n" + CLEAN,
    "header case": CLEAN.replace("label,review,is_valid", "Label, REVIEW ,Is_Valid"),
    "TRUE": with_flags("TRUE", "FALSE"),
    "true": with_flags("true", "false"),
    "1": with_flags(1, 0),
    "mixed flags": CLEAN.replace(",True\n", ",TRUE\n", 2).replace(",True\n", ",1\n", 2),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_csv_forms(tmp_path, form):
    assert_same_data(from_bytes(tmp_path, FORMS[form]), TextDataLoaders.from_df(REVIEWS, **OPTIONS))


@pytest.mark.parametrize(
    "saved, options",
    [
        ({}, {"seed": 2}),
        ({"header": False}, {"header": None, "valid_col": 4}),
        (
            {"sep": "|"},
            {"delimiter": "|", "label_col": "stars", "y_block": stock.RegressionBlock, "seed": 0},
        ),
    ],
    ids=["defaults", "no header", "delimiter"],
)
def test_from_csv_equals_fastais(tmp_path, saved, options):
    table = made_up_reviews()[["review", "funny", "tags", "stars", "is_valid"]]
    table.to_csv(tmp_path / "labels.csv", index=False, **saved)
    ours = TextDataLoaders.from_csv(tmp_path, bs=4, **options)
    assert_same_data(ours, stock.TextDataLoaders.from_csv(tmp_path, bs=4, **options))
    assert ours.path == tmp_path


def test_texts_stay_text_and_labels_are_numbers(tmp_path):
    content = 'review,label,is_valid\nNA,10,0\n007,2,0\nnull,10,0\n"a\nb",2,0\n1.50,2,1\n'
    dls = from_bytes(tmp_path, content, rules=[])
    texts = [dls.train_ds.decode(item)[0] for item in [*dls.train_ds, *dls.valid_ds]]
    assert texts == ["NA", "007", "null", "a \n b", "1.50"] and dls.vocab[1] == [2, 10]


def test_csv_in_another_encoding(tmp_path):
    df = REVIEWS.assign(review=REVIEWS.review.mask(REVIEWS.index == 4, "€5"))
    content = df.to_csv(index=False).encode("cp1252")
    with pytest.raises(ValueError, match=r"labels\.csv.*encoding="):
        from_bytes(tmp_path, content)
    expected = TextDataLoaders.from_df(df, **OPTIONS)
    assert_same_data(from_bytes(tmp_path, content, encoding="cp1252"), expected)


def test_skipping_keeps_labels_aligned_and_whole(tmp_path):
    content = "review,label,is_valid\none,1,0\n,2,0\nthree,,0\nfour,4,0\nfive,1,1\n"
    with pytest.raises(ValueError, match="row 1, column 'review'"):
        from_bytes(tmp_path, content)
    with pytest.warns(UserWarning, match="2"):
        dataset = from_bytes(tmp_path, content, missing="skip").train_ds
    assert list(map(dataset.decode, dataset)) == [("xxbos one", "1"), ("xxbos four", "4")]


@pytest.mark.parametrize("cell, delimiter", [("1 2", " "), ("1  2 ", " "), (" 1; 2;", ";")])
def test_lists_of_labels_may_be_empty_or_spaced(tmp_path, cell, delimiter):
    content = f"review,label,is_valid\none,{cell},0\ntwo,,0\nthree,2,1\n"
    dls = from_bytes(tmp_path, content, label_delim=delimiter)
    assert dls.vocab[1] == ["1", "2"]
    assert [labels for _, labels in items_of(dls.train_ds)] == [[1, 1], [0, 0]]


@pytest.mark.parametrize(
    "content, options",
    [
        ("text,label\r\n" + '"Dear Sam\r\nthanks",a\r\n"Dear Jo\r\nsorry",b\r\n' * 5, {}),
        ("text,label,note\n" + "Fresh fish,good,seen\nCold soup,bad\n" * 5, {}),
        ("text::label\n" + 'Sweet, sharp::a\n"Odd": yes::b\n' * 5, {"delimiter": "::"}),
        ("text label\n" + '"Two words"   a\nOne\tb\n' * 5, {"delimiter": r"\s+"}),
        ("text | label\n" + "Fresh fish |a\nCold soup|  b\n" * 5, {"delimiter": r"\s*\|\s*"}),
    ],
    ids=["CRLF in cells", "short rows", "long delimiter", "spaces", "pattern"],
)
@pytest.mark.filterwarnings("ignore:Falling back to the 'python' engine")
def test_what_fastai_reads_is_read_alike(tmp_path, content, options):
    (tmp_path / "labels.csv").write_bytes(content.encode())
    ours = TextDataLoaders.from_csv(tmp_path, bs=2, seed=0, **options)
    assert_same_data(ours, stock.TextDataLoaders.from_csv(tmp_path, bs=2, seed=0, **options))


def with_labels(*cells):
    rows = (f'text {n},"{cell}",{int(n >= len(cells))}\n' for n, cell in enumerate(cells * 2))
    return "review,label,is_valid\n" + "".join(rows)


@pytest.mark.parametrize(
    "cells, options, classes, targets",
    [
        (["1.1", "1.10"], {}, ["1.1", "1.10"], [0, 1]),
        (["-1", "0", "1"], {}, [-1, 0, 1], [0, 1, 2]),
        (["['hot' 'dry']", "['hot']"], {}, ["dry", "hot"], [[1, 1], [0, 1]]),
        (["{'a': 1, 'b': 0}", "{'b': 1, 'a': 0}"], {}, ["a", "b"], [[1, 0], [0, 1]]),
        (["a", "A"], {"y_block": stock.CategoryBlock}, ["A", "a"], [1, 0]),
        (["0,25", "3,5"], {"y_block": stock.RegressionBlock}, None, [0.25, 3.5]),
    ],
)
def test_labels_are_read_as_they_were_meant(tmp_path, cells, options, classes, targets):
    dls = from_bytes(tmp_path, with_labels(*cells), **options)
    assert [target for _, target in items_of(dls.train_ds)] == targets
    assert classes is None or list(dls.vocab[1]) == classes


@pytest.mark.parametrize("odd", ["POS", "-", "pos;neg"])
def test_a_label_in_doubt_makes_no_class(tmp_path, odd):
    with pytest.raises(ValueError, match=f"row 3, the label '{odd}'.*y_block="):
        from_bytes(tmp_path, with_labels("pos", "neg", "pos", odd))


def test_a_flag_that_nobody_rated_is_refused_or_stays_unrated(tmp_path):
    content = "review,a,b,is_valid\none,1,0,0\ntwo,,1,0\nthree,0,1,1\n"
    with pytest.raises(ValueError, match="row 1, column 'a'"):
        from_bytes(tmp_path, content, label_col=["a", "b"])
    block = stock.MultiCategoryBlock(encoded=True, vocab=["a", "b"])
    with pytest.warns(UserWarning, match="stay as NaN"):
        dls = from_bytes(tmp_path, content, label_col=["a", "b"], y_block=block)
    assert dls.train_ds[1][1].isnan().tolist() == [True, False]
    assert sum(int(y.isnan().sum()) for _, y in dls.train) == 1
