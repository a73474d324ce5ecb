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

from gptkiln.common import project

SCRIPTS = {path.stem: path for path in ROOT.glob("*.py")}
PACKAGE = [path.relative_to(ROOT) for path in ROOT.glob("gptkiln/**/*.py")]
C_FILES = [path.relative_to(ROOT) for path in ROOT.glob("gptkiln/**/*.c")]
DEFINITIONS = ("config", "model", "dataset", "optim")
FOLDERS = ("common", "device", "corpus", "weights", "inference", "planning", "training", "sweeps")


def test_the_root_has_the_twelve_scripts():
    assert sorted(SCRIPTS) == sorted(project.SCRIPTS) and len(SCRIPTS) == 12


def imports_of(path):
    """The dotted names of all that a file imports, anywhere in it."""
    module = ast.parse((ROOT / path).read_text())
    # What is imported only for an annotation is not imported when the program runs.
    module.body = [x for x in module.body if not (isinstance(x, ast.If) and ast.unparse(x.test) == "TYPE_CHECKING")]
    nodes = list(ast.walk(module))
    found = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    for node in (node for node in nodes if isinstance(node, ast.ImportFrom)):
        assert not node.level
        found |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


def layer_of(module):
    parts = module.split(".")
    if module in DEFINITIONS:
        return 0
    return 1 + FOLDERS.index(parts[1]) if len(parts) >= 3 else 1 + len(FOLDERS)


def test_imports_run_from_the_commands_through_the_folders_to_the_definitions_with_no_circle():
    files = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in PACKAGE} | SCRIPTS
    files = {module: path for module, path in files.items() if path.stem != "__init__" or module.count(".") > 1}
    imports = {module: imports_of(path) & files.keys() for module, path in files.items()}
    assert "gptkiln.training.state" in imports["train"] and "model" in imports["gptkiln.device.fused_ops"]
    for module, others in imports.items():
        assert all(layer_of(other) <= layer_of(module) for other in others), module
    graphlib.TopologicalSorter(imports).prepare()


def test_the_definitions_need_only_each_other_torch_and_numpy():
    for name in DEFINITIONS:
        needed = {module.partition(".")[0] for module in imports_of(SCRIPTS[name])} - sys.stdlib_module_names
        assert needed <= {*DEFINITIONS, "torch", "numpy"}, name


def test_brief_help_fits_two_screens_and_full_help_has_the_rest(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    brief, full = (run("train", flag).stdout for flag in ("-h", "--help"))
    assert len(brief.splitlines()) <= 60 and "--n_layer" in brief and "--train_minutes" in brief
    assert "--muon_momentum" in full and "--muon_momentum" not in brief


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
    shutil.copytree(ROOT / "gptkiln", source / "gptkiln", ignore=shutil.ignore_patterns("__pycache__"))
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
        checked("git", *step.split(), cwd=source)
    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    checked(*pip, "wheel", *offline, source)
    (wheel,) = Path().glob("*.whl")
    expected = {Path("gptkiln/scripts", x.name): x.read_bytes() for x in (ROOT / "requirements.txt", *SCRIPTS.values())}
    expected |= {path: (ROOT / path).read_bytes() for path in PACKAGE + C_FILES}
    for prefix, package in {"from_git": f"git+{source.as_uri()}", "prefix": wheel}.items():
        checked(*pip, "install", *offline, "--ignore-installed", "--prefix", prefix, package)
        site = Path(sysconfig.get_path("purelib", vars={"base": os.path.abspath(prefix)}))
        assert {path.name.partition("-")[0] for path in site.iterdir()} == {"gptkiln"}
        installed = [path for path in site.glob("gptkiln/**/*.*") if path.suffix != ".pyc"]
        assert {path.relative_to(site): path.read_bytes() for path in installed} == expected
    assert Path("from_git/bin/gptkiln").read_text() == Path("prefix/bin/gptkiln").read_text()
    shutil.rmtree(source)

    write("config.py", "raise SystemExit('a file of the user, which must not be imported')")
    env = os.environ | {"PYTHONPATH": str(site)}
    assert "best val loss" in checked("prefix/bin/gptkiln", "train", *TINY, "--data", data, "--max_iters", 2, env=env)
    assert checked("prefix/bin/gptkiln", "sample", "--prompt", "The", env=env).startswith("The")
    checked("prefix/bin/gptkiln", "init", "mine", env=env)
    assert "--n_layer" in checked(sys.executable, "mine/train.py", "--help")
    assert project.is_copy(Path("mine")) and project.is_copy(Path("out/code"))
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


def test_reading_the_commit_does_not_write_gits_index(tmp_path, monkeypatch):
    """Git locks the index to write it, and a run that was killed meanwhile would leave the user's checkout locked."""
    write(tmp_path / "train.py", "print()")
    for step in ("init", "add train.py", "-c user.name=test -c user.email=test@example.com commit -m first"):
        subprocess.run(["git", *step.split()], cwd=tmp_path, check=True, capture_output=True)
    os.utime(tmp_path / "train.py", (1, 1))  # a plain `git status` would now refresh the index
    index = (tmp_path / ".git/index").read_bytes()
    monkeypatch.setattr(project, "ROOT", tmp_path)
    assert project.git_origin.__wrapped__()["edited"] is False
    assert (tmp_path / ".git/index").read_bytes() == index
