"""Write the performance page, its plot and the README's table from benchmarks/results."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import nbformat
from matplotlib.figure import Figure

RESULTS = Path(__file__).with_name("results")
NBS = Path(__file__).parents[1] / "nbs"
SECTIONS = [
    *["tokenize", "drop_in", "first_batch", "language_model", "batches", "corpus", "parallel"],
    *["resume", "dialog", "tracker", "scaling", "import"],
]
HEADLINES = {  # What the README calls it: the benchmark, and the start of its row
    "Tokenize 33 MB of IMDB reviews": ("tokenize", "IMDB, 33 MB"),
    "DataFrame to one epoch, 25,000 reviews": ("drop_in", "DataFrame, language model: time"),
    "The same for 1,000 reviews": ("first_batch", "Language model, later run: one epoch"),
    "Language-model batches": ("language_model", "IMDB, a shuffled epoch"),
    "Classifier batches": ("batches", "A shuffled IMDB epoch"),
}
INTRODUCTION = """\
![How many times faster than fastai nlpdl is, on five tasks.](speedups.png)

Each benchmark runs beside its peer in one run, and checks that the two agree before it reports.
The ratio is nlpdl's figure over the peer's. The machine is a shared virtual one, on which times
vary by a fifth or so from run to run. `make bench` rewrites this page; it needs the
[public corpora](07_contributing.ipynb#data-for-tests-and-benchmarks)."""

Row = dict[str, Any]  # A `Result`


class Headline(NamedTuple):
    "A row in which nlpdl stands beside fastai."

    name: str
    row: Row

    @property
    def speedup(self) -> float:
        ratio = self.row["value"] / self.row["peer_value"]
        return 1 / ratio if self.row["unit"] == "s" else ratio


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _amount(value: float | None, unit: str) -> str:
    return "" if value is None else f"{_number(value)}{'' if unit == '%' else ' '}{unit}"


def _ratio(row: Row) -> str:
    if not row["peer_value"]:
        return ""
    ratio = row["value"] / row["peer_value"]
    return f"1/{_number(1 / ratio)}" if 0 < ratio < 0.4 else _number(ratio)


def _table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows])


def _section(report: dict[str, Any], machines: set[str]) -> str:
    verdicts = {True: ": met", False: ": **missed**", None: ""}
    rows = [
        [
            row["task"],
            _amount(row["value"], row["unit"]),
            f"{row['peer']}: {_amount(row['peer_value'], row['unit'])}" if row["peer"] else "",
            _ratio(row),
            row["target"] + verdicts[row["met"]],
        ]
        for row in report["results"]
    ]
    table = _table(["Task", "nlpdl", "Peer", "Ratio", "Target"], rows)
    where = f", on {report['machine']}" if len(machines) > 1 else ""
    return f"## {report['title']}\n\n{table}\n\n{report['method']}\n\n`{report['command']}`{where}"


def _plot(headlines: list[Headline], path: Path) -> None:
    figure = Figure(figsize=(7.5, 2.4), layout="constrained")
    axes = figure.subplots()
    speedups = [headline.speedup for headline in headlines]
    names = [headline.name for headline in headlines]
    bars = axes.barh(names, [speedup - 1 for speedup in speedups], left=1, color="#1c6bc4")
    axes.bar_label(bars, [f"{speedup:,.0f}×" for speedup in speedups], padding=3)
    axes.set(xscale="log", xlim=(1, 2.5 * max(speedups)), xlabel="times faster than fastai")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100, metadata={"Software": None})


def _write_page(reports: dict[str, dict[str, Any]]) -> None:
    machines = {report["machine"] for report in reports.values()}
    hardware = f"\n\nMeasured on {min(machines)}." if len(machines) == 1 else ""
    texts = {
        "title": "# Performance\n\n> Every measured figure, with its peer, method and command.",
        "introduction": INTRODUCTION + hardware,
        **{name: _section(report, machines) for name, report in reports.items()},
    }
    cells = [nbformat.v4.new_markdown_cell(text, id=name) for name, text in texts.items()]
    metadata = nbformat.read(NBS / "index.ipynb", as_version=4).metadata
    page = nbformat.v4.new_notebook(cells=cells, metadata=metadata)
    nbformat.write(page, NBS / "guides" / "05_performance.ipynb")


def _write_headlines(headlines: list[Headline]) -> None:
    rows = [
        [name, *(_amount(row[key], row["unit"]) for key in ("peer_value", "value"))]
        for name, row in headlines
    ]
    index = nbformat.read(NBS / "index.ipynb", as_version=4)
    (cell,) = (cell for cell in index.cells if cell.source.startswith("| Task |"))
    cell.source = _table(["Task", "fastai", "nlpdl"], rows)
    nbformat.write(index, NBS / "index.ipynb")


def write_report() -> None:
    "Rewrite all three from the latest result of each benchmark."
    paths = sorted(RESULTS.glob("*.json"), key=lambda path: [*SECTIONS, path.stem].index(path.stem))
    reports = {path.stem: json.loads(path.read_text("utf-8")) for path in paths}
    headlines = [
        Headline(name, next(r for r in reports[source]["results"] if r["task"].startswith(start)))
        for name, (source, start) in HEADLINES.items()
        if source in reports
    ]
    _write_page(reports)
    if headlines:
        _plot(headlines, NBS / "guides" / "speedups.png")
        _write_headlines(headlines)
