"""Every notebook runs, in a process and a folder of its own."""

import faulthandler
import os
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from processes import fresh_processes

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(
    path.relative_to(NBS).as_posix()
    for path in NBS.rglob("*.ipynb")
    if ".ipynb_checkpoints" not in path.parts
)
TUTORIALS = [name for name in NOTEBOOKS if name.startswith(("index", "tutorials/"))]
CELL_SECONDS = 300


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def run_cells(sources, folder, timeout):
    "The first cell that fails, with its traceback. A cell that hangs ends the process."
    os.chdir(folder)
    os.environ["IPYTHONDIR"] = str(folder / ".ipython")
    shell = InteractiveShell.instance()
    for source in sources:
        faulthandler.dump_traceback_later(timeout, exit=True)
        result = shell.run_cell(source, store_history=True)
        if error := result.error_before_exec or result.error_in_exec:
            return "\n".join([source, *traceback.format_exception(error)])
    return None


def failure_of(sources, folder, timeout=CELL_SECONDS):
    with ProcessPoolExecutor(1, fresh_processes()) as pool:
        return pool.submit(run_cells, sources, folder, timeout).result()


@pytest.mark.parametrize("name", TUTORIALS)
def test_tutorial_runs_in_jupyter(name, tmp_path):
    notebook = nbformat.read(NBS / name, as_version=4)
    resources = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=CELL_SECONDS, resources=resources).execute()
    assert all(cell.execution_count for cell in code_cells(notebook))


@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name not in TUTORIALS])
def test_notebook_runs(name, tmp_path):
    sources = [cell.source for cell in code_cells(nbformat.read(NBS / name, as_version=4))]
    failure = failure_of(sources, tmp_path)
    assert failure is None, failure


def test_a_failing_cell_is_noticed(tmp_path):
    assert "ZeroDivisionError" in failure_of(["x = 0", "1 / x", "x"], tmp_path)


def test_a_hanging_cell_is_ended(tmp_path):
    with pytest.raises(BrokenExecutor):
        failure_of(["import time; time.sleep(60)"], tmp_path, timeout=0.1)
