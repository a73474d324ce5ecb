"""Runs a script in a real process that need not import torch, which would take most of a small run's time.

Each is forked from one server that has imported it already. So it suits signals, kills, limits and ranks, but not a
test of what happens as Python starts.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from unittest import mock

from benchmarks.harness import ROOT, free_port

PRELOADED = ["train", "sweep", "sample", "tensorboard.summary.writer.record_writer", "forked"]
PRELOADED += ["torch.distributed.run", "torch._dynamo"]  # for ranks


@cache
def server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")])):
        multiprocessing.forkserver.ensure_running()
    return context


def forget_our_modules(root):
    """Removes the modules of the project in `root` from those that are loaded, and returns them."""
    ours = {path.stem for path in root.glob("*.py")} | {"gptkiln", "layers"}  # one test adds layers/
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in ours}


def become(script, arguments, launch, env, before, output, notices):
    """What a new process does: it takes the parent's streams and environment, and runs the script as `python` would."""
    os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(notices.fileno(), 2)
    notices.close()
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup it would be ignored
    if before:
        before()
    if (script.parent / "model.py").exists() and script.parent != ROOT:  # an edited copy has its own modules
        forget_our_modules(ROOT)
    sys.path.insert(0, str(script.parent))
    sys.argv[1:] = arguments
    if launch:
        from torch.distributed.run import main as torchrun

        torchrun([*launch, "--master_addr=127.0.0.1", "--start_method=fork", "--run_path", str(script), *arguments])
    else:
        runpy.run_path(str(script), run_name="__main__")


def send_notices_to(path):
    os.dup2(os.open(path, os.O_WRONLY), 2)


class Forked:
    """Has the part of `subprocess.Popen` that the tests use. `launch` is torchrun's flags, if `ranks` is not enough."""

    def __init__(self, script, *arguments, ranks=1, launch=(), env=None, before=None):
        script = Path(script).resolve() if str(script).endswith(".py") else ROOT / f"{script}.py"
        launch = [f"--nproc_per_node={ranks}", f"--master_port={free_port()}"] if ranks > 1 else launch
        self.output = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        reading, writing = server().Pipe(duplex=False)
        job = (script, [*map(str, arguments)], launch, dict(env or os.environ), before, self.output.name, writing)
        self.process = server().Process(target=become, args=job)
        with reading, writing:
            self.process.start()
            self.stderr = open(os.dup(reading.fileno()), encoding="utf-8")  # noqa: SIM115
        self.pid, self.terminate, self.kill = self.process.pid, self.process.terminate, self.process.kill

    def poll(self):
        return self.process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=200):
        self.process.join(timeout)
        assert self.returncode is not None, "it is still running"
        return self.returncode

    def communicate(self, timeout=200):
        with ThreadPoolExecutor(1) as pool:
            notices = pool.submit(self.stderr.read)
            try:
                self.wait(timeout)
            finally:
                self.stop()
        return self.output.read(), notices.result()

    def stop(self):
        for end in (self.terminate, self.kill):
            if self.returncode is None:
                end()
                self.process.join(30)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.stop()
        self.stderr.close()
        self.output.close()


def fork(script, *arguments, **options):
    """Runs a command to its end."""
    with Forked(script, *arguments, **options) as process:
        output, notices = process.communicate()
    return subprocess.CompletedProcess(arguments, process.returncode, output, notices)
