"""Signing in to Modal, the account's secrets, and the SDK's errors in the user's terms."""

import errno
import functools
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import aiohttp
import modal
from grpclib.exceptions import StreamTerminatedError
from modal import exception
from modal.config import config

from training_code.errors import SpeedrunError

WANDB_SECRET = "wandb-secret"
HUB_SECRET = "HF_TOKEN"
PATIENCE_S = 120.0

_CREDENTIALS = ("token_id", "access_token", "oauth_refresh_token", "oidc_token_file")
# Listings and downloads are streams, whose errors the SDK passes on as they are.
_OUTAGES = (
    exception.ConnectionError,
    exception.ServiceError,
    exception.InternalError,
    aiohttp.ClientError,
    StreamTerminatedError,
    ConnectionError,
    TimeoutError,
    socket.gaierror,
)
_NO_ROUTE = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)

P = ParamSpec("P")
T = TypeVar("T")


class UnreachableError(SpeedrunError):
    """Modal did not answer, which says nothing about the jobs that it runs."""


def has_credentials() -> bool:
    """Whether any are configured. Needs no network."""
    return any(config.get(setting) for setting in _CREDENTIALS)


def sign_in() -> None:
    if not has_credentials():
        raise SpeedrunError(
            "There are no Modal credentials on this machine. Make an account at modal.com, "
            "then run `modal token new`."
        )
    with translated():
        modal.Client.from_env().hello()


def is_outage(error: Exception) -> bool:
    return isinstance(error, _OUTAGES) or getattr(error, "errno", None) in _NO_ROUTE


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except exception.AuthError as error:
        raise SpeedrunError(
            f"Modal did not accept your credentials ({error}). Run `modal token new`."
        ) from None
    except exception.ImageBuildError as error:
        raise SpeedrunError(
            f"Modal could not build the image, so nothing was started. {error}\n"
            f"Read `modal image logs {error.image_id}`, then mend the packages or the Dockerfile."
        ) from None
    except Exception as error:
        if is_outage(error):
            raise UnreachableError(
                f"Cannot reach Modal ({str(error) or type(error).__name__}). Check the network "
                "and run the same command. A job that has started is not affected."
            ) from error
        if isinstance(error, exception.Error):
            raise SpeedrunError(
                f"Modal says: {str(error).rstrip('.')}. If that happens again, run "
                "`speedrun doctor`, and check the workspace's limits and billing at modal.com."
            ) from error
        raise


def patient(request: Callable[P, T]) -> Callable[P, T]:
    """Repeats a request, which must be safe to repeat, through a short outage."""

    @functools.wraps(request)
    def repeated(*args: P.args, **kwargs: P.kwargs) -> T:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                with translated():
                    return request(*args, **kwargs)
            except UnreachableError:
                if time.monotonic() > deadline:
                    raise
            time.sleep(1)

    return repeated


@patient
def existing_secrets(*names: str) -> list[modal.Secret]:
    """Modal has no optional secrets: naming one that is missing would fail the whole launch."""
    found = []
    for name in names:
        try:
            found.append(modal.Secret.from_name(name).hydrate())
        except exception.NotFoundError:
            continue
    return found
