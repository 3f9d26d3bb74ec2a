"""Builds on a real Dask cluster on loopback."""

import os

import psutil
import pytest
from corpora import sentences, store_files
from distributed import Client, LocalCluster
from test_growing import check_killed_builds, posix_only

from nlpdl import TokenCorpus, Vocab


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def source(tmp_path):
    file = tmp_path / "texts.txt"
    file.write_text("\n".join(sentences(4000)), encoding="utf-8")
    return file


def test_a_cluster_counts_and_builds_as_one_machine_does(client, source):
    vocab = Vocab.build(source, unk="<unk>", min_freq=20, executor=client.get_executor())
    assert list(vocab.w2c.items()) == list(
        Vocab.build(source, unk="<unk>", min_freq=20).w2c.items()
    )
    there = TokenCorpus.from_texts(source, "space", vocab=vocab, executor=client.get_executor())
    assert there.fingerprint() == TokenCorpus.from_texts(source, "space", vocab=vocab).fingerprint()


@posix_only
def test_a_build_on_a_cluster_finishes_after_its_caller_is_killed(client, tmp_path):
    check_killed_builds(tmp_path, client)


def test_the_store_is_the_same_though_a_worker_is_killed_midway(client, source, tmp_path):
    executor, shards_at_kill = client.get_executor(), []
    victim = psutil.Process(min(client.run(os.getpid).values()))
    submit, submitted = executor.submit, []

    def submit_and_kill(*args):
        submitted.append(submit(*args))
        if len(submitted) == 20:
            shards_at_kill.extend((tmp_path / "cluster").rglob("*.shard"))
            victim.kill()
        return submitted[-1]

    executor.submit = submit_and_kill
    TokenCorpus.from_texts(source, "space", path=tmp_path / "cluster", executor=executor)
    TokenCorpus.from_texts(source, "space", path=tmp_path / "local")
    assert shards_at_kill and len(submitted) > 40 and not victim.is_running()
    assert store_files(tmp_path / "cluster") == store_files(tmp_path / "local")
