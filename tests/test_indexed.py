"""Opening and exporting the files of fairseq, Megatron-LM and nanoGPT."""

import os
import pickle
import shutil
import struct
from functools import partial

import numpy as np
import pytest
from corpora import as_lists
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import TokenCorpus, Vocab
from nlpdl.corpus.indexed import read_index

SHARED_CODES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 8: "u2"}
DOCS = [[4, 5, 2], [], [6, 2]]
LAYOUTS = ["fairseq", "megatron", "multimodal"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return tmp_path_factory.mktemp("indexed") / "train.de-en.en"


def write_pair(prefix, docs, layout, code=8, dtype="u2", version=1):
    "Write both files, and return the path of the index."
    n, lengths = len(docs), np.array([len(doc) for doc in docs], "<i4")
    positions = (lengths.cumsum() - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", version, code, n)
    body = lengths.tobytes() + positions.astype("<i8").tobytes()
    if layout != "fairseq":
        head += struct.pack("<Q", 3)
        body += struct.pack("<3q", 0, n // 2, n) + bytes(n if layout == "multimodal" else 0)
    index, ids = (prefix.with_name(prefix.name + suffix) for suffix in (".idx", ".bin"))
    ids.write_bytes(np.array(sum(docs, []), f"<{dtype}").tobytes())
    index.write_bytes(head + body)
    return index


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_integer_type_reads_back(prefix, layout, tmp_path):
    codes = SHARED_CODES | ({9: "u4", 10: "u8"} if layout == "fairseq" else {})
    for code, dtype in codes.items():
        docs = [*DOCS, [min(np.iinfo(dtype).max, 2**62)]]
        index = write_pair(prefix, docs, layout, code, dtype)
        corpus = TokenCorpus.open_indexed(prefix)
        corpus.save(tmp_path)
        copies = [TokenCorpus.open_indexed(index), pickle.loads(pickle.dumps(corpus))]
        assert all(as_lists(c) == docs for c in [corpus, *copies, TokenCorpus.open(tmp_path)])
    write_pair(prefix, [], layout)
    assert len(TokenCorpus.open_indexed(prefix)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "fairseq", "code": 6, "dtype": "f8"}, "floating-point"),
        ({"layout": "megatron", "code": 7, "dtype": "f4"}, "floating-point"),
        ({"layout": "megatron", "code": 9, "dtype": "u4"}, "unknown type"),
        ({"layout": "fairseq", "code": 4}, "disagree at sequence 1"),
        ({"layout": "fairseq", "version": 2}, "version 2"),
    ],
)
def test_other_types_and_versions_are_refused(prefix, options, message):
    write_pair(prefix, DOCS, **options)
    with pytest.raises(ValueError, match=message):
        TokenCorpus.open_indexed(prefix)


def test_the_old_form_and_a_wrong_vocab_are_refused(prefix):
    index = write_pair(prefix, DOCS, "fairseq")
    with pytest.raises(ValueError, match="id 6, but the vocab has 3 tokens"):
        TokenCorpus.open_indexed(prefix, ["a", "b", "c"])
    index.write_bytes(b"TNTIDX\0\0" + bytes(40))
    with pytest.raises(ValueError, match="--dataset-impl mmap"):
        TokenCorpus.open_indexed(prefix)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_a_file_cut_anywhere_is_refused(prefix, layout, suffix):
    file = write_pair(prefix, DOCS, layout).with_suffix(suffix)
    content = file.read_bytes()
    for size in range(len(content)):
        file.write_bytes(content[:size])
        with pytest.raises(ValueError, match=file.name):
            TokenCorpus.open_indexed(prefix)


@settings(max_examples=300)
@given(st.sampled_from(LAYOUTS), st.integers(0, 96), st.binary(min_size=1, max_size=8))
def test_a_damaged_index_is_refused_or_harmless(prefix, layout, start, junk):
    index = write_pair(prefix, DOCS, layout)
    content = index.read_bytes()
    index.write_bytes(content[:start] + junk + content[start + len(junk) :])
    try:
        corpus = TokenCorpus.open_indexed(prefix)
    except ValueError as error:
        assert prefix.name in str(error)
    else:
        assert as_lists(corpus) == DOCS


def test_fairseqs_own_output(data):
    folder = data / "fairseq" / "iwslt14.tokenized.de-en"
    vocab = Vocab.load(folder / "dict.en.txt", "fairseq")
    corpus = TokenCorpus.open_indexed(folder / "valid.de-en.en", vocab)
    assert corpus.decode(0) == "it &apos;s that pyrami@@ d . </s>"
    assert np.all(corpus.ids[corpus.starts + corpus.lengths - 1] == vocab.get("</s>"))
    assert isinstance(corpus._contents.ids.base, np.memmap)
    for language, n_tokens in [("de", 4_035_591), ("en", 3_949_114)]:
        _, offsets = read_index(folder / f"train.de-en.{language}.idx")
        assert (len(offsets) - 1, offsets[-1]) == (160_239, n_tokens)


def test_an_id_far_into_the_file_counts_in_fingerprints_and_pickles(tmp_path):
    ids = np.zeros(2**20 + 9, np.uint16)
    TokenCorpus.from_flat(ids, [len(ids)]).export(tmp_path / "a")
    corpus = TokenCorpus.open_indexed(tmp_path / "a")
    before, sent = corpus.fingerprint(), pickle.dumps(corpus)
    ids[-1] = 1
    ids.tofile(tmp_path / "a.bin")
    os.utime(tmp_path / "a.bin", (9, 9))
    assert TokenCorpus.open_indexed(tmp_path / "a").fingerprint() != before
    with pytest.raises(ValueError, match="other data"):
        pickle.loads(sent)


@pytest.mark.parametrize(
    ("format", "vocab_size", "code", "letter"),
    [
        ("megatron", 7, 8, "H"),
        ("megatron", 65_499, 8, "H"),
        ("megatron", 65_500, 4, "i"),
        ("fairseq", 65_499, 8, "H"),
        ("fairseq", 65_500, 9, "I"),
        ("nanogpt", 70_000, None, "H"),
    ],
)
def test_the_bytes_of_an_export(tmp_path, format, vocab_size, code, letter):
    vocab = Vocab(map(str, range(vocab_size)))
    first, second = (TokenCorpus.from_ids(docs, vocab) for docs in ([[1], DOCS[0]], DOCS[1:]))
    TokenCorpus.concat([first[1:], second]).export(tmp_path / "train.en", format)
    expected, size = (
        {"train.en.bin": struct.pack(f"<5{letter}", 4, 5, 2, 6, 2)},
        struct.calcsize(letter),
    )
    sequences = struct.pack("<3i3q", 3, 0, 2, 0, 3 * size, 3 * size)
    if format == "megatron":
        sequences = struct.pack("<Q", 4) + sequences + struct.pack("<4q", 0, 1, 2, 3)
    if code:
        expected["train.en.idx"] = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, 3) + sequences
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == expected


def test_an_export_equals_what_fairseq_wrote(data, tmp_path):
    folder = data / "fairseq" / "iwslt14.tokenized.de-en"
    vocab = Vocab.load(folder / "dict.en.txt", "fairseq")
    theirs = TokenCorpus.open_indexed(folder / "valid.de-en.en", vocab)
    texts = [theirs.decode(row).removesuffix(" </s>") for row in range(len(theirs))]
    TokenCorpus.from_texts(texts, "space", vocab=vocab, eos=True).export(tmp_path / "a", "fairseq")
    for suffix in [".bin", ".idx"]:
        assert (tmp_path / f"a{suffix}").read_bytes() == (
            folder / f"valid.de-en.en{suffix}"
        ).read_bytes()


@pytest.mark.parametrize(("format", "largest"), [("nanogpt", 2**16 - 1), ("megatron", 2**31 - 1)])
def test_an_id_that_does_not_fit_is_refused_and_the_old_files_stay(tmp_path, format, largest):
    TokenCorpus.from_ids([[largest]]).export(tmp_path / "a", format)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=f"id {largest + 1:,}, which doesn't fit"):
        TokenCorpus.from_ids([[1], [largest + 1]]).export(tmp_path / "a", format)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_export_leaves_out_fields_only_if_asked(tmp_path):
    corpus = TokenCorpus.from_ids([[1]], fields={"tags": [[0]]})
    with pytest.raises(ValueError, match="tags.*drop_fields=True"):
        corpus.export(tmp_path / "a")
    corpus.export(tmp_path / "a", drop_fields=True)
    assert TokenCorpus.open_indexed(tmp_path / "a")[0].tolist() == [1]


def test_at_no_step_of_an_export_does_an_index_describe_other_ids(tmp_path, monkeypatch):
    old, out, moments = TokenCorpus.from_ids([[7], [8, 9]]), tmp_path / "out", []
    old.export(out / "a")

    def watched(call):
        def step(*args, **kwargs):
            moments.append(shutil.copytree(out, tmp_path / str(len(moments))))
            return call(*args, **kwargs)

        return step

    with monkeypatch.context() as patch:
        for name in ["replace", "unlink", "fsync"]:
            patch.setattr(os, name, watched(getattr(os, name)))
        old[::-1].export(out / "a")
    found = set()
    for folder in moments:
        if (folder / "a.idx").exists():
            found.add(str([doc.tolist() for doc in TokenCorpus.open_indexed(folder / "a")]))
        old.export(folder / "a")
        assert sorted(os.listdir(folder)) == ["a.bin", "a.idx"]
    assert found == {"[[7], [8, 9]]", "[[8, 9], [7]]"}


@pytest.mark.parametrize("kind", ["ids", "field.tags"])
def test_damage_in_a_store_is_not_passed_on(tmp_path, kind):
    sound = TokenCorpus.from_ids([[1, 2], [3]], fields={"tags": [[0, 1], [2]]})
    sound.save(tmp_path / "store")
    next((tmp_path / "store").glob(f"{kind}-*")).write_bytes(bytes([1, 1, 1]))
    stored = TokenCorpus.open(tmp_path / "store")
    for corpus in (stored, stored[:1], TokenCorpus.concat([sound, stored])):
        for copy in (
            partial(corpus.save, tmp_path / "copy"),
            partial(corpus.export, tmp_path / "copy", drop_fields=True),
            corpus.with_fields,
        ):
            with pytest.raises(ValueError, match=f"damaged: .*{kind}-"):
                copy()
    assert os.listdir(tmp_path) == ["store"]
