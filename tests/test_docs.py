"""The committed manual. The notebooks' own test runs its examples."""

import json
import re
from pathlib import Path

from nbdev.config import nbpath2html

import nlpdl
from scripts.links import broken_links

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_no_link_is_broken():
    assert broken_links(PAGES) == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A.b c\n[fine](#ab-c) [fine](page.md) [lost](gone.md) [lost](page.md#d)")
    assert broken_links([page]) == [f"{page}: gone.md", f"{page}: page.md#d"]


def test_every_notebook_has_a_page():
    pages = [nbpath2html(path.relative_to(ROOT / "nbs")) for path in NOTEBOOKS]
    expected = [ROOT / "docs" / page.with_suffix(".md") for page in pages if page.stem != "index"]
    assert sorted(expected) == sorted(PAGES[1:])


def test_first_cells_hold_only_a_title_and_a_summary():
    "nbdev leaves anything else in that cell off the page."
    for path in NOTEBOOKS:
        first = "".join(json.loads(path.read_text("utf-8"))["cells"][0]["source"])
        assert re.fullmatch(r"# .+\n\n> .+", first), path


def test_the_reference_links_to_every_public_name():
    linked = re.findall(r"\[`(\w+)`\]\(", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert set(linked) == set(nlpdl.__all__)
