"""What the null GPU has counted. As a script, it runs another and then prints the totals as one line of JSON:

tests/null_gpu/python.sh .null-gpu tests/null_gpu/counters.py train.py --max_iters 100

Two runs of different lengths give the cost of a step. The compiler's workers count in cpu_seconds once they end.
"""

import atexit
import ctypes
import json
import os
import runpy
import sys


def counts():
    driver = ctypes.CDLL("libcuda.so.1")
    return {name: ctypes.c_long.in_dll(driver, f"null_{name}").value for name in ("launches", "replays", "syncs")}


def print_totals():
    memory = sys.modules["torch"].cuda
    peaks = {"peak_gb": memory.max_memory_allocated() / 1e9, "reserved_gb": memory.max_memory_reserved() / 1e9}
    print(json.dumps(counts() | peaks | {"cpu_seconds": round(sum(os.times()[:4]), 1)}))


if __name__ == "__main__":
    atexit.register(print_totals)  # before torch registers the end of its workers, so that this runs after it
    sys.argv = sys.argv[1:]
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")
