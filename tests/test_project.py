"""The project as a whole: its layers, its wheel, and the commands in its README."""

import ast
import graphlib
import os
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from forked import fork
from support import ROOT, TINY, prose, run, write

SCRIPTS = {path.stem: path for path in ROOT.glob("*.py")}
ARCHITECTURE = (ROOT / "docs" / "architecture.md").read_text()


def test_imports_follow_the_layers_in_the_docs_with_no_cycle():
    table = re.findall(r"^\| (\d) \|(.*)", ARCHITECTURE, re.MULTILINE)
    layer = {name: int(number) for number, row in table for name in re.findall(r"`(\w+)\.py`", row)}
    assert layer.keys() == SCRIPTS.keys()
    imports = {}
    for name, path in SCRIPTS.items():
        nodes = list(ast.walk(ast.parse(path.read_text())))
        found = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        found |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
        imports[name] = found & SCRIPTS.keys()
        assert all(layer[other] <= layer[name] for other in imports[name]), name
    graphlib.TopologicalSorter(imports).prepare()


def test_the_map_of_the_files_lists_every_script_once():
    listed = re.findall(r"^\|[^|]*\| `(\w+)\.py` \| \w", ARCHITECTURE, re.MULTILINE)
    assert sorted(listed) == sorted(SCRIPTS)


def test_no_script_shadows_a_module_that_a_library_needs():
    installed = {module.name for module in pkgutil.iter_modules([sysconfig.get_path("purelib")])}
    assert "torch" in installed and not SCRIPTS.keys() & (installed | sys.stdlib_module_names)


def checked(*line, **options):
    result = subprocess.run([*map(str, line)], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_installed_command_works_outside_the_checkout_and_leaks_nothing(data):
    """From a wheel and from git. Both install the same files, so only one of them is run."""
    source = Path("source").resolve()
    source.mkdir()
    for name in (*SCRIPTS.values(), "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        checked("git", *step.split(), cwd=source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    checked(*pip, "wheel", *offline, source)
    (wheel,) = Path().glob("*.whl")
    expected = {name: (ROOT / name).read_bytes() for name in ("requirements.txt", *(f"{x}.py" for x in SCRIPTS))}
    for prefix, package in {"from_git": f"git+{source.as_uri()}", "prefix": wheel}.items():
        checked(*pip, "install", *offline, "--ignore-installed", "--prefix", prefix, package)
        site = Path(sysconfig.get_path("purelib", vars={"base": os.path.abspath(prefix)}))
        assert {path.name.partition("-")[0] for path in site.iterdir()} == {"gptkiln"}
        installed = [path for path in site.glob("gptkiln/*") if path.name != "__pycache__"]
        assert {path.name: path.read_bytes() for path in installed} == expected
    assert Path("from_git/bin/gptkiln").read_text() == Path("prefix/bin/gptkiln").read_text()
    shutil.rmtree(source)

    write("config.py", "raise SystemExit('a file of the user, which must not be imported')")
    env = os.environ | {"PYTHONPATH": str(site)}
    assert "best val loss" in checked("prefix/bin/gptkiln", "train", *TINY, "--data", data, "--max_iters", 2, env=env)
    assert checked("prefix/bin/gptkiln", "sample", "--prompt", "The", env=env).startswith("The")
    checked("prefix/bin/gptkiln", "init", "mine", env=env)
    assert "--n_layer" in checked(sys.executable, "mine/train.py", "--help")
    inside = subprocess.run(["../prefix/bin/gptkiln", "train", "--help"], cwd="mine", env=env, capture_output=True)
    assert b"run: python train.py" in inside.stderr


def test_the_readmes_commands_run_when_shrunk():
    """In their order, from an empty folder: so the first one also prepares the built-in corpus."""
    write("book.txt", prose(400))
    lines = re.findall(r"^python (\w+)\.py ?([^#\n]*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(lines) >= 6
    for number, (script, words) in enumerate(lines):
        arguments = shlex.split(words) + (TINY if script == "train" else [])
        if script == "train":
            arguments += ["--train_minutes", "0.01"] if "--train_minutes" in words else ["--max_iters", "3"]
        if number == 0:
            assert "data/stdlib" in fork(script, *arguments).stderr
        else:
            run(script, *arguments)
