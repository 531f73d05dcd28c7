"""The version of the code that decides a result: its statements, not its comments or layout."""

import ast
import functools
import importlib.metadata
from pathlib import Path

from training_code.files import short_hash

_PACKAGE = Path(__file__).parent

# Code outside these writes records or prepares data, which has a version of its own.
_NUMERICAL = ("loop", "clock", "runtime", "recipes.", "trainers.", "models.", "optim.", "data.")
_PREPARES_DATA = ("data.sources", "data.hub", "data.tables", "data.spec", "data.shards")


@functools.cache
def code_version(family: str, package: Path = _PACKAGE) -> str:
    """Covers the loop, the family's trainer and the numerical modules that they import."""
    statements: dict[str, str] = {}
    queue = ["loop", f"trainers.{family}"]
    while queue:
        module = queue.pop()
        if module in statements or not _is_numerical(module):
            continue
        if parsed := _parse(package, module):
            statements[module], imports = parsed
            queue += imports
    return short_hash(statements)


@functools.cache
def torch_version() -> str:
    """Without the build's suffix: one pin gives a CPU build here and a CUDA build on Modal."""
    return importlib.metadata.version("torch").partition("+")[0]


def _is_numerical(module: str) -> bool:
    return module.startswith(_NUMERICAL) and module not in _PREPARES_DATA


@functools.cache
def _parse(package: Path, module: str) -> tuple[str, list[str]] | None:
    """A module's statements, and the names that it imports from this package."""
    stem = package.joinpath(*module.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if not path.is_file():
        return None
    tree, imports = ast.parse(path.read_bytes()), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            imports += [str(node.module), *(f"{node.module}.{name.name}" for name in node.names)]
        elif isinstance(node, ast.Import):
            imports += [name.name for name in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    prefix = "training_code."
    return ast.unparse(tree), [m.removeprefix(prefix) for m in imports if m.startswith(prefix)]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
