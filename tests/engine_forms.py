"""The engine has two forms, and picks one by how much it has done. Tests pick for themselves."""

from contextlib import contextmanager
from unittest.mock import patch

from nlpdl.text.engine import table

FORMS = ["arrow", "kernels"]


@contextmanager
def using(form):
    with patch.object(table, "_WORTH_LOADING", 2**62), patch.object(table.Kernels, "loops", None):
        if form == "kernels":
            table.Kernels.load()
        yield
