"""Whether the script job on standard input could start in this Python. None of it is run."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath

from training_code.runs import codec
from training_code.runs.jobs import ScriptJob


def problems(job: ScriptJob) -> Iterator[str]:
    trees = {}
    for name, content in job.contents.items():
        if name.endswith(".py") or name == job.script:
            try:
                compile(content, name, "exec", dont_inherit=True)
                trees[PurePosixPath(name)] = ast.parse(content)
            except SyntaxError as error:
                yield f"{name}, line {error.lineno}: {error.msg}."
    if (script := PurePosixPath(job.script)) not in trees:
        return
    own = {part.removesuffix(".py") for name in job.files for part in PurePosixPath(name).parts}
    waiting, seen = [script], {script}
    while waiting:
        path = waiting.pop()
        for module, line in _imports(trees[path], path, script.parent):
            for parts in (module.parts[: end + 1] for end in range(len(module.parts))):
                stem = script.parent.joinpath(*parts)
                reached = {stem / "__init__.py", stem.with_name(f"{stem.name}.py")} & trees.keys()
                waiting += reached - seen
                seen |= reached
            top = module.parts[0]
            if top not in own and not importlib.util.find_spec(top):
                yield (
                    f"{path}, line {line}: there is no module {top}. Add it to the table's "
                    "packages or requirements, or to files if it is your own."
                )


def _imports(
    tree: ast.Module, path: PurePosixPath, root: PurePosixPath
) -> Iterator[tuple[PurePosixPath, int]]:
    """Only those that always run: one under `try` or `if`, or in a function, may be optional."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from ((PurePosixPath(*a.name.split(".")), node.lineno) for a in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(root).parts[: -node.level] if node.level else ()
            module = PurePosixPath(*package, *(node.module or "").split("."))
            yield from ((module / alias.name, node.lineno) for alias in node.names)


if __name__ == "__main__":
    found = dict.fromkeys(problems(codec.loads(ScriptJob, sys.stdin.read(), "The job")))
    sys.exit("\n".join(found) or None)
