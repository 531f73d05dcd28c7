"""The SDK's errors: which of them pass, and how a user hears of the others.

The tests' stand-in for the service gives the evidence for each, in `modal_server/faults.py`.
"""

import errno
import functools
import re
import socket
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import aiohttp
from grpclib.exceptions import StreamTerminatedError
from h2.exceptions import ProtocolError
from modal import exception
from modal.config import config

from training_code.errors import PassingError, SpeedrunError
from training_code.retries import wait_out

TRIES = 16
"""Over five minutes. Modal's rate limits have been seen to last for more than one."""

_PASSING = (
    exception.ConnectionError,
    exception.ServiceError,
    exception.InternalError,
    exception.ResourceExhaustedError,
    exception.DataLossError,
    exception.MountUploadTimeoutError,
    exception.VolumeUploadTimeoutError,
    # Listings and downloads are streams, whose errors the SDK passes on as they are.
    aiohttp.ClientError,
    StreamTerminatedError,
    ProtocolError,
    ConnectionError,
    TimeoutError,
    socket.gaierror,
)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# These share their classes with errors of the other kind, so only the text tells.
_PASSING_TEXT = re.compile(r"failed with status \d{3}|external shut-down")
_BILLING_TEXT = re.compile(r"spend limit|payment method|workspace \S+ is disabled", re.IGNORECASE)

P = ParamSpec("P")
T = TypeVar("T")


def passes(error: BaseException) -> bool:
    if _BILLING_TEXT.search(str(error)):
        return False
    if isinstance(error, exception.ExecutionError | exception.ImageBuildError):
        return bool(_PASSING_TEXT.search(str(error)))
    if isinstance(error, AttributeError):  # grpclib's, on a connection that has just closed
        return error.name in ("_transport", "_write_appdata")
    return isinstance(error, _PASSING) or getattr(error, "errno", None) in _NO_ROUTE


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if passes(error):
            raise PassingError(
                f"Modal is not answering ({str(error).rstrip('.') or type(error).__name__}). Check "
                f"{_the_way_there()} and run the same command. "
                "A job that has started is not affected."
            ) from error
        if isinstance(error, exception.Error):
            raise SpeedrunError(_refusal(error)) from error
        raise


def patient(request: Callable[P, T]) -> Callable[P, T]:
    """Repeats a request, which must be safe to repeat, until a passing fault has passed."""

    @functools.wraps(request)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> T:
        return wait_out(translated()(lambda: request(*args, **kwargs)), TRIES)

    return repeated


def _the_way_there() -> str:
    """Without the proxy's address, which may hold a password."""
    scheme = next((s for s in ("https", "all") if s in urllib.request.getproxies()), None)
    if scheme and not config.get("disable_api_proxy"):
        return f"the proxy in {scheme}_proxy, which MODAL_DISABLE_API_PROXY=1 goes around,"
    return "the network"


def _refusal(error: exception.Error) -> str:
    if isinstance(error, exception.AuthError):
        return f"Modal did not accept your credentials ({error}). Run `modal token new`."
    if isinstance(error, exception.ImageBuildError):
        return (
            f"Modal could not build the image, so nothing was started. {error}\n"
            f"Read `modal image logs {error.image_id}`, then fix the packages or the Dockerfile."
        )
    remedy = (
        "Check the workspace's limits and billing at modal.com/settings."
        if _BILLING_TEXT.search(str(error))
        else "If that happens again, run `speedrun doctor --cloud` and report what it prints."
    )
    return f"Modal says: {str(error).rstrip('.')}. {remedy}"
