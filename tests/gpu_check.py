"""`make gpu-check`: runs the tests that need a GPU's values, and ends with a report to paste into a bug."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
DESCRIBE_DEVICE = """
import sys, torch
from gptkiln.common.messages import command
from gptkiln.device import memory, runtime
with command():
    device = runtime.pick_device(sys.argv[1])
print(f"torch {torch.__version__}, CUDA {torch.version.cuda}, on {runtime.device_name(device)}", end="")
if device.type == "cuda":
    print(f", capability {torch.cuda.get_device_capability()}, {memory.total_memory(device) / 1e9:.0f} GB", end="")
"""


class Report:
    """A pytest plugin that keeps the figures which tests record, and the first line of each failure."""

    def __init__(self):
        self.outcomes, self.lines = [], []

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes.append(report.outcome)
            self.lines += [f"{name}: {value}" for name, value in report.user_properties]
        if report.failed:
            reason = getattr(getattr(report.longrepr, "reprcrash", None), "message", "").partition("\n")[0]
            self.lines.append(f"FAILED {report.nodeid.partition('::')[2]}: {reason[:200]}")


def main():
    sys.path.insert(0, str(ROOT))
    from gptkiln import VERSION
    from gptkiln.common import project

    line = [sys.executable, "-c", DESCRIBE_DEVICE, os.environ.get("GPU_CHECK_DEVICE", "cuda")]
    device = subprocess.run(line, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    if device.returncode:
        return device.returncode
    report = Report()
    files = [str(ROOT / "tests" / "device" / name) for name in ("test_gpu_kernels.py", "test_cuda.py")]
    status = pytest.main(["--durations", "5", *files, *sys.argv[1:]], plugins=[report])
    origin = project.git_origin()
    print("\n---- Paste this into a bug report ----")
    print(f"gptkiln {VERSION}, commit {origin['commit']}" + ", edited" * bool(origin["edited"]))
    print(f"Python {platform.python_version()} on {platform.platform()}\n{device.stdout}")
    print(
        *report.lines, ", ".join(f"{report.outcomes.count(x)} {x}" for x in ("passed", "failed", "skipped")), sep="\n"
    )
    return status


if __name__ == "__main__":
    sys.exit(main())
