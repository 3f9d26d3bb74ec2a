"""Shards on real HTTP and S3 servers, and in archives: all their texts, or an error."""

import gzip
import io
import json
import os
import tarfile
import threading
import zipfile
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import pyarrow as pa
import pytest
from pyarrow import parquet

from nlpdl import TokenCorpus, read_texts
from nlpdl.io.columns import Skipped
from nlpdl.io.files import read_text
from nlpdl.io.frames import as_frame

TEXTS = [f"shard {n // 50} café {n}" for n in range(200)]


def json_lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "site" / "shards"
    (folder / "more").mkdir(parents=True)
    (folder / "0 é.jsonl.gz").write_bytes(gzip.compress(json_lines(TEXTS[:50])))
    (folder / "1.jsonl.zst").write_bytes(pa.compress(json_lines(TEXTS[50:100]), "zstd"))
    parquet.write_table(pa.table({"text": TEXTS[100:150]}), folder / "2.parquet")
    (folder / "more" / "3.jsonl").write_bytes(json_lines(TEXTS[150:]))
    return folder


class Handler(SimpleHTTPRequestHandler):
    "Serves a folder, with no byte ranges. `server.faults` counts the requests that are to fail."

    def has_fault(self, kind):
        self.server.faults[kind, self.path] -= 1
        return self.server.faults[kind, self.path] >= 0

    def send_head(self):
        return self.send_error(503) if self.has_fault("busy") else super().send_head()

    def send_header(self, name, value):
        is_hidden = name == "Last-Modified" and self.server.hides_dates
        is_cut = self.command == "GET" and self.server.faults["unsized", self.path] > 0
        if not is_hidden and not (is_cut and name == "Content-Length"):
            super().send_header(name, value)

    def copyfile(self, source, out):
        data = source.read()
        is_cut = self.has_fault("cut") or self.has_fault("unsized")
        out.write(data[: data.index(b"\n") + 1] if is_cut else data)

    def log_message(self, *args):
        pass


@pytest.fixture
def web(shards, monkeypatch):
    monkeypatch.setattr("nlpdl.io.remote._WAITS", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=shards.parent)) as server:
        server.faults, server.hides_dates = Counter(), False
        server.url = f"http://127.0.0.1:{server.server_port}/shards"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket(shards, monkeypatch):
    import s3fs
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    options["client_kwargs"] = {"region_name": "eu-west-1"}
    files = s3fs.S3FileSystem(**options)
    files.mkdir("crawl")
    files.put(f"{shards}/", "crawl/shards", recursive=True)
    yield files, options
    urlopen(f"{endpoint}/moto-api/reset", data=b"").close()  # Its buckets outlive the server.
    server.stop()


@pytest.fixture(scope="module")
def dask():
    from distributed import Client

    with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as c:
        yield c.get_executor()


def built(source, **options):
    corpus = TokenCorpus.from_texts(source, "space", min_freq=1, progress=False, **options)
    return [corpus.decode(i) for i in range(len(corpus))]


def test_globs_folders_and_files_over_http(web):
    for address in ("/**/*", "", "/"):
        assert list(read_texts(web.url + address)) == TEXTS
    assert list(read_texts(f"{web.url}/*.jsonl.*")) == TEXTS[:100]
    assert list(read_texts(f"{web.url}/*/[0-9].jsonl")) == TEXTS[150:]
    assert list(as_frame(f"{web.url}/2.parquet?version=2")["text"]) == TEXTS[100:150]
    with pytest.raises(FileNotFoundError, match="nothing matches"):
        read_texts(f"{web.url}/*.txt")
    with pytest.raises(FileNotFoundError, match=r"absent\.txt$"):
        read_texts(f"{web.url}/absent.txt?token=secret")


@pytest.mark.parametrize(
    "fault",
    [
        ("busy", "/shards/more/"),
        ("busy", "/shards/more/3.jsonl"),
        ("cut", "/shards/more/3.jsonl"),
        ("unsized", "/shards/more/3.jsonl"),
    ],
    ids=" ".join,
)
def test_a_failed_request_is_made_again_or_reported(web, tmp_path, fault):
    web.faults[fault] = 3
    assert built(f"{web.url}/**/*") == TEXTS and web.faults[fault] <= 0
    web.faults[fault] = 1000
    with pytest.raises(OSError, match="shards/more.* can't be fetched"):
        built(read_texts(f"{web.url}/**/*", on_error="skip"), path=tmp_path / "store")
    with pytest.raises(FileNotFoundError):
        TokenCorpus.open(tmp_path / "store")


def test_a_fingerprint_needs_the_server_to_date_its_files(web, shards):
    source = read_texts(web.url)
    before, parts = source.fingerprint(), list(source.parts(2**20))
    os.utime(shards / "2.parquet", (0, 0))
    assert source.fingerprint() not in (before, None)
    with pytest.raises(ValueError, match=r"2\.parquet changed while"):
        list(parts[2].batches(Skipped()))
    web.hides_dates = True
    assert {source.fingerprint(), *(part.key for part in source.parts(2**20))} == {None}


def test_s3_on_threads_and_on_dask(bucket, dask, tmp_path):
    files, options = bucket
    source = read_texts("s3://crawl/shards/**/*", storage_options=options)
    assert built(source, n_workers=2) == built(source, executor=dask, path=tmp_path / "a") == TEXTS
    files.pipe("crawl/shards/more/3.jsonl", json_lines(["new"]))
    assert built(source, path=tmp_path / "a") == [*TEXTS[:150], "new"]
    files.rm("crawl/shards/2.parquet")
    with pytest.raises(FileNotFoundError, match=r"2\.parquet"):
        built(source)


def test_workers_skip_broken_records_with_one_report(web, shards, dask):
    (shards / "4.jsonl").write_bytes(b'{"text": "cut\n')
    (shards / "5.jsonl").write_bytes(b'\n{"text": "\\ud800"}\n{"text": "\xff"}\n')
    for options in ({"n_workers": 2}, {"executor": dask}):
        with pytest.raises(ValueError, match=r"line 1 of http://\S*/4\.jsonl isn't valid JSON"):
            built(web.url, **options)
        with pytest.warns(UserWarning, match=r"3 rows .*4\.jsonl.*line 2.*line 3") as caught:
            assert built(read_texts(web.url, on_error="skip"), **options) == TEXTS
        assert sum("skipped" in str(warning.message) for warning in caught) == 1


def test_an_archive_is_its_one_file_or_a_folder(web, shards, dask):
    with zipfile.ZipFile(shards / "one.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/reviews.csv", "id,text\n1,Warm\n2,Dull\n")
        archive.writestr("__MACOSX/export/._reviews.csv", "\0")
    with zipfile.ZipFile(shards / "many.zip", "w") as archive:
        archive.writestr("b.txt", "Rain\non the roof")
        archive.writestr("a/1.txt", "Fog")
    with tarfile.open(shards / "one.tar.gz", "w:gz") as archive:
        member = tarfile.TarInfo("lines.txt")
        member.size = 9
        archive.addfile(member, io.BytesIO(b"Warm\nDull"))
    for folder in (shards, web.url):
        assert list(read_texts(f"{folder}/one.tar.gz")) == ["Warm", "Dull"]
        assert built(f"{folder}/one.zip", executor=dask) == ["Warm", "Dull"]
        assert list(read_texts(f"{folder}/many.zip")) == ["Fog", "Rain\non the roof"]
    with pytest.raises(ValueError, match="holds 2 files"):
        read_text(shards / "many.zip")
    (shards / "one.zip").write_bytes((shards / "one.zip").read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"one\.zip is truncated or damaged"):
        read_texts(shards / "one.zip")


def test_odd_names_are_read_from_a_bucket_and_an_archive(bucket, tmp_path):
    files, options = bucket
    names = ["#general.txt", "?why.txt", "a.txt", "x//b.txt", "x/c.txt"]
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for name in names:
            files.call_s3("put_object", Bucket="crawl", Key=f"logs/{name}", Body=name.encode())
            archive.writestr(name.replace("//", "/"), name)
    assert list(read_texts("s3://crawl/logs/", storage_options=options)) == names
    assert list(read_texts(tmp_path / "logs.zip")) == names
    with zipfile.ZipFile(tmp_path / "logs.zip", "a") as archive:
        archive.writestr("x//d.txt", "")
    with pytest.raises(ValueError, match="two slashes"):
        read_texts(tmp_path / "logs.zip")
