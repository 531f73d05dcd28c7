"""A recipe as one plain script, with only what that recipe uses. It needs no torch to write one."""

import ast
import re
from pathlib import Path

import jinja2

from training_code.errors import SpeedrunError
from training_code.ideas.source import Source
from training_code.recipes.base import Recipe
from training_code.recipes.gpt import GPTRecipe

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)
_OWN_CODE = "# (the recipe's own code)\n"


def script_of(recipe: Recipe, title: str) -> Source:
    """`recipe` has been fitted. Its `micro_batch` is the most that a rank runs at a time."""
    if not isinstance(recipe, GPTRecipe):
        raise SpeedrunError(
            "Only a step of the ladder, track_3 or a recipe derived from one can become a script. "
            "For the record, take train_gpt.py from KellerJordan/modded-nanogpt."
        )
    hooks = recipe.code.hooks if recipe.code else []
    template = _TEMPLATES.get_template(f"{recipe.kind}.py.jinja")
    text = template.render(r=recipe, hooks=hooks, title=title)
    if recipe.code:
        text = _out_of_the_way(text, recipe.code).replace(_OWN_CODE, _pasted(recipe.code), 1)
    return Source("train_gpt.py", text)


def _out_of_the_way(text: str, code: Source) -> str:
    """Where the user's code has a `Muon` or a `norm` of its own, ours gets another name."""
    ours = Source("train_gpt.py", text).defined
    for name in (name for name, imported in ours.items() if not imported and name in code.defined):
        free = f"{name}_"
        while free in code.defined:
            free += "_"
        text = _renamed(text, name, free)
    return text


def _renamed(text: str, old: str, new: str) -> str:
    """In an f-string's braces too, but not in a comment, other text or an attribute."""

    def rename(found: re.Match[str]) -> str:
        if found["name"]:
            return new
        return re.sub(r"\{(.*?)\}", in_braces, found[0]) if found["formatted"] else found[0]

    def in_braces(found: re.Match[str]) -> str:
        return "{" + _renamed(found[1], old, new) + "}"

    skipped = r'''#.*|"""[\s\S]*?"""|"[^"\n]*"|\.\w+'''
    return re.sub(rf'(?P<formatted>\bf"[^"\n]*")|{skipped}|(?P<name>\b{old}\b)', rename, text)


def _pasted(code: Source) -> str:
    """Without what only works at the top of a file, or only runs when that file is the program."""
    lines = code.text.split("\n")
    for node in reversed(ast.parse(code.text).body):
        is_main = isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"
        if is_main or (isinstance(node, ast.ImportFrom) and node.module == "__future__"):
            del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines).strip() + "\n"
