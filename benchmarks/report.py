"""Write the pages of figures, their plots and the README's table from benchmarks/results."""

import json
from itertools import cycle
from pathlib import Path
from statistics import mode
from typing import Any

import nbformat
import pandas as pd
from matplotlib.figure import Figure

RESULTS = Path(__file__).with_name("results")
NBS = Path(__file__).parents[1] / "nbs"
# The benchmarks of each page, in its order. All others are on the page of the parts.
MAIN = ["tokenize", "drop_in", "subwords", "transformers", "embeddings", "fit_default"]
FURTHER = [
    *["first_batch", "import", "waiting", "corpus", "scaling", "long_rows"],
    *["transformer_accuracy", "windows", "tagged_documents", "transformer_chats"],
    *["embedding_quality", "answers", "answers_training"],
    *["tracker", "schema_tracker", "open_tracker"],
]
HEADLINES = {  # For each row of the README: its benchmark, its task and its peer
    "fastai's tokens, first call on a machine": (
        "tokenize",
        "IMDB, first call on a machine",
        "fastai",
    ),
    "fastai's tokens, warm call": ("tokenize", "IMDB, warm call", "fastai"),
    "A DataFrame to one epoch, first call": (
        "drop_in",
        "DataFrame, language model: time",
        "fastai",
    ),
    "BERT's tokens, warm call": ("subwords", "BERT, IMDB", "tokenizers 1.0"),
    "GPT-2's tokens, warm call": ("subwords", "GPT-2, IMDB", "gigatoken"),
    "Fine-tuning a classifier": ("transformers", "Classes, MiniLM", "tuned Trainer"),
    "Fine-tuning a chat model with LoRA": (
        "transformers",
        "Chats, SmolLM2-135M with LoRA",
        "tuned Trainer",
    ),
    "Embedding questions": ("embeddings", "Embedding Banking77", "sentence-transformers"),
}
MAIN_PAGE = """\
# Performance

> How fast nlpdl is beside its peers, with each method.

![How many times faster nlpdl is than its peer on each task.](speedups.png)

A benchmark first checks that nlpdl and its peer agree, and then times both on the same work or on a
sample of it. Times on this shared machine vary by a fifth or more. To repeat one, get the
[public corpora](../contributing/02_contributing.ipynb#data-for-tests-and-benchmarks) and run
`make bench ARGS=tokenize`. [Further benchmarks](../contributing/03_benchmarks.ipynb) cover large
inputs, the other tasks and the dialog trackers."""
FURTHER_PAGE = """\
# Further benchmarks

> Small and large inputs, the quality of each task, and the dialog trackers.

These figures are taken in the same way as those on the
[performance page](../guides/05_performance.ipynb). Loaders and plans are also
[timed on their own](04_parts.ipynb)."""
PARTS_PAGE = """\
# Benchmarks of the parts

> What loaders, plans and workers cost on their own.

These figures show whether a change has slowed one part. They are taken in the same way as those on
the [performance page](../guides/05_performance.ipynb), which times whole jobs."""
COLUMNS = ["Task", "nlpdl", "Peer", "nlpdl is"]
TIMES = ("s", "ms", "µs")
SAME = "the same"

Row = dict[str, Any]  # A `Result`
Report = dict[str, Any]  # What a benchmark's run wrote


def _gain(row: Row) -> float:
    "Return how many times better nlpdl's figure is than its peer's."
    ratio = row["value"] / row["peer_value"]
    return ratio if row["unit"].endswith("/s") else 1 / ratio


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _amount(value: float | None, unit: str) -> str:
    return "" if value is None else f"{_number(value)}{'' if unit == '%' else ' '}{unit}"


def comparison(row: Row) -> str:
    "Compare a speed or a size with its peer's in words, such as `2.0× faster`."
    is_speed = row["unit"] in TIMES or row["unit"].endswith("/s")
    if not (row["value"] and row["peer_value"] and (is_speed or row["unit"] == "MB")):
        return ""
    gain = _gain(row)
    better, worse = ("faster", "slower") if is_speed else ("less", "more")
    times = max(gain, 1 / gain)
    if times < 1.05:
        return SAME
    return f"{times:,.{int(times < 10)}f}× {better if gain > 1 else worse}"


def _cells(row: Row) -> list[str]:
    peer = f"{row['peer']}: {_amount(row['peer_value'], row['unit'])}" if row["peer"] else ""
    return [_amount(row["value"], row["unit"]), peer, comparison(row)]


def _table(rows: list[list[str]]) -> str:
    "Return `rows` as a Markdown table, without the columns that are empty."
    columns = zip(COLUMNS, *rows, strict=True)
    filled = [[name, "---", *cells] for name, *cells in columns if any(cells)]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*filled, strict=True))


def _section(report: Report, usual_machine: str) -> str:
    "Return one benchmark's heading, table and method as Markdown."
    rows = [[row["task"], *_cells(row)] for row in report["results"]]
    parts = [f"## {report['title']}", _table(rows), report["method"]]
    if report["machine"] != usual_machine:
        parts.append(f"These figures are from another machine: {report['machine']}.")
    return "\n\n".join(parts)


def _plot(headlines: dict[str, Row], path: Path) -> None:
    "Draw a bar for each headline, which points to the left if the peer is faster."
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    axes = figure.subplots()
    rows = headlines.values()
    speedups = [_gain(row) for row in rows]
    colors = ["#1c6bc4" if speedup >= 1 else "0.55" for speedup in speedups]
    axes.barh(list(headlines), [speedup - 1 for speedup in speedups], left=1, color=colors)
    for place, (row, speedup) in enumerate(zip(rows, speedups, strict=True)):
        label = f"{comparison(row)} {'as' if comparison(row) == SAME else 'than'} {row['peer']}"
        axes.text(1.08 * max(speedup, 1), place, label, va="center")
    axes.axvline(1, color="0.2", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.4, 15 * max(speedups)), xlabel="nlpdl's speed over the peer's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _plot_calibration(curves: dict[str, dict[str, list[float]]], path: Path) -> None:
    "Plot accuracy against confidence, for each of the ten bins that has at least 30 values."
    figure = Figure(figsize=(5.5, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color="0.6", linewidth=1, label="Perfect calibration")
    for (name, curve), marker in zip(curves.items(), cycle("os^D"), strict=False):
        bins = pd.DataFrame(curve).query("n >= 30")
        axes.plot(bins.confidence, bins.right, marker=marker, markersize=5, label=name)
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="confidence", ylabel="share of right values")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _write_page(path: Path, opening: str, reports: list[Report]) -> None:
    "Write a notebook with the title, summary and text in `opening`, and a section for each report."
    title, summary, introduction = opening.split("\n\n", 2)
    usual_machine = mode(report["machine"] for report in reports)
    introduction += f"\n\nMeasured on {usual_machine}."
    sections = [_section(report, usual_machine) for report in reports]
    texts = enumerate([f"{title}\n\n{summary}", introduction, *sections])
    cells = [nbformat.v4.new_markdown_cell(text, id=f"part-{index}") for index, text in texts]
    metadata = nbformat.read(NBS / "index.ipynb", as_version=4).metadata
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)


def _write_headlines(headlines: dict[str, Row]) -> None:
    index = nbformat.read(NBS / "index.ipynb", as_version=4)
    (cell,) = (cell for cell in index.cells if cell.source.startswith("| Task |"))
    cell.source = _table([[name, *_cells(row)] for name, row in headlines.items()])
    nbformat.write(index, NBS / "index.ipynb")


def _find_row(report: Report, task: str, peer: str) -> Row:
    (row,) = (row for row in report["results"] if (row["task"], row["peer"]) == (task, peer))
    return row


def write_report() -> None:
    "Rewrite the pages, the plots and the README's table from each benchmark's latest result."
    paths = sorted(RESULTS.glob("*.json"))
    reports = {path.stem: json.loads(path.read_text("utf-8")) for path in paths}
    headlines = {
        name: _find_row(reports[source], task, peer)
        for name, (source, task, peer) in HEADLINES.items()
    }
    rows = [row for report in reports.values() for row in report["results"]]
    curves = {name: curve for row in rows for name, curve in row.get("calibration", {}).items()}
    _plot_calibration(curves, NBS / "guides" / "calibration.png")
    main, further = ([reports.pop(x) for x in names if x in reports] for names in (MAIN, FURTHER))
    _write_page(NBS / "guides" / "05_performance.ipynb", MAIN_PAGE, main)
    _write_page(NBS / "contributing" / "03_benchmarks.ipynb", FURTHER_PAGE, further)
    _write_page(NBS / "contributing" / "04_parts.ipynb", PARTS_PAGE, list(reports.values()))
    _plot(headlines, NBS / "guides" / "speedups.png")
    _write_headlines(headlines)


if __name__ == "__main__":
    write_report()
