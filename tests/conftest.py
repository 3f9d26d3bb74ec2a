import gc
import os
import random
import sys
from pathlib import Path

import pytest
from hypothesis import settings

# Test processes run side by side, and torch's threads would fight over the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MPLBACKEND", "Agg")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    "The libraries' objects live to the end, so the garbage collector needn't look at them again."
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    "Fixtures start from the same random state whatever ran before them, and so do tests."
    random.seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


pytest_runtest_call = pytest_runtest_setup


@pytest.fixture(scope="session")
def data():
    "The folder of public corpora."
    if not os.environ.get("NLPDL_DATA"):
        pytest.skip("needs the public corpora: set NLPDL_DATA to their folder")
    return Path(os.environ["NLPDL_DATA"])


@pytest.fixture(scope="session")
def imdb_sample(data):
    "1,000 reviews, with the columns label, text and is_valid. Shared: copy it to change it."
    import pandas as pd

    return pd.read_csv(data / "imdb_sample" / "texts.csv")
