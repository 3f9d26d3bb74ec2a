"""Every notebook runs, in a process and a folder of its own."""

import faulthandler
import os
import traceback
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path

import nbformat
import pytest
from ipykernel.kernelapp import IPKernelApp
from IPython.core.interactiveshell import InteractiveShell
from jupyter_client import BlockingKernelClient
from processes import begin_in, fresh_processes

NBS = Path(__file__).parents[1] / "nbs"
NOTEBOOKS = sorted(
    path.relative_to(NBS).as_posix()
    for path in NBS.rglob("*.ipynb")
    if ".ipynb_checkpoints" not in path.parts
)
TUTORIALS = [name for name in NOTEBOOKS if name.startswith(("index", "tutorials/"))]
CELL_SECONDS = 300


def code_of(name):
    cells = nbformat.read(NBS / name, as_version=4).cells
    return [cell.source for cell in cells if cell.cell_type == "code"]


def run_cells(sources, folder, timeout):
    "The first cell that fails, with its traceback. A cell that hangs ends the process."
    begin_in(folder)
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


def serve_kernel(folder):
    begin_in(folder)
    os.environ["IPYTHONDIR"] = str(folder / ".ipython")
    IPKernelApp.launch_instance(["-f", str(folder / ".kernel.json")])


def failure_in_jupyter(sources, folder):
    "Like `failure_of`, in a Jupyter kernel, where displays and progress bars take other paths."
    client = BlockingKernelClient(connection_file=str(folder / ".kernel.json"), ip="127.0.0.1")
    client.write_connection_file()
    kernel = fresh_processes().Process(target=serve_kernel, args=(folder,))
    kernel.start()
    client.start_channels(hb=False)
    try:
        for source in sources:
            reply = client.execute(source, reply=True, timeout=CELL_SECONDS)["content"]
            if reply["status"] != "ok":
                return "\n".join([source, *reply["traceback"]])
        return None
    finally:
        client.shutdown()
        kernel.join(20)
        kernel.kill()
        client.stop_channels()


@pytest.mark.parametrize("name", TUTORIALS)
def test_tutorial_runs_in_jupyter(name, tmp_path, request):
    sources = code_of(name)
    if any("NLPDL_DATA" in source for source in sources):
        request.getfixturevalue("data")  # It skips the test where the corpora are missing.
    failure = failure_in_jupyter(sources, tmp_path)
    assert failure is None, failure


@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name not in TUTORIALS])
def test_notebook_runs(name, tmp_path):
    failure = failure_of(code_of(name), tmp_path)
    assert failure is None, failure


@pytest.mark.parametrize("run", [failure_of, failure_in_jupyter])
def test_a_failing_cell_is_noticed(run, tmp_path):
    assert "ZeroDivisionError" in run(["x = 0", "1 / x", "x"], tmp_path)


def test_a_hanging_cell_is_ended(tmp_path):
    with pytest.raises(BrokenExecutor):
        failure_of(["import time; time.sleep(60)"], tmp_path, timeout=0.1)
