"""Write the performance page, its plot and the README's table from benchmarks/results."""

import json
from pathlib import Path
from typing import Any

import nbformat
from matplotlib.figure import Figure

RESULTS = Path(__file__).with_name("results")
NBS = Path(__file__).parents[1] / "nbs"
SECTIONS = [
    *["tokenize", "subwords", "drop_in", "first_batch", "language_model", "batches"],
    *["waiting", "transformers", "transformer_accuracy", "corpus", "scaling", "resume"],
    *["tracker", "open_tracker", "dialog", "parallel", "import"],
]
HEADLINES = {  # What the README calls it: the benchmark, and the start of its row
    "fastai's tokens of IMDB, 33 MB": ("tokenize", "IMDB, 33 MB, new process"),
    "The same for 330 MB, to disk": ("tokenize", "330 MB file"),
    "A DataFrame to one epoch of batches": ("drop_in", "DataFrame, language model: time"),
    "GPT-2's tokens of IMDB": ("subwords", "GPT-2, IMDB"),
    "Fine-tuning MiniLM on reviews": ("transformers", "Classes"),
}
INTRODUCTION = """\
![How many times faster nlpdl is than its peers.](speedups.png)

Each benchmark times nlpdl and its peer on the same work in one run, after checking that they agree.
A faster loader speeds up training only where the model waits for data, which `Throughput` shows.
The machine is shared, so times vary by a fifth or more. `make bench ARGS=tokenize` repeats one on
the [public corpora](../contributing/02_contributing.ipynb#data-for-tests-and-benchmarks)."""
TIMES = ("s", "ms", "µs")

Row = dict[str, Any]  # A `Result`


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


def _table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


COLUMNS = ["Task", "nlpdl", "Peer", "nlpdl is"]


def _section(report: dict[str, Any], machines: set[str]) -> str:
    table = _table(COLUMNS, [[row["task"], *_cells(row)] for row in report["results"]])
    where = f" Measured on {report['machine']}." if len(machines) > 1 else ""
    return f"## {report['title']}\n\n{table}\n\n{report['method']}{where}"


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


def _write_page(reports: dict[str, dict[str, Any]]) -> None:
    machines = {report["machine"] for report in reports.values()}
    hardware = f"\n\nMeasured on {min(machines)}." if len(machines) == 1 else ""
    texts = {
        "title": "# Performance\n\n> How fast nlpdl is beside its peers, with each method.",
        "introduction": INTRODUCTION + hardware,
        **{name: _section(report, machines) for name, report in reports.items()},
    }
    cells = [nbformat.v4.new_markdown_cell(text, id=name) for name, text in texts.items()]
    metadata = nbformat.read(NBS / "index.ipynb", as_version=4).metadata
    page = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
    nbformat.write(page, NBS / "guides" / "05_performance.ipynb")


def _write_headlines(headlines: dict[str, Row]) -> None:
    index = nbformat.read(NBS / "index.ipynb", as_version=4)
    (cell,) = (cell for cell in index.cells if cell.source.startswith("| Task |"))
    cell.source = _table(COLUMNS, [[name, *_cells(row)] for name, row in headlines.items()])
    nbformat.write(index, NBS / "index.ipynb")


def write_report() -> None:
    "Rewrite all three from the latest result of each benchmark."
    paths = sorted(RESULTS.glob("*.json"), key=lambda path: [*SECTIONS, path.stem].index(path.stem))
    reports = {path.stem: json.loads(path.read_text("utf-8")) for path in paths}
    headlines = {
        name: next(row for row in reports[source]["results"] if row["task"].startswith(start))
        for name, (source, start) in HEADLINES.items()
    }
    _write_page(reports)
    _plot(headlines, NBS / "guides" / "speedups.png")
    _write_headlines(headlines)


if __name__ == "__main__":
    write_report()
