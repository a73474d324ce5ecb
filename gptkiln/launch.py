"""usage: gptkiln COMMAND [flags]

  prepare   turn text into token shards
  train     train a GPT
  sweep     train once for each combination of settings, and compare
  sample    write text with a model
  eval      score a model
  convert   export a model to transformers or llama.cpp
  plot      draw the curves of runs
  init DIR  copy the scripts into DIR, to edit them

Each command but init takes --help. `gptkiln --version` prints the version.
"""

import os
import runpy
import sys
from pathlib import Path

from gptkiln import VERSION
from gptkiln.common import project
from gptkiln.common.project import COMMANDS, ROOT


def copy_project(folder: Path) -> None:
    """Copies gptkiln's scripts and package into the folder, for the user to edit. It never overwrites a file."""
    for name in project.FILES:
        if (folder / name).exists():
            sys.exit(f"error: {folder / name} is already there; choose another folder")
    try:
        project.write_files(folder)
    except OSError as error:
        sys.exit(f"error: cannot write {folder}: {error.strerror or error}")
    print(f"copied the scripts to {folder}; edit config.py there, then run: python train.py")


def run_script(name: str, arguments: list[str]) -> None:
    """Runs one of the installed scripts, such as train.py, as the main program with these arguments."""
    cwd_has_copy_of_scripts = all(Path(file).exists() for file in ("gptkiln", "config.py", f"{name}.py"))
    if cwd_has_copy_of_scripts and Path.cwd() != ROOT:
        print(f"this is the installed copy; for your edits to count, run: python {name}.py", file=sys.stderr)
    sys.path.insert(0, str(ROOT))  # config.py and model.py are imported by their bare names
    sys.argv[1:] = arguments
    os.environ["GPTKILN_COMMAND"] = name  # messages then advise `gptkiln train`, and not `python train.py`
    runpy.run_path(str(ROOT / f"{name}.py"), run_name="__main__")


def main(argv: list[str] | None = None) -> None:
    """The `gptkiln` command that `pip install .` provides. It runs the script that its first argument names."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        run_script(name, arguments)
    elif name == "init" and len(arguments) == 1 and not arguments[0].startswith("-"):
        copy_project(Path(arguments[0]))
    elif name == "--version":
        print(f"gptkiln {VERSION}")
    elif {name, *arguments} & {"-h", "--help"}:
        print(__doc__)
    else:
        sys.exit(f"error: expected one of {', '.join(COMMANDS)}, or init DIR; see gptkiln --help")


if __name__ == "__main__":
    main()
