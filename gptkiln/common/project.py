"""The project's own source files: where they are, which git commit they come from, and how to copy them.

The code is copied by `gptkiln init`, into each run's code/ folder, and for each sweep. Every copy holds the same files:
gptkiln's own, and any of the user's modules that those import.
"""

import ast
import contextlib
import functools
import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).resolve().parents[1]
ROOT = PACKAGE / "scripts" if (PACKAGE / "scripts").is_dir() else PACKAGE.parent  # a wheel has the scripts inside
COMMANDS = ("prepare", "train", "sweep", "sample", "eval", "convert", "plot")
SCRIPTS = ("config", "model", "dataset", "optim", "pretrained", *COMMANDS)
ORIGIN_FILE = "origin.json"  # in a copy: the commit that it came from


def imported_names(source: bytes, package: tuple[str, ...]) -> Iterator[list[str]]:
    """Yields each dotted name that a file's source may import, split at the dots.

    `package` is the package that the file is in, which is needed to resolve relative imports.
    """
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name.split(".")
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else []
            for alias in node.names:
                yield [*parents, *module, alias.name]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module") and node.args:
            yield str(getattr(node.args[0], "value", "")).split(".")


def imported_files(root: Path, name: str, source: bytes) -> Iterator[str]:
    """Yields the files under `root` that the file `name` imports. All paths are relative to `root`."""
    # The file may be half edited; Python will report the error if the file is ever imported.
    with contextlib.suppress(SyntaxError):
        for parts in imported_names(source, Path(name).parent.parts):
            for length in range(1, len(parts) + 1):  # importing a.b also imports a
                stem = "/".join(parts[:length])
                for candidate in (f"{stem}.py", f"{stem}/__init__.py"):
                    if stem and (root / candidate).is_file():
                        yield candidate


def find_files(root: Path, package: Path) -> dict[str, Path]:
    """Returns the files of the project in `root`, by the path that each has in a copy."""
    files = {"requirements.txt": root / "requirements.txt"}
    files |= {f"{script}.py": root / f"{script}.py" for script in SCRIPTS}
    for path in sorted([*package.rglob("*.py"), *package.rglob("*.c")]):
        if path.parent != root:  # in a wheel, the scripts are inside the package
            files[path.relative_to(package.parent).as_posix()] = path
    files = {name: path for name, path in files.items() if path.is_file()}

    # Parsing every file would slow each start, so a regex first finds the files that may import a user's module.
    user_modules = {re.escape(path.stem) for path in root.iterdir() if path.stem not in (*SCRIPTS, package.name)}
    user_import = rf"(?:from |import |import_module\(.)(?:[\w. ]+, *)*(?:{'|'.join(user_modules)})\b".encode()
    to_parse = [name for name, path in files.items() if re.search(user_import, path.read_bytes())]
    while to_parse:
        name = to_parse.pop()
        for imported in imported_files(root, name, files[name].read_bytes()):
            if imported not in files:
                files[imported] = root / imported
                to_parse.append(imported)
    return files


def contents(files: dict[str, Path]) -> dict[str, bytes]:
    return {name: path.read_bytes() for name, path in files.items()}


# The files are read at import time, so that a copy holds the code that is running, even if the files are edited while a
# run or a notebook goes on.
FILES = find_files(ROOT, PACKAGE)
CONTENTS = contents(FILES)
FILE_MODES = {name: path.stat().st_mode for name, path in FILES.items()}


def is_copy(folder: Path) -> bool:
    """Whether a folder holds the very code that is running."""
    return contents(find_files(folder, folder / PACKAGE.name)) == CONTENTS


def code_folder(run: Path) -> Path:
    """Returns the folder, relative to a resumed run, that should hold the copy of the running code.

    It is code/ unless that holds different code, and otherwise the first code/edit-N/ that is absent or the same.
    """
    folder = Path("code")
    number = 0
    while (run / folder).exists() and not is_copy(run / folder):
        number += 1
        folder = Path("code", f"edit-{number}")
    return folder


@functools.cache
def git_origin() -> dict[str, Any]:
    """Returns the git "commit" of the code, and whether the code has been "edited" since.

    A copy reads both from its origin.json. Otherwise, both are None outside of a git checkout.
    """

    def git(*arguments: str) -> str:
        # Without this option, `git status` locks the index, and a run that is killed may leave it locked.
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout.decode().strip()

    with contextlib.suppress(OSError, ValueError):
        return json.loads((ROOT / ORIGIN_FILE).read_bytes())
    try:
        git("ls-files", "--error-unmatch", "train.py")  # an installed copy may lie inside another project's checkout
        return {"commit": git("rev-parse", "HEAD"), "edited": bool(git("status", "--porcelain", "--", *FILES))}
    except (OSError, subprocess.CalledProcessError):
        return {"commit": None, "edited": None}


def write_files(folder: Path) -> None:
    for name, content in CONTENTS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch(FILE_MODES[name] | 0o600)  # a private file stays private
        (folder / name).write_bytes(content)


def write_copy(folder: Path) -> None:
    """Writes a copy of the code, with its commit in origin.json.

    The folder is written under another name and then renamed, so a killed process never leaves a partial copy.
    """
    staging = folder.with_name(f".{folder.name}-unfinished")
    write_files(staging)
    (staging / ORIGIN_FILE).write_text(json.dumps(git_origin()), encoding="utf-8")
    staging.rename(folder)
