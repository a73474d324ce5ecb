"""Collects model.py and the project's files that it imports, and rewrites their imports to work inside an export.

transformers imports an export's files as one package, and does not look into its folders. So `layers/gate.py` becomes
`layers__gate.py`, and `from layers.gate import Gate` becomes `from .layers__gate import Gate`.
"""

import ast
from collections.abc import Mapping
from importlib.util import decode_source, resolve_name

from config import UserError
from gptkiln.common import project

WRAPPER = "gptkiln/weights/hf_wrapper.py"  # the file that wraps model.py's GPT as a transformers model
WRAPPER_MODULE = "modeling_gptkiln"  # the wrapper's module name in an export
Files = Mapping[str, bytes]  # a project's files, by their paths from its root


def flat_name(module: str) -> str:
    return module.replace(".", "__")


def file_of(module: str, files: Files) -> str | None:
    """Returns the path of a module, or None if it is not a file of the project."""
    stem = module.replace(".", "/")
    for path in (f"{stem}/__init__.py", f"{stem}.py"):
        if path in files:
            return path
    return None


def is_in_project(module: str, files: Files) -> bool:
    """Whether a module is one of the project's files or folders. A folder need not have an __init__.py."""
    folder = module.replace(".", "/") + "/"
    return file_of(module, files) is not None or any(path.startswith(folder) for path in files)


class ImportRewriter:
    """Rewrites the imports of one file, and notes which of the project's modules they name."""

    def __init__(self, path: str, files: Files) -> None:
        self.path = path
        self.files = files
        self.package = path.rpartition("/")[0].replace("/", ".")
        self.imported: set[str] = set()

    def add(self, module: str) -> str:
        """Records that the export needs this module, and returns the module's name in the export."""
        if module.partition(".")[0] == project.PACKAGE.name:
            raise UserError(
                f"{self.path} imports {module}, and an exported model must run without gptkiln.\n"
                "Copy what it needs into a file of your own, and import that."
            )
        self.imported.add(module)
        return flat_name(module)

    def plain_import(self, alias: ast.alias) -> list[str]:
        """Returns the statements that replace `import a.b` or `import a.b as c`."""
        if not is_in_project(alias.name, self.files):
            return [f"import {ast.unparse(alias)}"]
        if alias.asname:
            return [f"from . import {self.add(alias.name)} as {alias.asname}"]

        # `import a.b` binds the name `a`, so the module `a.b` must be made an attribute of `a`.
        module, *children = alias.name.split(".")
        statements = [f"from . import {self.add(module)}"]
        for child in children:
            module = f"{module}.{child}"
            statements += [f"from . import {self.add(module)}", f"{module} = {flat_name(module)}"]
        return statements

    def from_import(self, node: ast.ImportFrom) -> list[str]:
        """Returns the statements that replace `from a import b`, where `b` may itself be a module."""
        module = resolve_name("." * node.level + (node.module or ""), self.package)
        if not is_in_project(module, self.files):
            return [ast.unparse(node)]

        statements = []
        names = []
        for alias in node.names:
            if is_in_project(f"{module}.{alias.name}", self.files):
                statements.append(f"from . import {self.add(f'{module}.{alias.name}')} as {alias.asname or alias.name}")
            else:
                names.append(ast.unparse(alias))
        if names:
            statements.append(f"from .{self.add(module)} import {', '.join(names)}")
        return statements

    def replacement(self, node: ast.AST) -> str | None:
        """Returns the code that takes the place of a node, or None if the node is no import."""
        if isinstance(node, ast.Import):
            return "; ".join(statement for alias in node.names for statement in self.plain_import(alias))
        if isinstance(node, ast.ImportFrom):
            return "; ".join(self.from_import(node))
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module") and node.args:
            module = getattr(node.args[0], "value", None)
            if isinstance(module, str) and is_in_project(module, self.files):
                return f'{ast.unparse(node.func)}(".{self.add(module)}", __package__)'
        return None

    def rewritten(self) -> str:
        """Returns the file's text with its imports rewritten. Everything else, including the comments, is unchanged."""
        text = decode_source(self.files[self.path])
        source = text.encode()  # ast counts columns in bytes
        line_starts = [0]
        for line in source.splitlines(keepends=True):
            line_starts.append(line_starts[-1] + len(line))

        edits = []
        for node in ast.walk(ast.parse(text)):
            code = self.replacement(node)
            if code is not None:
                assert isinstance(node, ast.stmt | ast.expr) and node.end_lineno and node.end_col_offset
                start = line_starts[node.lineno - 1] + node.col_offset
                end = line_starts[node.end_lineno - 1] + node.end_col_offset
                edits.append((start, end, code))
        for start, end, code in sorted(edits, reverse=True):
            source = source[:start] + code.encode() + source[end:]
        return source.decode()


def model_modules(files: Files) -> dict[str, str]:
    """Returns the rewritten text of model.py and of every module that it needs, by their names in an export."""
    modules: dict[str, str] = {}
    pending = ["model", "config"]
    while pending:
        module = pending.pop()
        if flat_name(module) in modules:
            continue
        path = file_of(module, files)
        if path is None:  # a folder without an __init__.py
            modules[flat_name(module)] = ""
            continue
        rewriter = ImportRewriter(path, files)
        modules[flat_name(module)] = rewriter.rewritten()
        pending += rewriter.imported
    return dict(sorted(modules.items()))


def exported_files(files: Files) -> dict[str, str]:
    """Returns the text of each Python file of an export, by its name: the model's own files, and the wrapper."""
    modules = model_modules(files)
    wrapper = ImportRewriter(WRAPPER, files).rewritten()
    wrapper += "\n\nif False:  # transformers copies only those files that an import of this form names\n"
    wrapper += "".join(f"    from .{module} import __name__\n" for module in modules)
    return {f"{module}.py": text for module, text in (modules | {WRAPPER_MODULE: wrapper}).items()}
