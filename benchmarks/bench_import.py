"""Importing.

The time that one import statement takes in a new interpreter; the best of three.
"""

import subprocess
import sys
from collections.abc import Iterator

from benchmarks.harness import Result


def import_seconds(statement: str) -> float:
    script = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    command = [sys.executable, "-W", "ignore", "-c", script]
    return min(float(subprocess.check_output(command)) for _ in range(3))


def run() -> Iterator[Result]:
    peer = "import fastai.text.all"
    theirs, bare = import_seconds(peer), import_seconds("import nlpdl")
    yield Result("import nlpdl", bare, "s", peer, theirs, "< 0.5 s", bare < 0.5)
    for statement in ("from nlpdl import TokenCorpus", "from nlpdl.all import *"):
        yield Result(statement, import_seconds(statement), "s", peer, theirs)
