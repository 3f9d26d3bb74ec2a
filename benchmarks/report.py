"""Write the pages of figures, their plots and the README's table from benchmarks/results."""

import json
from itertools import cycle, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import nbformat
import pandas as pd
from matplotlib.figure import Figure

RESULTS = Path(__file__).with_name("results")
NBS = Path(__file__).parents[1] / "nbs"
FOR_USERS = [  # In the page's order. The other benchmarks are on the contributors' page.
    *["tokenize", "subwords", "drop_in", "first_batch", "import", "waiting", "transformers"],
    *["transformer_accuracy", "fit_default", "windows", "tagged_documents", "transformer_chats"],
    *["corpus", "scaling", "long_rows"],
    *["embeddings", "embedding_quality", "answers", "tracker", "schema_tracker", "open_tracker"],
]
HEADLINES = {  # What the README calls it: the benchmark, and the start of its row
    "fastai's tokens of IMDB, 33 MB": ("tokenize", "IMDB, 33 MB, new process"),
    "330 MB to disk, with the kernels loaded": ("tokenize", "330 MB file"),
    "A DataFrame to one epoch of batches": ("drop_in", "DataFrame, language model: time"),
    "GPT-2's tokens of IMDB": ("subwords", "GPT-2, IMDB"),
    "Fine-tuning MiniLM on reviews": ("transformers", "Classes"),
}
PERFORMANCE = "# Performance\n\n> How fast nlpdl is beside its peers, with each method."
INTRODUCTION = """\
![How many times faster nlpdl is than its peers.](speedups.png)

Each benchmark checks that nlpdl and its peer agree, then times both on the same work or a sample.
A faster loader speeds up training only where the model waits for data, which `Throughput` shows.
The machine is shared, so times vary by a fifth or more. `make bench ARGS=tokenize` repeats one on
the [public corpora](../contributing/02_contributing.ipynb#data-for-tests-and-benchmarks).
Loaders and plans are [timed on their own](../contributing/03_parts.ipynb) too."""
PARTS = "# Benchmarks of the parts\n\n> What loaders, plans and workers cost on their own."
PARTS_INTRODUCTION = """\
These figures show whether a change has slowed one part. They are taken in the same way as those on
the [performance page](../guides/05_performance.ipynb), which times whole jobs."""
COLUMNS = ["Task", "nlpdl", "Peer", "nlpdl is"]
TIMES = ("s", "ms", "µs")

Row = dict[str, Any]  # A `Result`
Report = dict[str, Any]  # What a benchmark's run wrote


def _gain(row: Row) -> float:
    "How many times better than its peer the figure is."
    ratio = row["value"] / row["peer_value"]
    return ratio if row["unit"].endswith("/s") else 1 / ratio


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _amount(value: float | None, unit: str) -> str:
    return "" if value is None else f"{_number(value)}{'' if unit == '%' else ' '}{unit}"


def comparison(row: Row) -> str:
    "A speed or a size beside its peer's, in words."
    is_speed = row["unit"] in TIMES or row["unit"].endswith("/s")
    if not (row["value"] and row["peer_value"] and (is_speed or row["unit"] == "MB")):
        return ""
    gain = _gain(row)
    better, worse = ("faster", "slower") if is_speed else ("less", "more")
    times = max(gain, 1 / gain)
    if times < 1.05:
        return "the same"
    return f"{times:,.{int(times < 10)}f}× {better if gain > 1 else worse}"


def _cells(row: Row) -> list[str]:
    peer = f"{row['peer']}: {_amount(row['peer_value'], row['unit'])}" if row["peer"] else ""
    return [_amount(row["value"], row["unit"]), peer, comparison(row)]


def _table(rows: list[list[str]]) -> str:
    "A table with those of the columns that hold anything."
    columns = zip(COLUMNS, *rows, strict=True)
    filled = [[name, "---", *cells] for name, *cells in columns if any(cells)]
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*filled, strict=True))


def _section(title: str, reports: list[Report], name_machines: bool) -> str:
    rows = [[row["task"], *_cells(row)] for report in reports for row in report["results"]]
    method = "{method} Measured on {machine}." if name_machines else "{method}"
    return "\n\n".join([f"## {title}", _table(rows), *map(method.format_map, reports)])


def _plot(headlines: dict[str, Row], path: Path) -> None:
    figure = Figure(figsize=(7.5, 2.4), layout="constrained")
    axes = figure.subplots()
    names, speedups = list(headlines), list(map(_gain, headlines.values()))
    bars = axes.barh(names, [speedup - 1 for speedup in speedups], left=1, color="#1c6bc4")
    axes.bar_label(bars, list(map(comparison, headlines.values())), padding=3)
    axes.set(xscale="log", xlim=(1, 8 * max(speedups)), xlabel="times faster than the peer")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _plot_calibration(curves: dict[str, dict[str, list[float]]], path: Path) -> None:
    "A point for each tenth of the confidence's range that has at least 30 values."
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


def _write_page(path: Path, head: str, introduction: str, reports: list[Report]) -> None:
    "Benchmarks that follow each other with one title share a section."
    machines = {report["machine"] for report in reports}
    hardware = f"\n\nMeasured on {min(machines)}." if len(machines) == 1 else ""
    groups = groupby(reports, itemgetter("title"))
    sections = (_section(title, list(group), not hardware) for title, group in groups)
    texts = enumerate([head, introduction + hardware, *sections])
    cells = [nbformat.v4.new_markdown_cell(text, id=f"part-{index}") for index, text in texts]
    metadata = nbformat.read(NBS / "index.ipynb", as_version=4).metadata
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)


def _write_headlines(headlines: dict[str, Row]) -> None:
    index = nbformat.read(NBS / "index.ipynb", as_version=4)
    (cell,) = (cell for cell in index.cells if cell.source.startswith("| Task |"))
    cell.source = _table([[name, *_cells(row)] for name, row in headlines.items()])
    nbformat.write(index, NBS / "index.ipynb")


def write_report() -> None:
    "Rewrite them all from the latest result of each benchmark."
    paths = sorted(RESULTS.glob("*.json"))
    reports = {path.stem: json.loads(path.read_text("utf-8")) for path in paths}
    headlines = {
        name: next(row for row in reports[source]["results"] if row["task"].startswith(start))
        for name, (source, start) in HEADLINES.items()
    }
    rows = [row for report in reports.values() for row in report["results"]]
    curves = {name: curve for row in rows for name, curve in row.get("calibration", {}).items()}
    _plot_calibration(curves, NBS / "guides" / "calibration.png")
    for_users = [reports.pop(name) for name in FOR_USERS if name in reports]
    _write_page(NBS / "guides" / "05_performance.ipynb", PERFORMANCE, INTRODUCTION, for_users)
    parts = list(reports.values())
    _write_page(NBS / "contributing" / "03_parts.ipynb", PARTS, PARTS_INTRODUCTION, parts)
    _plot(headlines, NBS / "guides" / "speedups.png")
    _write_headlines(headlines)


if __name__ == "__main__":
    write_report()
