"""Which notebooks are the reference, and which are for contributors. It writes the sidebar."""

import json
import re
from functools import cache
from pathlib import Path

import yaml

import nlpdl

NBS = Path(__file__).resolve().parents[1] / "nbs"
OVERVIEW, COMMANDS = Path("90_api.ipynb"), Path("81_cli.ipynb")


def _text(notebook: Path) -> str:
    cells = json.loads((NBS / notebook).read_text("utf-8"))["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells)


def notebooks() -> list[Path]:
    "Every notebook, relative to nbs/."
    found = (path.relative_to(NBS) for path in NBS.rglob("*.ipynb"))
    return sorted(path for path in found if ".ipynb_checkpoints" not in path.parts)


@cache
def modules() -> dict[str, Path]:
    "The notebook of each module."
    found = {path: re.search(r"^#\| default_exp (\S+)", _text(path), re.M) for path in notebooks()}
    return {match[1]: path for path, match in found.items() if match}


def home_of(name: str) -> Path:
    "The notebook that defines a public name."
    return modules()[nlpdl._HOMES[name]]


def tasks() -> dict[str, list[str]]:
    "The public names for each task, as the table on the reference's first page has them."
    rows = re.findall(r"^\| ([^|]+) \| (`.+`) \|$", _text(OVERVIEW), re.M)
    return {task: re.findall(r"`(\w+)`", names) for task, names in rows}


def internal() -> list[Path]:
    "The notebooks of modules that have no public name."
    public = {OVERVIEW, COMMANDS, *map(home_of, nlpdl.__all__)}
    return [path for path in modules().values() if path not in public]


def _section(title: str, contents: list) -> dict:
    entries = [entry.as_posix() if isinstance(entry, Path) else entry for entry in contents]
    return {"section": title, "contents": entries}


def _in_folder(folder: str, paths: list[Path]) -> list[Path]:
    return [path for path in paths if path.parent == Path(folder)]


_LAYERS = [
    *[".", "io", "text", "corpus", "plans", "loaders", "training"],
    *["ulmfit", "dialog", "pretrained", "commands", "legacy"],
]


def _folders() -> list[str]:
    "The folders of the package's notebooks, each layer followed by its subfolders."
    folders = sorted({path.parent.as_posix() for path in modules().values()})
    return sorted(folders, key=lambda folder: _LAYERS.index(folder.split("/")[0]))


def sidebar() -> list[dict]:
    "Each notebook once."
    reference = [
        _section(task, list(dict.fromkeys(map(home_of, names)))) for task, names in tasks().items()
    ]
    layers = [
        _section("Small modules" if folder == "." else f"`{folder}`", paths)
        for folder in _folders()
        if (paths := _in_folder(folder, internal()))
    ]
    return [
        {"text": "Start here", "href": "index.ipynb"},
        _section("Tutorials", _in_folder("tutorials", notebooks())),
        _section("Guides", _in_folder("guides", notebooks())),
        _section("Reference", [OVERVIEW, *reference, COMMANDS]),
        _section("For contributors", [*_in_folder("contributing", notebooks()), *layers]),
    ]


if __name__ == "__main__":
    settings = {"website": {"sidebar": {"contents": sidebar()}}}
    (NBS / "sidebar.yml").write_text(yaml.safe_dump(settings, sort_keys=False), "utf-8")
