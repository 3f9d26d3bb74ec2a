"""New processes that don't each spend seconds on imports."""

import multiprocessing

# Importing fastai or nlpdl patches classes, and a process must not get a patch it didn't ask for.
SLOW_IMPORTS = [
    "IPython",
    "matplotlib.pyplot",
    "nbclient",
    "numba",
    "pandas",
    "pytest",
    "sklearn.model_selection",
    "spacy",
    "torch._dynamo",
]


def fresh_processes():
    "Starts processes from one that has imported those libraries and done nothing else."
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    return context
