"""What the server of `processes.py` has imported before it forks.

Importing fastai, fastcore or nlpdl patches classes. A process must not get a patch that it didn't
ask for, so they are not among these.
"""

import gc
from importlib import import_module

LIBRARIES = [
    "distributed",
    "ipykernel.kernelapp",
    "matplotlib.pyplot",
    "nbformat",
    "pandas",
    "peft",
    "pyarrow.parquet",
    "pytest",
    "sklearn.model_selection",
    "spacy",
    "torch._dynamo",
    "transformers.pipelines",
]

for name in LIBRARIES:
    import_module(name)

# numba loads most of itself when it first compiles a function.
import_module("numba").njit(lambda: 0)()

# A child's garbage collector would otherwise visit all these objects, and so copy their pages.
gc.freeze()
