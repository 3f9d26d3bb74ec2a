"""Importing

Each statement runs in a new interpreter, and its time is the best of three.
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
    theirs = import_seconds("import fastai.text.all")
    everything, corpus = "from nlpdl.all import *", "from nlpdl import TokenCorpus"
    yield Result(f"`{everything}`", import_seconds(everything), "s", "fastai.text.all", theirs)
    yield Result(f"`{corpus}`, which needs no torch", import_seconds(corpus), "s")
