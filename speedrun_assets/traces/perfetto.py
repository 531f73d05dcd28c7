"""Hands one trace to ui.perfetto.dev, which runs in the browser and uploads nothing."""

import re
import shutil
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from training_code.errors import SpeedrunError

ORIGIN = "https://ui.perfetto.dev"
PORT = 9001
"""The loopback port that Perfetto's content security policy lets it fetch from."""


class TraceServer(ThreadingHTTPServer):
    """Serves one file, on the loopback interface, and lets only Perfetto's pages read it."""

    def __init__(self, trace: Path, port: int = PORT) -> None:
        self.trace = trace
        self.route = "/" + re.sub(r"[^\w.-]", "_", trace.name, flags=re.ASCII)
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise SpeedrunError(
                f"Port {port} cannot be used: {error.strerror}. Stop the other `traces open` or "
                f"trace_processor, or drag {trace} into {ORIGIN}."
            ) from None

    @property
    def url(self) -> str:
        return f"{ORIGIN}/#!/?url=http://127.0.0.1:{self.server_port}{self.route}"


class _Handler(BaseHTTPRequestHandler):
    server: TraceServer

    def do_GET(self) -> None:
        # Another Host is a page whose own name has been pointed at this machine.
        host = self.headers.get("Host", "").partition(":")[0]
        if self.path != self.server.route or host not in ("127.0.0.1", "localhost"):
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        with self.server.trace.open("rb") as file, suppress(ConnectionError):
            self.send_response(HTTPStatus.OK)
            self.send_header("Access-Control-Allow-Origin", ORIGIN)
            self.send_header("Cache-Control", "no-store")  # every run's trace has the same name
            self.send_header("Content-Type", "application/octet-stream")
            self.send_header("Content-Length", str(self.server.trace.stat().st_size))
            self.end_headers()
            shutil.copyfileobj(file, self.wfile)

    def log_message(self, format: str, *args: Any) -> None:
        """Says nothing: a request's text does not belong in the user's terminal."""
