"""Stores: reuse, crashes, rivals, damage and memory."""

import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from corpora import as_lists, sentences, store_files
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import TokenCorpus, Tokenize, Vocab
from nlpdl.corpus import store
from nlpdl.corpus.store import verify_store
from nlpdl.text import counting
from nlpdl.text.engine import core as engine

MANIFEST = "nlpdl-store.json"
SAMPLE = Path(__file__).parent / "formats" / "store-v1"
RELEASED = "b454f61f0f7f8cfe"  # The fingerprint that the first release gave the sample
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def source(tmp_path):
    file = tmp_path / "texts.txt"
    file.write_text("\n".join(sentences(500)), encoding="utf-8")
    return file


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


def start(script, *arguments):
    prelude = "import os, sys; from nlpdl import TokenCorpus; source, folder = sys.argv[1:]\n"
    command = [sys.executable, "-c", prelude + script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def stamp(folder):
    "Changes whenever the store is written."
    status = (folder / MANIFEST).stat()
    return status.st_ino, status.st_mtime_ns


def test_a_store_keeps_the_vocab_and_the_tokenizer(folder):
    corpus = TokenCorpus.from_texts(["a|b c|a"], Tokenize("space", delimiter="|"), min_freq=1)
    corpus.save(folder)
    TokenCorpus.open(folder).save(folder)
    stored = TokenCorpus.open(str(folder))
    assert stored.vocab == corpus.vocab and stored.vocab.w2c == corpus.vocab.w2c
    assert stored.tokenizer("x y|z") == ["x y", "z"] and stored.decode(0) == corpus.decode(0)
    assert isinstance(stored._contents.ids.base, np.memmap)


def test_a_store_decodes_without_the_users_rules(folder):
    built = TokenCorpus.from_texts(["a b"], Tokenize("char", rules=[str.upper]), min_freq=1)
    built.save(folder)
    stored = TokenCorpus.open(folder)
    assert stored.lacks_tokenizer and not built.lacks_tokenizer
    assert stored.tokenizer is None and stored.decode(0) == built.decode(0) == "A B"


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    for name in ["HOME", "USERPROFILE"]:
        monkeypatch.setenv(name, str(tmp_path))
    corpus = TokenCorpus.from_texts(["a"], "space", path="~/store")
    corpus.vocab.save("~/vocab.json")
    assert sorted(os.listdir(tmp_path)) == ["store", "vocab.json"]
    assert TokenCorpus.open("~/store").vocab == Vocab.load("~/vocab.json")


def test_id_69999_reads_back(folder):
    vocab = Vocab(f"w{i}" for i in range(70_000))
    TokenCorpus.from_texts(["w69999 w0"], "space", vocab=vocab, path=folder)
    assert TokenCorpus.open(folder)[0].tolist() == [69_999, 0]
    built = TokenCorpus.from_texts(
        [" ".join(vocab)], "space", min_freq=1, max_vocab=None, path=folder
    )
    assert built.decode(0).split() == vocab


def test_version_1_opens():
    verify_store(SAMPLE)
    corpus = TokenCorpus.open(SAMPLE)
    assert as_lists(corpus) == [[2, 3, 0, 0, 2, 3], [], [4, 2]]
    assert corpus.decode(0) == "to be <unk> <unk> to be" and corpus.vocab.pad_idx == 1
    assert corpus.tokenizer("a  b") == ["a", "b"]


def test_version_2_opens():
    verify_store(folder := SAMPLE.with_name("store-v2"))
    corpus = TokenCorpus.open(folder)
    assert corpus.eos and corpus.decode(0) == "to be </s>"
    assert corpus.gather([2, 1], field="tags").tolist() == [2, -100, -100]
    assert corpus.fingerprint() == "1595de119c057294-4e646e40b2f8aabe"


def test_a_pickle_of_a_version_1_store_still_loads():
    call = f"cnlpdl.corpus.contents\n_reopen\n(V{RELEASED}\nNcnlpdl.corpus.store\nopen_store\n"
    sent = call.encode() + pickle.dumps(SAMPLE, 0)[:-1] + b"tR."
    corpus = TokenCorpus(pickle.loads(sent))
    assert corpus.decode(2) == TokenCorpus.open(SAMPLE).decode(2)
    assert corpus.fingerprint().startswith(f"{RELEASED}-")


def test_a_million_stored_documents_pickle_small(folder, monkeypatch):
    ids = np.arange(10**6) % 50_000
    with store.scratch_folder(folder) as scratch:
        vocab = Vocab(map(str, range(50_000)))
        store.write_store(scratch, [(ids, np.ones_like(ids))], np.dtype("u2"), vocab, None)
    monkeypatch.chdir(folder.parent)
    corpus = TokenCorpus.open(folder.name)
    assert corpus.lengths.sum() == 10**6
    whole, half = pickle.dumps(corpus), pickle.dumps(corpus[1::2])
    assert max(len(whole), len(half)) < 2000
    monkeypatch.chdir(folder)
    assert pickle.loads(whole).decode(-1) == "49999" and pickle.loads(half).decode(1) == "3"

    TokenCorpus.from_ids([[1]]).save(folder)
    assert corpus.decode(-1) == "49999"
    with pytest.raises(ValueError, match="other data"):
        pickle.loads(whole)


def test_a_store_is_reused_only_while_nothing_changes(source, folder):
    def is_rebuilt(tok="space", texts=source, **options):
        before = stamp(folder)
        corpus = TokenCorpus.from_texts(texts, tok, path=folder, **options)
        assert as_lists(corpus) == as_lists(TokenCorpus.from_texts(texts, tok, **options))
        return stamp(folder) != before

    TokenCorpus.from_texts(source, "space", path=folder)
    assert not is_rebuilt(n_workers=0)
    changes = [
        {"min_freq": 2},
        {"min_freq": 2, "max_vocab": 50},
        {"vocab": ["<unk>", "w1"]},
        {"vocab": ["<unk>", "w2"]},
        {"vocab": Vocab(["<unk>", "w2"], unk="w2")},
        {"tok": Tokenize("space", rules=[lambda text: text.replace("1", "2")]), "cache_key": "2"},
        {"tok": Tokenize("space", rules=[lambda text: text.replace("1", "3")]), "cache_key": "3"},
        {"eos": True},
        {"texts": ["a b"]},
        {"texts": ["a c"]},
        {},
    ]
    for change in changes:
        assert is_rebuilt(**change) and not is_rebuilt(**change), change
    source.write_bytes(source.read_bytes().replace(b"w1", b"w2"))
    assert is_rebuilt()
    assert len(store_files(folder)) == 5


def test_a_generator_or_a_damaged_store_builds_anew(source, folder):
    for text in ["a", "b"]:
        corpus = TokenCorpus.from_texts(iter([text]), "space", min_freq=1, path=folder)
        assert corpus.decode(0) == text
    TokenCorpus.from_texts(source, "space", path=folder)
    clean = store_files(folder)
    for name in clean:
        (folder / name).write_bytes(clean[name][:-2])
        TokenCorpus.from_texts(source, "space", path=folder)
        assert store_files(folder) == clean


@pytest.mark.parametrize("keeps_its_time", [False, True])
def test_a_changed_id_is_built_again(source, folder, keeps_its_time):
    TokenCorpus.from_texts(source, "space", path=folder)
    clean, file = store_files(folder), next(folder.glob("ids-*"))
    file.write_bytes(bytes([clean[file.name][0] ^ 1]) + clean[file.name][1:])
    if keeps_its_time:
        os.utime(file, (0, 0))
        with pytest.raises(ValueError, match="build it again"):
            verify_store(folder)
    TokenCorpus.from_texts(source, "space", path=folder)
    assert store_files(folder) == clean


def test_a_rebuild_does_not_replace_files_that_may_be_mapped(folder):
    def inodes():
        return {file.name: file.stat().st_ino for file in folder.glob("*.bin")}

    held = TokenCorpus.from_texts(iter(["a b"]), "space", min_freq=1, path=folder)
    before = inodes()
    TokenCorpus.from_texts(iter(["c d"]), "space", min_freq=1, path=folder)
    assert inodes() == before and held.decode(0) == "a b"
    assert TokenCorpus.open(folder).decode(0) == "c d"


def test_a_pickle_refuses_a_store_with_equal_ids_and_other_words(folder):
    sent = pickle.dumps(TokenCorpus.from_texts(["good"], "space", min_freq=1, path=folder))
    TokenCorpus.from_texts(["awful"], "space", min_freq=1, path=folder)
    with pytest.raises(ValueError, match="other data"):
        pickle.loads(sent)


def test_lost_documents_are_never_published(folder):
    rule = Tokenize("space", rules=[lambda text: next(iter(text.split()))])
    with pytest.raises(RuntimeError, match="StopIteration"):
        TokenCorpus.from_texts(["a", "", "b"], rule, path=folder)
    with pytest.raises(RuntimeError, match="disagree"), store.scratch_folder(folder) as scratch:
        store.write_store(scratch, [(np.uint8([1, 2]), np.array([3]))], np.dtype("u1"), None, None)
    assert not store_files(folder)


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus, url = TokenCorpus.from_ids([[1]]), "memory://out/store"
    for use in [corpus.save, corpus.export, TokenCorpus.open, TokenCorpus.open_indexed]:
        with pytest.raises(ValueError, match="is a URL"):
            use(url)
    with pytest.raises(ValueError, match="is a URL"):
        TokenCorpus.from_texts(["a"], "space", path=url)
    assert not os.listdir()


def test_only_a_store_is_ever_replaced(source, folder):
    before = source.read_bytes()
    for path in [source, source.parent]:
        with pytest.raises(FileExistsError, match="not a store"):
            TokenCorpus.from_texts(source, "space", path=path)
        with pytest.raises(FileExistsError, match="not a store"):
            TokenCorpus.from_ids([[1]]).save(path)
    assert os.listdir(source.parent) == [source.name] and source.read_bytes() == before

    TokenCorpus.from_ids([[1]]).save(folder)
    (folder / "notes.txt").write_text("mine")
    TokenCorpus.from_ids([[2]]).save(folder)
    assert (folder / "notes.txt").read_text() == "mine"


def test_at_every_step_of_a_replacement_one_whole_store_is_there(folder, tmp_path, monkeypatch):
    old, new = TokenCorpus.from_ids([[0]], ["old"]), TokenCorpus.from_ids([[1, 1]], ["a", "new"])
    old.save(folder)
    moments = []

    def with_snapshot(step):
        def snapshot_and_step(*args, **kwargs):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return step(*args, **kwargs)

        return snapshot_and_step

    with monkeypatch.context() as patch:
        for name in ["replace", "unlink", "fsync"]:
            patch.setattr(os, name, with_snapshot(getattr(os, name)))
        new.save(folder)
    assert {TokenCorpus.open(moment).decode(0) for moment in moments} == {"old", "new new"}
    for moment in moments:
        verify_store(moment)
        new.save(moment)
        assert sorted(os.listdir(moment)) == sorted(os.listdir(folder))


def test_opening_during_a_replacement_gives_the_new_store(folder, monkeypatch):
    TokenCorpus.from_ids([[1]]).save(folder)

    def replace_then_open(*args):
        monkeypatch.undo()
        TokenCorpus.from_ids([[2]]).save(folder)
        return store.StoreContents(*args)

    monkeypatch.setattr(store, "StoreContents", replace_then_open)
    assert as_lists(TokenCorpus.open(folder)) == [[2]]


OUT_OF_SPACE = """
import resource
for limit in [0, 300, 5000, 12000]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        TokenCorpus.from_texts(source, "space", min_freq=1, path=folder)
    except OSError:
        print("full")
"""


@posix_only
def test_a_build_that_runs_out_of_space_leaves_the_old_store(source, folder):
    TokenCorpus.from_ids([[1]]).save(folder)
    before, names = store_files(folder), sorted(os.listdir(folder))
    with start(OUT_OF_SPACE, source, folder) as process:
        assert process.communicate(timeout=120)[0].split() == ["full"] * 4
    assert store_files(folder) == before and sorted(os.listdir(folder)) == names


RIVAL = """
import time
from nlpdl.corpus import build
write = build.write_arrays
def slow_write(*args):
    print("built")
    time.sleep(0.5)
    return write(*args)
build.write_arrays = slow_write
print("ready", flush=True)
input()
TokenCorpus.from_texts(source, "space", path=folder)
print(TokenCorpus.open(folder).fingerprint())
"""


def test_of_four_processes_one_builds_and_all_succeed(source, folder):
    rivals = [start(RIVAL, source, folder) for _ in range(4)]
    try:
        assert [rival.stdout.readline() for rival in rivals] == ["ready\n"] * 4
        for rival in rivals:
            print(file=rival.stdin, flush=True)
        said = [word for rival in rivals for word in rival.communicate(timeout=120)[0].split()]
    finally:
        for rival in rivals:
            rival.kill()
    before = stamp(folder)
    fingerprint = TokenCorpus.from_texts(source, "space", path=folder).fingerprint()
    assert sorted(said) == sorted(["built", *[fingerprint] * 4]) and stamp(folder) == before


def test_verify_catches_a_change_to_any_byte(folder):
    shutil.copytree(SAMPLE, folder)
    for name, content in store_files(folder).items():
        for position, byte in enumerate(content):
            # A tab in place of a space or a line feed leaves JSON's meaning as it was.
            for changed in {byte ^ 1, ord("\t")} - {byte}:
                (folder / name).write_bytes(
                    content[:position] + bytes([changed]) + content[position + 1 :]
                )
                with pytest.raises(ValueError, match=name):
                    verify_store(folder)
        (folder / name).write_bytes(content)
    verify_store(folder)


def test_open_catches_cut_grown_and_missing_files(folder):
    shutil.copytree(SAMPLE, folder)
    for name, content in store_files(folder).items():
        for changed in [b"", content[:-1], content[: len(content) // 2], content + bytes(8)]:
            (folder / name).write_bytes(changed)
            with pytest.raises(ValueError, match=name):
                TokenCorpus.open(folder)
        (folder / name).unlink()
        with pytest.raises((ValueError, FileNotFoundError), match=name):
            TokenCorpus.open(folder)
        (folder / name).write_bytes(content)


@settings(max_examples=200)
@given(data=st.data())
def test_a_damaged_store_gives_an_error_or_stays_in_bounds(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "damaged"
    shutil.copytree(SAMPLE, folder, dirs_exist_ok=True)
    file = data.draw(st.sampled_from(sorted(folder.glob("[!.]*"))))
    original = file.read_bytes()
    start, junk = data.draw(st.integers(0, len(original) - 1)), data.draw(st.binary(max_size=9))
    file.write_bytes(original[:start] + junk + original[start + len(junk) :])

    with suppress(ValueError):
        corpus = TokenCorpus.open(folder)
        for row in range(len(corpus)):
            with suppress(ValueError):
                corpus.decode(row)
        assert min(corpus.starts.min(), corpus.lengths.min()) >= 0
        assert (corpus.starts + corpus.lengths).max() <= len(corpus.ids)
    if file.read_bytes() != original:
        with pytest.raises(ValueError):
            verify_store(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": 3}, "newer format version 3"),
        ({"version": "1"}, "damaged"),
        ({"format": "other"}, "not in the nlpdl-store format"),
        ({"id_type": "object"}, "invalid fields"),
        ({"id_type": "uint16"}, "bytes, not"),
        ({"n_tokens": -1}, "invalid fields"),
        ({"n_documents": 10**30}, "bytes, not"),
        ({"sha256": {"ids": "../x", "offsets": "0" * 64}}, "invalid fields"),
    ],
)
def test_a_manifest_with_a_right_checksum_is_still_checked(folder, fields, message):
    shutil.copytree(SAMPLE, folder)
    manifest = json.loads((folder / MANIFEST).read_text()) | fields
    del manifest["checksum"]
    checksum = hashlib.sha256(json.dumps(manifest, indent=1, sort_keys=True).encode()).hexdigest()
    (folder / MANIFEST).write_text(json.dumps(manifest | {"checksum": checksum}))
    with pytest.raises(ValueError, match=message):
        TokenCorpus.open(folder)


def test_a_newer_store_is_not_built_over(folder):
    shutil.copytree(SAMPLE, folder)
    (folder / MANIFEST).write_text(json.dumps({"format": "nlpdl-store", "version": 3}))
    before = store_files(folder)
    with pytest.raises(ValueError, match="newer format version 3"):
        TokenCorpus.from_texts(["a"], "space", path=folder)
    assert store_files(folder) == before


def peak_heap(texts, folder, **options):
    "The most bytes that Python, numpy and Arrow hold while `texts` are built to disk."
    arrow = [pa.total_allocated_bytes()]

    def watched():
        for row, text in enumerate(texts):
            if row % 1000 == 0:
                arrow.append(pa.total_allocated_bytes())
            yield text

    tracemalloc.start()
    try:
        TokenCorpus.from_texts(watched(), "space", path=folder, n_workers=0, **options)
        return tracemalloc.get_traced_memory()[1] + max(arrow) - arrow[0]
    finally:
        tracemalloc.stop()


def test_ten_times_the_documents_take_no_more_heap_than_their_offsets(folder, monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", 2**17)
    texts = sentences(1000)
    peaks = [peak_heap((text for _ in range(n) for text in texts), folder) for n in (1, 10, 100)]
    assert peaks[2] - peaks[1] < 8 * 100_000


def test_endless_new_words_take_bounded_memory_with_a_given_vocab(folder, monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", 2**16)
    monkeypatch.setattr(engine, "_MOST_BYTES", 2**16)
    peaks = [
        peak_heap((f"a{i} b{i} the" for i in range(n)), folder, vocab=["<unk>", "the"])
        for n in (10, 10_000, 100_000)
    ]
    assert peaks[2] - peaks[1] < 8 * 100_000
    assert TokenCorpus.open(folder).decode(99_999) == "<unk> <unk> the"
