"""The file that a recipe's `code` names, as text. Nothing here runs it."""

import ast
import functools
import symtable
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from training_code.errors import SpeedrunError
from training_code.runs.files import short_hash

HOOKS = ("mlp", "attention", "optimizers", "lr_share")
MAX_BYTES = 2**20


@dataclass(frozen=True)
class Source:
    name: str
    text: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise SpeedrunError(f"{path} is over 1 MiB. Keep data out of the code.")
            with tokenize.open(path) as file:  # decodes as Python does
                return cls(path.name, file.read())
        except OSError as error:
            raise SpeedrunError(f"{path}: {error.strerror}. Set code to a Python file.") from None
        except (SyntaxError, ValueError):
            raise SpeedrunError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None

    def __str__(self) -> str:
        return f"{self.name}@{short_hash(self.text)[:8]}"

    @property
    def hooks(self) -> list[str]:
        return [hook for hook in HOOKS if hook in self.defined]

    @property
    def defined(self) -> dict[str, bool]:
        """Each name that it binds at its top, and whether that is by an import."""
        return _top_level(self)

    @property
    def imports(self) -> set[str]:
        """The packages that it imports, wherever it does."""
        found = set()
        for node in ast.walk(ast.parse(self.text)):
            if isinstance(node, ast.Import):
                found |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module:
                found.add(node.module)
        return {module.partition(".")[0] for module in found}

    def check(self) -> None:
        if Path(self.name).name != self.name or not self.name.strip("."):
            raise SpeedrunError(f"{self.name!r} is not a file's name. Set code to a Python file.")
        if not self.hooks:
            raise SpeedrunError(
                f"{self.name} defines none of {', '.join(HOOKS)}, so it would change nothing. "
                "Define one, such as `def mlp(width, options)`."
            )


@functools.cache
def _top_level(source: Source) -> dict[str, bool]:
    try:
        symbols = symtable.symtable(source.text, source.name, "exec").get_symbols()
    except SyntaxError as error:
        line = "".join(source.text.splitlines()[(error.lineno or 1) - 1 :][:1]).strip()
        raise SpeedrunError(f"{source.name}, line {error.lineno}: {error.msg}: {line}") from None
    except (ValueError, RecursionError, MemoryError):
        raise SpeedrunError(f"Python cannot parse {source.name}. Name a Python file.") from None
    return {s.get_name(): s.is_imported() for s in symbols if s.is_assigned() or s.is_imported()}
