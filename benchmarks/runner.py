"""Run benchmarks, each in a fresh process, and write their results."""

import argparse
import importlib
import json
import os
import platform
import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.harness import in_new_process

HERE = Path(__file__).parent
NAMES = sorted(path.stem.removeprefix("bench_") for path in HERE.glob("bench_*.py"))


def describe_machine() -> str:
    "The processor, memory, GPU if the benchmark used one, and library versions."
    import torch  # Only after the benchmark, whose processes may be timed without it.

    from nlpdl.pretrained.tuning.precision import has_bfloat16

    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_initialized() else ""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("fastai", "spacy", "torch"))
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()} "
        f"{'with' if has_bfloat16(torch.device('cpu')) else 'without'} bfloat16 instructions, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB{gpu}; "
        f"Python {platform.python_version()}, {versions}"
    )


def run_one(name: str) -> None:
    "Run one benchmark; its docstring is the title, then the method."
    module = importlib.import_module(f"benchmarks.bench_{name}")
    title, _, method = module.__doc__.strip().partition("\n\n")
    results = []
    for result in module.run():
        print(result, flush=True)
        row = asdict(result)
        if row["calibration"] is None:
            del row["calibration"]
        results.append(row)
    if not results:  # It was skipped, so its latest figures stay.
        return
    report = {
        "title": title.rstrip("."),
        "method": method,
        "machine": describe_machine(),
        "results": results,
    }
    (HERE / "results").mkdir(exist_ok=True)
    text = json.dumps(report, indent=1, ensure_ascii=False)
    (HERE / "results" / f"{name}.json").write_text(text + "\n", encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; default: all")
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    for name in names:
        in_new_process(run_one, name)
