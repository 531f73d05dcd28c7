"""A stand-in for Modal's service on loopback, driven by the unmodified SDK.

    from tests.support.modal_server import modal_cloud  # noqa: F401

It runs the SDK's own container entry point on the uploaded files. It shows how the SDK and this
project behave, not how the service does: it has no GPUs, no scheduler and no real image builds.
"""

import functools

import pytest

from tests.support.modal_server.server import Server

# The SDK keeps one client for the life of a process, so the server has to live as long.
_server = functools.cache(Server)


@pytest.fixture
def modal_cloud(monkeypatch):
    """An empty Modal workspace, which this process and its children are signed in to."""
    server = _server()
    for name, value in server.client_env.items():
        monkeypatch.setenv(name, value)
    with server.workspace() as workspace:
        yield workspace
