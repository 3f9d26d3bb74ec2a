"""The engine's kernels must give what their twins in Arrow give, within bounds, on any threads."""

import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
import pytest
from engine_forms import FORMS, using
from hypothesis import given, settings
from hypothesis import strategies as st
from stem_texts import texts_of_stems

from nlpdl import Tokenize, Vocab, kernels
from nlpdl.io.readers import as_source
from nlpdl.text import counting
from nlpdl.text.engine import arrays, compiled, core, steps
from nlpdl.text.engine.arrays import Cuts
from nlpdl.text.engine.core import TAIL, Engine, WordTokens
from nlpdl.text.engine.strings import as_strings, bytes_and_bounds
from nlpdl.text.loops import loading
from nlpdl.text.splitters.rounding import RoundingCheck
from nlpdl.text.tokens import TokenBatch

TEXTS = st.lists(st.text(" abZ@{/\n\0é😀一䷿鿿ꀀ", max_size=150), max_size=8)


@pytest.fixture(params=FORMS)
def form(request):
    with using(request.param):
        yield


def cut_in_python(text, cuts):
    data = text.encode()

    def is_cut(at):
        before, here, after = data[at - 1 : at + 2]
        is_lone = here == 32 and all(
            byte > 32 and byte not in cuts.glue for byte in (before, after)
        )
        is_chinese = "\u4e00".encode() <= data[at : at + 3] <= "\u9fff".encode()
        is_at_mark = any(
            mark in cuts.marks and (bytes([other]).isalpha() or not cuts.needs_letter)
            for mark, other in [(before, here), (here, before)]
        )
        return is_lone or is_at_mark or cuts.chinese and is_chinese

    places = [at + cuts.space_trails for at in range(1, len(data) - 1) if is_cut(at)]
    return ["", *(data[a:b].decode() for a, b in pairwise([0, *places, len(data)])), ""]


def cut(texts, cuts, known):
    (table := steps.StringTable()).number(as_strings(known))
    found = table.find_words(texts, cuts)
    words = steps.steps().resolve_pending(found, table.number(found.pending))
    return pa.LargeListArray.from_arrays(found.offsets, table.strings.take(words)).to_pylist()


CUTS = [Cuts(), Cuts(b"/"), Cuts(b"/", True), Cuts(marks=b"/b"), Cuts(marks=b"/", chinese=True)]
CUTS += [Cuts(b"b", marks=b"/", needs_letter=True)]


@settings(max_examples=150)
@given(TEXTS, st.sampled_from(CUTS))
def test_texts_are_cut_at_lone_spaces_and_where_else_they_may_be(texts, cuts):
    expected = [cut_in_python(text, cuts) for text in texts]
    strings = as_strings(["a b ", *texts, " c d"])[1:-1]
    for form in FORMS:
        with using(form), patch.object(arrays, "_CUT_BYTES", 200):
            assert cut(strings, cuts, known=["a", " b", "一"]) == expected


def test_the_words_of_long_and_of_many_texts_are_cut_alike(form):
    rng = random.Random(0)
    texts = ["/" * 5000, *[""] * 3000, " ".join(similar_strings(5000, rng)), *["a b"] * 1000]
    cuts = Cuts(marks=b"/")
    assert cut(as_strings(texts), cuts, ["", "a"]) == [cut_in_python(text, cuts) for text in texts]


def similar_strings(count, rng):
    "Of every size around 8, 16 and 24 bytes, and differing in one byte, which may be zero."
    for _ in range(count):
        letters = ["a"] * rng.randint(0, 35) + ["\0"] * rng.randint(0, 1)
        letters.insert(rng.randint(0, len(letters)), rng.choice(["", "\0", "b", "é", "\x0f"]))
        yield "".join(letters)


@pytest.mark.parametrize("collide", [False, True])
def test_a_table_numbers_strings_as_a_dict_does_while_it_grows(form, collide, monkeypatch):
    if collide:
        monkeypatch.setattr(compiled, "_SEED", 0)
    rng, ours, theirs = random.Random(0), steps.StringTable(), {}
    for count in [0, 1, 1, 2, 3, 7, 30, 300, 1000, 0, 3000]:
        strings = list(similar_strings(count, rng))
        places, distinct = steps.steps().number(as_strings(strings))
        assert ours.find(distinct)[places].tolist() == [theirs.get(s, -1) for s in strings]
        expected = [theirs.setdefault(string, len(theirs)) for string in strings]
        assert ours.number(as_strings(strings), may_repeat=True).tolist() == expected
        assert ours.number(distinct)[places].tolist() == expected
    assert ours.strings.to_pylist() == list(theirs) and len(theirs) > 1500


def test_an_engine_keeps_its_words_when_the_kernels_are_loaded():
    seen = []
    with using("arrow"):
        engine = Engine(lambda words: seen.extend(words.to_pylist()) or as_bytes(words), range(256))
        engine.batch(as_strings(["a c"]))
        steps.load_kernels()
        assert engine.batch(as_strings(["a d c"])).ids.tobytes() == b"a d c"
    assert seen == ["a", " c", " d"]


def as_bytes(words):
    "A word's tokens are its bytes, of which it may have none or many."
    data, bounds = bytes_and_bounds(words)
    edges = np.zeros((len(words), 4), int)
    edges[:, TAIL] = [word.endswith("b") for word in words.to_pylist()]
    return WordTokens(data, np.diff(bounds), edges)


@settings(max_examples=100)
@given(TEXTS, st.sampled_from([[], [7], [7, 8]]), st.sampled_from([[], [9]]))
def test_fixed_ids_are_gathered_between_prefix_and_suffix(texts, prefix, suffix):
    for form in FORMS:
        with using(form):
            batch = Engine(as_bytes, range(256), prefix=prefix, suffix=suffix).batch(
                as_strings(texts)
            )
        assert batch == [[*prefix, *text.encode(), *suffix] for text in texts]
        assert batch.ids.dtype == np.uint8


def test_kernels_stay_within_their_arrays(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    chosen = "are_cut or as_a_dict or fixed_ids or first_appearance or bounds_checks_are_on"
    chosen += " or templates_of or near_ties"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    done = subprocess.run(command, env=checked, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.skipif(not os.environ.get("NUMBA_BOUNDSCHECK"), reason="the test above runs this one")
def test_bounds_checks_are_on():
    with pytest.raises(IndexError):
        loading.load().resolve_pending(np.int32([5]), 0, np.int32([1]))


def test_templates_of_any_words_give_the_tokens_of_the_general_path():
    texts = [*texts_of_stems(1500, 0), "ab", "a" + "bc" * 29 + "d", "ab " * 3, "<br /", "ab.cd"]
    with using("arrow"):
        expected = list(Tokenize().batch(texts))
    with using("kernels"):
        assert Tokenize().batch(texts) == expected
        assert [Tokenize().batch([text])[0] for text in texts[-5:]] == expected[-5:]


def test_near_ties_mark_the_words_with_two_equal_cuts():
    check = RoundingCheck(["\0", "▁", "a", "aa"], np.array([0.0, -2, -3, -4]), unk=0)
    encoded = np.array([1, 2, 1, 2, 3, 1, 3]), np.array([2, 3, 2])
    ids, lengths = check.mark(as_strings([" a", " aaa", " aa"]), encoded, group_size=1)
    (ids, lengths), is_doubtful = check.unmark(TokenBatch(ids, np.append(0, lengths.cumsum()), []))
    assert is_doubtful.tolist() == [False, True, False]
    assert (ids.tolist(), lengths.tolist()) == (encoded[0].tolist(), [2, 3, 2])


def test_tokens_are_numbered_by_first_appearance_whatever_the_table_holds(form):
    engine = Tokenize("space").engine()
    engine.batch(as_strings(["x a b c"]))
    batch = engine.batch(as_strings(["c\tb c", "", "d a"]))
    assert (batch.tokens, batch.counts.tolist()) == (["c", "b", "d", "a"], [2, 1, 1, 1])
    assert (batch.ids.tolist(), batch.offsets.tolist()) == ([0, 1, 0, 2, 3], [0, 3, 3, 5])


def test_counts_without_ids_are_those_of_the_ids(form, imdb_sample):
    texts, tok = as_strings(["no no no no", "", *imdb_sample.text[:30]]), Tokenize()
    counting_engine = tok.engine()
    counting_engine.counts_only = True
    counted, expected = counting_engine.batch(texts), Counter(sum(tok.batch(texts), []))
    assert list(zip(counted.tokens, counted.counts, strict=True)) == list(expected.items())
    assert len(counted.ids) == 0


def test_threads_tokenize_each_word_once(form, monkeypatch):
    monkeypatch.setattr(core, "_GROUP_WORDS", 100)
    seen, rng = [], random.Random(0)

    def tokenize(words):
        seen.extend(words.to_pylist())
        time.sleep(0.001)
        return as_bytes(words)

    engine = Engine(tokenize, range(256))
    texts = [
        " ".join(f"{rng.randrange(9000)}{rng.choice('aab')}" for _ in range(500)) for _ in range(60)
    ]
    with ThreadPoolExecutor(6) as threads:
        batches = list(threads.map(lambda text: engine.batch(as_strings([text])), texts))
    assert [batch.ids.tobytes().decode() for batch in batches] == texts
    assert len(seen) == len(set(seen))


def test_a_thread_that_needs_new_words_helps_to_tokenize_them(form, monkeypatch):
    monkeypatch.setattr(core, "_GROUP_WORDS", 2)
    both_are_working, text = threading.Barrier(2, timeout=60), "a c d e"

    def tokenize(words):
        both_are_working.wait()
        return as_bytes(words)

    engine = Engine(tokenize, range(256))
    with ThreadPoolExecutor(2) as threads:
        batches = list(threads.map(engine.batch, [as_strings([text])] * 2))
    assert [batch.ids.tobytes().decode() for batch in batches] == [text] * 2


def test_an_error_on_one_thread_ends_those_that_wait_for_it():
    has_started = threading.Event()

    def tokenize(words):
        if "bad" in words.to_pylist():
            has_started.set()
            time.sleep(0.1)
            raise KeyError("bad")
        return as_bytes(words)

    engine = Engine(tokenize, range(256))
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(engine.batch, as_strings(["bad"]))
        has_started.wait()
        second = threads.submit(engine.batch, as_strings(["bad", "good"]))
        assert [type(future.exception(10)) for future in (first, second)] == [KeyError] * 2


@pytest.mark.parametrize(("n_ids", "lengths"), [(2, [2]), (3, [1, 1]), (1, [2, -1])])
def test_results_that_do_not_add_up_are_refused(n_ids, lengths):
    engine = Engine(lambda words: WordTokens(np.zeros(n_ids, int), np.array(lengths)), ["a"])
    with pytest.raises(ValueError, match="for 2 words"):
        engine.batch(as_strings(["to be"]))


def test_a_class_without_links_is_refused():
    engine = Engine(
        lambda words: as_bytes(words)._replace(edges=np.int32([[2, 0, 0, 0]])), range(256)
    )
    with pytest.raises(ValueError, match="class"):
        engine.batch(as_strings(["a"]))


@pytest.mark.parametrize("kind", ["space", "spacy"])
def test_the_table_stays_bounded_when_every_word_is_new(form, kind, monkeypatch):
    monkeypatch.setattr(core, "_MOST_BYTES", 500_000)
    tok, held = Tokenize(kind, rules=[]), []
    engine = tok.engine()
    for start in range(0, 60_000, 2000):
        words = [str(number) for number in range(start, start + 2000)]
        assert tok.batch([" ".join(words)], engine=engine) == [words]
        held.append(engine._cache.nbytes)
    assert max(held) < 1_500_000 and (np.diff(held) < 0).sum() > 3


def test_kernels_are_loaded_only_for_much_text(monkeypatch):
    loading.load()
    monkeypatch.setattr(steps, "_steps", arrays.ArraySteps())
    monkeypatch.setattr(steps, "_n_bytes_done", 0)
    monkeypatch.setattr(steps, "_WORTH_LOADING", 100_000)
    texts = ["to be or not to be"] * 1000
    first = Vocab.build(texts)
    assert type(steps.steps()) is arrays.ArraySteps
    assert all(Vocab.build(texts).w2c == first.w2c for _ in range(6))
    assert type(steps.steps()) is compiled.CompiledSteps


def thread_and_count(part, batches, skipped):
    time.sleep(0.01)
    return threading.get_ident(), sum(map(len, batches))


def test_parts_are_read_by_the_workers(tmp_path):
    (path := tmp_path / "lines.txt").write_text("to be or not to be\n" * 1000)
    arguments = as_source(path), Tokenize("space"), thread_and_count, 3, None, False
    threads, counts = zip(*counting.map_batches(*arguments, part_bytes=2000), strict=True)
    assert sum(counts) == 1000 and len(set(threads)) > 1 and threading.get_ident() not in threads


FORKING = """
import os, signal, threading, time
from nlpdl import Tokenize

tok, is_done = Tokenize(rules=[]), False

def tokenize():
    while not is_done:
        tok("a:b " * 200 + str(time.time()))
        tok.batch([f"{time.time()}:{i}x" for i in range(2000)]).tokens

thread = threading.Thread(target=tokenize)
thread.start()
statuses = []
for _ in range(8):
    time.sleep(0.03)
    if not (child := os.fork()):
        signal.alarm(30)
        os._exit([tok("it's")] != tok.batch(["it's"]))
    statuses.append(os.waitpid(child, 0)[1])
    if any(statuses):
        break
is_done = True
assert not any(statuses), statuses
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system doesn't fork")
def test_a_process_forked_while_another_thread_tokenizes_can_tokenize():
    subprocess.run([sys.executable, "-c", FORKING], check=True, timeout=200)


FORKING_WHILE_LOGGING = """
import os, threading, time
from nlpdl.kernels import NO_FORK
import logging

has_lock = threading.Event()

def load():
    with NO_FORK:
        has_lock.set()
        time.sleep(0.3)
        logging.getLogger("spacy")

threading.Thread(target=load).start()
has_lock.wait()
if not os.fork():
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system doesn't fork")
def test_a_fork_waits_for_a_thread_that_loads_a_library_that_logs():
    subprocess.run([sys.executable, "-c", FORKING_WHILE_LOGGING], check=True, timeout=30)


WITHOUT_ROOM = """
import resource
from nlpdl.kernels import compiled
from some_kernels import double

resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
assert compiled(double)(2) == 4
"""


def test_kernels_run_when_their_cache_cannot_be_written(tmp_path):
    pytest.importorskip("resource")
    (tmp_path / "some_kernels.py").write_text("def double(n): return 2 * n\n")
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{WITHOUT_ROOM}"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=200)
    assert not list(tmp_path.rglob("*.nbc"))


def test_kernels_run_when_their_cache_was_cut_short(tmp_path, monkeypatch):
    (tmp_path / "kernel_to_cache.py").write_text("def double(n): return 2 * n\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    from kernel_to_cache import double

    assert kernels.compiled.__wrapped__(double)(2) == 4
    (index,) = tmp_path.rglob("*.nbi")
    content = index.read_bytes()
    for size in (0, len(content) // 2):
        index.write_bytes(content[:size])
        assert kernels.compiled.__wrapped__(double)(2) == 4


COUNTING = """
import sys
from nlpdl import Vocab
from nlpdl.text.engine.steps import steps

assert Vocab.build(["to be " * 100] * 15_000).w2c == {"to": 1_500_000, "be": 1_500_000}
print(steps().kernels is not None, "numba" in sys.modules)
"""


def uses_kernels(cache_folder):
    "Whether a new process uses the kernels on 9 MB. It must never import numba for that."
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_folder)}
    printed = subprocess.check_output([sys.executable, "-c", COUNTING], env=environment, text=True)
    has_kernels, has_numba = printed.split()
    assert has_numba == "False"
    return has_kernels == "True"


def test_kernels_are_compiled_in_the_background_and_then_load_without_numba(tmp_path):
    assert not uses_kernels(tmp_path)
    deadline = time.monotonic() + 900
    while not list(tmp_path.rglob("kernels-*.bin")):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert uses_kernels(tmp_path)


def test_nothing_is_compiled_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    with patch.object(subprocess, "Popen") as start:
        loading.compile_in_background.__wrapped__()
        loading._write_cache(b"code")
    assert not start.called and not loading.is_cached()


def test_one_process_compiles_at_a_time_and_damaged_code_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with patch.object(subprocess, "Popen") as start:
        for _ in range(2):
            loading.compile_in_background.__wrapped__()
    assert start.call_count == 1
    loading._write_cache(b"code")
    assert loading._read_cache() == b"code"
    (file,) = tmp_path.rglob("*.bin")
    file.write_bytes(file.read_bytes().replace(b"code", b"coda"))
    assert loading._read_cache() is None and not loading.is_cached()


needs_permissions = pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX permissions")


@pytest.fixture
def cached_file(tmp_path, monkeypatch):
    "A file in the cache, written under a mask that lets everyone write."
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    mask = os.umask(0)
    try:
        loading._write_cache(b"code")
    finally:
        os.umask(mask)
    assert loading.is_cached()
    return next(tmp_path.rglob("*.bin"))


def file_last_used(path, days_ago):
    path.touch()
    os.utime(path, (time.time() - days_ago * 24 * 3600,) * 2)
    return path


@pytest.mark.parametrize("use", [loading.is_cached, lambda: loading._write_cache(b"code")])
def test_only_kernels_that_are_long_unused_are_deleted(cached_file, use):
    folder = cached_file.parent
    for suffix in ("bin", "started"):
        file_last_used(folder / f"kernels-{'a' * 24}.{suffix}", 31)
    recent = file_last_used(folder / f"kernels-{'b' * 24}.bin", 29)
    foreign = [file_last_used(folder / name, 99) for name in ("kernels-mine.bin", "words.pyc")]
    use()
    assert set(folder.iterdir()) == {cached_file, recent, *foreign}


def test_two_versions_that_share_a_folder_keep_each_others_kernels(cached_file):
    file_last_used(cached_file, 99)
    assert loading.is_cached()
    with patch.object(loading, "_file_name", lambda: f"kernels-{'a' * 24}.bin"):
        loading._write_cache(b"other code")
        assert loading._read_cache() == b"other code"
    assert loading._read_cache() == b"code" and len(list(cached_file.parent.iterdir())) == 2


def test_kernels_load_from_a_cache_that_cannot_be_pruned(cached_file):
    file_last_used(cached_file.with_name(f"kernels-{'a' * 24}.bin"), 99)
    with (
        patch.object(os, "utime", side_effect=PermissionError),
        patch.object(Path, "unlink", side_effect=PermissionError),
    ):
        assert loading._read_cache() == b"code"


@needs_permissions
@pytest.mark.parametrize("mode", [0o775, 0o757])
def test_code_that_others_can_write_is_never_loaded(cached_file, mode):
    for path in (cached_file, cached_file.parent):
        path.chmod(mode)
        assert not loading.is_cached()
        path.chmod(0o755)
        assert loading.is_cached()


@needs_permissions
def test_the_folder_of_another_user_is_neither_read_nor_written(cached_file, monkeypatch):
    if os.geteuid() == 0:  # Every user trusts root's files
        os.chown(cached_file.parent, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not loading.is_cached()
    cached_file.unlink()
    with patch.object(subprocess, "Popen") as start:
        loading.compile_in_background.__wrapped__()
    loading._write_cache(b"code")
    assert not start.called and not list(cached_file.parent.iterdir())


def test_a_user_without_a_home_has_no_cache_in_the_working_folder(monkeypatch):
    for name in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)  # As it does for such a user
    assert [file.parent.name for file in loading._cache_files()] == ["__pycache__"]


def test_a_zipped_installation_has_no_cache_to_share_with_other_releases(tmp_path):
    package = Path(kernels.__file__).parent
    with ZipFile(tmp_path / "nlpdl.zip", "w") as archive:
        for file in package.rglob("*.py"):
            archive.write(file, file.relative_to(package.parent))
    script = """import sys; sys.path.insert(0, sys.argv[1])
from nlpdl.text.loops import loading
assert "nlpdl.zip" in loading.__file__ and not loading._cache_files()"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "nlpdl.zip"], check=True)


@pytest.mark.parametrize("program", ["/usr/bin/uwsgi", "", None])
def test_a_program_that_embeds_python_is_not_started_again(program, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "executable", program)
    with patch.object(subprocess, "Popen") as start:
        loading.compile_in_background.__wrapped__()
    assert not start.called


def test_texts_are_tokenized_with_one_warning_where_the_kernels_cannot_be_compiled(tmp_path):
    waiting = "from nlpdl.text.engine import steps; steps._WORTH_WAITING = 0"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", waiting + COUNTING]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.stdout.split() == ["False", "True"], done.stderr
    assert done.stderr.count("can't load its compiled kernels") == 1
