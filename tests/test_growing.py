"""Builds keep their finished work, through new files, errors and kills."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from corpora import as_lists, sentences, store_files

from nlpdl import TokenCorpus, Tokenize, read_texts
from nlpdl.corpus.store import verify_store
from nlpdl.text import counting

VOCAB = ["<unk>", "</s>", *(f"w{i}" for i in range(1000))]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and SIGKILL")


class Crawl:
    "A folder of shards, and builds of it that note which files they tokenize."

    def __init__(self, root):
        self.root, self.store, self.seen, self.fails_at = root, root / "store", set(), None
        (root / "shards").mkdir()
        self.pattern = str(root / "shards" / "*.jsonl")

    def write(self, name, n_texts=40, seed=0):
        texts = [f"{name} {text}" for text in sentences(n_texts, f"{name}{seed}")]
        self.file(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def file(self, name):
        return self.root / "shards" / f"{name}.jsonl"

    def build(self, path=None, **options):
        def note(text):
            if text[0] == self.fails_at:
                raise KeyboardInterrupt
            seen.add(text[0])
            return text

        seen = self.seen = set()
        options = {"vocab": VOCAB, "eos": True, "cache_key": "1", "n_workers": 0} | options
        tok = Tokenize("space", rules=[note])
        return TokenCorpus.from_texts(self.pattern, tok, path=path or self.store, **options)

    def tokenizes(self, **options):
        "The files that a build tokenizes, having checked it against a fresh one."
        self.build(**options)
        seen, fresh = "".join(sorted(self.seen)), self.root / "fresh"
        shutil.rmtree(fresh, ignore_errors=True)
        self.build(fresh, **options)
        assert store_files(self.store) == store_files(fresh)
        assert sorted(os.listdir(self.store)) == sorted(os.listdir(fresh))
        return seen

    @property
    def ids_file(self):
        return next(self.store.glob("ids-*"))


@pytest.fixture
def crawl(tmp_path):
    crawl = Crawl(tmp_path)
    for name in "bdf":
        crawl.write(name)
    return crawl


@pytest.mark.parametrize("part_bytes", [400, 2**23])
def test_only_new_and_changed_files_are_tokenized(crawl, part_bytes, monkeypatch):
    monkeypatch.setattr(counting, "PART_BYTES", part_bytes)
    assert crawl.tokenizes() == "bdf" and crawl.tokenizes() == ""
    for name in "gac":
        crawl.write(name)
        assert crawl.tokenizes() == name
    crawl.write("d", seed=1)
    assert crawl.tokenizes() == "d"
    crawl.write("z", n_texts=0)
    assert crawl.tokenizes() == ""
    for name in "gb":
        crawl.file(name).unlink()
        assert crawl.tokenizes() == ""


@pytest.mark.parametrize("change", [{"eos": False}, {"cache_key": "2"}, {"vocab": VOCAB[:-1]}])
def test_other_settings_use_no_earlier_work(crawl, change):
    crawl.build()
    crawl.write("g")
    assert crawl.tokenizes(**change) == "bdfg"


def test_own_code_without_a_key_is_always_run(crawl):
    for _ in range(2):
        crawl.build(cache_key=None)
        assert crawl.seen == set("bdf")


@pytest.mark.parametrize("vocab", [VOCAB, None])
def test_an_interrupted_build_goes_on_where_it_stopped(crawl, vocab):
    crawl.fails_at = "f"
    with pytest.raises(KeyboardInterrupt):
        crawl.build(vocab=vocab)
    crawl.fails_at = None
    crawl.write("b", seed=1)
    with ThreadPoolExecutor(2) as threads:
        assert crawl.tokenizes(vocab=vocab, executor=threads if vocab else None) == "bf"


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda content: content[:-20], lambda _: b"", flipped])
def test_a_damaged_shard_is_made_again(crawl, damage):
    crawl.fails_at = "d"
    with pytest.raises(KeyboardInterrupt):
        crawl.build()
    crawl.fails_at = None
    (shard,) = crawl.store.rglob("*.shard")
    shard.write_bytes(damage(shard.read_bytes()))
    assert crawl.tokenizes() == "bdf"


def test_an_append_copies_no_ids_and_disturbs_no_reader(crawl):
    reader, inode = crawl.build(), crawl.ids_file.stat().st_ino
    before = as_lists(reader)
    crawl.write("g")
    assert as_lists(crawl.build()[:120]) == as_lists(reader) == before
    assert crawl.ids_file.stat().st_ino == inode


def test_a_backup_of_hard_links_is_left_as_it_is(crawl):
    crawl.build()
    backup = shutil.copytree(crawl.store, crawl.root / "backup", copy_function=os.link)
    before = store_files(backup)
    crawl.write("g")
    assert crawl.tokenizes() == "g" and store_files(backup) == before


def test_a_failed_append_leaves_the_old_store_and_no_trace_in_the_next(crawl):
    before, size = as_lists(crawl.build()), crawl.ids_file.stat().st_size
    for name in "gh":
        crawl.write(name)
    crawl.fails_at = "h"
    with pytest.raises(KeyboardInterrupt):
        crawl.build()
    verify_store(crawl.store)
    assert as_lists(TokenCorpus.open(crawl.store)) == before
    assert crawl.ids_file.stat().st_size == size
    crawl.fails_at = None
    crawl.file("g").unlink()
    assert crawl.tokenizes() == "h"


@pytest.mark.parametrize("kind", ["ids", "offsets", "parts"])
def test_damage_does_not_pass_into_a_grown_store(crawl, kind):
    crawl.build()
    content = bytearray((file := next(crawl.store.glob(f"{kind}-*"))).read_bytes())
    content[16] ^= 1
    file.write_bytes(content)
    crawl.write("g")
    assert crawl.tokenizes() == "bdfg"


def test_records_skipped_by_kept_work_are_still_reported(crawl):
    def build():
        texts = read_texts(crawl.pattern, missing="skip")
        with pytest.warns(UserWarning) as caught:
            TokenCorpus.from_texts(texts, "space", vocab=VOCAB, path=crawl.store)
        return [str(warning.message) for warning in caught]

    crawl.file("c").write_text('{"text": "w1"}\n{"text": null}\n')
    first = build()
    crawl.write("g")
    assert build() == first and "c.jsonl" in first[0]


def test_at_every_step_of_an_append_one_whole_store_is_there(crawl, monkeypatch):
    crawl.build()
    crawl.write("g")
    moments = []

    def with_snapshot(step):
        def snapshot_and_step(*args, **kwargs):
            moments.append(shutil.copytree(crawl.store, crawl.root / str(len(moments))))
            return step(*args, **kwargs)

        return snapshot_and_step

    with monkeypatch.context() as patch:
        for name in ["replace", "unlink", "fsync", "link", "truncate"]:
            patch.setattr(os, name, with_snapshot(getattr(os, name)))
        crawl.build()
    assert {len(TokenCorpus.open(moment)) for moment in moments} == {120, 160}
    for moment in moments:
        verify_store(moment)
        crawl.build(moment)
        assert crawl.seen <= {"g"} and store_files(moment) == store_files(crawl.store)
        assert not list(moment.glob(".nlpdl-build-*"))


def check_killed_builds(root, client=None):
    "Kill builds at random moments. Each must leave the old store or the new, and then finish."
    crawl, executor = Crawl(root), client and client.get_executor()
    vocabs = {"counting": None, "fixed": VOCAB, "append": VOCAB}
    folders = {kind: [str(root / f"{kind}-{n}") for n in range(6)] for kind in vocabs}

    def build(kind, path, executor=None):
        options = {"vocab": vocabs[kind], "path": path, "executor": executor}
        return TokenCorpus.from_texts(crawl.pattern, "space", **options)

    for name in "abc":
        crawl.write(name, 10)
    for folder in folders["append"]:
        build("append", folder)
    for name in "defg":
        crawl.write(name, 10)
    jobs = [[vocabs[kind], folders[kind]] for kind in vocabs]
    task = json.dumps([crawl.pattern, client and client.scheduler.address, jobs])
    script = Path(__file__).with_name("killed_builds.py")
    done = subprocess.run([sys.executable, script, task], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    assert [b"-9" in codes for codes in done.stdout.splitlines()] == [True] * 3

    for kind in vocabs:
        build(kind, root / kind)
        for folder in map(Path, folders[kind]):
            if kind == "append" or (folder / "nlpdl-store.json").exists():
                verify_store(folder)
                assert len(TokenCorpus.open(folder)) in ({30, 70} if kind == "append" else {70})
            build(kind, folder, executor)
            assert store_files(folder) == store_files(root / kind)


@posix_only
def test_a_build_on_threads_finishes_after_a_kill_at_any_moment(tmp_path):
    check_killed_builds(tmp_path)
