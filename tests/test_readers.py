"""`read_texts` on files as people save them: the clean file's texts, or an error with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import subprocess
import sys
import tracemalloc
from itertools import chain

import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from nlpdl import TokenCorpus, read_texts
from nlpdl.io.columns import BLANK, Skipped
from nlpdl.io.files import list_files
from nlpdl.io.readers import as_source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LINES = ["A fine, warm film", 'She said "no"; twice', "NA", "null", "007", "a\u2028b\x85c\x0c\0é"]
TEXTS = [*LINES, "Two\nlines", "tab\there"]


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def table(header=("label", "text"), texts=TEXTS, **dialect):
    out = io.StringIO()
    rows = [header, *((n % 2, text) for n, text in enumerate(texts))]
    csv.writer(out, lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


def json_lines(texts=TEXTS, key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in texts)


def in_parts(source, n_bytes):
    "The texts as workers read them, with one report of what all the parts skipped."
    texts, total = [], Skipped()
    for part in source.parts(n_bytes):
        for strings in pickle.loads(pickle.dumps(part)).batches(skipped := Skipped()):
            texts += strings.to_pylist()
        total.merge(json.loads(json.dumps(skipped)))
    total.warn(unless=BLANK)
    return texts


CLEAN = {
    "txt": ("\n".join(LINES) + "\n", LINES),
    "csv": (table(), TEXTS),
    "tsv": (table(delimiter="\t"), TEXTS),
    "jsonl": (json_lines(), TEXTS),
}
FORMS = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "mixed line ends": lambda text: text.replace("\n", "\r\n", 2),
    "no last newline": lambda text: text[:-1],
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n\n", 2) + "\n\n",
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", CLEAN)
def test_ordinary_forms_give_the_clean_texts(save, kind, form):
    content, expected = CLEAN[kind]
    source = read_texts(save(f"Copy [2] of é.{kind.upper()}", FORMS[form](content)))
    assert list(source) == list(source) == in_parts(source, 10) == expected


@pytest.mark.parametrize(
    ("ending", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", pa.Codec("zstd"))]
)
@pytest.mark.parametrize("kind", CLEAN)
def test_compressed_files_whole_and_truncated(save, kind, ending, library):
    content, expected = CLEAN[kind]
    packed = bytes(library.compress(content.encode()))
    assert in_parts(read_texts(save(f"a.{kind}.{ending}", packed)), 10) == expected
    for damaged in (packed[:-5], packed[:12] + bytes(40), content.encode(), b""):
        with pytest.raises(ValueError, match=rf"a\.{kind}\.{ending} is truncated or damaged"):
            list(read_texts(save(f"a.{kind}.{ending}", damaged)))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("kind", CLEAN)
def test_another_encoding_is_refused_until_it_is_named(save, kind, encoding):
    texts = ["Plain words", "café" if encoding == "cp1252" else "cafe"]
    content = {"txt": "\n".join(texts), "jsonl": json_lines(texts)}.get(kind, table(texts=texts))
    path = save(f"old.{kind}", content.encode(encoding))
    for read in (list, lambda source: in_parts(source, 5)):
        with pytest.raises(ValueError, match=rf"old\.{kind} isn't UTF-8.*encoding="):
            read(read_texts(path))
        assert read(read_texts(path, encoding=encoding)) == texts


TABLE_FORMS = {
    "semicolons": lambda header: table(header, delimiter=";"),
    "tabs": lambda header: table(header, delimiter="\t"),
    "bars": lambda header: table(header, delimiter="|"),
    "all quoted": lambda header: table(header, quoting=csv.QUOTE_ALL),
    "all quoted, tabs": lambda header: table(header, quoting=csv.QUOTE_ALL, delimiter="\t"),
    "title": lambda header: "May reviews\n" + table(header),
    "padded title": lambda header: "May reviews,\n,\n" + table(header),
    "title with a comma": lambda header: "Reviews, May\n\n" + table(header, delimiter=";"),
    "title that is a name": lambda header: f"{header[1].title()}\n" + table(header),
    "comments": lambda header: "# Exported: today\n# Rows: 8\n" + table(header),
    "many comments": lambda header: "# A note\n" * 30 + table(header),
    "Excel's separator line": lambda header: "sep=;\n" + table(header, delimiter=";"),
    "header in capitals": lambda header: table([name.upper() for name in header]),
    "spaces in the header": lambda header: table([f" {name} " for name in header]),
    "pandas' index": lambda header: table(["", header[1]]),
    "rows of separators": lambda header: table(header) + ",\n , \n",
    "two files joined": lambda header: table(header, TEXTS[:3]) + table(header, TEXTS[3:]),
}


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("ending", ["csv", "tsv"])
@pytest.mark.parametrize(("name", "text_col"), [("text", None), ("body", "body"), ("body", None)])
def test_table_forms_give_the_clean_texts(save, form, ending, name, text_col):
    path = save(f"a.{ending}", TABLE_FORMS[form](["label", name]))
    assert list(read_texts(path, text_col)) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "review\nWarm; funny\nDull; slow\n", ["Warm; funny", "Dull; slow"]),
        ("a.csv", "review\nWarm, funny\nDull, slow\n", ["Warm, funny", "Dull, slow"]),
        ("a.csv", 'text\na;b\nc,d\n"e,\n""f"""\n', ["a;b", "c,d", 'e,\n"f"']),
        ("a.csv", "# Exported: today\n# By: me\nbody\nWarm\nDull\n", ["Warm", "Dull"]),
        ("a.csv", "sep=,\nbody\nWarm\nDull\n", ["Warm", "Dull"]),
        ("a.csv", "#tag\n#rain\nfog\n", ["#rain", "fog"]),
        ("a.csv", "My export\n\ntext\nWarm\n", ["Warm"]),
        ("a.csv", "Reviews, May\ntext,label\nWarm,pos\nDull,neg\n", ["Warm", "Dull"]),
        ("a.csv", "id, word\n1,text\n2,noun\n", ["text", "noun"]),
        ("a.csv", "id,word\n1,text\n2,noun\n", ["text", "noun"]),
        ("a.csv", 'id,body\n1,"Hi\n\nText\nso"\n2,ok\n', ["Hi\n\nText\nso", "ok"]),
        ("a.csv", "id,body\n1,| text | n |\n2,a;text\n", ["| text | n |", "a;text"]),
        ("a.csv", "#note: x\ntext\nWarm\n", ["Warm"]),
        ("a.csv", "id,body\n1,ok\n\n2,Text\n3,so\n", ["ok", "Text", "so"]),
        ("a.csv", "text\nWarm\nx;text\ny;z\n", ["Warm", "x;text", "y;z"]),
        ("a.csv", 'body,n\n"' + "line\n" * 300 + '",1\n', ["line\n" * 300]),
        ("a.csv", "\ufeffid,text\n1,a\n\ufeffid,text\n2,b\n", ["a", "b"]),
        ("a.jsonl", '\ufeff"a"\n\ufeff"b"\n', ["a", "b"]),
        ("a.csv", 'id, text\n1, "Warm, funny"\n2, Dull\n', ["Warm, funny", "Dull"]),
        ("a.csv", "id, text\n1,Warm\n2, indented\n3,Dull\n", ["Warm", " indented", "Dull"]),
        ("a.csv", "id,text,\n1,Warm,\n2,Dull\n", ["Warm", "Dull"]),
        ("a.csv", "id,text\n1,Warm,\n2,Dull,,\n", ["Warm", "Dull"]),
        ("a.csv", "score;review\n0,5;Warm,fun\n1,5;Dull,sad\n", ["Warm,fun", "Dull,sad"]),
        ("a.csv", 'id,text\n1,A 5" nail\n2,A 6" nail\n', ['A 5" nail', 'A 6" nail']),
        ("a.csv", 'id,text\r1,"Two\nlines"\r2,ok\r', ["Two\nlines", "ok"]),
        ("a.csv", "id,text\n", []),
        ("a.csv", "stars,review\n5,Warm\nN/A,Dull\n#DIV/0!,NA\n", ["Warm", "Dull", "NA"]),
        ("a.tsv", 'id\ttext\n1\t"Tiny\n2\tok\n', ['"Tiny', "ok"]),
        ("a.tsv", 'id\ttext\n1\t"Tiny\n2\tok\n3\t6"\n', ['"Tiny', "ok", '6"']),
        ("a.tsv", 'id\ttext\n1\t"\n2\tok\n3\t"\n', ['"', "ok", '"']),
        ("a.tsv", 'id\ttext\n1\t"No" she said\n2\t"Yes"\n', ['"No" she said', '"Yes"']),
        ("a.tsv", 'id\ttext\n1\t"Yes"\n2\tok\n', ['"Yes"', "ok"]),
        ("a.tsv", "id\ttext\n" + "1\tok\n" * 999 + '2\t"a\n""b"""\n', ["ok"] * 999 + ['a\n"b"']),
        ("a.tsv", 'text\n"Two\nlines"\nok, fine\n', ["Two\nlines", "ok, fine"]),
        ("a.jsonl", '"bare"\n""\n', ["bare", ""]),
        ("a.jsonl", '{" Text": "a\tb", "title": "c"}\n', ["a\tb"]),
        ("a.json", '{"n": 1, "body": "\\ud83d\\ude00\\u0000"}\n', ["\U0001f600\0"]),
        ("a.txt", "", []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_files_that_invite_a_misread(save, name, content, expected):
    assert list(read_texts(save(name, content))) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,ok\n2,Warm, funny\n", "line 3 .* has 3 cells, but the header has 2"),
        ("a.csv", "id,body\n1,Warm, funny\n2,Dull, slow\n", "line 2 .* has 3 cells"),
        ("a.csv", "text,id\nTwo\nlines,1\n", "line 2 .* has 1 cell, "),
        ("a.csv", 'id,text\n1,ok\n2,"Warm\n3,Dull\n', "line 3 .* never closed"),
        ("a.csv", 'id,text\n1,"Warm\n2,"Dull"\n', "line 2 .* stray quote"),
        ("a.csv", 'id,text\n1,"a \\"b\\" c"\n', "line 2 .* stray quote"),
        ("a.csv", "1,Warm\n0,Dull\n", "line 1 .* looks like data.*header=None"),
        ("a.csv", "It was a fine film\nDull\n", "looks like data"),
        ("a.csv", "Details,Values\nbody,stars\nWarm,5\n", "line 1 .* a title above.*header=1"),
        ("a.csv", "Reviews\n\nbody\nWarm\nDull\n", "a title above line"),
        ("a.csv", "May reviews\nbody\nWarm\n", "a title above line"),
        ("a.csv", 'body,title\n"' + "line\n" * 300 + '",Hi\n', "several text columns"),
        ("a.tsv", 'id\ttext\n1\t"Tiny\n2\t6"\n3\n', r"missing in row 2 \(line 4\)"),
        ("a.csv", "title,body\nHi,There\n", "'title', 'body': pass text_col="),
        ("a.csv", "word\napple\ntext\nzoo\n", "may be the header, or a title above line 3"),
        ("a.csv", "note,spam\nWin a car,spam\nSee you,ham\n", "looks like data.*header=0"),
        ("a.csv", "note,n\nr1,Warm,5\nr2,Dull,1\n", "line 2 .* has 3 cells"),
        ("a.csv", "id,text,by\n1,Warm,me\n2,Dull\n", "line 3 .* has 2 cells"),
        ("a.csv", "By,Me\nFrom,Web\n\nbody,n\nWarm,5\nDull,1\n", "a title above line 4"),
        ("a.csv", "a,b;c\nd,e;f\n", "pass delimiter="),
        ("a.csv", "a,b\n1,2\n", "no text column"),
        ("a.csv", "text,text\na,b\n", "more than one column 'text'"),
        ("a.csv", "\n\n", "is empty"),
        ("a.tsv", "id\ttext\n1\tWarm\tfunny\n", "line 2 .* has 3 cells"),
        ("a.tsv", "text\nok\nok\nWarm\tfunny\n", "line 4 .* has 2 cells"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b', "line 2 .* isn't valid JSON"),
        ("a.jsonl", '[{"text": "a"}]', "line 1 .* JSON array"),
        ("a.jsonl", '{"a":' * 100_000, "line 1 .* nested too deeply"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', r"row 1 \(line 2\) .* the int 7, not a text"),
        ("a.jsonl", '{"a": "x", "b": "y"}', "'a', 'b': pass text_col="),
        ("a.parquet", "PAR1 cut short", "can't be read as Parquet"),
        ("a.xlsx", "PK", "workbook; save it as CSV"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_ambiguous_files_are_refused_with_the_cause(save, name, content, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        list(read_texts(save(name, content)))
    assert name in str(caught.value)


def test_options_settle_what_is_ambiguous(save):
    assert list(read_texts(save("a.csv", "1;Warm\n0;Dull\n"), header=None)) == ["Warm", "Dull"]
    assert list(read_texts(save("a.csv", "By,me\n\n2019,q\n1,a\n"), 1, header=1)) == ["a"]
    assert list(read_texts(save("a.tsv", "By\t\n\t\nq\tn\na\t1\n"), 0, header=2)) == ["a"]
    assert list(read_texts(save("a.csv", 'text\n"a" b\n'), quoting=csv.QUOTE_NONE)) == ['"a" b']
    quoted = save("a.tsv", 'id\ttext\n1\t"a"\n2\tb\n')
    assert list(read_texts(quoted, quoting=csv.QUOTE_ALL)) == ["a", "b"]
    assert list(read_texts(save("a.dat", "id:text\n1:a,b\n"), delimiter=":")) == ["a,b"]
    assert list(read_texts(save("a.txt", "id\tbody\n1\ta\n"), "body")) == ["a"]
    assert list(read_texts(save("a.csv", "1,a\n"), format="text")) == ["1,a"]
    assert list(read_texts(save("a.txt", "\ufeffa\n"), encoding="utf8")) == ["a"]
    assert list(read_texts(save("a.txt", "a\n\nb\n"), keep_blank=True)) == ["a", "", "b"]


def test_an_open_quote_in_a_tsv_of_one_column_needs_quoting(save):
    path = save("a.tsv", 'text\n"Tiny\nok\n')
    with pytest.raises(ValueError, match="line 2 .* never closed.*quoting=csv.QUOTE_NONE"):
        read_texts(path)
    assert list(read_texts(path, quoting=csv.QUOTE_NONE)) == ['"Tiny', "ok"]


def test_a_ragged_row_does_not_hide_the_delimiter(save):
    with pytest.raises(ValueError, match="line 2 .* has 1 cell, but the header has 2"):
        list(read_texts(save("a.csv", "body;kind\nOne\nlong\ntext is here;a\n"), 0))


def test_a_name_among_the_data_is_not_taken_for_the_header(save):
    with pytest.raises(ValueError, match="may be the header, or a title above line 2.*header=0"):
        read_texts(save("a.csv", "kind,text\nreview,Warm\nnote,Dull\n"), "review")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unit": "lines"}, "unit must be one of"),
        ({"unit": "paragraph"}, "is for plain text"),
        ({"missing": "drop"}, "missing must be"),
        ({"encoding": "utf-9"}, "unknown encoding"),
        ({"format": "xml"}, "format must be one of"),
        ({"format": "text", "text_col": 1}, "no columns"),
        ({"delimiter": '"'}, "delimiter must be"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"header": False}, "header must be"),
        ({"text_col": 5}, "no column 5"),
    ],
)
def test_bad_options_are_refused_at_the_call(save, options, message):
    with pytest.raises(ValueError, match=message):
        read_texts(save("a.csv", table()), **options)


cells = st.text(' ,;\t"\n|#ab1\u2028', min_size=1, max_size=8).filter(str.strip)


@given(st.lists(cells, min_size=1, max_size=8), st.sampled_from(",;\t"), st.integers(1, 3))
def test_whatever_pandas_writes_reads_back(tmp_path_factory, texts, delimiter, n_columns):
    path = tmp_path_factory.getbasetemp() / ("a.tsv" if delimiter == "\t" else "a.csv")
    frame = pd.DataFrame({"text": texts, "id": 1, "title": texts[::-1]}).iloc[:, :n_columns]
    frame.to_csv(path, sep=delimiter, index=False)
    assert list(read_texts(path)) == texts


pieces = st.sampled_from(["text", "Text", "a,b", "a, b", "x;text", "| text | n |", '"Hi"', "5", ""])
bodies = st.lists(pieces, max_size=5).map(lambda lines: "\n".join([*lines, "end"]))


@given(
    st.lists(bodies | pieces.filter(len), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["", "May reviews\n", "May reviews\n\n"]),
)
def test_no_text_is_taken_for_the_header(tmp_path_factory, texts, delimiter, title):
    path = tmp_path_factory.getbasetemp() / ("a.tsv" if delimiter == "\t" else "a.csv")
    texts = [*texts, 'say "end"']
    path.write_text(title + table(["id", "body"], texts, delimiter=delimiter))
    assert list(read_texts(path)) == texts


@given(st.text("ab \t\r\né\ufeff\u2028", max_size=40), st.integers(1, 12))
def test_byte_ranges_hold_each_document_once(tmp_path_factory, content, n_bytes):
    path = tmp_path_factory.getbasetemp() / "ranges.txt"
    path.write_bytes(content.encode())
    text = content.removeprefix("\ufeff")
    saved = io.StringIO(text, newline="\n" if "\n" in text else "\r")
    lines = [line.rstrip("\r\n") for line in saved]
    assert in_parts(read_texts(path, keep_blank=True), n_bytes) == lines
    assert in_parts(read_texts(path), n_bytes) == [line for line in lines if line.strip()]
    paragraphs = read_texts(path, unit="paragraph")
    assert in_parts(paragraphs, n_bytes) == list(paragraphs)
    assert sum(part.size for part in paragraphs.parts(n_bytes)) == paragraphs.size


def test_units(save):
    path = save("a.txt", "\r\nOne\r\n two \r\n \r\n\r\nThree")
    assert list(read_texts(path)) == ["One", " two ", "Three"]
    assert list(read_texts(path, unit="paragraph")) == ["One\n two ", "Three"]
    assert list(read_texts(path, unit="file")) == ["\nOne\n two \n \n\nThree"]


def test_a_part_of_a_large_file_is_its_place_and_not_its_text(tmp_path):
    path = tmp_path / "large.txt"
    with path.open("wb") as file:  # 4 GB, nearly all of it a hole
        for n in range(1, 65):
            file.seek(n * 2**26 + n)
            file.write(b"\n")
    parts = list(read_texts(path).parts(2**26 - 100))
    assert len(parts) == 64 and max(len(pickle.dumps(part)) for part in parts) < 1000


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv", "a.tsv", "a.jsonl", "a.parquet"])
def test_files_stream(save, name):
    texts = [f"{n} " + "word " * 400 for n in range(10_000)]  # 20 MB
    if name == "a.parquet":
        parquet.write_table(pa.table({"text": texts}), path := save(name, ""))
    elif name in ("a.csv", "a.tsv"):
        path = save(name, table(texts=texts, delimiter="," if name == "a.csv" else "\t"))
    else:
        content = (json_lines(texts) if name == "a.jsonl" else "\n".join(texts)).encode()
        path = save(name, gzip.compress(content, 1) if name.endswith("gz") else content)
    tracemalloc.start()
    parts = read_texts(path).parts(2**18)
    count = sum(len(batch.to_pylist()) for part in parts for batch in part.batches(Skipped()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(texts) and peak < 8e6


@pytest.mark.parametrize("kind", ["csv", "tsv", "jsonl"])
def test_a_cell_of_several_megabytes(save, kind):
    texts = ['long, "cell"\n' * 300_000, "short"]
    delimiter = "," if kind == "csv" else "\t"
    content = json_lines(texts) if kind == "jsonl" else table(texts=texts, delimiter=delimiter)
    assert in_parts(read_texts(save(f"a.{kind}", content)), 1000) == texts


def test_a_fault_in_a_byte_range_names_its_line_in_the_file(save):
    source = read_texts(save("a.jsonl", json_lines(["ok"] * 150 + [None])))
    with pytest.raises(ValueError, match=r"missing in row 150 \(line 151\)"):
        in_parts(source, 100)


@pytest.mark.parametrize("change", ["replaced", "truncated"])
@pytest.mark.parametrize("kind", ["txt", "csv", "jsonl", "txt.gz"])
def test_a_file_that_changes_while_it_is_read_is_refused(save, kind, change):
    texts = [f"{n} " + "word " * 400 for n in range(1500)]
    content = {"csv": table(texts=texts), "jsonl": json_lines(texts)}.get(kind, "\n".join(texts))
    content = gzip.compress(content.encode(), 0) if kind == "txt.gz" else content.encode()
    path = save(f"a.{kind}", content)
    batches = chain.from_iterable(part.batches(Skipped()) for part in read_texts(path).parts(2**18))
    next(batches)
    if change == "replaced":
        save("new", content.replace(b"word", b"verb")).replace(path)
    else:
        os.truncate(path, content.rindex(b"\n", 0, -2000) + 1)
    with pytest.raises(ValueError, match=rf"a\.{kind} changed while"):
        list(batches)


def test_a_key_depends_on_its_own_file_alone(save, tmp_path):
    def keys():
        return {part.key for part in read_texts(tmp_path / "*.txt").parts(2**20)}

    for count in (3, 2000):  # A part for each file, and then groups of tiny files
        for n in range(count):
            save(f"{n}.txt", "one\n")
        before = keys()
        save(f"1-{count}.txt", "new\n")
        assert len(before - keys()) <= (count > 3) and 1 <= len(keys() - before) <= 2
    assert len(before) < 30


BROKEN = ['{"text": "cut', '{"text": "\\udc00"}', '{"text": "\\ud800"}', '{"text": 7}', "[1]"]


@pytest.mark.parametrize("broken", [*BROKEN, '{"text": "a"}{"text": "b"}'])
def test_a_broken_record_is_named_or_skipped(save, broken):
    path = save("a.jsonl", ("\n" + json_lines(["ok"] * 150) + broken + "\n") * 7)
    with pytest.raises((ValueError, TypeError), match=r'line 152\b.*a\.jsonl.*on_error="skip"'):
        in_parts(read_texts(path), 1000)
    with pytest.warns(UserWarning, match=r"skipped 7 rows .*line 152\b.*line 760\b") as caught:
        assert in_parts(read_texts(path, on_error="skip"), 1000) == ["ok"] * 1050
    assert len(caught) == 1


def test_a_broken_file_among_documents_is_named_or_skipped(save, tmp_path):
    save("a.txt", "Fog\nlifts")
    save("b.txt", "café".encode("cp1252"))
    save("c.txt.gz", gzip.compress(b"Rain")[:-5])
    save("d.txt", "Sun")
    with pytest.raises(ValueError, match=r"b\.txt isn't UTF-8"):
        list(read_texts(tmp_path))
    for read in (list, lambda source: in_parts(source, 1)):
        with pytest.warns(UserWarning, match=r"skipped 2 .* first \S*b\.txt, \S*c\.txt\.gz$"):
            assert read(read_texts(tmp_path, on_error="skip")) == ["Fog\nlifts", "Sun"]


def test_a_stray_carriage_return_ends_no_line(save):
    expected = ["one\r cat", "two \x01dogs"]
    assert list(read_texts(save("a.txt", "one\r cat\r\ntwo \x01dogs\n"))) == expected
    for name, content in [("a.csv", "n,text\n1,{}\n2,{}\n"), ("a.tsv", "text\n{}\n{}\n")]:
        assert list(read_texts(save(name, content.format(*expected)))) == expected


def test_a_build_says_that_it_left_out_blank_lines_unless_told_what_to_do(save):
    path = save("a.en", "one\n\nthree\n")
    with pytest.warns(UserWarning, match="1 row .*keep_blank=True.*line 2 of"):
        assert len(TokenCorpus.from_texts(path, "space")) == 2
    for keep_blank, count in [(True, 3), (False, 2)]:
        assert (
            len(TokenCorpus.from_texts(read_texts(path, keep_blank=keep_blank), "space")) == count
        )


def test_quoted_cells_may_span_blocks_and_lines_are_still_counted(save):
    texts = [f'{n}\n"a",\n' + "word " * 200 for n in range(3000)]
    path = save("a.csv", table(texts=[*texts, None]))
    with pytest.warns(UserWarning, match=r"row 3000 \(line 9002\)"):
        assert list(read_texts(path, missing="skip")) == texts
    headless = save("a.csv", '"' + "line\n" * 300 + '",1\nshort,2\n')
    assert list(read_texts(headless, header=None)) == ["line\n" * 300, "short"]


def test_reading_changes_no_setting_of_the_process(save):
    before = csv.field_size_limit()
    assert list(read_texts(save("a.csv", table(texts=["a" * (before + 1)])))) == [
        "a" * (before + 1)
    ]
    assert csv.field_size_limit() == before


@pytest.mark.parametrize("content", [b"a,b\nx,y\n", b"text\n\xff\n", b'n,text\n1,"a\n', b""])
@pytest.mark.parametrize("ending", ["csv", "csv.gz", "jsonl", "parquet", "zip", "xlsx"])
def test_a_terminal_escape_in_a_files_name_reaches_no_message(save, content, ending):
    with pytest.raises(ValueError, match=r"\\x1b\[2J") as caught:
        list(read_texts(save(f"\x1b[2J.{ending}", content or b"1,2\n")))
    assert "\x1b" not in str(caught.value)


def as_parquet(save, texts):
    columns = {"n": range(len(texts)), "body": pa.array(texts).dictionary_encode()}
    parquet.write_table(pa.table(columns), path := save("a.parquet", ""), row_group_size=2)
    return path


def as_indexed_parquet(save, texts):
    frame = pd.DataFrame({"body": texts}, index=[f"id{n}" for n in range(len(texts))])
    frame.to_parquet(path := save("a.parquet", ""))
    return path


def reversed_dataset(texts):
    from datasets import Dataset

    dataset = Dataset.from_dict({"n": list(range(len(texts))), "body": texts[::-1]})
    return dataset.select(range(len(texts))[::-1])


SOURCES = {
    "csv": lambda save, texts: save("a.csv", table(texts=texts)),
    "one column": lambda save, texts: save("a.csv", pd.DataFrame({"a": texts}).to_csv(index=False)),
    "jsonl": lambda save, texts: save("a.jsonl", json_lines(texts)),
    "parquet": as_parquet,
    "parquet with pandas' index": as_indexed_parquet,
    "numpy": lambda save, texts: np.array(texts, dtype=object),
    "pandas": lambda save, texts: pd.Series(texts, index=range(len(texts), 0, -1)),
    "pandas with NA": lambda save, texts: pd.Series(texts, dtype="string"),
    "DataFrame": lambda save, texts: pd.DataFrame({"n": 1, "body": texts}),
    "Arrow": lambda save, texts: pa.chunked_array([texts[:1], texts[1:]]),
    "polars": lambda save, texts: polars.DataFrame({"n": 1, "body": texts}),
    "polars column": lambda save, texts: polars.Series(texts),
    "Arrow table": lambda save, texts: pa.table({"body": texts}),
    "dataset": lambda save, texts: reversed_dataset(texts),
    "dataset column": lambda save, texts: reversed_dataset(texts)["body"],
    "streamed dataset": lambda save, texts: reversed_dataset(texts).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_kind_of_table_and_its_missing_texts(save, kind):
    texts = ["NA", "007", "Two\nlines"] * 100
    source = read_texts(SOURCES[kind](save, texts))
    assert list(source) == in_parts(source, 500) == texts
    gappy = SOURCES[kind](save, ["hi", None, "so", None])
    with pytest.raises(ValueError, match=r'missing in row 1\b.*missing="skip"'):
        list(read_texts(gappy))
    with pytest.warns(UserWarning, match="skipped 2 rows .* row 1") as caught:
        assert in_parts(read_texts(gappy, missing="skip"), 1) == ["hi", "so"]
    assert len([warning for warning in caught if "skipped" in str(warning.message)]) == 1


def test_texts_in_memory_are_checked():
    assert list(as_source(["hi", ""])) == ["hi", ""]
    for make in (list, iter):
        with pytest.raises(ValueError, match="missing in row 1"):
            list(as_source(make(["hi", None, ""])))
        with pytest.raises(TypeError, match="row 1 holds the bytes"):
            list(as_source(make(["hi", b"so"])))
    for wrong in ({"train": ["hi"]}, b"hi", 7, None):
        with pytest.raises(TypeError, match="a path or an iterable of str"):
            as_source(wrong)
    with pytest.raises(FileNotFoundError, match="is a path, not a text"):
        as_source("A fine film")


def test_a_generator_refuses_a_second_pass():
    source = as_source(text for text in TEXTS)
    assert (source.size, source.fingerprint()) == (None, None)
    assert in_parts(source, 20) == TEXTS
    with pytest.raises(ValueError, match="used up"):
        list(source)


def test_folders_are_sorted_and_skip_hidden_files(save, tmp_path):
    names = ["B.txt", "a/10.txt", "a/2.TXT", "a/b/1.txt", "a-b/1.txt", "a.txt"]
    hidden = [".DS_Store", "._a.txt", "a/.ipynb_checkpoints/2-checkpoint.txt", "Thumbs.db"]
    for name in hidden + names[::-1]:
        save(name, f"{name}\nend")
    documents = [f"{name}\nend" for name in names]
    assert list(read_texts(tmp_path / "**" / "*")) == "\n".join(documents).split("\n")
    assert list(read_texts(tmp_path / "**" / "*", unit="file")) == documents
    (tmp_path / "a" / "circle").symlink_to(tmp_path)
    assert list(read_texts(tmp_path)) == in_parts(read_texts(tmp_path), 30) == documents
    assert len(list_files(tmp_path, folders=["a-b", "absent"])) == 1


def test_a_folder_says_what_it_left_out(save, tmp_path):
    save("shards/README.md", "About")
    save("shards/info.json", '{"name": "reviews"}')
    save("shards/1.jsonl", json_lines(["a", "b"]))
    save("shards/2.csv", table(texts=["c"]))
    with pytest.warns(UserWarning, match="left out 2 of the 4 files .* README.md"):
        assert list(read_texts(tmp_path / "shards")) == ["a", "b", "c"]
    assert list(read_texts(save("notes/a.md", "x\ny").parent)) == ["x\ny"]
    save("mixed/empty.txt", "")
    assert list(read_texts(tmp_path / "mixed")) == [""]


def test_a_folder_with_two_kinds_of_texts_needs_a_format(save, tmp_path):
    save("a.txt", "Fog")
    save("b.jsonl", json_lines(["Rain"]))
    with pytest.raises(ValueError, match=r"both .*a\.txt and .*b\.jsonl.*format="):
        read_texts(tmp_path)
    for format, expected in ("text", ["Fog"]), ("jsonl", ["Rain"]):
        with pytest.warns(UserWarning, match="left out 1 of the 2 files"):
            assert list(read_texts(tmp_path, format=format)) == expected


def test_paths_that_give_nothing_are_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        read_texts(tmp_path / "absent.txt")
    with pytest.raises(FileNotFoundError, match="nothing matches"):
        read_texts(tmp_path / "*.txt")
    with pytest.raises(ValueError, match="has no files"):
        read_texts(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="no regular file"):
        read_texts(tmp_path / "pipe")


def test_many_paths(save, monkeypatch, tmp_path):
    paths = [save("b.txt", "one\ntwo"), save("a.csv", "text\nthree")]
    names, expected = [str(path) for path in paths], ["one", "two", "three"]
    assert list(as_source(paths)) == list(as_source(iter(paths))) == expected
    for strings in names, [str(tmp_path / "*"), "**/*.csv", "s3://a/*.jsonl.gz"]:
        with pytest.raises(ValueError, match=r"name files; pass read_texts\(paths\)"):
            as_source(strings)
    assert list(read_texts(pd.Series(names))) == names
    assert list(as_source(["*", "Why?"])) == ["*", "Why?"]
    monkeypatch.chdir(tmp_path)
    source = read_texts(["b.txt", "a.csv"])
    monkeypatch.chdir(tmp_path.parent)
    assert list(source) == expected


def test_a_fingerprint_follows_files_and_options(save):
    path = save("a.txt", "one\n")
    first = read_texts(path).fingerprint()
    script = f"import nlpdl; print(nlpdl.read_texts({str(path)!r}).fingerprint())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == first
    assert read_texts(path, unit="file").fingerprint() != first
    before = path.stat()
    save("a.txt", "two\n")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read_texts(path).fingerprint() != first
    columns = (["a", "b"], pd.Series(["a", "b"]), ["ab", ""], ["a", "b", ""], ["\ud800"])
    assert len({as_source(column).fingerprint() for column in columns}) == 4


def test_real_files_read_as_pandas_reads_them(data, imdb_sample):
    assert list(read_texts(data / "imdb_sample" / "texts.csv")) == list(imdb_sample["text"])
    path = data / "tencentpretrain" / "datasets" / "book_review" / "dev.tsv"
    expected = pd.read_csv(path, sep="\t", quoting=csv.QUOTE_NONE, keep_default_na=False)
    assert list(read_texts(path)) == list(expected["text_a"])
