"""The `nlpdl` command: the same results as the library, and one-line errors."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from shlex import split

import numpy as np
import pytest

from nlpdl import TokenCorpus, Vocab
from nlpdl.cli import main
from nlpdl.commands.train import TASKS

TEXTS = ["A WARM film, isn't it?", "A dull film; a long film", "NA"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f'{n},"{text}"\n' for n, text in enumerate(TEXTS))
    Path("a.csv").write_text("stars,review\n" + rows)
    Path("a.txt").write_text("\n".join(TEXTS))


def run(command):
    try:
        return main(split(command))
    except SystemExit as stop:
        return stop.code


def documents(store):
    corpus = TokenCorpus.open(store)
    return [corpus.decode(i) for i in range(len(corpus))]


def test_prepare_gives_the_corpus_of_from_texts(capsys):
    assert run("prepare a.csv store --min-freq 2") == 0
    expected, stored = TokenCorpus.from_texts(TEXTS, min_freq=2), TokenCorpus.open("store")
    assert stored.vocab == expected.vocab and stored.ids.tolist() == expected.ids.tolist()
    assert capsys.readouterr() == (f"store: 3 documents, {expected.n_tokens} tokens\n", "")
    assert run("prepare a.txt plain --no-rules --min-freq 1") == 0
    assert documents("plain")[0] == "A WARM film , is n't it ?"


def test_prepare_takes_the_vocab_of_a_file_or_a_store():
    Path("vocab.txt").write_text("<unk>\nfilm\nA\n")
    assert run("prepare a.txt train --tok space --vocab vocab.txt") == 0
    assert run("prepare a.csv a.txt valid --tok space --vocab train --n-workers 0") == 0
    assert documents("train")[1] == "A <unk> <unk> <unk> <unk> film"
    assert documents("valid") == documents("train") * 2


def test_prepare_with_a_hugging_face_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "film": 1, "A": 2}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    assert run("prepare a.txt store --tok tokenizer.json") == 0
    expected = [tokenizer.encode(text).ids for text in TEXTS]
    assert [ids.tolist() for ids in TokenCorpus.open("store")] == expected


def test_vocab_on_this_machine_and_on_a_cluster():
    from distributed import LocalCluster

    Path("reserved.txt").write_text("<s>\n<pad>\n</s>\n<unk>\n")
    expected = Vocab.build(TEXTS, reserved="reserved.txt", max_vocab=7)
    assert run("vocab a.csv dict.txt --reserved reserved.txt --max-vocab 7 --format fairseq") == 0
    assert Vocab.load("dict.txt", "fairseq") == expected
    options = {"processes": False, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, protocol="tcp", **options) as cluster:
        work = f"--tok char --reserve <pad> --unk <unk> --scheduler {cluster.scheduler_address}"
        assert run(f"vocab a.txt chars.json {work}") == 0
    assert Vocab.load("chars.json") == Vocab.build(TEXTS, "char", reserved=["<pad>"], unk="<unk>")


def test_output_inside_the_source_folder_never_becomes_a_source(capsys):
    Path("notes").mkdir()
    Path("notes/a.md").write_text("a warm film")
    for _ in range(2):
        assert run("prepare notes notes/store --tok space --min-freq 1") == 0
        assert documents("notes/store") == ["a warm film"] and capsys.readouterr().err == ""
    assert run("vocab notes notes/vocab.txt") == 0
    assert run("vocab notes notes/vocab.txt") == 1
    assert "has both" in capsys.readouterr().err
    assert run("vocab notes notes/vocab.txt --source-format text") == 1
    assert "is a source" in capsys.readouterr().err


def test_reading_options(capsys):
    Path("old.dat").write_bytes('1:"café\n2:\n'.encode("cp1252"))
    reading = "--encoding cp1252 --delimiter : --header none --quoting none --text-col 1"
    assert run(f"vocab old.dat vocab.txt {reading} --missing skip") == 0
    assert Vocab.load("vocab.txt") == ['"café']
    assert capsys.readouterr().err.startswith("nlpdl: warning: skipped 1 row with a missing text")
    Path("tabs.txt").write_text("new york\tparis")
    assert run(r"vocab tabs.txt tabs.json --token-delimiter '\t'") == 0
    assert Vocab.load("tabs.json") == ["new york", "paris"]
    Path("poems").mkdir()
    Path("poems/a.txt").write_text("one\ntwo\n\nthree")
    for unit, count in [("", 1), ("--unit paragraph", 2), ("--unit line", 3)]:
        assert run(f"prepare poems store --tok space {unit}") == 0
        assert len(TokenCorpus.open("store")) == count


def test_info_describes_a_store_and_verify_finds_a_changed_byte(capsys):
    assert run("prepare a.txt store --tok space") == run("info store --verify") == 0
    assert ["documents", "3"] in map(str.split, capsys.readouterr().out.splitlines())
    (ids,) = Path("store").glob("ids*")
    ids.write_bytes(bytes([ids.read_bytes()[0] ^ 1]) + ids.read_bytes()[1:])
    assert run("info store --verify") == 1
    assert ids.name in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("", 2, "choose a command"),
        ("prepare a.txt", 2, "required: OUT"),
        ("vocab a.txt out --min-freq few", 2, "--min-freq"),
        ("vocab a.txt out --reserve a --reserved a.txt", 2, "not both"),
        ("vocab absent.txt out", 1, "no file or folder 'absent.txt'"),
        ("prepare empty.txt out", 1, "no texts in empty.txt"),
        ("vocab data/lang=en out", 1, "'data/lang=en'"),
        ("vocab a.csv out --text-col body", 1, "the columns are 'stars', 'review'"),
        ("vocab two.csv out", 1, "pass --text-col"),
        ("vocab two.csv out --text-col b", 1, "skip such rows with --missing skip"),
        ("vocab old.txt out", 1, "such as --encoding cp1252 or --encoding utf-16"),
        ("vocab a.txt out --n-workers -1", 1, "n_workers must be at least 0"),
        ("vocab a.txt out --tok words", 1, "words"),
        ("vocab a.txt out --tok absent.json", 1, "absent.json"),
        ("vocab a.txt a.txt", 1, "is a source"),
        ("vocab 'a*.txt' a.txt", 1, "is a source"),
        ("prepare a.txt out --token-delimiter ,", 1, "--token-delimiter needs --tok space"),
        ("prepare a.txt out --vocab old.txt", 1, "save it as UTF-8"),
        ("vocab a.txt out --reserved old.txt", 1, "save it as UTF-8"),
        ("vocab few.txt empty.txt a.txt", 1, "looks like one more source"),
        ("vocab a.txt .", 1, "is a folder"),
        ("prepare a.txt . --tok space", 1, "store"),
        ("prepare a.txt out --tok space --vocab few.txt", 1, "not in the vocab"),
        ("prepare a.txt out --tok space --vocab absent.txt", 1, "absent.txt: No such file"),
        ("prepare a.txt out --tok space --vocab few.txt --eos", 1, "--eos"),
        ("export absent out", 1, "no store"),
        ("export absent out --format npy", 2, "--format"),
        ("info absent", 1, "no store"),
        ("demo a.txt --dialog", 1, "takes no SOURCE"),
        ("demo absent.txt", 1, "no file or folder"),
    ],
)
def test_a_fault_is_one_line_and_a_status(capsys, command, status, message):
    Path("two.csv").write_text("a,b\nx,y\nz,\n")
    Path("old.txt").write_bytes("café".encode("cp1252"))
    Path("few.txt").write_text("film\n")
    Path("empty.txt").write_text("\n")
    assert run(command) == status
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and message in err
    assert Path("a.txt").read_text() == "\n".join(TEXTS)


def test_eos_and_export_of_a_store(capsys):
    Path("vocab.txt").write_text("<unk>\n</s>\nfilm\n")
    assert run("prepare a.txt store --tok space --vocab vocab.txt --eos") == 0
    assert run("export store out --format nanogpt") == run("export store indexed") == 0
    expected = [[0] * 5 + [1], [0] * 5 + [2, 1], [0, 1]]
    assert np.fromfile("out.bin", "<u2").tolist() == sum(expected, [])
    assert [ids.tolist() for ids in TokenCorpus.open_indexed("indexed")] == expected


def test_broken_records_are_an_error_or_one_warning(capsys):
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": \n')
    Path("b.jsonl").write_text('{"text": "\\udc00"}\n{"text": "b"}\n')
    command = "prepare a.jsonl b.jsonl store --tok space --min-freq 1"
    assert run(command) == 1
    assert re.search(r"line 2 of \S*a.jsonl .* --on-error skip$", capsys.readouterr().err)
    assert run(f"{command} --on-error skip") == 0 and documents("store") == ["a", "b"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert re.search(
        r"skipped 2 rows .*line 2\S* of \S*a.jsonl, .*line 1\S* of \S*b.jsonl", warning
    )


@pytest.mark.parametrize(
    ("name", "content", "shown"),
    [
        ("b.csv", "id,text\n1,see lang=fr, or unit=cm\n", "'see lang=fr', ' or unit=cm'"),
        ("b.jsonl", "it's lang=fr\n", "it's lang=fr"),
        ("my lang=fr.csv", "a,b\nx,y\n", "my lang=fr.csv"),
        ("\x1b[2J.csv", "a,b\nx,y\n", r"\x1b[2J.csv"),
    ],
)
def test_users_data_in_an_error_is_shown_as_it_is_and_does_nothing(capsys, name, content, shown):
    Path("data").mkdir()
    Path("data", name).write_text(content)
    assert run("vocab data out") == 1
    message = capsys.readouterr().err
    assert shown in message and "\x1b" not in message
    assert run("info lang=fr") == 1 and "lang=fr" in capsys.readouterr().err


@pytest.mark.parametrize("bug", [lambda: {}["key"], lambda: len(5), lambda: int("x")])
def test_a_bug_keeps_its_traceback(monkeypatch, bug):
    monkeypatch.setattr(Vocab, "save", lambda *args: bug())
    with pytest.raises((KeyError, TypeError, ValueError)):
        run("vocab a.txt out")


def test_the_page_lists_every_option(capsys):
    cells = json.loads((Path(__file__).parents[1] / "nbs" / "81_cli.ipynb").read_bytes())["cells"]
    page = "".join(cells[-1]["outputs"][0]["text"])
    tasks = [f"train {task}" for task in TASKS]
    for command in (*tasks, "predict", "prepare", "vocab", "info", "export", "demo"):
        assert run(f"{command} --help") == 0
    options = re.compile(r"--[a-z][a-z-]+[a-z]")
    assert set(options.findall(page)) == set(options.findall(capsys.readouterr().out))


def test_help_loads_no_large_library():
    script = """
import sys
from nlpdl.cli import main

for command in ("", "train", "predict", "prepare", "vocab", "info", "export", "demo"):
    try:
        main([*command.split(), "--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert not {"numpy", "pyarrow", "torch"} & set(sys.modules)
main(["--version"])
"""
    shown = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert shown.count("usage: nlpdl") == 8 and shown.splitlines()[-1].startswith("nlpdl ")


def test_the_installed_command_exits_with_the_status():
    command = [Path(sys.executable).with_name("nlpdl"), "vocab", "a.txt", "é.txt"]
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert subprocess.check_output(command, env=narrow).startswith(rb"\xe9.txt: ")
    assert subprocess.run([*command, "--encoding", "utf-9"], capture_output=True).returncode == 1


def test_escape_codes_in_output_names_do_not_reach_the_terminal(capsys):
    Path("words.txt").write_text("one two\n")
    for command in (
        ["vocab", "words.txt", "v\x1b[2J"],
        ["prepare", "words.txt", "s\x1b[2J", "--tok", "space"],
        ["export", "s\x1b[2J", "e\x1b[2J"],
    ):
        assert main(command) == 0
        assert capsys.readouterr().out[1:].startswith("\\x1b[2J")
    with pytest.raises(SystemExit):
        main(["info", "store", "\x1b[2J"])
    assert "\x1b" not in capsys.readouterr().err
