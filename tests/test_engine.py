"""The engine's kernels must give what their twins in Arrow give, within bounds, on any threads."""

import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from engine_forms import FORMS, using
from hypothesis import given, settings
from hypothesis import strategies as st

from nlpdl import Tokenize, Vocab
from nlpdl.io.readers import as_source
from nlpdl.text import counting
from nlpdl.text.engine import core, table
from nlpdl.text.engine.core import Answers, Engine, cut_words
from nlpdl.text.engine.strings import as_strings, bytes_and_bounds

TEXTS = st.lists(st.text(" ab/\n\0é😀", max_size=150), max_size=8)


@pytest.fixture(params=FORMS)
def form(request):
    with using(request.param):
        yield


def cut_in_python(text, glue, space_trails):
    def is_solid(at):
        return 0 <= at < len(text) and text[at] > " " and text[at] not in glue

    lone = [at for at, c in enumerate(text) if c == " " and is_solid(at - 1) and is_solid(at + 1)]
    cuts = [at + space_trails for at in lone]
    return [text[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


@settings(max_examples=150)
@given(TEXTS, st.sampled_from(["", "/"]), st.booleans())
def test_texts_are_cut_at_lone_spaces(texts, glue, space_trails):
    expected = [cut_in_python(text, glue, space_trails) for text in texts]
    strings = as_strings(["a b ", *texts, " c d"])[1:-1]
    for form in FORMS:
        with using(form):
            words, offsets = cut_words(strings, glue.encode(), space_trails)
        assert pa.LargeListArray.from_arrays(offsets, words).to_pylist() == expected


def similar_strings(count, rng):
    "Of every size around 8, 16 and 24 bytes, and differing in one byte, which may be zero."
    for _ in range(count):
        letters = ["a"] * rng.randint(0, 35) + ["\0"] * rng.randint(0, 1)
        letters.insert(rng.randint(0, len(letters)), rng.choice(["", "\0", "b", "é", "\x0f"]))
        yield "".join(letters)


@pytest.mark.parametrize("collide", [False, True])
def test_a_table_numbers_strings_as_a_dict_does_while_it_grows(form, collide, monkeypatch):
    if collide:
        monkeypatch.setattr(table, "_SEED", np.uint64(0))
    monkeypatch.setattr(table, "_SLICE", 50)
    rng, ours, theirs = random.Random(0), table.Table(), {}
    for count in [0, 1, 1, 2, 3, 7, 30, 300, 1000, 0, 3000]:
        strings = list(similar_strings(count, rng))
        assert ours.find(as_strings(strings)).tolist() == [theirs.get(s, -1) for s in strings]
        expected = [theirs.setdefault(string, len(theirs)) for string in strings]
        assert ours.number(as_strings(strings)).tolist() == expected
    assert ours.strings.to_pylist() == list(theirs) and len(theirs) > 1500


def test_a_table_finds_the_first_of_equal_strings(form):
    known = table.Table()
    known.append(as_strings(["a", "b", "a", "c"]))
    assert known.find(as_strings(["c", "a", "d"])).tolist() == [3, 0, -1]
    assert known.find(as_strings(list("cadefb"))).tolist() == [3, 0, -1, -1, -1, 1]


def test_strings_added_since_a_search_are_not_added_again(form):
    known = table.Table()
    found = known.search(as_strings(["a", "b", "a", "c"]))
    known.number(as_strings(["d", "b"]))
    assert known.add(found).tolist() == [2, 1, 2, 3]
    assert known.strings.to_pylist() == ["d", "b", "a", "c"]


def as_bytes(words):
    "A word's tokens are its bytes, of which it may have none or many."
    data, bounds = bytes_and_bounds(words)
    return Answers(
        data, np.diff(bounds), tails=np.array([w[-1:] == "b" for w in words.to_pylist()])
    )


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
    chosen = "lone_spaces or as_a_dict or fixed_ids or first_appearance or bounds_checks_are_on"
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
    short = np.empty(1, np.int64)
    with using("kernels"), pytest.raises(IndexError):
        arrays = bytes_and_bounds(as_strings(["a b c"]))
        table.Kernels.loops.cut(*arrays, np.empty(0, np.uint8), 0, short, np.empty(2, np.int64))


def test_tokens_are_numbered_by_first_appearance_whatever_the_table_holds(form):
    engine = Tokenize("space").engine()
    engine.batch(as_strings(["x a b c"]))
    batch = engine.batch(as_strings(["c\tb c", "", "d a"]))
    assert (batch.tokens, batch.counts.tolist()) == (["c", "b", "d", "a"], [2, 1, 1, 1])
    assert (batch.ids.tolist(), batch.offsets.tolist()) == ([0, 1, 0, 2, 3], [0, 3, 3, 5])


def test_threads_ask_about_each_word_once(form, monkeypatch):
    monkeypatch.setattr(core, "_QUESTION", 100)
    asked, rng = [], random.Random(0)

    def answer(words):
        asked.extend(words.to_pylist())
        time.sleep(0.001)
        return as_bytes(words)

    engine = Engine(answer, range(256))
    texts = [
        " ".join(f"{rng.randrange(9000)}{rng.choice('aab')}" for _ in range(500)) for _ in range(60)
    ]
    with ThreadPoolExecutor(6) as threads:
        batches = list(threads.map(lambda text: engine.batch(as_strings([text])), texts))
    assert [batch.ids.tobytes().decode() for batch in batches] == texts
    assert len(asked) == len(set(asked))


def test_a_thread_that_needs_answers_helps_to_get_them(form, monkeypatch):
    monkeypatch.setattr(core, "_QUESTION", 2)
    both_are_asking, text = threading.Barrier(2, timeout=60), "a c d e"

    def answer(words):
        both_are_asking.wait()
        return as_bytes(words)

    engine = Engine(answer, range(256))
    with ThreadPoolExecutor(2) as threads:
        batches = list(threads.map(engine.batch, [as_strings([text])] * 2))
    assert [batch.ids.tobytes().decode() for batch in batches] == [text] * 2


def test_an_error_on_one_thread_ends_those_that_wait_for_it():
    has_started = threading.Event()

    def answer(words):
        if "bad" in words.to_pylist():
            has_started.set()
            time.sleep(0.1)
            raise KeyError("bad")
        return as_bytes(words)

    engine = Engine(answer, range(256))
    with ThreadPoolExecutor(2) as threads:
        first = threads.submit(engine.batch, as_strings(["bad"]))
        has_started.wait()
        second = threads.submit(engine.batch, as_strings(["bad", "good"]))
        assert [type(future.exception(10)) for future in (first, second)] == [KeyError] * 2


@pytest.mark.parametrize(("n_ids", "lengths"), [(2, [2]), (3, [1, 1]), (1, [2, -1])])
def test_answers_that_do_not_add_up_are_refused(n_ids, lengths):
    engine = Engine(lambda words: Answers(np.zeros(n_ids, int), np.array(lengths)), ["a"])
    with pytest.raises(ValueError, match="for 2 words"):
        engine.batch(as_strings(["to be"]))


def test_a_class_without_links_is_refused():
    engine = Engine(lambda words: as_bytes(words)._replace(heads=np.array([2])), range(256))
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
        held.append(engine._memory.nbytes)
    assert max(held) < 1_500_000 and (np.diff(held) < 0).sum() > 3


def test_kernels_are_loaded_only_for_much_text(monkeypatch):
    monkeypatch.setattr(table.Kernels, "loops", None)
    monkeypatch.setattr(table.Kernels, "n_bytes", 0)
    monkeypatch.setattr(table, "_WORTH_LOADING", 100_000)
    texts = ["to be or not to be"] * 1000
    first = Vocab.build(texts)
    assert table.Kernels.loops is None
    assert all(Vocab.build(texts).w2c == first.w2c for _ in range(6))
    assert table.Kernels.loops is not None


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


WITHOUT_ROOM = """
import resource
from numba import int64
from nlpdl.kernels import compiled
from some_kernels import double, triple

resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
assert compiled(double)(2) == 4 and compiled(triple, (int64,))(2) == 6
"""


def test_kernels_run_when_their_cache_cannot_be_written(tmp_path):
    pytest.importorskip("resource")
    (tmp_path / "some_kernels.py").write_text(
        "def double(n): return 2 * n\ndef triple(n): return 3 * n\n"
    )
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{WITHOUT_ROOM}"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=200)
    assert not list(tmp_path.rglob("*.nbc"))
