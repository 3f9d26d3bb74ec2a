"""The committed manual. The notebooks' own test runs its examples."""

import json
import re
from pathlib import Path

from nbdev.config import nbpath2html

import nlpdl
from scripts import pages
from scripts.doc_procs import link_public_names
from scripts.links import broken_links

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]


def test_no_link_is_broken():
    assert broken_links(PAGES) == []


def test_a_missing_page_or_heading_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A.b c\n[fine](#ab-c) [fine](page.md) [lost](gone.md) [lost](page.md#d)")
    assert broken_links([page]) == [f"{page}: gone.md", f"{page}: page.md#d"]


def test_every_notebook_for_users_has_a_page():
    names = map(nbpath2html, set(pages.notebooks()) - set(pages.internal()))
    expected = [ROOT / "docs" / name.with_suffix(".md") for name in names if name.stem != "index"]
    assert sorted(expected) == sorted(PAGES[1:])


def test_the_sidebar_has_each_notebook_once():
    listed = re.findall(r'"([^"]+\.ipynb)"', json.dumps(pages.sidebar()))
    assert sorted(map(Path, listed)) == pages.notebooks()


def test_a_name_is_linked_once_and_only_in_prose():
    others = "## `Vocab`\n[`Vocab`](a.md), `vocab` and `x = Vocab`\n```\n`Vocab`\n```\n"
    linked = "[`Vocab.load`](/text/vocab.html#vocab)"
    assert link_public_names(others + "`Vocab.load`") == others + linked


def test_first_cells_hold_only_a_title_and_a_summary():
    "nbdev leaves anything else in that cell off the page."
    for path in pages.notebooks():
        first = "".join(json.loads((pages.NBS / path).read_text("utf-8"))["cells"][0]["source"])
        assert re.fullmatch(r"# .+\n\n> .+", first), path


def test_no_heading_names_a_private_class():
    assert [page for page in PAGES if re.search(r"^#+ \\?_", page.read_text("utf-8"), re.M)] == []


def test_the_reference_links_to_every_public_name():
    linked = re.findall(r"\[`(\w+)`\]\(", (ROOT / "docs" / "api.md").read_text("utf-8"))
    assert set(linked) == set(nlpdl.__all__)
