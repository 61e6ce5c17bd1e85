"""The read-only HTTP endpoint. Its threads see only snapshots, and no client can hold one for long."""

from __future__ import annotations

import contextlib
import errno
import gzip
import logging
import re
import select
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
from perfbpfd.export.profile import Profile
from perfbpfd.export.snapshot import Snapshot
from perfbpfd.serve import profiles
from perfbpfd.serve.access import Access
from perfbpfd.serve.request_reader import REQUEST_TIME, RequestReader
from perfbpfd.serve.response import Response

MAX_CONNECTIONS = 64
# The seconds that a client has to take a response, and then to begin its next request.
RESPONSE_TIME = 60.0
IDLE_TIME = 120.0

# The thread of a dropped client takes a moment to end, so there may be more threads than connections.
_MAX_THREADS = 4 * MAX_CONNECTIONS
# In Accept-Encoding: gzip, unless it comes with a weight of 0.
_ACCEPTS_GZIP = re.compile(r"\bgzip\b(?! *; *q=0(\.0*)? *(,|$))")

log = logging.getLogger(__name__)


def address_text(host: str, port: int) -> str:
    """HOST:PORT, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass
class _Client:
    """An open connection."""

    socket: socket.socket
    # When we began to wait for the client to send or to read. None while it is the client that waits for us.
    awaited_since: float | None


class _Handler(BaseHTTPRequestHandler):
    """Serves the requests of one connection, on a thread of its own."""

    protocol_version = "HTTP/1.1"
    server: Endpoint

    def setup(self) -> None:
        # The client is missing from the list if it was dropped before this thread started.
        self._client = self.server.clients.get(self.request) or _Client(self.request, None)
        self._access_at_connect = self.server.access
        self.connection = self.request
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = RequestReader(self.connection)
        self.rfile = self._reader  # type: ignore[assignment]
        self.wfile = self.connection.makefile("wb")

    def handle(self) -> None:
        if isinstance(self.connection, ssl.SSLSocket):
            self.connection.settimeout(REQUEST_TIME)
            self.connection.do_handshake()
            if not self._access_at_connect.accepts_peer(self.connection.getpeercert()):
                return
        super().handle()

    def _wait(self, seconds: float) -> None:
        """Let time pass. Raises OSError if the client hangs up meanwhile."""
        poller = select.poll()
        poller.register(self.connection, select.POLLRDHUP)
        if poller.poll(1000 * seconds):
            raise ConnectionResetError

    def _route(self, path: str, query: str) -> Response:
        accepted = self.server.access.accepts(self.headers.get("Authorization", ""))
        if accepted is None:
            return Response(HTTPStatus.TOO_MANY_REQUESTS, b"Too many passwords to check\n")
        if not accepted:
            return Response(HTTPStatus.UNAUTHORIZED, b"Unauthorized\n")
        if path == "/-/healthy":
            return Response(HTTPStatus.OK, b"Healthy\n")
        if path == "/-/ready":
            if self.server.ready:
                return Response(HTTPStatus.OK, b"Ready\n")
            return Response(HTTPStatus.SERVICE_UNAVAILABLE, b"Starting\n")
        if path.startswith(profiles.PREFIX):
            self._client.awaited_since = None
            return self.server.profiles.get(path, query, self._wait)
        if path not in ("/metrics", "/"):
            return Response(HTTPStatus.NOT_FOUND, b"Not found. Metrics are at /metrics\n")
        self._client.awaited_since = None
        snapshot = self.server.snapshot()
        if snapshot is None:
            # This includes the time in which stored totals are adopted, when a scrape would miss some.
            return Response(HTTPStatus.SERVICE_UNAVAILABLE, b"The daemon does not answer\n")
        if path == "/":
            return Response(HTTPStatus.OK, page.status_page(snapshot), "text/html; charset=utf-8")
        return Response(HTTPStatus.OK, *self.server.exposition.render(snapshot, self.headers.get("Accept", "")))

    def _must_close(self) -> bool:
        """Whether the connection ends with this response."""
        # A request's body is never read, so it would be taken for the next request.
        has_body = "Content-Length" in self.headers or "Transfer-Encoding" in self.headers
        # After a reload a client must connect again, under the new rules.
        return has_body or self._access_at_connect is not self.server.access

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        response = self._route(path, query)
        body = response.body
        headers = {
            "Content-Type": response.content_type,
            "Content-Security-Policy": response.policy,
            "X-Content-Type-Options": "nosniff",
        }
        if _ACCEPTS_GZIP.search(self.headers.get("Accept-Encoding", "")) and not response.is_compressed:
            body = gzip.compress(body, compresslevel=1)
            headers["Content-Encoding"] = "gzip"
        if response.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="perfbpfd"'
        if self._must_close():
            headers["Connection"] = "close"
        headers.update(self._access_at_connect.web.headers)
        headers["Content-Length"] = str(len(body))

        self._client.awaited_since = time.monotonic()
        self.connection.settimeout(RESPONSE_TIME)
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.flush()
        if self.command != "HEAD":
            self.connection.sendall(body)
        self._reader.expect_request(within=IDLE_TIME)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        self.send_error(HTTPStatus.METHOD_NOT_ALLOWED, explain="All routes are read-only")

    do_PUT = do_DELETE = do_PATCH = do_POST

    def version_string(self) -> str:
        return "perfbpfd"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a line per request, good or bad, would let any client flood the journal."""


class Endpoint(ThreadingTCPServer):
    """The HTTP server. Making one binds the address, or raises HostError.

    The daemon's loop calls `handle_request` when the socket is readable, and each client then gets a thread.
    The daemon sets `ready` once it has started, and replaces `access` at a reload.
    """

    daemon_threads = True
    block_on_close = False
    allow_reuse_address = True
    request_queue_size = 256
    timeout = 0

    def __init__(
        self,
        listen: tuple[str, int],
        access: Access,
        snapshot: Callable[[], Snapshot | None],
        profile: Callable[[str], Profile],
    ) -> None:
        self.access = access
        self.snapshot = snapshot
        self.profiles = profiles.ProfileRoute(profile)
        self.ready = False
        self.exposition = Exposition()
        self.clients: dict[object, _Client] = {}
        host, port = listen
        try:
            host = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
            self.address_family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            remedy = "choose another address with --listen"
            if getattr(error, "errno", 0) == errno.EADDRINUSE:
                remedy = f"stop what uses the port, or {remedy}"
            cause = getattr(error, "strerror", error)
            raise HostError(f"cannot listen on {address_text(*listen)}: {cause}", remedy) from None
        self.socket.setblocking(False)

    @property
    def url(self) -> str:
        """Where it listens, with the real port if port 0 was asked for."""
        scheme = "https" if self.access.tls else "http"
        return f"{scheme}://{address_text(*self.socket.getsockname()[:2])}"

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        if self.access.tls:
            # The handshake is left to the client's thread, so that a slow client cannot stall the loop.
            connection = self.access.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return connection, address

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Admit a new client. At the limit, the client that has kept us waiting longest is dropped to make room."""
        clients = list(self.clients.values())
        if len(clients) >= MAX_CONNECTIONS:
            slowest = min(clients, key=lambda client: client.awaited_since or float("inf"))
            if slowest.awaited_since is None or threading.active_count() > _MAX_THREADS:
                return False
            self.clients.pop(slowest.socket, None)
            # It may have closed by itself meanwhile. The plain socket's method leaves TLS state to its own thread.
            with contextlib.suppress(OSError):
                socket.socket.shutdown(slowest.socket, socket.SHUT_RDWR)
        self.clients[request] = _Client(request, time.monotonic())
        return True

    def shutdown_request(self, request: Any) -> None:
        self.clients.pop(request, None)
        super().shutdown_request(request)

    def finish_request(self, request: Any, client_address: Any) -> None:
        # Clients that hang up, time out or fail the TLS handshake are routine, and no fault of the daemon.
        with contextlib.suppress(OSError):
            super().finish_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.exception("a request failed")
