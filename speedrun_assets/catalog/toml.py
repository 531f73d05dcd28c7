"""`speedrun.toml`: the assets that a user declares without editing our code."""

import codecs
import dataclasses
import graphlib
import itertools
import keyword
import math
import re
import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

from modal_resources.settings import located
from speedrun_assets.catalog.scripts import ScriptTable
from speedrun_assets.catalog.searches import Search, SearchTable
from speedrun_assets.compare.rules import Rules
from speedrun_assets.search.space import dotted
from training_code.errors import SpeedrunError, unknown
from training_code.ideas.source import Source
from training_code.recipes.base import SCALES
from training_code.recipes.experiment import Experiment
from training_code.recipes.script import Script
from training_code.runs.codec import decode, encode
from training_code.runs.layout import asset_named

FILE = "speedrun.toml"
GROUP = "workbench"

_SECTIONS = ("recipes", "scripts", "comparisons", "searches")
_OTHER_ASSETS = ("fineweb_shards", "sentence_pairs", "leaderboard")
_JOBS = ("ladder", "record", "everything")  # Dagster keeps their names with those of the assets
_SUFFIXES = ("", "_traces", "_eval")
_DAGSTER_RESERVES = {
    *keyword.kwlist,
    *("context", "conf", "config", "meta", "input", "output", "type"),
    *("arg_dict", "input_arg_dict", "output_arg_dict", "dict", "int", "str", "float", "bool"),
}
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,119}")
_MAX_SWEEP = 256
_MAX_MIB = 1
_MAX_DEPTH = 32
# Looked for before parsing, whose time grows with the square of a key's parts.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:\\.|[^"\n])*+"|'[^'\n]*+')[ \t]*+){{{_MAX_DEPTH}}}"""
)
MAX_RUNS_A_SIDE = 500

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class _ComparisonTable:
    baseline: str
    candidate: str
    description: str = ""
    runs: int = 5
    """Of each side."""
    track: int | None = None
    same_maths: bool = False
    metric: str = Rules.metric

    @property
    def rules(self) -> Rules:
        return Rules(track=self.track, same_maths=self.same_maths, metric=self.metric.lower())


@dataclass(frozen=True, kw_only=True)
class Comparison(_ComparisonTable):
    name: str


@dataclass(frozen=True)
class Sweep:
    fields: tuple[str, ...]
    assets: tuple[str, ...]


@dataclass(frozen=True)
class Workbench:
    """What the file declares, by asset name."""

    experiments: dict[str, Experiment] = field(default_factory=dict)
    scripts: dict[str, Script] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    searches: dict[str, Search] = field(default_factory=dict)
    sweeps: dict[str, Sweep] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class _RecipeTable:
    parent: str
    description: str = ""
    set: dict[str, Any] = field(default_factory=dict)
    sweep: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    code: str | None = None
    options: dict[str, Any] | None = None
    init_from: str | None = None
    data: str | None = None
    text_column: str | None = None
    encoding: str | None = None


def load(path: Path, builtin: Mapping[str, Experiment]) -> Workbench:
    """What `path` adds to the built-in experiments: nothing, if there is no such file."""
    if not path.exists():
        return Workbench()
    with _within(str(path)):
        sections = _read(path)
        names = _Names(builtin)
        experiments, sweeps = _experiments(sections["recipes"], builtin, names, path.parent)
        scripts, comparisons, searches = {}, {}, {}
        for name, values in sections["scripts"].items():
            with _within(f"scripts.{name}"):
                table = _table(ScriptTable, _with_dotted_sweep(values))
                script = table.load(name, path.parent)
                variants = dict(_variants(name, table.sweep))
                for variant, point in variants.items():
                    description = f"{name} with {_edits(point)}." if point else script.description
                    named = dataclasses.replace(script, name=variant, description=description)
                    scripts[names.claim(variant)] = named.changed(point)
                if table.sweep:
                    sweeps[name] = Sweep(tuple(table.sweep), tuple(variants))
        known = {**builtin, **experiments}
        sides = [*(name for name in known if known[name].recipe.language_model), *scripts]
        silent = {name for name, script in scripts.items() if not script.reports_loss}
        for name, values in sections["comparisons"].items():
            with _within(f"comparisons.{name}"):
                comparisons[names.claim(name)] = _comparison(name, values, sides)
                _require_losses(silent, values["baseline"], values["candidate"])
        for name, values in sections["searches"].items():
            with _within(f"searches.{name}"):
                searches[names.claim(name)] = _table(SearchTable, values).load(
                    name, known | scripts
                )
                _require_losses(silent, values["parent"])
    return Workbench(experiments, scripts, comparisons, searches, sweeps)


def _require_losses(silent: Collection[str], *names: str) -> None:
    if name := next((name for name in names if name in silent), None):
        raise SpeedrunError(f"{name} reports no loss to judge it by. Take out its reports_loss.")


class _Names:
    """The assets' names. They also name folders, where some file systems ignore case."""

    def __init__(self, builtin: Mapping[str, Experiment]) -> None:
        self._owners = {name: name for name in _OTHER_ASSETS} | dict.fromkeys(_JOBS, "a job")
        for name in builtin:
            self.claim(name)

    def claim(self, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise SpeedrunError(
                f"{name!r} cannot name an asset. Use up to 120 letters, digits and underscores, "
                "starting with a letter."
            )
        if name in _DAGSTER_RESERVES:
            raise SpeedrunError(f"Dagster reserves the name {name!r}. Try 'my_{name}'.")
        for key in (name.lower() + suffix for suffix in _SUFFIXES):
            if key in self._owners:
                raise SpeedrunError(
                    f"The name {key!r} already belongs to {self._owners[key]}. Choose another."
                )
            self._owners[key] = name
        return name


@contextmanager
def _within(place: str) -> Iterator[None]:
    try:
        yield
    except SpeedrunError as error:
        raise SpeedrunError(f"{place}: {error}") from None


def _read(path: Path) -> dict[str, dict[str, Any]]:
    try:
        if path.stat().st_size > _MAX_MIB * 2**20:
            raise SpeedrunError(f"The file is too large. Keep it to {_MAX_MIB} MiB.")
        content = path.read_bytes()
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if utf16 else "utf-8-sig")
        if _LONG_KEY.search(text) or _is_too_deep(document := tomllib.loads(text)):
            raise SpeedrunError(f"A key or a value nests too deeply. Keep to {_MAX_DEPTH} levels.")
    except OSError as error:
        raise SpeedrunError(f"{error.strerror}. Make it a readable file.") from None
    except UnicodeDecodeError as error:
        raise SpeedrunError(f"Byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise SpeedrunError(
            f"{error}. Fix the TOML there: text needs straight quotes, 0.5 its leading zero, "
            "and each name may appear once."
        ) from None
    for section, tables in document.items():
        if section not in _SECTIONS:
            raise unknown("section", section, _SECTIONS)
        if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
            raise SpeedrunError(f"Each of the {section} needs its own heading: [{section}.NAME].")
    return {section: document.get(section, {}) for section in _SECTIONS}


def _is_too_deep(value: Any, depth: int = 0) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > _MAX_DEPTH or any(_is_too_deep(item, depth + 1) for item in items)


def _table(cls: type[T], values: dict[str, Any]) -> T:
    keys = [field.name for field in dataclasses.fields(cast(Any, cls))]
    for key in values:
        if key not in keys:
            hint = f" A recipe's field is written set.{key}." if cls is _RecipeTable else ""
            raise SpeedrunError(f"{unknown('key', key, keys)}{hint}")
    for needed in dataclasses.fields(cast(Any, cls)):
        if needed.name not in values and needed.default is needed.default_factory:
            raise SpeedrunError(f'{needed.name} is missing. Add {needed.name} = "...".')
    return cast(T, decode(cls, values, "it"))


def _experiments(
    section: Mapping[str, Any], builtin: Mapping[str, Experiment], names: _Names, folder: Path
) -> tuple[dict[str, Experiment], dict[str, Sweep]]:
    waiting, sweeps = {}, {}
    for name, values in section.items():
        with _within(f"recipes.{name}"):
            waiting[name] = _recipe_table(values, folder)
    known = dict(builtin)
    while waiting:  # a parent may stand below its child
        ready = next((name for name, table in waiting.items() if table.parent in known), None)
        if ready is None:
            raise _orphaned(waiting, known)
        table = waiting.pop(ready)
        with _within(f"recipes.{ready}"):
            for key in table.sweep.keys() & table.set.keys():
                raise SpeedrunError(f"{key} is in both set and sweep. Keep one.")
            variants = [(name, table.set | point) for name, point in _variants(ready, table.sweep)]
            for name, changes in variants:
                known[names.claim(name)] = _derive(name, table, known[table.parent], changes)
        if table.sweep:
            sweeps[ready] = Sweep(tuple(table.sweep), tuple(name for name, _ in variants))
    return _linked({n: each for n, each in known.items() if n not in builtin}, known), sweeps


def _linked(
    own: Mapping[str, Experiment], known: Mapping[str, Experiment]
) -> dict[str, Experiment]:
    """Each with the asset that it starts from. A single run may be a search's, or its own."""
    edges = {}
    for name, experiment in own.items():
        reference = experiment.given("init_from", {})
        asset = asset_named(reference)
        if asset and asset == reference and asset not in known:
            raise SpeedrunError(f"recipes.{name}: {unknown('recipe for init_from', asset, known)}")
        if asset in known and (asset != name or asset == reference):
            edges[name] = asset
    try:
        graphlib.TopologicalSorter({name: [asset] for name, asset in edges.items()}).prepare()
    except graphlib.CycleError as circle:
        raise SpeedrunError(
            f"init_from goes round in a circle: {', '.join(circle.args[1])}. "
            "Start one of them from another recipe."
        ) from None
    return {n: dataclasses.replace(each, starts_from=edges.get(n)) for n, each in own.items()}


def _recipe_table(values: dict[str, Any], folder: Path) -> _RecipeTable:
    """With its code, options and start among the fields that it sets, and its paths complete."""
    table = _table(_RecipeTable, _with_dotted_sweep(values))
    own: dict[str, Any] = {} if table.options is None else {"options": table.options}
    if table.code is not None:
        own["code"] = encode(Source.read(folder / Path(table.code).expanduser()))
    own |= ({"init_from": table.init_from} if table.init_from else {}) | dotted(table.set)
    if isinstance(start := own.get("init_from"), str) and start and not asset_named(start, folder):
        own["init_from"] = str((folder / Path(start).expanduser()).absolute())
    data = table.data and located(table.data, folder)
    return dataclasses.replace(table, set=own, data=data)


def _with_dotted_sweep(values: dict[str, Any]) -> dict[str, Any]:
    sweep = values.get("sweep")
    return values | {"sweep": dotted(sweep)} if isinstance(sweep, dict) else values


def _orphaned(waiting: Mapping[str, _RecipeTable], known: Mapping[str, Experiment]) -> Exception:
    for name, table in waiting.items():
        if table.parent not in waiting:
            others = [*known, *(other for other in waiting if other != name)]
            return SpeedrunError(f"recipes.{name}: {unknown('parent', table.parent, others)}")
    return SpeedrunError(
        f"The parents of {', '.join(f'recipes.{name}' for name in waiting)} go round in a circle. "
        "Give one of them a built-in parent."
    )


def _variants(
    name: str, sweep: Mapping[str, tuple[Any, ...]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A name and changes for each combination. Adding a value renames no other asset."""
    for key, values in sweep.items():
        if not values or len(set(map(_spell, values))) < len(values):
            raise SpeedrunError(f"sweep.{key} is empty or repeats a value. List each value once.")
    if (count := math.prod(map(len, sweep.values()))) > _MAX_SWEEP:
        raise SpeedrunError(f"The sweep has {count} combinations. Keep it to {_MAX_SWEEP}.")
    for values in itertools.product(*sweep.values()):
        point = dict(zip(sweep, values, strict=True))
        suffix = "".join(
            f"_{_spell(key.replace('.', ' '))}_{_spell(value)}" for key, value in point.items()
        )
        yield name + suffix, point


def _spell(value: object) -> str:
    """A value in the letters of an asset's name: 0.003 is 0p003, and 1e-05 is 1em05."""
    text = str(value).lower().replace(".", "p").replace("-", "m")
    return "_".join(re.findall("[a-z0-9]+", text))


def _edits(changes: Mapping[str, Any]) -> str:
    shown = dotted(changes)
    if isinstance(shown.get("code"), dict):
        shown["code"] = shown["code"].get("name")
    return ", ".join(f"{key}={value}" for key, value in shown.items()) or "no change"


def _derive(
    name: str, table: _RecipeTable, parent: Experiment, changes: dict[str, Any]
) -> Experiment:
    own = {key: getattr(table, key) for key in ("data", "text_column", "encoding")}
    experiment = Experiment(
        name=name,
        description=table.description or f"{parent.name} with {_edits(changes)}.",
        group=GROUP,
        recipe=parent.recipe,
        changes=(*parent.changes, changes),
        parent=parent,
        sprint=parent.sprint,
        data=own if table.data is not None else parent.data,
    )
    if table.data is None and any(own.values()):
        raise SpeedrunError('text_column and encoding say how to read data. Add data = "...".')
    if table.data is not None and not parent.recipe.language_model:
        raise SpeedrunError("data is for language models. Give sentence pairs with --pairs.")
    # A value may suit one scale only. Then the other scales refuse it when they are asked for.
    for scale in SCALES:
        try:
            experiment.resolve(scale)
        except SpeedrunError as error:
            refusal = error
        else:
            return experiment
    raise refusal


def _comparison(name: str, values: dict[str, Any], sides: list[str]) -> Comparison:
    table = _table(_ComparisonTable, values)
    for key, side in (("baseline", table.baseline), ("candidate", table.candidate)):
        if side not in sides:
            raise unknown(key, side, sides)
    if not 2 <= table.runs <= MAX_RUNS_A_SIDE:
        raise SpeedrunError(f"runs is {table.runs}. A verdict takes from 2 to {MAX_RUNS_A_SIDE}.")
    table.rules.check()
    description = table.description or f"Does {table.candidate} beat {table.baseline}?"
    return Comparison(name=name, **vars(dataclasses.replace(table, description=description)))
