"""nbdev's last step on each notebook, before Quarto makes it a page."""

import re
from functools import reduce

from fastcore.nbio import NbCell, mk_cell
from nbdev.config import nbpath2html
from nbdev.process import Processor
from nbdev.showdoc import show_doc

import nlpdl
from scripts.pages import home_of, internal, modules

_MODULE_PATH = re.compile(
    r"(?<![\w/.])(?:collections\.abc|typing|(?:concurrent|nlpdl)(?:\.[a-z_]+)+)\."
)
_CELL = re.compile(r"<td[^>]*>.*?</td>", re.S)
_SKIPPED_OR_NAME = re.compile(
    r"^ *(```+).*?^ *\1$|^#[^\n]*|\[[^\]\n]*\]\([^)]*\)|`(\w+)(?:\.\w+)?(?:\(\))?`|`[^`]*`",
    re.M | re.S,
)


def link_public_names(text: str) -> str:
    "Link each public name to its entry, except in headings, in code and in other links."

    def link(found: re.Match) -> str:
        if found[2] not in nlpdl.__all__:
            return found[0]
        return f"[{found[0]}](/{nbpath2html(home_of(found[2])).as_posix()}#{found[2].lower()})"

    return _SKIPPED_OR_NAME.sub(link, text)


def _entry(name: str) -> NbCell:
    text = show_doc(reduce(getattr, name.split("."), nlpdl))._repr_markdown_()
    # nbdev's heading names the class that defines a method, which may be a private base class.
    text = re.sub(r"^(#+) .+", rf"\1 {name}", text, count=1, flags=re.M)
    return mk_cell(_MODULE_PATH.sub("", text), "markdown")


def _entries(names: list[str]) -> list[NbCell]:
    "The signature and parameters of each name that is public, or a member of one that is."
    names = [name.removeprefix("nlpdl.") for name in names]
    return [_entry(name) for name in names if name.partition(".")[0] in nlpdl.__all__]


def _for_the_page(outputs: list[dict]) -> list[dict]:
    "Outputs without progress bars' styles, and with tables that survive as Markdown."
    kept = []
    for output in outputs:
        data = output.get("data", {})
        if (html := "".join(data.get("text/html", ""))).lstrip().startswith("<style>"):
            continue
        if "<table" in html:
            data.pop("text/markdown", None)  # A progress table's is its HTML as a block of code
            data["text/html"] = [_CELL.sub(lambda cell: cell[0].replace("\n", "<br>"), html)]
        kept.append(output)
    return kept


class Page(Processor):
    "Document the public names alone, and show the source: folded away where there are such names."

    def begin(self) -> None:
        directives = (cell.directives_.get("default_exp") for cell in self.nb.cells)
        self.is_internal = modules().get(next(filter(None, directives), "")) in internal()
        if self.is_internal:  # It needs no Markdown twin.
            front = self.nb.cells[0]
            front.source = front.source.replace("---\n", "---\nformat: html\n", 1)
        self.nb.cells = [
            new for cell in self.nb.cells if cell.source for new in self._in_place_of(cell)
        ]

    def _in_place_of(self, cell: NbCell) -> list[NbCell]:
        if cell.cell_type == "markdown":
            cell.source = link_public_names(cell.source)
        elif "default_exp" in cell.directives_:
            return []
        elif shown := re.findall(r"^show_doc\(([\w.]+)", cell.source, re.M):
            return _entries(shown)
        elif cell.directives_.keys() & {"export", "exporti"} and not self.is_internal:
            cell.source = f'#| code-fold: true\n#| code-summary: "Source"\n{cell.source}'
            return [*_entries(re.findall(r"^(?:def|class) (\w+)", cell.source, re.M)), cell]
        elif cell.get("outputs"):
            cell.outputs = _for_the_page(cell.outputs)
        return [cell]
