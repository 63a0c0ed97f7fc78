"""A worker's HTTP server, which has two routes: /metrics for Prometheus, and /health."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from fleet.errors import InputError
from fleet.store.workers import Worker

_CLIENT_TIMEOUT_S = 10
_ALL_INTERFACES = "0.0.0.0"
_NOT_FOUND_TEXT = b"There is no such page. A worker serves only /metrics and /health.\n"


@contextmanager
def serve_metrics(
    address: str, port: int, registry: CollectorRegistry, describe_worker: Callable[[], Worker]
) -> Iterator[str]:
    """Serve the two routes from a background thread, and give the URL of /metrics."""
    try:
        server = ThreadingHTTPServer((address, port), _handler_class(registry, describe_worker))
    except (OSError, OverflowError) as error:
        raise InputError(
            f"The worker cannot serve its metrics on {address}:{port} ({error})."
            " Change --metrics-address or --metrics-port. With --metrics-port 0, it takes any free port.",
            code="cannot_listen",
        ) from error
    host = socket.gethostname() if address == _ALL_INTERFACES else address
    with server:
        threading.Thread(target=server.serve_forever, name="metrics server", daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}/metrics"
        finally:
            server.shutdown()


def _handler_class(registry: CollectorRegistry, describe_worker: Callable[[], Worker]) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = _CLIENT_TIMEOUT_S

        def do_GET(self) -> None:
            route, _, _query = self.path.partition("?")
            if route == "/metrics":
                self._respond(HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif route == "/health":
                worker = describe_worker()
                status = HTTPStatus.OK if worker.ready else HTTPStatus.SERVICE_UNAVAILABLE
                body = json.dumps({"state": worker.state, "trouble": worker.trouble})
                self._respond(status, "application/json", body.encode())
            else:
                self._respond(HTTPStatus.NOT_FOUND, "text/plain", _NOT_FOUND_TEXT)

        def log_message(self, *_: Any) -> None:
            """Requests are not logged."""

        def _respond(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    return Handler
