"""`nlpdl train` and `nlpdl predict`: the library's own results, and one-line errors."""

import csv
import json
import multiprocessing
import os
import signal
import sys
import weakref
from itertools import count
from pathlib import Path
from shlex import split

import pandas as pd
import pytest
import torch
import transformers as tf
from fastai.callback.training import GradientClip
from fastai.torch_core import set_seed
from transformer_cases import make_model, make_table, make_tokenizer

from nlpdl import TransformerDataLoaders, load_pretrained, transformer_learner
from nlpdl.cli import main
from nlpdl.commands.train import TASKS
from nlpdl.io import pieces
from nlpdl.io.writing import write_pieces
from nlpdl.pretrained.learner import TransformerLearner

TABLE = make_table(15).drop(columns=["topics", "stars"])
TABLE = TABLE.assign(question=TABLE.other, context=TABLE.text, answers=TABLE.tokens.str[0])
# For each task: the family and the head of its model, and its factory's keywords.
CASES = {
    "labels": ("bert", "", {}),
    "tags": ("bert", "", {}),
    "seq2seq": ("t5", "Seq2SeqLM", {"text_col": "text", "target_col": "other"}),
    "lm": ("gpt2", "CausalLM", {}),
    "chats": ("llama", "CausalLM", {}),
    "answers": ("bert", "", {}),
    "embeddings": ("bert", "", {"pair_col": "other"}),
}


def run(command):
    try:
        return main(split(command))
    except SystemExit as stop:
        return stop.code


def save_base(folder, family="bert", head=""):
    model = make_model(family, head)
    if model.can_generate():
        model.generation_config.max_new_tokens = 4
    model.save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)


def records(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_json("data.jsonl", orient="records", lines=True)
    verbosity = tf.logging.get_verbosity()
    yield
    tf.logging.set_verbosity(verbosity)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    "A folder with a base model, and a classifier and a tagger that were trained from it."
    root = tmp_path_factory.mktemp("models")
    save_base(root / "base")
    TABLE.to_json(data := root / "data.jsonl", orient="records", lines=True)
    for task in ("labels", "tags"):
        assert run(f"train {task} {data} {root / task} --model {root / 'base'} --epochs 1") == 0
    return root


@pytest.mark.parametrize("task", TASKS)
def test_both_commands_give_the_learners_own_predictions(task, capsys):
    family, head, keywords = CASES[task]
    save_base("base", family, head)
    options = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in keywords.items())
    assert run(f"train {task} data.jsonl model --model base --epochs 2 --bs 4 {options}") == 0
    assert run("predict model data.jsonl out.jsonl") == 0
    printed = capsys.readouterr().out

    set_seed(0)
    factory = getattr(TransformerDataLoaders, f"for_{task}")
    learn = transformer_learner(factory("data.jsonl", "base", bs=4, seed=0, **keywords))
    learn.fit_default(2)
    expected, written = learn.predict_df("data.jsonl"), pd.DataFrame(records("out.jsonl"))
    pd.testing.assert_frame_equal(written, expected, check_dtype=False, atol=1e-5)
    assert learn.dls.describe().to_string() in printed
    assert learn.report().round(4).to_string() in printed
    assert "train_loss" in printed and "\r" not in printed  # A log gets the scores, and no bars.
    assert sorted(os.listdir()) == ["base", "data.jsonl", "model", "out.jsonl"]


def test_train_resumes_and_leaves_the_earlier_model_until_it_ends(models, monkeypatch, capsys):
    command = f"train labels data.jsonl {{}} --model {models / 'base'} --bs 3 --save-every 2"
    assert run(command.format("unbroken")) == 0
    assert run(command.format("model") + " --epochs 1") == 0
    earlier = contents("model")

    def interrupt(self):
        if self.train_iter == 7:
            raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(GradientClip, "before_batch", interrupt, raising=False)
        assert run(command.format("model")) == 130
    assert contents("model") == earlier
    assert run(command.format("model")) == 0
    assert "continuing in epoch 1, after 6 steps" in capsys.readouterr().out
    weights = [Path(name, "model.safetensors").read_bytes() for name in ("model", "unbroken")]
    assert weights[0] == weights[1] and not Path("model.checkpoint.pth").exists()


def run_until_killed(command, owner, method, n_calls):
    "Run a command in a process that gets SIGKILL after so many calls of a method."

    def work():
        own, calls = getattr(owner, method), count(1)

        def fatal(*args, **kwargs):
            result = own(*args, **kwargs)
            if next(calls) == n_calls:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        setattr(owner, method, fatal)
        run(command)

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(200)
    process.terminate()
    assert process.exitcode == -signal.SIGKILL


needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="torch survives a fork on Linux")


@needs_fork
@pytest.mark.parametrize("task", ["labels", "tags"])
def test_train_may_be_killed_in_a_step_in_a_checkpoint_and_in_saving(models, task, capsys):
    command = f"train {task} data.jsonl {{}} --model {models / 'base'} --bs 3 --save-every 2"
    assert run(command.format("unbroken")) == 0
    assert run(command.format("model") + " --epochs 1") == 0
    earlier = contents("model")
    for moment in (
        (GradientClip, "before_step", 7),
        (torch, "save", 2),
        (tf.PreTrainedModel, "save_pretrained", 1),
    ):
        run_until_killed(command.format("model"), *moment)
        assert earlier.items() <= contents("model").items()
        assert Path("model.checkpoint.pth").exists()
    assert run(command.format("model")) == 0
    assert "this fit has finished" in capsys.readouterr().out
    weights = [Path(name, "model.safetensors").read_bytes() for name in ("model", "unbroken")]
    assert weights[0] == weights[1]
    assert sorted(os.listdir("model")) == sorted(os.listdir("unbroken"))
    assert sorted(os.listdir()) == ["data.jsonl", "model", "unbroken"]


@needs_fork
def test_a_killed_predict_leaves_the_earlier_output(models, small_pieces):
    Path("out.jsonl").write_text("earlier")
    command = f"predict {models / 'labels'} data.jsonl out.jsonl"
    run_until_killed(command, TransformerLearner, "predict_df", 3)
    assert Path("out.jsonl").read_text() == "earlier"


def test_the_advice_about_quotes_works_for_both_commands(models, capsys):
    texts = [f'"{word}" cat' for word in ("the", "a", "on", "in")]
    Path("a.csv").write_text("text,label\n" + "".join(map("{},{}\n".format, texts, "abab")))
    for command in (f"train labels a.csv m --model {models / 'base'}", "predict m a.csv b.jsonl"):
        assert run(command) == 1
        assert "pass --quoting none" in capsys.readouterr().err
        assert run(command + " --quoting none") == 0
    assert [row["text"] for row in records("b.jsonl")] == texts


@pytest.mark.parametrize("task", TASKS)
def test_half_an_emoji_is_an_error_only_where_the_model_reads_it(task, capsys):
    family, head, keywords = CASES[task]
    save_base("base", family, head)
    options = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in keywords.items())
    rows, text = records("data.jsonl"), "cat \ud83d"
    chat = [{"role": role, "content": text} for role in ("user", "assistant")]
    broken = {"text": text, "question": text, "tokens": text.split(), "messages": chat}
    for name, change in (("unread", {"note": text}), ("read", broken | {"tags": ["O", "O"]})):
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0] | change])))
    for command in (f"train {task} {{}} m --model base --epochs 1 {options}", "predict m {} o.csv"):
        assert run(command.format("unread.jsonl")) == 0
        capsys.readouterr()
        assert run(command.format("read.jsonl")) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert "in row 15, " in line and "lone surrogate" in line


def test_other_columns_stay_as_they_were_written(models):
    Path("a.csv").write_text("id;price;Text;note\n007;1.50;the cat;NA\n-8;;=cat+dog;@home\n")
    for ending in ("csv", "jsonl", "parquet"):
        assert run(f"predict {models / 'labels'} a.csv out.{ending}") == 0
    expected = load_pretrained(models / "labels").predict_df(["the cat", "=cat+dog"])
    with open("out.csv", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "price", "Text", "note", "prediction", "score"]
    assert rows[0][:4] == ["007", "1.50", "the cat", "NA"]
    assert rows[1][:4] == ["-8", "", "'=cat+dog", "'@home"]
    assert [float(row[5]) for row in rows] == expected.score.tolist()
    for table in (pd.DataFrame(records("out.jsonl")), pd.read_parquet("out.parquet")):
        assert table.id.tolist() == ["007", "-8"] and table.Text[1] == "=cat+dog"
        assert table.prediction.tolist() == expected.prediction.tolist()


def test_both_texts_of_a_scored_pair_may_be_in_other_columns(models):
    table = TABLE[["text", "other"]].assign(stars=range(len(TABLE)))
    base = models / "base"
    dls = TransformerDataLoaders.for_embeddings(table, base, pair_col="other", label_col="stars")
    (learn := transformer_learner(dls)).save_pretrained("model")
    # The column with the name from training must not be read.
    pd.DataFrame({"a": table.text, "b": table.other, "other": "cat"}).to_csv("a.csv")
    assert run("predict model a.csv out.csv --text-col a b") == 0
    expected = learn.predict_df(table).prediction.tolist()
    assert pd.read_csv("out.csv").prediction.tolist() == pytest.approx(expected, abs=1e-5)


def test_types_survive_json_and_parquet(models):
    rows = [{"id": 2**60 + 1, "body": "cat", "more": {"n": [1]}}, {"id": None, "body": "dog"}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = f"predict {models / 'labels'} {{}} --text-col body"
    assert run(command.format("a.jsonl b.parquet")) == 0
    assert run(command.format("b.parquet c.jsonl") + " --prefix again_") == 0
    for row, written in zip(rows, records("c.jsonl"), strict=True):
        assert row.items() <= written.items()
        assert written["again_score"] == written["score"]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_later_pieces_may_bring_columns_and_types(ending):
    first = pd.DataFrame({"found": [[]], "note": [None]})
    second = pd.DataFrame({"found": [[{"word": "Paris"}]], "note": ["two\rlines"], "late": ["yes"]})
    assert write_pieces([first, second], path := f"out.{ending}") == 2
    readers = {"csv": pd.read_csv, "parquet": pd.read_parquet}
    table = readers.get(ending, lambda path: pd.DataFrame(records(path)))(path)
    assert table[["note", "late"]].fillna("").values.tolist() == [["", ""], ["two\rlines", "yes"]]
    assert "Paris" in str(table.found[1])


@pytest.fixture
def small_pieces(monkeypatch):
    read_blocks = pieces.files.read_blocks
    monkeypatch.setattr(
        pieces.files, "read_blocks", lambda path, code, *_: read_blocks(path, code, 40)
    )
    monkeypatch.setattr(pieces, "_ROWS", 2)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet", "a.txt"])
def test_predict_holds_few_pieces_at_a_time(models, name, small_pieces, monkeypatch):
    table = TABLE[["text"]]
    table.to_csv("a.csv", index=False)
    table.to_json("a.jsonl", orient="records", lines=True)
    table.to_parquet("a.parquet")
    Path("a.txt").write_text("\n".join(table.text))
    expected, seen = load_pretrained(models / "labels").predict_df(table), []
    predict_df = TransformerLearner.predict_df

    def watched(self, piece, **options):
        assert sum(earlier() is not None for earlier in seen) <= 2
        seen.append(weakref.ref(result := predict_df(self, piece, **options)))
        return result

    monkeypatch.setattr(TransformerLearner, "predict_df", watched)
    assert run(f"predict {models / 'labels'} {name} out.csv") == 0
    assert len(seen) > 4
    pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected, check_dtype=False, atol=1e-5)


def test_a_sentence_is_not_cut_between_pieces(models, small_pieces):
    words = TABLE[["tokens"]].explode("tokens")
    words.to_csv("words.csv", index_label="sentence_id")
    pairs = TABLE.apply(lambda row: "\n".join(map("{} {}".format, row.tokens, row.tags)), axis=1)
    Path("words.conll").write_text("\n\n".join(pairs))
    for name in ("words.csv", "words.conll"):
        assert run(f"predict {models / 'tags'} {name} out.jsonl") == 0
        assert [row["tokens"] for row in records("out.jsonl")] == TABLE.tokens.tolist()


BAD_FILES = {
    "gap.csv": "id,text\n" + "1,the cat sat\n" * 9 + "2,\n",
    "quote.csv": 'id,text\n1,cat\n2,"dog\n',
    "empty.csv": "id,text\n",
    "body.csv": "id,body\n1,cat\n",
    "scored.csv": "text,score\ncat,1\n",
    "broken.jsonl": '{"text": "the cat sat"}\n' * 5 + "{\n",
    "mixed.jsonl": '{"text": "cat", "id": 1}\n{"text": "dog", "id": "a"}\n',
    "out.csv": "earlier",
    "out.parquet": "earlier",
    "model/nlpdl.json": "earlier",
    "other/config.json": "{}",
    "edited/nlpdl.json": '{"version": 1, "task": "Labels", "max_len": 9, "settings": {}}',
    "both/a.txt": "cat",
    "both/b.jsonl": '{"text": "dog"}',
}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "predict LABELS gap.csv out.csv",
            "row 9, 'text' is missing; fill it in, or pass --missing",
        ),
        ("predict LABELS quote.csv out.csv", "line 3 of "),
        ("predict LABELS empty.csv out.csv", "empty.csv has no rows"),
        ("predict LABELS body.csv out.csv", "no column 'text'"),
        ("predict LABELS scored.csv out.csv", "pass --prefix model_"),
        ("predict LABELS broken.jsonl out.csv", "line 6 of "),
        ("predict LABELS mixed.jsonl out.parquet", "write .jsonl"),
        ("predict LABELS absent.csv out.csv", "absent.csv"),
        ("predict LABELS gap.csv out.xlsx", "ends in one of .csv, .jsonl, .parquet"),
        ("predict LABELS gap.csv gap.csv", "is among the data"),
        ("predict LABELS g*.csv gap.csv --missing skip", "is among the data"),
        ("predict LABELS . gap.csv", "is among the data"),
        ("predict LABELS gap.csv out.csv --header first", "header must be"),
        ("train labels data.jsonl model --model BASE --seed -1", "seed must be at least 0"),
        ("predict LABELS gap.csv out.csv --text-col id text", "reads the columns ['text']"),
        ("predict LABELS gap.csv out.csv --device abacus", "abacus"),
        ("predict model gap.csv out.csv", "is damaged"),
        ("predict edited gap.csv out.csv", "is damaged"),
        ("predict other gap.csv out.csv", "the model can't be loaded: "),
        ("predict LABELS both out.csv", "a glob such as *.txt, or with read_texts("),
        ("predict LABELS gap.csv out.csv --device meta", "can't use the device 'meta'"),
        ("train labels data.jsonl model --model BASE --device meta", "can't use the device"),
        ("predict LABELS gap.csv out.csv --encoding hex", "unknown encoding 'hex'"),
        ("train labels data.jsonl model --model BASE --encoding rot13", "unknown encoding"),
        (f"train labels data.jsonl model --model BASE --seed {2**64}", "is too large"),
        ("train labels data.jsonl model --model BASE --save-every 0", "--save-every must be"),
        ("train labels data.jsonl model --model BASE --valid 1.2.3", "no file or folder '1.2.3'"),
        (
            "train seq2seq data.jsonl model --model BASE --text-col text --target-col text "
            "--unknown keep",
            "no AutoModelForSeq2SeqLM for the architecture 'bert'; choose another model",
        ),
        ("predict ./absent gap.csv out.csv", "absent"),
        ("train labels body.csv model --model BASE", "no column 'text'"),
        ("train labels data.jsonl model --model ./absent", "absent"),
        ("train labels data.jsonl model --model BASE --epochs 0", "epochs must be"),
        ("train labels data.jsonl model --model BASE --valid 2", "a share below 1"),
        ("train labels data.jsonl model --model BASE --max-len 3 --too-long error", "--max-len 3"),
        ("train labels data.jsonl other --model BASE", "choose another folder"),
        ("train labels data.jsonl out.csv --model BASE", "is a file"),
        ("train labels data.jsonl model", "required: --model"),
        ("train seq2seq data.jsonl model --model BASE", "required: --text-col, --target-col"),
        ("train poems data.jsonl model --model BASE", "invalid choice"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(
    models, small_pieces, command, message, capsys
):
    for name, text in BAD_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = contents()
    capsys.readouterr()
    assert run(command.replace("LABELS", f"{models}/labels").replace("BASE", f"{models}/base"))
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert contents() == before


def test_a_glob_may_match_plain_text_and_tables(tmp_path):
    (tmp_path / "mixed_a.csv").write_text("id,text\n007,Warm\n")
    (tmp_path / "mixed_b.txt").write_text('Dull, slow\n"Fine", I said\n')
    table = pd.concat(pieces.read_pieces(tmp_path / "mixed_*", ["text"]))
    assert table.text.tolist() == ["Warm", "Dull, slow", '"Fine", I said']


def test_missing_times_and_infinity_are_written_as_valid_json():
    inf = float("inf")
    piece = pd.DataFrame({"at": [pd.NaT], "top": [inf], "all": [[-inf, inf - inf, pd.NaT, 1.5]]})
    for path in "odd.jsonl", "odd.csv":
        write_pieces([piece], path)
    assert records("odd.jsonl") == [{"at": None, "top": "inf", "all": ["-inf", None, None, 1.5]}]
    row = pd.read_csv("odd.csv", dtype=str, keep_default_na=False).values.tolist()
    assert row == [["", "inf", '["-inf", null, null, 1.5]']]
