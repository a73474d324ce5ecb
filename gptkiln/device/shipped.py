"""Tells whether the code that is running is the command `train.py`, with the scripts as they were shipped.

A CUDA graph replays kernels and runs no Python, so it could ignore an edit in silence. It is therefore the default only
for the shipped code. These checksums decide nothing else.

After a change to one of the scripts that is meant for release, `make checksums` runs this file, which rewrites them.
"""

import hashlib
import re
import sys
from pathlib import Path

from gptkiln.common import project

# They are kept in a Python file, so that a wheel, `gptkiln init` and a run's code/ all carry them.
CHECKSUMS = {
    "train.py": "dd0d533041f74b26",
    "model.py": "6892926ce31cf7b1",
    "optim.py": "9482e82d2ca55324",
    "gptkiln/training/objectives/__init__.py": "1e53195506710173",  # a new way of training is selected there
}


def checksum(source: bytes) -> str:
    """Hashes the lines of code. Line endings, trailing spaces, blank lines and lines of comment do not count."""
    lines = [line.rstrip() for line in source.splitlines()]
    code = [line for line in lines if line and not line.lstrip().startswith(b"#")]
    return hashlib.sha256(b"\n".join(code)).hexdigest()[:16]


def edited_scripts() -> list[str]:
    """Returns the names of the scripts that differed from the shipped ones when this process started."""
    return [name for name, expected in CHECKSUMS.items() if checksum(project.CONTENTS.get(name, b"")) != expected]


def is_train_command() -> bool:
    """Whether train.py is the main program. Any other program may have changed the trainer before it called it."""
    main_file = getattr(sys.modules["__main__"], "__file__", None)
    return main_file is not None and Path(main_file).resolve() == (project.ROOT / "train.py").resolve()


def why_code_may_differ() -> str | None:
    """Returns the reason why the training step may not be the shipped one, or None if it is."""
    edited = edited_scripts()
    if edited:
        return f"you have edited {' and '.join(edited)}"
    if not is_train_command():
        return "train.py is called from another program"
    return None


def rewrite_checksums() -> None:
    """Declares the scripts, as they are now, to be the shipped ones."""
    path = Path(__file__)
    source = path.read_text(encoding="utf-8")
    for name in CHECKSUMS:
        entry = f'"{name}": "{checksum(project.CONTENTS[name])}"'
        source = re.sub(rf'"{re.escape(name)}": "\w*"', entry, source)
    path.write_text(source, encoding="utf-8")


if __name__ == "__main__":
    rewrite_checksums()
