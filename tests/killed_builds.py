"""Build into each of some folders in a child process, which gets SIGKILL at a random moment."""

import json
import os
import random
import select
import signal
import sys
import time
from tempfile import TemporaryDirectory

from nlpdl import TokenCorpus

pattern, scheduler, jobs = json.loads(sys.argv[1])
if scheduler:
    from distributed import Client


def run(vocab, folder, kill_after):
    "The seconds that the build ran, and its exit code."
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        executor = Client(scheduler).get_executor() if scheduler else None
        os.write(writing, b"ready")
        TokenCorpus.from_texts(
            pattern, "space", vocab=vocab, path=folder, n_workers=2, executor=executor
        )
        os._exit(0)
    os.close(writing)
    os.read(reading, 5)
    started = time.perf_counter()
    if not select.select([reading], [], [], kill_after)[0]:  # The pipe closes when the child ends
        os.kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    return time.perf_counter() - started, os.waitstatus_to_exitcode(status)


with TemporaryDirectory() as warm_up:  # So that no child spends its time on imports
    TokenCorpus.from_texts(pattern, "space", path=warm_up, n_workers=0)
random.seed(0)
for vocab, folders in jobs:
    shortest, codes = 200, []
    for n, folder in enumerate(folders):  # The first run is timed, and the kills come ever earlier
        share = 1 - (n - random.random()) / (len(folders) - 1) if n else 1
        seconds, code = run(vocab, folder, shortest * share)
        assert code in (0, -signal.SIGKILL)
        shortest = min(shortest, seconds) if code == 0 else shortest
        codes.append(code)
    print(*codes, flush=True)
