"""What exists: the Dagster assets and the command line.

`definitions` makes the assets for a graph of your own, whose assets receive a `Run`. `defs` is its
default call. `results` and `curves` give the runs to pandas.
"""

import functools
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speedrun_assets.graph import definitions as definitions
    from speedrun_assets.listing import curves as curves
    from speedrun_assets.listing import results as results
    from speedrun_assets.outputs import Run as Run

_MODULES = {"definitions": "graph", "Run": "outputs", "results": "listing", "curves": "listing"}


# Built on demand, so that the command line starts without Dagster and can report a bad setting.
@functools.cache
def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    if name == "defs":
        return __getattr__("definitions")()
    if name == "code_location":
        return importlib.import_module(f"{__name__}.graph").by_themselves(__getattr__("defs"))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """Dagster loads the one `Definitions` that it finds here: `defs`, with an executor."""
    return [*_MODULES, "code_location"]
