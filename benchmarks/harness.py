"""Running a process and measuring it, and reporting a comparison."""

import contextlib
import json
import os
import platform
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass
class Measured:
    seconds: float
    peak_mb: float
    output: str  # both streams


def python(*arguments: object, cwd: Path = ROOT, env: dict[str, str] | None = None) -> Measured:
    """A whole process. A child starts with its parent's peak memory, so callers that report it import no torch."""
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        line = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(line, cwd=cwd, env=os.environ | (env or {}), stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, status
        output.seek(0)
        text = output.read()
    if status:
        sys.exit(f"{' '.join(line)} failed:\n{text[-3000:]}")
    return Measured(seconds, usage.ru_maxrss / 1024, text)


def ours(script: str, *arguments: object) -> Measured:
    return python(ROOT / f"{script}.py", *arguments)


def evaluated(*arguments: object) -> dict[str, float]:
    """What `eval.py --json` prints, which follows any notices."""
    output = ours("eval", *arguments, "--json").output
    return json.loads(output[output.index("{") :])


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks: int) -> list[str]:
    """What goes between `python` and the script."""
    line = f"-m torch.distributed.run --nproc_per_node={ranks} --master_addr=127.0.0.1 --master_port={free_port()}"
    return line.split() if ranks > 1 else []


@contextlib.contextmanager
def mlflow_server(folder: Path) -> Iterator[str]:
    port = free_port()
    line = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    line += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    env = os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    quiet = subprocess.DEVNULL
    with subprocess.Popen(line, cwd=folder, env=env, stdout=quiet, stderr=quiet, start_new_session=True) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, f"{' '.join(line)} failed"
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=1):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def alternate(contenders: dict[str, Callable[[int], dict[str, float]]], runs: int) -> dict[str, dict[str, float]]:
    """Runs each in turn, `runs` times over. Prints and returns the median of each figure."""
    results: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    for run in range(runs):
        for name, measure in contenders.items():
            results[name].append(measure(run))
    medians: dict[str, dict[str, float]] = {}
    for name, figures in results.items():
        columns = {key: [one[key] for one in figures] for key in figures[0]}
        medians[name] = {key: statistics.median(values) for key, values in columns.items()}
        cells = (f"{key} {medians[name][key]:.5g} ({min(x):.5g} to {max(x):.5g})" for key, x in columns.items())
        print(f"  {name}: {'; '.join(cells)}", flush=True)
    return medians


def heading(title: str) -> None:
    print(
        f"\n{title}\n  [{os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}]",
        flush=True,
    )
