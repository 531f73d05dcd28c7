"""What exists: the Dagster assets and the command line. Dagster loads `defs` from here.

`results` and `curves` give the runs to pandas.
"""

import functools
from typing import Any


# Built on demand, so that the command line starts without Dagster and can report a bad setting.
@functools.cache
def __getattr__(name: str) -> Any:
    if name in ("results", "curves"):
        from speedrun_assets import listing

        return getattr(listing, name)
    if name != "defs":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from modal_resources.settings import Settings
    from speedrun_assets import environment
    from speedrun_assets.catalog import Catalog
    from speedrun_assets.definitions import build_definitions

    environment.from_file()  # Dagster passes over a line that it cannot read
    return build_definitions(Catalog.load(), Settings.from_env())


def __dir__() -> list[str]:
    return ["curves", "defs", "results"]
