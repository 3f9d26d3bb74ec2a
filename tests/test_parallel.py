"""`parallel_chunks` and `iter_chunks`: order, chunking, executors, and what a fault leaves."""

import itertools
import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import termios
import textwrap
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor

import numpy as np
import pandas as pd
import psutil
import pytest
from fastcore.basics import chunked
from hypothesis import given
from hypothesis import strategies as st

from nlpdl import iter_chunks, parallel_chunks
from nlpdl.parallel import worker_count

PATIENCE = 60  # Seconds; against hangs, not a measure of speed


def whole(chunk):
    return [chunk]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def worker_pids(folder):
    return [int(path.name) for path in folder.iterdir()]


def run_script(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE, **options)
    assert done.returncode == 0, done.stderr
    return done


@given(st.integers(0, 60), st.integers(1, 70))
def test_n_chunks_splits_as_fastcore_does(n_items, n_chunks):
    expected = list(chunked(range(n_items), n_chunks=n_chunks))
    assert parallel_chunks(whole, range(n_items), 0, n_chunks=n_chunks) == expected


def test_default_chunks_are_many_and_bounded():
    with ThreadPoolExecutor(2) as threads:
        for items in (range(1000), iter(range(1000))):
            chunks = parallel_chunks(whole, items, executor=threads)
            assert len(chunks) >= 32 and sum(chunks, []) == list(range(1000))
    assert max(parallel_chunks(lambda chunk: [len(chunk)], range(10**6), 0)) <= 4096


def test_results_keep_their_order_when_chunks_finish_out_of_it():
    others_done = threading.Event()

    def first_is_last(chunk):
        if chunk == [0]:
            assert others_done.wait(PATIENCE)  # A slow chunk doesn't hold the others up
        if chunk == [49]:
            others_done.set()
        return chunk

    with ThreadPoolExecutor(2) as threads:
        results = parallel_chunks(first_is_last, range(50), chunk_size=1, executor=threads)
    assert results == list(range(50))


def test_any_iterable_of_results_and_any_number_of_them():
    def odd_ones(chunk):
        return np.array(chunk)[1::2] if chunk[0] else (n for n in chunk if n % 2)

    assert parallel_chunks(odd_ones, range(8), 2, n_chunks=2) == [1, 3, 5, 7]
    assert parallel_chunks(whole, [], 2) == []


def test_a_stream_is_read_only_a_little_ahead():
    numbers = itertools.count()
    with ThreadPoolExecutor(2) as threads:
        results = iter_chunks(list, numbers, chunk_size=10, executor=threads)
        assert list(itertools.islice(results, 25)) == list(range(25))
        results.close()
        assert next(numbers) <= 30 + 2 * 2 * 10
        assert threads.submit(int).result() == 0  # Not shut down


def test_setup_runs_once_in_each_worker():
    def setup():
        return threading.Lock(), os.urandom(8)  # A lock can't be pickled

    def who(state, chunk):
        return [(os.getpid(), threading.get_ident(), state[1])]

    with ThreadPoolExecutor(2) as threads:
        for options in ({"n_workers": 0}, {"n_workers": 2}, {"executor": threads}):
            seen = set(parallel_chunks(who, range(40), chunk_size=1, setup=setup, **options))
            assert len(seen) == len({worker[:2] for worker in seen}) <= 2


def test_only_work_that_can_gain_starts_processes_by_default():
    def pid(chunk):
        return [os.getpid()]

    assert parallel_chunks(pid, range(10), n_chunks=1) == [os.getpid()]
    assert parallel_chunks(pid, range(10), 0, n_chunks=2) == [os.getpid()] * 2
    (worker,) = parallel_chunks(pid, range(10), 1, n_chunks=1)
    assert worker != os.getpid() and not is_running(worker)


def test_a_daemon_process_works_alone_since_it_may_have_no_children():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(parallel_chunks, (list, range(100))) == list(range(100))


def test_notebook_code_runs_under_every_start_method_and_on_dask():
    run_script("""
        import multiprocessing, os
        from concurrent.futures import ProcessPoolExecutor
        from dataclasses import dataclass
        from nlpdl import parallel_chunks

        @dataclass
        class Word:
            text: str

        class Refusal(Exception):
            pass

        def refuse(chunk):
            raise Refusal("no")

        def check(**options):
            words = [Word("ab"[n % 2]) for n in range(12)]
            mark = lambda state, chunk: [(Word(w.text + "!"), os.getpid(), state) for w in chunk]
            results = parallel_chunks(mark, words, setup=lambda: os.urandom(8), **options)
            assert [result[0] for result in results] == [Word("a!"), Word("b!")] * 6
            states = {result[1:] for result in results}
            assert len(states) == len(dict(states)) and os.getpid() not in dict(states)
            try:
                parallel_chunks(refuse, range(4), n_chunks=2, **options)
            except Refusal as error:
                assert "in refuse" in str(error.__cause__) and "0 to 1" in error.__notes__[0]
            else:
                raise AssertionError

        for method in multiprocessing.get_all_start_methods():
            with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
                check(executor=pool)
        multiprocessing.set_start_method("spawn", force=True)
        check(n_workers=2)

        from distributed import Client, LocalCluster

        options = dict(threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
            check(executor=client.get_executor())
    """)


def test_workers_start_after_a_tokenizer_ran_its_threads_here():
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()

    def encode(texts):
        return [encoding.ids for encoding in tokenizer.encode_batch(texts)]

    texts = ["a b c", "b"] * 500
    expected = encode(texts)
    assert parallel_chunks(encode, texts, 2) == expected


@pytest.mark.parametrize("n_workers", [0, 2])
def test_an_exception_has_its_type_its_traceback_and_the_items(n_workers):
    def invert(numbers):
        return [1 / (n - 7) for n in numbers]

    with pytest.raises(ZeroDivisionError, match="items 6 to 8") as caught:
        parallel_chunks(invert, range(10), n_workers, n_chunks=4)
    assert "1 / (n - 7)" in str(caught.getrepr())


def test_an_exception_that_cannot_be_unpickled_still_arrives():
    class Picky(Exception):
        def __init__(self, row, reason):
            super().__init__(f"row {row}: {reason}")

    def fail(chunk):
        raise Picky(3, "too short")

    with pytest.raises(RuntimeError, match="Picky: row 3: too short"):
        parallel_chunks(fail, range(4), 1)


def test_a_killed_worker_ends_the_call_and_the_other_workers(tmp_path):
    def die_on_3(chunk):
        (tmp_path / str(os.getpid())).touch()
        if chunk == [0]:
            time.sleep(10 * PATIENCE)
        if chunk == [3]:
            os.kill(os.getpid(), signal.SIGKILL)
        return chunk

    with pytest.raises(BrokenExecutor, match="A worker was lost"):
        parallel_chunks(die_on_3, range(8), 2, chunk_size=1)
    assert len(worker_pids(tmp_path)) == 2 and not any(map(is_running, worker_pids(tmp_path)))


def test_a_worker_killed_halfway_through_sending_ends_the_call():
    run_script("""
        import os
        from concurrent.futures import BrokenExecutor
        from multiprocessing.connection import Connection
        from nlpdl import parallel_chunks

        def die_while_sending(chunk):
            def send_half(self, data):
                os.write(self.fileno(), bytes(data[:20]))
                os._exit(9)

            if chunk == [1]:
                Connection._send = send_half
            return chunk

        try:
            parallel_chunks(die_while_sending, range(2), 2)
        except BrokenExecutor:
            pass
        else:
            raise AssertionError
    """)


@pytest.mark.parametrize("how", ["ctrl-c", "kill the caller"])
def test_no_worker_outlives_its_caller(tmp_path, how):
    code = """
        import os, pathlib, time
        from nlpdl import parallel_chunks

        def hang(chunk):
            pathlib.Path(str(os.getpid())).touch()
            time.sleep(600)

        try:
            parallel_chunks(hang, range(8), 2)
        except KeyboardInterrupt:
            print("interrupted")
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as caller:
        try:
            wait_until(lambda: len(worker_pids(tmp_path)) == 2)
            family = [child.pid for child in psutil.Process(caller.pid).children(recursive=True)]
            if how == "ctrl-c":
                os.killpg(caller.pid, signal.SIGINT)
                assert caller.communicate(timeout=PATIENCE) == ("interrupted\n", "")
        finally:
            caller.kill()
        wait_until(lambda: not any(map(is_running, family)))


def test_dropping_an_iterator_ends_its_workers():
    results = iter_chunks(lambda chunk: [os.getpid()], itertools.count(), 2)
    worker = next(results)
    assert is_running(worker)
    del results
    assert not is_running(worker)


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        (range(4), {"n_workers": -1}, "n_workers must be at least 0"),
        (range(4), {"n_workers": 1.5}, "n_workers must be a whole number"),
        (range(4), {"n_workers": True}, "n_workers must be a whole number"),
        (range(4), {"n_chunks": 0}, "n_chunks must be at least 1"),
        (range(4), {"chunk_size": 0}, "chunk_size must be at least 1"),
        (range(4), {"chunk_size": 2, "n_chunks": 2}, "not both"),
        (iter(range(4)), {"n_chunks": 2}, "pass chunk_size"),
        (range(4), {"executor": "threads"}, "must be an Executor"),
        (pd.DataFrame({"text": ["a"]}), {}, "one of its columns"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(items, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        iter_chunks(list, items, **options)


def test_a_function_that_returns_no_iterable_is_refused():
    with pytest.raises(TypeError, match="must return an iterable of results, not int"):
        parallel_chunks(sum, range(4), 0)
    with pytest.raises(TypeError, match="DataFrame.*put it in a list"):
        parallel_chunks(pd.DataFrame, range(4), 0)


def test_what_cannot_be_pickled_is_pointed_to_setup():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="lock.*inside setup="):
        parallel_chunks(lambda chunk: [lock.locked()], range(4), 2)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_usable_cores_follow_the_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert worker_count(None) == 1
    finally:
        os.sched_setaffinity(0, cores)


BAR_SCRIPT = """
    import sys, time
    from nlpdl import parallel_chunks

    nap = lambda chunk: [time.sleep(0.55)]
    parallel_chunks(nap, range(2), 0, progress=False)
    assert "numpy" not in sys.modules
    print("long job:")
    parallel_chunks(nap, range(3), 0)
"""


def test_a_bar_shows_in_a_terminal_and_not_in_a_log():
    assert run_script(BAR_SCRIPT).stdout == "long job:\n"
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = [sys.executable, "-c", textwrap.dedent(BAR_SCRIPT)]
    subprocess.run(command, stdout=terminal, check=True, timeout=PATIENCE)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen)
    os.close(terminal)
    assert shown.startswith("long job:") and "67%" in shown
