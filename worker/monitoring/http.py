"""A worker's HTTP routes: /metrics for Prometheus, and /health."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from fleet.errors import InputError
from fleet.store.workers import Worker


@contextmanager
def serve_metrics(
    address: str, port: int, registry: CollectorRegistry, describe: Callable[[], Worker]
) -> Iterator[str]:
    """Gives the URL of the metrics."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            route = self.path.partition("?")[0]
            if route == "/metrics":
                self._answer(200, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif route == "/health":
                me = describe()
                body = json.dumps({"state": me.state, "trouble": me.trouble}).encode()
                self._answer(200 if me.ready else 503, "application/json", body)
            else:
                self._answer(404, "text/plain", b"The routes are /metrics and /health.\n")

        def log_message(self, *_: Any) -> None:
            pass

        def _answer(self, status: int, kind: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

    try:
        server = ThreadingHTTPServer((address, port), Handler)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot serve metrics on {address}:{port}: {error}."
            " Change --metrics-address, or --metrics-port, where 0 takes any."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, name="monitor", daemon=True).start()
        try:
            yield f"http://{socket.gethostname() if address == '0.0.0.0' else address}:{server.server_port}/metrics"
        finally:
            server.shutdown()
