"""The version of the code that decides a result.

Each family has a declared id, which holds for as long as its maths does. `manifest.json` lists the
numerical files that were shipped under that id, and whatever differs from them is the user's edit.
"""

import ast
import dataclasses
import functools
import hashlib
import importlib.metadata
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from training_code.recipes.base import Recipe
from training_code.runs import codec
from training_code.runs.files import short_hash

PACKAGE = Path(__file__).parents[1]
MANIFEST = "runs/manifest.json"

# Whatever else a trainer imports counts, so that a module of the user's own is never missed.
NOT_NUMERICAL = {"errors", "runs", "logs", "scripts", "engine", "data.guard", "recipes.experiment"}
NUMERICAL = {"engine.runtime"}


@dataclass(frozen=True)
class SourceFile:
    sha256: str
    statements: str
    """A hash that leaves out comments, docstrings, messages and layout."""


@dataclass(frozen=True)
class Family:
    id: str
    founding_fields: tuple[str, ...]
    """Its recipe's fields when it got the id."""
    files: dict[str, SourceFile]


UNSHIPPED = Family("", (), {})
"""A family of the user's own, all of which is their edit."""


@dataclass(frozen=True)
class Manifest:
    families: dict[str, Family]


@dataclass(frozen=True)
class Code:
    version: str
    """Changes with the maths, and so enters a run's fingerprint."""
    build: str
    """Changes with any numerical statement, such as a faster kernel's. Times depend on it."""


def read_code(family: str, package: Path = PACKAGE) -> Code:
    shipped = codec.read(Manifest, package / MANIFEST).families.get(family, UNSHIPPED)
    statements = {
        name: file.statements for name, file in numerical_files(family, package, shipped).items()
    }
    edits = statements.items() - {(name, f.statements) for name, f in shipped.files.items()}
    version = short_hash([shipped.id, sorted(edits)]) if edits else shipped.id
    return Code(version, build=short_hash(sorted(statements.values())))


code_of = functools.cache(read_code)
"""As this process first found it."""


def identifying_fields(recipe: Recipe) -> dict[str, Any]:
    """A field that came later counts only once it is set, so that adding one moves no run."""
    founding = _shipped().families.get(recipe.kind, UNSHIPPED).founding_fields
    unset = {f.name for f in dataclasses.fields(recipe) if getattr(recipe, f.name) == f.default}
    return {k: v for k, v in codec.encode(recipe).items() if k in founding or k not in unset}


@functools.cache
def torch_version() -> str:
    """Without the build's suffix: one pin gives a CPU build here and a CUDA build on Modal."""
    return importlib.metadata.version("torch").partition("+")[0]


def numerical_files(
    family: str, package: Path = PACKAGE, shipped: Family = UNSHIPPED
) -> dict[str, SourceFile]:
    """The loop, the family's trainer, the numerical modules that they import, and C++ beside them.

    A file that is as `shipped` keeps its entry there, however this Python would parse it.
    """
    files: dict[str, SourceFile] = {}
    queue = ["__init__", "__main__", "loop", f"{family}.trainer"]
    while queue:
        module = queue.pop()
        stem = package.joinpath(*module.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        name = path.relative_to(package)
        if str(name) in files or not _is_numerical(module) or not path.is_file():
            continue
        within = ".".join((PACKAGE.name, *name.parts[:-1]))
        files[str(name)], imports = _parse(path.read_bytes(), within)
        for cpp in path.parent.glob("*.cpp"):
            files[str(cpp.relative_to(package))] = _parse_cpp(cpp.read_bytes())
        queue += [*imports, module.rpartition(".")[0] or "__init__"]
    as_shipped = {file.sha256: file for file in shipped.files.values()}
    return {name: as_shipped.get(file.sha256, file) for name, file in sorted(files.items())}


@functools.cache
def _shipped() -> Manifest:
    return codec.read(Manifest, PACKAGE / MANIFEST)


@functools.cache
def _parse(source: bytes, within: str) -> tuple[SourceFile, list[str]]:
    """A module's hashes, and the names that it imports from this package."""
    tree, imports = ast.parse(source), []
    for node in ast.walk(tree):
        match node:
            case ast.ImportFrom():
                origin = importlib.util.resolve_name("." * node.level + (node.module or ""), within)
                imports += [origin, *(f"{origin}.{name.name}" for name in node.names)]
            case ast.Import():
                imports += [name.name for name in node.names]
            case ast.Module() | ast.ClassDef() | ast.FunctionDef():
                node.body = [statement for statement in node.body if not _is_docstring(statement)]
            case ast.Raise(exc=ast.Call() as error):
                error.args = []
            case (
                ast.keyword(arg="message" | "remedy" | "description")
                | ast.Assign(targets=[ast.Name(id="remedy")])
            ):
                node.value = ast.Constant(None)
    file = SourceFile(hashlib.sha256(source).hexdigest(), short_hash(ast.unparse(tree)))
    prefix = f"{PACKAGE.name}."
    return file, [module.removeprefix(prefix) for module in imports if module.startswith(prefix)]


def _parse_cpp(source: bytes) -> SourceFile:
    code = re.sub(r'("[^"\n]*")|//.*', r"\1", source.decode(errors="replace"))  # less its comments
    return SourceFile(hashlib.sha256(source).hexdigest(), short_hash(code.split()))


def _is_numerical(module: str) -> bool:
    if module == "recipes":  # the list of experiments, whose values reach the fingerprint anyway
        return False
    return module in NUMERICAL or not {module, module.partition(".")[0]} & NOT_NUMERICAL


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
