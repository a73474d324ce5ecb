"""Edits a copy of the scripts. An edit names a function or a field, so it holds however that is written."""

import ast
import contextlib
import importlib
import re
import shutil
import sys
import textwrap
from pathlib import Path

from forked import forget_our_modules
from support import ROOT, write


def edit(file, name, change):
    """`change` gets the named definition's syntax tree, and returns a first and last line, and their new text."""

    def apply(source):
        node = ast.parse(source)
        for part in name.split(".") if name else []:
            (node,) = [child for child in node.body if getattr(child, "name", None) == part]
        first, last, text = change(node)
        lines, indent = source.splitlines(), " " * node.body[0].col_offset
        lines[first - 1 : last] = textwrap.indent(textwrap.dedent(text), indent).splitlines()
        return "\n".join(lines) + "\n"

    return file, apply


def above(statement, text):
    return statement.lineno, statement.lineno - 1, text


def in_place_of(statement, text):
    return statement.lineno, statement.end_lineno, text


def at_start(file, name, text):
    return edit(file, name, lambda node: above(node.body[ast.get_docstring(node) is not None], text))


def at_end(file, name, text):
    return edit(file, name, lambda node: (node.end_lineno + 1, node.end_lineno, text))


def before_return(file, name, text):
    return edit(file, name, lambda node: above(node.body[-1], text))


def in_place_of_return(file, name, text):
    """RESULT stands for what the function returned."""

    def change(node):
        return in_place_of(node.body[-1], text.replace("RESULT", f"({ast.unparse(node.body[-1].value)})"))

    return edit(file, name, change)


def among_imports(file, text):
    def change(module):
        return above([node for node in module.body if isinstance(node, ast.ImportFrom)][-1], text)

    return edit(file, "", change)


def as_field(file, name, line):
    """In place of the class's field of the same name, if it has one."""

    def change(node):
        fields = {child.target.id: child for child in node.body if isinstance(child, ast.AnnAssign)}
        old = fields.get(line.partition(":")[0].strip())
        return in_place_of(old, line) if old else above([*fields.values()][-1], line)

    return edit(file, name, change)


PLACES = {
    "among the imports": among_imports,
    "as a field of": as_field,
    "at the start of": at_start,
    "at the end of": at_end,
    "before the return of": before_return,
    "in place of the return of": in_place_of_return,
}


def worked_edit(heading, manual=None):
    """The edits in the diff under a heading of the manual."""
    manual = manual or (ROOT / "docs" / "experiments.md").read_text()
    diff = re.search(rf"### {heading}\n.*?```diff\n(.*?)```", manual, re.DOTALL)[1]
    assert len(re.findall(r"^[-+]", diff, re.MULTILINE)) < 30
    for hunk in diff.split("@@ ")[1:]:
        header, *lines = hunk.splitlines()
        file, place, name = re.fullmatch(rf"(\S+), ({'|'.join(PLACES)}) ?(\w*)", header).groups()
        yield PLACES[place](file, *filter(None, [name]), "\n".join(line.removeprefix("+") for line in lines))


@contextlib.contextmanager
def edited(*edits, folder="mine"):
    """While this lasts, the commands and modules are those of an edited copy."""
    Path(folder, "__pycache__").mkdir(parents=True, exist_ok=True)
    for path in [*ROOT.glob("*.py"), *ROOT.glob("__pycache__/*.pyc")]:  # so that only what is edited is compiled
        shutil.copy2(path, folder / path.relative_to(ROOT))
    shutil.copytree(ROOT / "gptkiln", Path(folder, "gptkiln"), dirs_exist_ok=True)
    for file, apply in edits:
        path = Path(folder, file)
        write(path, apply(path.read_text() if path.exists() else ""))
    originals = forget_our_modules(ROOT)
    sys.path.insert(0, str(Path(folder).resolve()))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        forget_our_modules(Path(sys.path.pop(0)))
        sys.modules.update(originals)
