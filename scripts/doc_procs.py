"""nbdev's last step on each notebook, before Quarto makes it a page."""

import re

from nbdev.process import Processor

_MODULE_PATH = re.compile(r"(?<![\w/.])(?:__main__|collections\.abc|typing|nlpdl(?:\.[a-z_]+)+)\.")
_LAST_HEADING = re.compile(r"(?:^|\n)## [^\n]*\s*\Z")


class TidyPage(Processor):
    "Shorten the types in signatures, and drop headings that had only private code under them."

    def end(self) -> None:
        cells = [cell for cell in self.nb.cells if cell.source]
        for cell, following in zip(cells, [*cells[1:], None], strict=True):
            if cell.cell_type == "markdown":
                if following is None or following.source.startswith("## "):
                    cell.source = _LAST_HEADING.sub("", cell.source)
            elif "show_doc(" in cell.source or cell.get("has_sd"):
                for output in cell.outputs:
                    if text := output.get("data", {}).get("text/markdown"):
                        output["data"]["text/markdown"] = _MODULE_PATH.sub("", "".join(text))
