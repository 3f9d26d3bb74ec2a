"""The engine's steps have two forms, chosen by the amount of work. Tests choose for themselves."""

from contextlib import contextmanager
from unittest.mock import patch

from nlpdl.text.engine import steps
from nlpdl.text.engine.arrays import ArraySteps

FORMS = ["arrow", "kernels"]


@contextmanager
def using(form):
    with patch.object(steps, "_WORTH_LOADING", 2**62), patch.object(steps, "_steps", ArraySteps()):
        if form == "kernels":
            steps.load_kernels()
        yield
