"""The read-only HTTP endpoint. Its threads see only snapshots, and no client can hold one for long."""

from __future__ import annotations

import contextlib
import errno
import gzip
import logging
import re
import socket
import ssl
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from perfbpfd.base.errors import HostError
from perfbpfd.export import page
from perfbpfd.export.exposition import Exposition
from perfbpfd.export.snapshot import Snapshot
from perfbpfd.serve.access import Access

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 16384
# Seconds to send a request, to take a response, and between requests on one connection.
REQUEST_TIME, RESPONSE_TIME, IDLE_TIME = 10.0, 60.0, 120.0

_PLAIN = "text/plain; charset=utf-8"

log = logging.getLogger(__name__)


def address_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Head:
    """Reads the head of each request, within one limit on its size and one on its time."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = b""
        self.begin(REQUEST_TIME)

    def begin(self, patience: float) -> None:
        self._deadline, self._left = time.monotonic() + patience, MAX_REQUEST_BYTES

    def readline(self, _: int = -1) -> bytes:
        while b"\n" not in self._buffer and len(self._buffer) <= self._left:
            self._connection.settimeout(max(self._deadline - time.monotonic(), 1e-6))
            if not (received := self._connection.recv(4096)):
                return b""
            self._deadline = min(self._deadline, time.monotonic() + REQUEST_TIME)
            self._buffer += received
        line, newline, self._buffer = self._buffer.partition(b"\n")
        self._left -= len(line) + 1
        if self._left < 0:
            self._connection.sendall(b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n")
            raise ConnectionAbortedError
        return line + newline

    def close(self) -> None:
        pass


@dataclass
class _Client:
    """`since` is when it last began to keep us waiting; None while we keep it waiting."""

    socket: socket.socket
    since: float | None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: Endpoint

    def setup(self) -> None:
        self._client = self.server.clients.get(self.request) or _Client(self.request, None)
        self._access = self.server.access
        self.connection = self.request
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._head = _Head(self.connection)
        self.rfile = self._head  # type: ignore[assignment]
        self.wfile = self.connection.makefile("wb")

    def handle(self) -> None:
        if isinstance(self.connection, ssl.SSLSocket):
            self.connection.settimeout(REQUEST_TIME)
            self.connection.do_handshake()
            if not self._access.accepts_peer(self.connection.getpeercert()):
                return
        super().handle()

    def _route(self, path: str) -> tuple[HTTPStatus, bytes, str]:
        server = self.server
        accepted = server.access.accepts(self.headers.get("Authorization", ""))
        if accepted is None:
            return HTTPStatus.TOO_MANY_REQUESTS, b"Too many passwords to check\n", _PLAIN
        if not accepted:
            return HTTPStatus.UNAUTHORIZED, b"Unauthorized\n", _PLAIN
        if path == "/-/healthy":
            return HTTPStatus.OK, b"Healthy\n", _PLAIN
        if path == "/-/ready":
            return (
                (HTTPStatus.OK, b"Ready\n", _PLAIN)
                if server.ready
                else (HTTPStatus.SERVICE_UNAVAILABLE, b"Starting\n", _PLAIN)
            )
        if path not in ("/metrics", "/"):
            return HTTPStatus.NOT_FOUND, b"Not found. Metrics are at /metrics\n", _PLAIN
        self._client.since = None
        snapshot = server.snapshot()
        if snapshot is None:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"The daemon does not answer\n", _PLAIN
        if path == "/":
            return HTTPStatus.OK, page.status_page(snapshot), "text/html; charset=utf-8"
        return HTTPStatus.OK, *server.exposition.render(snapshot, self.headers.get("Accept", ""))

    def do_GET(self) -> None:
        status, body, content_type = self._route(self.path.partition("?")[0])
        headers = {
            "Content-Type": content_type,
            "Content-Security-Policy": page.POLICY,
            "X-Content-Type-Options": "nosniff",
        }
        if re.search(r"\bgzip\b(?! *; *q=0(\.0*)? *(,|$))", self.headers.get("Accept-Encoding", "")):
            body, headers["Content-Encoding"] = gzip.compress(body, compresslevel=1), "gzip"
        if status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="perfbpfd"'
        # A body is never read. After a reload a client must come again, under the new rules.
        if (
            "Content-Length" in self.headers
            or "Transfer-Encoding" in self.headers
            or self._access is not self.server.access
        ):
            headers["Connection"] = "close"
        self._client.since = time.monotonic()
        self.connection.settimeout(RESPONSE_TIME)
        self.send_response(status)
        for name, value in {
            **headers,
            **dict(self._access.web.headers),
            "Content-Length": str(len(body)),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.flush()
        if self.command != "HEAD":
            self.connection.sendall(body)
        self._head.begin(IDLE_TIME)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        self.send_error(HTTPStatus.METHOD_NOT_ALLOWED, explain="All routes are read-only")

    do_PUT = do_DELETE = do_PATCH = do_POST

    def version_string(self) -> str:
        return "perfbpfd"

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Endpoint(ThreadingTCPServer):
    """The daemon's loop calls `handle_request` when the socket is readable; each client then gets a thread."""

    daemon_threads = True
    block_on_close = False
    allow_reuse_address = True
    request_queue_size = 256
    timeout = 0

    def __init__(self, listen: tuple[str, int], access: Access, snapshot: Callable[[], Snapshot | None]) -> None:
        self.access = access
        self.snapshot = snapshot
        self.ready = False
        self.exposition = Exposition()
        self.clients: dict[object, _Client] = {}
        host, port = listen
        try:
            host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            in_use = getattr(error, "errno", 0) == errno.EADDRINUSE
            remedy = ("stop what uses the port, or " if in_use else "") + "choose another address with --listen"
            cause = getattr(error, "strerror", error)
            raise HostError(f"cannot listen on {address_text(*listen)}: {cause}; {remedy}") from None
        self.socket.setblocking(False)

    @property
    def url(self) -> str:
        return f"http{'s' if self.access.tls else ''}://{address_text(*self.socket.getsockname()[:2])}"

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        if self.access.tls:
            connection = self.access.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """At the cap, the client that has kept us waiting longest gives way."""
        clients = list(self.clients.values())
        if len(clients) >= MAX_CONNECTIONS:
            slowest = min(clients, key=lambda client: client.since or float("inf"))
            if slowest.since is None or threading.active_count() > 4 * MAX_CONNECTIONS:
                return False
            self.clients.pop(slowest.socket, None)
            with contextlib.suppress(OSError):
                socket.socket.shutdown(slowest.socket, socket.SHUT_RDWR)
        self.clients[request] = _Client(request, time.monotonic())
        return True

    def shutdown_request(self, request: Any) -> None:
        self.clients.pop(request, None)
        super().shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):
            super().finish_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("a request failed")
