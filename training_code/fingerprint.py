"""The version of the code that decides a result: its statements, not its comments or layout."""

import ast
import functools
import importlib.metadata
import importlib.util
from pathlib import Path

from training_code.files import short_hash

_PACKAGE = Path(__file__).parent

# Whatever else a trainer imports counts, so that a module of the user's own is never missed.
_NOT_NUMERICAL = {
    *("errors", "files", "records", "layout", "jobs", "results", "events", "ledger", "machine"),
    *("journal", "logs", "tracking", "profiling", "regions", "trace_format"),
    *("checkpoints", "control", "resuming"),
    *("data.sources", "data.hub", "data.tables", "data.spec", "data.shards"),
}


def read_code_version(family: str, package: Path = _PACKAGE) -> str:
    """Covers the loop, the family's trainer and the numerical modules that they import."""
    statements: dict[str, str] = {}
    queue = ["loop", f"trainers.{family}"]
    while queue:
        module = queue.pop()
        stem = package.joinpath(*module.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        if module not in statements and module not in _NOT_NUMERICAL and path.is_file():
            within = ".".join((__package__, *path.relative_to(package).parts[:-1]))
            statements[module], imports = _parse(path.read_bytes(), within)
            queue += imports
    return short_hash(statements)


code_version = functools.cache(read_code_version)
"""As this process first found it."""


@functools.cache
def torch_version() -> str:
    """Without the build's suffix: one pin gives a CPU build here and a CUDA build on Modal."""
    return importlib.metadata.version("torch").partition("+")[0]


@functools.cache
def _parse(source: bytes, within: str) -> tuple[str, list[str]]:
    """A module's statements, and the names that it imports from this package."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), within)
            imports += [origin, *(f"{origin}.{name.name}" for name in node.names)]
        elif isinstance(node, ast.Import):
            imports += [name.name for name in node.names]
        elif isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    prefix = "training_code."
    return ast.unparse(tree), [m.removeprefix(prefix) for m in imports if m.startswith(prefix)]


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
