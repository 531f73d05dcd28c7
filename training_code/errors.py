"""The error that users see without a traceback."""

import difflib
from collections.abc import Iterable


class SpeedrunError(Exception):
    """Something the user can mend. The message names the cause, then the remedy."""


def unknown(what: str, name: str, known: Iterable[str]) -> SpeedrunError:
    """The error for a name that does not exist, suggesting the nearest one that does."""
    names = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    return SpeedrunError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(names.values())}.")
