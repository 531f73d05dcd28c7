"""The error that users see without a traceback."""

import difflib
import errno
import re
import signal
import traceback
from collections.abc import Iterable

DIVERGED = "Training diverged"
USER_MODULE = "speedrun_code_"
"""How the module of a recipe's code begins its name, and that of its file."""


class SpeedrunError(Exception):
    """Something the user can fix. The message names the cause, then the remedy."""

    cause = "refused"
    passing = False
    """Whether the same request may succeed later, with nothing changed."""

    @property
    def facts(self) -> dict[str, str]:
        """For whoever reads of it afterwards."""
        return {"cause": self.cause}


class UnavailableError(SpeedrunError):
    """A service gave no answer, which says nothing about the files or the jobs that it holds."""

    cause, passing = "unavailable", True


class PassingError(UnavailableError):
    """An outage or a rate limit, which is worth another try."""

    def __init__(self, message: str, asked_wait_s: float = 0.0) -> None:
        super().__init__(message)
        self.asked_wait_s = asked_wait_s


def unknown(what: str, name: str, known: Iterable[str], listed: int = 40) -> SpeedrunError:
    """The error for a name that does not exist, suggesting the nearest that do."""
    names = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    if len(names) <= listed:
        choices = f"Choose from: {', '.join(names.values())}."
    else:
        near = difflib.get_close_matches(name.lower(), names, n=4, cutoff=0)
        choices = f"The nearest of {len(names)} are: {', '.join(names[key] for key in near)}."
    return SpeedrunError(f"Unknown {what} {name!r}.{hint} {choices}")


def killed_by(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(number, f'signal {number}')}"


def explain(error: BaseException) -> str:
    """One message for any exception, with a remedy for those that have a known one."""
    if isinstance(error, SpeedrunError):
        return str(error)
    message = f"{_users_line(error)}{type(error).__name__}: {error}"
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    if full or "No space left on device" in message or "disk is full" in message:
        return (
            f"The disk is full ({error}). Free some space, for instance with `speedrun prune`, "
            "and run the same command."
        )
    if type(error).__name__ == "OutOfMemoryError":
        return f"{message}\nUse a smaller micro-batch, or a GPU with more memory."
    if _was_compiling(error):
        return (
            f"{message}\nA damaged compile cache can cause that. "
            "`speedrun prune`, with the same --target, clears it."
        )
    return message


def _was_compiling(error: BaseException) -> bool:
    """Or loading what was compiled. Neither compiler has an error of its own for a torn file."""
    files = (frame.filename for frame in traceback.extract_tb(error.__traceback__))
    return any(re.search(r"/_?(inductor|triton)/", name) for name in files)


def _users_line(error: BaseException) -> str:
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename.startswith(USER_MODULE):
            return f"{frame.filename.partition('/')[2]}, line {frame.lineno}: {frame.line}\n"
    return ""
