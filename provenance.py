"""Records which code is running: its version, its git commit, and a copy of the scripts.

run.py and sweep.py save these in their folders, so that a result can be traced to the code that gave it.
"""

import contextlib
import functools
import json
import subprocess
from pathlib import Path
from typing import Any

VERSION = "0.3.0"
HERE = Path(__file__).resolve().parent
ORIGIN_FILE = "origin.json"  # in a copy of the scripts: the commit that they came from


def read_scripts(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(folder.glob("*.py")) if path.is_file()}


# As they were when Python read them. The files may be edited while a run or a notebook goes on.
SCRIPTS = read_scripts(HERE)


def code_folder(run: Path) -> Path:
    """Returns where a resumed run keeps these scripts: code/ if it holds the same ones, or else code/edit-N/."""
    folder, number = Path("code"), 0
    while (run / folder).exists() and read_scripts(run / folder) != SCRIPTS:
        number += 1
        folder = Path("code", f"edit-{number}")
    return folder


@functools.cache
def git_origin() -> dict[str, Any]:
    """The scripts' commit, and whether they differ from it. Both are None outside of a git checkout."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=HERE, capture_output=True, check=True).stdout.decode().strip()

    with contextlib.suppress(OSError, ValueError):
        return json.loads((HERE / ORIGIN_FILE).read_bytes())
    try:
        git("ls-files", "--error-unmatch", "train.py")  # an installed copy may lie inside another project's checkout
        return {"commit": git("rev-parse", "HEAD"), "edited": bool(git("status", "--porcelain", "--", ":(glob)*.py"))}
    except (OSError, subprocess.CalledProcessError):
        return {"commit": None, "edited": None}


def write_scripts(folder: Path, scripts: dict[str, bytes], origin: dict[str, Any]) -> None:
    """Writes a copy that can be run. It is written under another name first, so a kill leaves no half of one."""
    staging = folder.with_name(f".{folder.name}-unfinished")
    staging.mkdir(parents=True, exist_ok=True)
    for name, content in (scripts | {ORIGIN_FILE: json.dumps(origin).encode()}).items():
        (staging / name).write_bytes(content)
    staging.rename(folder)
