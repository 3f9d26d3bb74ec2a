"""Which rows the factories train on, hold out and leave out."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformer_cases import make_dls, make_table, make_tokenizer, rows_of

from nlpdl import TransformerDataLoaders
from nlpdl.pretrained.splitting import hold_out

TABLE = make_table(40)


@given(
    rows=st.lists(
        st.tuples(st.integers(0, 30), st.sets(st.integers(0, 6), max_size=3)), min_size=1
    ),
    share=st.floats(0.05, 0.9),
    seed=st.integers(0, 5),
)
def test_copies_stay_together_and_every_class_is_trained_on(rows, share, seed):
    copies = np.array([copy for copy, _ in rows])
    pairs = np.array([(row, id) for row, (_, ids) in enumerate(rows) for id in ids], int)
    numbers, ids = pairs.reshape(-1, 2).T
    held_out = hold_out(copies, (numbers, ids), share, seed)
    assert not set(copies[held_out]) & set(copies[~held_out])
    assert set(ids[~held_out[numbers]]) == set(ids)


@given(sizes=st.lists(st.integers(5, 200), min_size=2, max_size=5), seed=st.integers(0, 5))
def test_classes_are_held_out_in_proportion(sizes, seed):
    ids = np.arange(len(sizes)).repeat(sizes)
    held_out = hold_out(np.arange(len(ids)), (np.arange(len(ids)), ids), 0.2, seed)
    assert held_out.sum() == int(0.2 * len(ids))
    assert (
        np.abs(np.bincount(ids[held_out], minlength=len(sizes)) - 0.2 * np.array(sizes)).max() < 2
    )


@pytest.mark.parametrize("task", ["classes", "topics", "tags", "seq2seq", "causal", "chats"])
def test_no_text_is_on_both_sides(task):
    dls = make_dls(task, data=pd.concat([TABLE, TABLE]), valid=0.25)
    train, valid = ({str(x["input_ids"]) for x, _ in rows_of(dl)} for dl in dls.loaders)
    assert 18 <= len(dls.valid_ds) <= 22 and not train & valid


def test_describe_counts_what_is_left_out_and_errors_keep_their_row_numbers():
    table = TABLE.assign(
        label=TABLE.label.mask(TABLE.index < 3), text=TABLE.text.mask(TABLE.index == 5)
    )
    with pytest.raises(ValueError, match="""in row 5, 'text' is missing.*missing="skip\""""):
        make_dls("classes", data=table)
    dls = make_dls("classes", data=table, valid=0.25, missing="skip")
    facts = dls.describe()
    assert facts.loc[["rows", "classes", "rows left out: missing value"]].values.tolist() == [
        *([27, 9], [3, 3], [4, 0])
    ]
    assert facts.valid["class good"] == (dls.valid.items.label == "good").sum()
    assert facts.train["tokens"] == sum(len(x["input_ids"]) for x, _ in rows_of(dls.train))
    with pytest.raises(ValueError, match="in row 9, 5 is not a text"):
        make_dls("classes", data=table.astype(object).replace({TABLE.text[9]: 5}), missing="skip")


@pytest.mark.parametrize("task", ["seq2seq", "causal"])
def test_targets_that_the_tokenizer_cannot_spell(task):
    table = pd.DataFrame({"text": ["a cat", "a {dog}", "a [UNK]"]})
    table["other"] = table.text
    with pytest.raises(
        ValueError, match=r"in row 1, .* unknown token .*'{dog}'.* unknown=\"skip\""
    ):
        make_dls(task, "bert", table)
    skipped = make_dls(task, "bert", table, unknown="skip").describe().train
    assert (skipped["rows"], skipped["rows left out: unknown characters"]) == (2, 1)
    assert len(make_dls(task, "bert", table, unknown="keep").train_ds) == 3


def test_one_table_gives_the_same_batches_from_every_kind_of_file(tmp_path):
    table = TABLE[["text", "label"]].assign(
        label=TABLE.label.map({"bad": "007", "good": "NA"}).fillna("x")
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    table.to_csv(tmp_path / "t.tsv", index=False, sep="\t")
    table.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    table.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "t.json").write_text(json.dumps({"data": table.to_dict("records")}))
    expected = make_dls("classes", data=table, valid=0.2)
    for path in tmp_path.iterdir():
        found = make_dls("classes", data=path, valid=0.2)
        assert list(found.vocab) == ["007", "NA", "x"]
        assert list(map(rows_of, found.loaders)) == list(map(rows_of, expected.loaders))
    table.to_csv(tmp_path / "bare.txt", index=False, header=False, sep="|", encoding="utf-16")
    options = {
        "header": None,
        "delimiter": "|",
        "encoding": "utf-16",
        "text_col": 0,
        "label_col": 1,
    }
    found = make_dls("classes", data=tmp_path / "bare.txt", valid=0.2, **options)
    assert rows_of(found.valid) == rows_of(expected.valid)


def test_a_language_model_reads_text_files_folders_and_globs(tmp_path):
    (tmp_path / "a.txt").write_text("yes, a cat\nno, a dog\n")
    (tmp_path / "b.txt").write_text("the film")

    def texts(source):
        tok = make_tokenizer("gpt2")
        return TransformerDataLoaders.for_lm(source, tok, valid=0).items.text.tolist()

    assert texts(tmp_path / "a.txt") == ["yes, a cat", "no, a dog"]
    assert texts(str(tmp_path / "*.txt")) == ["yes, a cat", "no, a dog", "the film"]
    assert [text.strip() for text in texts(tmp_path)] == ["yes, a cat\nno, a dog", "the film"]
    with pytest.raises((TypeError, ValueError), match="file"):
        texts([str(tmp_path / "a.txt")])


def test_an_argument_of_fastais_factories_is_answered_with_ours():
    with pytest.raises(TypeError, match="no valid_pct=; use valid="):
        make_dls("classes", valid_pct=0.1)
    with pytest.raises(TypeError, match="no label_col=; use tags_col="):
        make_dls("tags", label_col="tags")


def test_a_state_of_release_0_2_resumes_on_its_own_split_and_cuts(capsys):
    "That release held out the first rows of a plain permutation, and cut long texts."
    flagged = TABLE.assign(held=np.random.default_rng(0).permutation(40) < 8)
    old = make_dls("classes", data=flagged, valid="held", max_tokens=16, too_long="truncate")
    batches = iter(old.train)
    next(batches)
    state = old.train.state_dict()
    today = make_dls("classes", data=TABLE, valid=0.2, max_tokens=16)
    with pytest.raises(ValueError, match="data"):
        today.train.load_state_dict(state)

    state["settings"]["data"] = state["settings"]["data"].removesuffix(", too_long=truncate")
    today.train.load_state_dict(state)
    assert "began in nlpdl 0.2" in capsys.readouterr().out
    assert today.train.state_dict() == state
    assert str(list(today.train)) == str(list(batches))
    assert rows_of(today.valid) == rows_of(old.valid)
