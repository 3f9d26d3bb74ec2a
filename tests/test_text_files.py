"""`from_csv` and `from_folder` on files as people save them."""

import csv
import os

import fastai.text.all as stock
import pandas as pd
import pytest
from ulmfit_tools import assert_same_data, items_of, made_up_reviews

from nlpdl import TextBlock, TextDataLoaders, Tokenize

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
    "CRLF in cells too": CLEAN.replace("\n", "\r\n"),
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
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_csv_forms(tmp_path, form):
    assert_same_data(from_bytes(tmp_path, FORMS[form]), TextDataLoaders.from_df(REVIEWS, **OPTIONS))


def test_csv_defaults_and_label_types_are_fastais(tmp_path):
    df = made_up_reviews()[["review", "long"]].assign(long=lambda df: df.long * 8 + 2)
    df.to_csv(tmp_path / "labels.csv", index=False, header=False)
    ours = TextDataLoaders.from_csv(tmp_path, header=None, seed=1, bs=2)
    assert list(ours.vocab[1]) == [2, 10] and ours.path == tmp_path
    theirs = stock.TextDataLoaders.from_df(df, label_col="long", seed=1, bs=2)
    assert_same_data(ours, theirs)


def test_csv_in_another_encoding(tmp_path):
    df = REVIEWS.assign(review=REVIEWS.review.mask(REVIEWS.index == 4, "€5"))
    content = df.to_csv(index=False).encode("cp1252")
    with pytest.raises(ValueError, match=r"labels\.csv.*encoding="):
        from_bytes(tmp_path, content)
    expected = TextDataLoaders.from_df(df, **OPTIONS)
    assert_same_data(from_bytes(tmp_path, content, encoding="cp1252"), expected)


def test_skipping_keeps_labels_aligned_and_whole(tmp_path):
    content = "review,label,is_valid\none,1,0\n,2,0\nthree,,0\nfour,4,0\nfive,1,1\n"
    with pytest.raises(ValueError, match="row"):
        from_bytes(tmp_path, content)
    with pytest.warns(UserWarning, match="2"):
        dataset = from_bytes(tmp_path, content, missing="skip").train_ds
    assert list(map(dataset.decode, dataset)) == [("xxbos one", "1"), ("xxbos four", "4")]


def test_an_empty_list_of_labels(tmp_path):
    content = "review,label,is_valid\none,1 2,0\ntwo,,0\nthree,2,1\n"
    dls = from_bytes(tmp_path, content, label_delim=" ")
    assert [labels for _, labels in items_of(dls.train_ds)] == [[1, 1], [0, 0]]


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "reviews"
    for row in made_up_reviews(24)[::-1].itertuples():
        split = "unsup" if row.Index > 19 else "valid" if row.is_valid else "train"
        path = root / split / row.label / f"{row.Index:02}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(row.review)
    return root


def by_file(dls):
    "Each file's split, text and label, which don't depend on the order of files."
    return {
        path: (split, dataset.decode(item))
        for split, dataset in enumerate([dls.train_ds, dls.valid_ds])
        for path, item in zip(dataset.items, dataset, strict=True)
    }


def test_from_folder_equals_fastais(folder):
    ours = TextDataLoaders.from_folder(folder, bs=2)
    assert os.listdir(folder.parent) == ["reviews"]
    theirs = stock.TextDataLoaders.from_folder(folder, bs=2)
    assert by_file(ours) == by_file(theirs)
    assert sorted(ours.vocab[0]) == sorted(theirs.vocab[0]) and "word11" in ours.vocab[0]
    assert "word11" not in TextDataLoaders.from_folder(folder, vocab_from="train").vocab[0]

    get_items = lambda path: stock.get_text_files(path, folders=["train", "valid"])  # noqa: E731
    block = stock.DataBlock(
        (TextBlock.from_folder(folder), stock.CategoryBlock),
        get_items=get_items,
        get_y=stock.parent_label,
        splitter=stock.GrandparentSplitter(),
    )
    assert by_file(block.dataloaders(folder, bs=2)) == by_file(theirs)


def test_files_come_in_sorted_order_without_hidden_ones(folder):
    paths = sorted(folder.rglob("*.txt"))
    hidden = folder / "train" / "pos" / ".ipynb_checkpoints" / "00.txt"
    hidden.parent.mkdir()
    hidden.write_text("hidden " * 2)
    df = pd.DataFrame([(path.read_text(), path.parent.name) for path in paths])
    options = {"valid_pct": 0.25, "seed": 5, "bs": 2, "min_freq": 1}
    dls = TextDataLoaders.from_folder(folder, **options)
    assert_same_data(dls, TextDataLoaders.from_df(df, **options))
    path = dls.valid.items[0]
    assert dls.test_dl([path]).dataset[0][0].tolist() == dls.valid_ds[0][0].tolist()


def test_folder_names_and_splitter(folder):
    dls = TextDataLoaders.from_folder(folder, ["train", "unsup"], is_lm=True, bs=2)
    assert (len(dls.train_ds), len(dls.valid_ds)) == (19, 5)
    dls = TextDataLoaders.from_folder(folder, splitter=stock.IndexSplitter([0, 1]), bs=2)
    assert (len(dls.train_ds), len(dls.valid_ds)) == (18, 2)
    with pytest.raises(FileNotFoundError, match="valid_pct"):
        TextDataLoaders.from_folder(folder / "train")


def test_files_in_other_forms(folder):
    path = min((folder / "train").rglob("*.txt"))
    path.write_text("Née\nen mai.", encoding="utf-8")
    expected = by_file(TextDataLoaders.from_folder(folder, min_freq=1))
    path.write_bytes("\ufeffNée\r\nen mai.".encode())
    assert by_file(TextDataLoaders.from_folder(folder, min_freq=1)) == expected
    path.write_bytes("Née\nen mai.".encode("latin-1"))
    with pytest.raises(ValueError, match=f"{path.name}.*encoding="):
        TextDataLoaders.from_folder(folder)
    assert by_file(TextDataLoaders.from_folder(folder, min_freq=1, encoding="latin-1")) == expected


@pytest.mark.parametrize("stored", [False, True])
def test_an_edited_file_gives_new_tokens(folder, tmp_path, stored):
    options = {"min_freq": 1, "output_dir": tmp_path / "tokens" if stored else None}
    path = min((folder / "train").rglob("*.txt"))
    for word in "before", "afterwards":
        path.write_text(word)
        assert (
            by_file(TextDataLoaders.from_folder(folder, **options))[path][1][0] == f"xxbos {word}"
        )


def test_the_store_is_keyed_on_settings_and_serves_any_vocab(folder, tmp_path):
    store = tmp_path / "tokens"

    def written(**options):
        dls = TextDataLoaders.from_folder(folder, output_dir=store, **options)
        assert_same_data(dls, TextDataLoaders.from_folder(folder, **options))
        return {path: path.stat().st_mtime_ns for path in store.rglob("*.*")}

    first = written()
    assert first and written(min_freq=5) == written(vocab_from="train") == first
    assert written(text_vocab=["xxunk", "xxpad", "film"]) == first
    assert written(tok_tfm=Tokenize(rules=[])) != first
