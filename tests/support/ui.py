"""A real `dagster dev`, and a browser that can reach nothing else."""

import json
import shutil
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import sync_playwright

from tests.support.cli import BIN, environment
from tests.support.launches import eventually


def graphql(url, query):
    body = json.dumps({"query": query}).encode()
    request = urllib.request.Request(f"{url}/graphql", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)["data"]


@contextmanager
def dagster_dev(home, **variables):
    """Started in the checkout, as the README says. Yields its address."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"

    def loaded():
        with suppress(OSError):
            return graphql(url, "{ assetNodes { id } }")["assetNodes"]

    server = subprocess.Popen(
        [BIN / "dagster", "dev", "--port", str(port)],
        cwd=Path(__file__).parents[2],
        env=environment(home, **variables),
    )
    try:
        eventually(loaded, unless=server)
        yield url
    finally:
        started = (
            psutil.Process(server.pid).children(recursive=True) if server.poll() is None else []
        )
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        server.kill()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def browser_page():
    chromium = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if chromium is None:
        pytest.skip("needs Chromium on the PATH")
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=[only_loopback, "--disable-gpu", "--disable-quic"]
        )
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.set_default_timeout(240_000)
        yield page
        browser.close()
