"""Vocab.load and Vocab.save."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from nlpdl import Vocab

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
AWKWARD = st.text(st.sampled_from([*'a1-#"{:\\ \t\r\n\0\xa0\x85\u2028\ufeff\ud800😀']), max_size=3)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("vocab") / "vocab.txt"


def load(file, content, format=None):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    return Vocab.load(file, format)


@given(st.lists(AWKWARD, min_size=1, max_size=5))
@example(["\xa0", "\u2028", "\n", "new york"])
def test_json_is_lossless(file, tokens):
    vocab = Vocab(tokens, counts=range(len(tokens)), unk=tokens[0], pad=tokens[-1])
    vocab.save(file, "json")
    loaded = Vocab.load(file)
    assert loaded == tokens and loaded.w2c == vocab.w2c
    assert (loaded.unk_idx, loaded.pad_idx) == (vocab.unk_idx, vocab.pad_idx)


@given(st.lists(AWKWARD, min_size=1, max_size=3), st.sampled_from(["lines", "fairseq"]))
@example(["\xa0", "\u2028", "\xa0"], "fairseq")
@example(["a", "new york"], "lines")
@example(["a", "\n"], "lines")
@example(["\ufeffa"], "lines")
@example(["3,4", "3,5"], "lines")
def test_ids_survive_or_the_token_is_refused_by_name(file, tokens, format):
    vocab = Vocab(SPECIAL + tokens if format == "fairseq" else tokens)
    file.write_text("old")
    try:
        vocab.save(file, format)
    except ValueError as error:
        assert any(repr(token) in str(error) for token in tokens)
        assert file.read_text() == "old"
    else:
        assert Vocab.load(file, format) == vocab


@pytest.mark.parametrize(
    "name", ["vocab.txt", "vocab.json", "new/vocab.json.gz", "vocab.txt.zst", "vocab.zip"]
)
def test_the_name_chooses_the_format(tmp_path, name):
    Vocab(["\xa0", "\u2028", "007", "NA"]).save(tmp_path / name)
    assert Vocab.load(tmp_path / name) == ["\xa0", "\u2028", "007", "NA"]


@pytest.mark.parametrize(
    "save_as",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.rstrip("\n"),
        lambda text: text + "\n\n",
        lambda text: text + "  \n\t\n",
        lambda text: text.replace("\n", "  \n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", "   "),
    ],
)
@pytest.mark.parametrize(
    ("text", "format", "expected"),
    [
        ("[PAD]\n12\n;\n", None, ["[PAD]", "12", ";"]),
        ("[PAD]\nthe 9\n12 4\n", "lines", ["[PAD]", "the", "12"]),
        ("the 9\n12 4\n", "fairseq", [*SPECIAL, "the", "12"]),
        ('{\n"b": 1,\n"format": 0\n}\n', None, ["format", "b"]),
        ('[\n"a",\n"b"\n]\n', None, ["a", "b"]),
    ],
)
def test_ordinary_forms_load_like_the_clean_file(file, save_as, text, format, expected):
    assert load(file, save_as(text), format) == expected


def test_what_format_lines_makes_of_ambiguous_lines(file):
    assert load(file, "a\n\n \nnew york\n", "lines") == ["a", "", " ", "new york"]
    scored = load(file, "<unk>\t0\n▁the\t-2.5\n", "lines")
    assert scored == ["<unk>", "▁the"] and not scored.w2c


@pytest.mark.parametrize("format", ["lines", "fairseq"])
def test_a_table_may_have_blank_rows_and_a_spreadsheets_numbers(file, format):
    vocab = load(file, "the\t1.2E+03\n\n \n\t\nnew york\t40.0\n7\t2\n", format)
    assert list(vocab.w2c.items())[-3:] == [("the", 1200), ("new york", 40), ("7", 2)]
    assert len(vocab) == (3 if format == "lines" else 7)


@pytest.mark.parametrize("format", ["lines", "fairseq"])
@pytest.mark.parametrize(
    "first", ["My vocab", "Vocab", "token\tcount", "token count", "a\t1,200", "a\t", '"a"\t"3"']
)
def test_a_title_a_header_or_a_bad_count_never_shifts_ids(file, format, first):
    with pytest.raises(ValueError, match="line 1 of .*vocab.txt .* not a token and a count"):
        load(file, f"{first}\nthe\t9\ncat\t4\n", format)


@pytest.mark.parametrize("format", ["lines", "fairseq"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("the\t9\ncat\t4\nTotal\t13\n", "line 3 .* totals the counts"),
        ("the\t1.200\ncat\t4\n", r"line 1 .*1\.200.* separator of thousands"),
        ("the 12.000\ncat 4\n", r"line 1 .*12\.000.* separator of thousands"),
        ("\t9\n\t4\n", "line 1 .* not a token and a count"),
    ],
)
def test_what_a_spreadsheet_did_to_a_table_is_refused(file, format, content, message):
    with pytest.raises(ValueError, match=message):
        load(file, content, format)


def test_the_word_total_and_a_score_with_three_decimals_still_load(file):
    assert load(file, "the\t9\ncat\t4\nTotal\t2\n", "lines").w2c["Total"] == 2
    assert load(file, "the\t1.200\ncat\t0.5\n", "lines") == ["the", "cat"]


@pytest.mark.skipif(os.name != "posix", reason="needs symbolic links and named pipes")
def test_saving_writes_through_a_link_or_a_pipe(tmp_path):
    link, pipe = tmp_path / "link.txt", tmp_path / "pipe"
    link.symlink_to("vocab.txt")
    Vocab(["a"]).save(link)
    assert link.is_symlink() and (tmp_path / "vocab.txt").read_text() == "a\n"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Vocab(["a"]).save(pipe)
        assert reader.read() == b"a\n"


def test_a_repeated_fairseq_token_needs_its_flag(file):
    text = "a 3\n<unk> 2 #fairseq:overwrite\n"
    vocab = load(file, text, "fairseq")
    assert (vocab.unk_idx, vocab.get("unseen"), vocab.get("<unk>")) == (3, 3, 5)
    vocab.save(file, "json")
    assert Vocab.load(file).unk_idx == 3
    vocab.save(file, "fairseq")
    assert file.read_text() == text


def test_fairseq_refuses_a_vocab_whose_ids_it_would_shift(file):
    with pytest.raises(ValueError, match="shift the ids"):
        Vocab(["<pad>", "a"]).save(file, "fairseq")


OURS = {"format": "nlpdl-vocab", "version": 1, "tokens": ["a"], "counts": None}
OURS |= {"unk": None, "pad": None}


@pytest.mark.parametrize(
    ("content", "format", "message"),
    [
        ("the 9\ncat 4\n", None, 'format="fairseq".*format="lines"'),
        ("[PAD]\nthe\t9\n", None, "line 2"),
        ("My vocab\nthe\n", None, "more than a token on line 1"),
        ("a\n\nb\n", None, "line 2 .* is blank"),
        ("the,9\ncat,4\n", None, "commas"),
        ("the;9\ncat;4\n", "lines", "semicolons"),
        ("the 9\ncat\n", "fairseq", "line 2"),
        ("new york\nroute 66\n", "lines", "line 1"),
        ("<unk> 9\n", "fairseq", "repeats '<unk>'"),
        ("\n", None, "empty"),
        ("café\n".encode("cp1252"), None, "encoding="),
        ("cat\n".encode("utf-16"), None, "encoding="),
        ('{"a": 0, "b": 2}', None, "gaps"),
        ('{"a": 0, "b": 0}', None, "repeats"),
        ('{"a": 0, "b": 1000000000000}', None, "gaps"),
        ('{"model": {"vocab": {}}}', None, "token: id"),
        ('{"a": 0, "b"', None, "cut short"),
        ("7", "json", "not a valid vocab"),
        pytest.param("[" * 100_000, "json", "too deeply", id="deep"),
        (json.dumps(OURS | {"version": 2}), None, "newer format version 2"),
        (json.dumps(OURS | {"counts": [1, 2]}), None, "2 counts for 1 tokens"),
        (json.dumps(OURS | {"counts": [None]}), None, "whole numbers"),
        (json.dumps(OURS | {"unk": "b"}), None, "unk='b'"),
    ],
)
def test_doubtful_files_are_refused_by_name(file, content, format, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(file, content, format)
    assert "vocab.txt" in str(caught.value)


def test_another_encoding_can_be_named(file):
    file.write_bytes("café\n".encode("cp1252"))
    assert Vocab.load(file, encoding="cp1252") == ["café"]


def test_version_1_opens():
    vocab = Vocab.load(Path(__file__).parent / "formats" / "vocab-v1.json")
    assert vocab == ["_", "?", "new york", "\n", "é"]
    assert (vocab.pad_idx, vocab.unk_idx, vocab.w2c["new york"]) == (0, 1, 7)


@pytest.mark.parametrize(
    ("path", "format", "size", "known"),
    [
        ("fairseq/iwslt14.tokenized.de-en/dict.en.txt", "fairseq", 6632, {3: "<unk>", 4: ","}),
        ("fairseq/iwslt14.tokenized.de-en/dict.de.txt", "fairseq", 8848, {6: "und"}),
        (
            "tencentpretrain/models/google_zh_vocab.txt",
            None,
            21128,
            {343: "\u2028", 13502: "##\u2028"},
        ),
        ("tencentpretrain/models/google_uncased_en_vocab.txt", None, 30522, {1996: "the"}),
        ("tencentpretrain/models/reserved_vocab.txt", None, 104, {100: "[UNK]"}),
    ],
)
def test_real_files_keep_their_ids_and_bytes(data, file, path, format, size, known):
    vocab = Vocab.load(data / path, format)
    assert len(vocab) == len(vocab.w2i) == size
    assert {i: vocab[i] for i in known} == known
    vocab.save(file, format)
    assert file.read_bytes() == (data / path).read_bytes()
