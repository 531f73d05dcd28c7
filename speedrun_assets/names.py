"""From the names on a command line to assets."""

import warnings
from collections.abc import Iterable

from modal_resources.settings import Settings
from speedrun_assets.catalog import Catalog
from training_code.errors import SpeedrunError, unknown


def expand(catalog: Catalog, terms: Iterable[str]) -> list[str]:
    """The assets that they cover, each once.

    A term is an asset, or else a sweep, a job, a group or a selection in Dagster's syntax. Commas
    separate terms, as in Dagster's --select.
    """
    assets, found = set(catalog.names), []
    for term in (part.strip() for text in terms for part in text.split(",") if part.strip()):
        if term in assets:
            found.append(term)
        elif term in catalog.sweeps:
            found += catalog.sweeps[term].assets
        elif term in catalog.jobs:
            found += catalog.jobs[term]
        else:
            found += catalog.names if term == "*" else _ask_dagster(catalog, term)
    return list(dict.fromkeys(found))


def _ask_dagster(catalog: Catalog, term: str) -> list[str]:
    import dagster as dg

    from speedrun_assets.graph import build_definitions

    graph = build_definitions(catalog, Settings()).resolve_asset_graph()
    groups = {group: f'group:"{group}"' for group in sorted(graph.all_group_names)}
    shorthands = [*groups, *catalog.jobs]
    name = term.strip("+*")
    if name.isidentifier() and term not in shorthands and name not in catalog.names:
        if name in shorthands or name in catalog.sweeps:
            raise SpeedrunError(f"In {term!r}, + and * need an asset. Leave them out of {name}.")
        raise unknown("asset", name, [*catalog.sweeps, *shorthands, *catalog.names], listed=0)
    try:
        # Dagster's parser warns the user of its own use of a parameter.
        with warnings.catch_warnings(action="ignore", category=dg.BetaWarning):
            keys = dg.AssetSelection.from_string(groups.get(term, term)).resolve(graph)
    except (dg.DagsterError, NotImplementedError):
        keys = set()
    selected = {key.to_user_string() for key in keys}
    if not selected:
        raise unknown("asset", term, [*catalog.sweeps, *shorthands, *catalog.names], listed=0)
    return [name for name in catalog.names if name in selected]
