"""The metrics port: /metrics, /healthz, /readyz and /status."""

import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Protocol
from urllib.parse import urlsplit

from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.metrics_core import Metric

from policy_broker.process.worker import STUCK
from policy_broker_client.addresses import listen
from policy_broker_client.logs import printable

_TEXT = "text/plain; charset=utf-8"


class Observable(Protocol):
    """One worker, or all of them together."""

    @property
    def not_ready_reason(self) -> str | None: ...

    def collect(self) -> Iterable[Metric]: ...

    def status(self) -> dict[str, Any]: ...


class HttpServer:
    def __init__(self, source: Observable, hosts: list[str], port: int) -> None:
        self._servers = [_Server(source, host, port) for host in hosts]
        for server in self._servers:
            threading.Thread(target=server.serve_forever, args=(0.2,), name="http", daemon=True).start()

    def stop(self) -> None:
        for server in self._servers:
            server.shutdown()
            server.server_close()


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, source: Observable, host: str, port: int) -> None:
        super().__init__((host, port), _Handler, bind_and_activate=False)
        self.source = source
        self.socket.close()
        self.socket = listen(host, port, "--metrics-port")


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def do_GET(self) -> None:
        status, content_type, body = self._page(urlsplit(self.path).path)
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def handle(self) -> None:
        with suppress(ConnectionError):  # health checkers hang up early
            super().handle()

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes would drown the log."""

    def _page(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        source = self.server.source
        reason = source.not_ready_reason
        match path:
            case "/metrics":
                return HTTPStatus.OK, CONTENT_TYPE_PLAIN_0_0_4, generate_latest(source)
            case "/healthz" | "/status" if reason == STUCK:
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"not healthy: {STUCK}\n".encode()
            case "/status":
                status = {"ready": not reason, "not_ready_reason": reason, **source.status()}
                return HTTPStatus.OK, "application/json", json.dumps(status).encode()
            case "/readyz" if reason:
                return HTTPStatus.SERVICE_UNAVAILABLE, _TEXT, f"not ready: {printable(reason)}\n".encode()
            case "/readyz" | "/healthz":
                return HTTPStatus.OK, _TEXT, b"ok\n"
        return HTTPStatus.NOT_FOUND, _TEXT, b"Try /metrics, /status, /healthz or /readyz.\n"
