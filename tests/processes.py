"""New processes that don't each spend seconds on imports."""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import socket
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
PATIENCE = 400  # Seconds


@cache
def fresh_processes():
    "Starts processes from one that has imported the large libraries and done nothing else."
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    path = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(path)):
        multiprocessing.forkserver.ensure_running()
    return context


def begin_in(folder):
    "Make a fresh process like a Python that a user started in `folder`."
    os.chdir(folder)
    multiprocessing.set_start_method(None, force=True)  # It has inherited "forkserver".


def _run_script(argv, folder, environment, log):
    begin_in(folder)
    os.environ.clear()
    os.environ.update(environment)
    with open(log.with_suffix(".out"), "w") as out, open(log.with_suffix(".err"), "w") as err:
        os.dup2(out.fileno(), sys.stdout.fileno())
        os.dup2(err.fileno(), sys.stderr.fileno())
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")
    # Under torchrun the group's store outlives the ranks. Here rank 0 holds it, and must wait.
    if (distributed := sys.modules.get("torch.distributed")) and distributed.is_initialized():
        distributed.barrier()


def _run_side_by_side(argv, folder, environments):
    "Run a script once in each environment, and return what each run printed. All must succeed."
    with TemporaryDirectory() as scratch:
        logs = [Path(scratch, str(number)) for number in range(len(environments))]
        processes = []
        try:
            for environment, log in zip(environments, logs, strict=True):
                arguments = (list(map(str, argv)), folder, os.environ | environment, log)
                process = fresh_processes().Process(target=_run_script, args=arguments)
                process.start()
                processes.append(process)
            for process in processes:
                process.join(PATIENCE)
                if process.exitcode != 0:
                    raise AssertionError("".join(map(Path.read_text, Path(scratch).glob("*.err"))))
        finally:
            for process in processes:
                process.kill()
        return [log.with_suffix(".out").read_text() for log in logs]


def run_python(code, *arguments, cwd="."):
    "What `python -c code` prints. To test which modules get imported, start a real Python."
    with TemporaryDirectory() as scratch:
        script = Path(scratch, "script.py")
        script.write_text(code)
        return _run_side_by_side([script, *arguments], cwd, [{}])[0]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_on_two_ranks(folder, *script):
    "Run a script in two processes, with the variables that `torchrun` would give them."
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **LOOPBACK}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": ""}
    _run_side_by_side(script, folder, [group | {"RANK": n, "LOCAL_RANK": n} for n in "01"])
