"""Tells whether the main program is train.py, and whether the training scripts are "shipped": unedited since release.

A CUDA graph replays GPU kernels and runs no Python, so it could silently ignore Python code that a user has added to
the training step. CUDA graphs are therefore on by default only for unedited scripts. The checksums in this file have no
other purpose.

After changing one of the scripts for a release, run `make checksums`. That runs this file, which rewrites CHECKSUMS.
"""

import hashlib
import re
import sys
from pathlib import Path

from gptkiln.common import project

# The checksums are in a Python file so that every copy of the code includes them: a wheel, a folder made by `gptkiln
# init`, and the code/ folder in which each run saves its source.
CHECKSUMS = {
    "train.py": "a2564eaa31d44254",
    "model.py": "6bd471d8201ff68d",
    "optim.py": "7934b46734027c6a",
    "gptkiln/training/objectives/__init__.py": "6ffb7e40309aae78",  # users edit it to add a training objective
}


def checksum(source: bytes) -> str:
    """Hashes the lines of code. Line endings, trailing spaces, blank lines and lines of comment do not count."""
    lines = [line.rstrip() for line in source.splitlines()]
    code = [line for line in lines if line and not line.lstrip().startswith(b"#")]
    return hashlib.sha256(b"\n".join(code)).hexdigest()[:16]


def edited_scripts() -> list[str]:
    """Returns the names of the scripts that differed from their released versions when this process started."""
    # `project.CONTENTS` maps each source file's name to its bytes, which were read at start-up.
    return [name for name, expected in CHECKSUMS.items() if checksum(project.CONTENTS.get(name, b"")) != expected]


def is_train_command() -> bool:
    """Whether train.py is the main program. A program that imports train.py may have monkeypatched it."""
    main_file = getattr(sys.modules["__main__"], "__file__", None)
    return main_file is not None and Path(main_file).resolve() == (project.ROOT / "train.py").resolve()


def why_code_may_differ() -> str | None:
    """Returns the reason why the training step may differ from the released code, or None if there is no reason."""
    edited = edited_scripts()
    if edited:
        return f"you have edited {' and '.join(edited)}"
    if not is_train_command():
        return "train.py is called from another program"
    return None


def rewrite_checksums() -> None:
    """Updates CHECKSUMS in this file, so that the scripts as they are now count as unedited."""
    path = Path(__file__)
    source = path.read_text(encoding="utf-8")
    for name in CHECKSUMS:
        entry = f'"{name}": "{checksum(project.CONTENTS[name])}"'
        source = re.sub(rf'"{re.escape(name)}": "\w*"', entry, source)
    path.write_text(source, encoding="utf-8")


if __name__ == "__main__":
    rewrite_checksums()
