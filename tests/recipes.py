"""Examples that the manual gives in its prose, since a notebook can't run them offline."""

import re
from pathlib import Path

import nbformat


def cells_of(name):
    path = Path(__file__).parents[1] / "nbs" / f"{name}.ipynb"
    return [cell.source for cell in nbformat.read(path, as_version=4).cells]


def recipes_in(name):
    "The blocks of code in a notebook's prose."
    return re.findall(r"```python\n(.*?)```", "\n".join(cells_of(name)), flags=re.DOTALL)
