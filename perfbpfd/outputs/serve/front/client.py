"""One connection. Tornado parses its requests, and this answers them and keeps its time limits."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from tornado import httputil
from tornado.http1connection import HTTP1ConnectionParameters, HTTP1ServerConnection
from tornado.iostream import StreamClosedError

from perfbpfd.outputs.export.negotiation import accepts_gzip
from perfbpfd.outputs.serve.front.access import Access
from perfbpfd.outputs.serve.front.bodies import Answer, inflated
from perfbpfd.outputs.serve.front.daemon_connection import DaemonConnection
from perfbpfd.outputs.serve.front.routes import Request, answer_to
from perfbpfd.outputs.serve.front.streams import Stream, TlsStream
from perfbpfd.outputs.serve.messages import MAX_REQUEST_BYTES

# The seconds that a client has to send its first request, to take a response, and to send its next request.
REQUEST_TIME, RESPONSE_TIME, IDLE_TIME = 10.0, 60.0, 120.0

_LIMITS = HTTP1ConnectionParameters(max_header_size=MAX_REQUEST_BYTES, max_body_size=MAX_REQUEST_BYTES)

log = logging.getLogger(__name__)


class Client(httputil.HTTPServerConnectionDelegate, httputil.HTTPMessageDelegate):
    """`on_sending` is called when it begins to be sent a body, and `on_end` when the connection has ended."""

    def __init__(
        self,
        stream: Stream,
        access: Access,
        daemon: DaemonConnection,
        on_sending: Callable[[Client], None],
        on_end: Callable[[Client], None],
    ) -> None:
        self._stream = stream
        self._access = access
        self._daemon = daemon
        self._on_sending = on_sending
        self._on_end = on_end
        # Since when we wait for the client to send or to read. None while it is the client that waits for us.
        self.awaited_since: float | None = None
        # The body that it is being sent, and whether that is in gzip, which the client does not take.
        self.body: list[bytes] = []
        self._must_inflate = False
        self._deadline: asyncio.TimerHandle | None = None
        self._is_idle = self._is_retiring = False
        self._allow(REQUEST_TIME)
        self._task = asyncio.create_task(self._begin())

    def _allow(self, seconds: float | None) -> None:
        """Give the client so long for its next step. With None, the next step is ours."""
        if self._deadline:
            self._deadline.cancel()
        self._deadline = asyncio.get_running_loop().call_later(seconds, self.drop) if seconds else None
        self.awaited_since = time.monotonic() if seconds else None

    async def _begin(self) -> None:
        stream = self._stream
        try:
            if isinstance(stream, TlsStream):
                await stream.wait_for_handshake()
                if not self._access.accepts_peer(stream.socket.getpeercert()):
                    raise StreamClosedError
        except OSError:
            # Clients that fail the handshake are routine, and no fault of the daemon.
            self.drop()
        else:
            HTTP1ServerConnection(stream, _LIMITS).start_serving(self)

    def start_request(self, server_conn: object, request_conn: httputil.HTTPConnection) -> Client:
        self._connection = request_conn
        return self

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> None:
        path, _, query = start_line.path.partition("?")
        self._request = Request(start_line.method, path, query, headers)

    def finish(self) -> None:
        """The whole request is here."""
        self._is_idle = False
        self._stream.ends_when_shut = self._request.may_wait_long
        self._allow(None)
        self._task = asyncio.create_task(self._respond(self._request))

    async def _respond(self, request: Request) -> None:
        try:
            # The answer is not kept, so that a client which takes it compressed does not hold both bodies.
            status, headers = await self._prepare(request, await answer_to(request, self._access, self._daemon))
            self._allow(RESPONSE_TIME)
            self._on_sending(self)
            await self._connection.write_headers(httputil.ResponseStartLine("", status, status.phrase), headers)
            for piece in inflated(self.body) if self._must_inflate else self.body:
                await self._connection.write(piece)
                self.awaited_since = time.monotonic()
        except StreamClosedError:
            self.drop()
        except Exception:
            log.exception("a request failed")
            self.drop()
        else:
            self.body, self._is_idle, self._stream.ends_when_shut = [], True, False
            self._allow(IDLE_TIME)
            self._connection.finish()
            if self._is_retiring:
                self.drop()

    async def _prepare(self, request: Request, answer: Answer) -> tuple[HTTPStatus, httputil.HTTPHeaders]:
        """Choose the body, and return the status and the headers that go with it."""
        heading, pieces = answer.heading, answer.pieces
        headers = httputil.HTTPHeaders()
        headers["Server"] = "perfbpfd"
        headers["Date"] = httputil.format_timestamp(time.time())
        headers["Content-Type"] = heading.content_type
        headers["Content-Security-Policy"] = heading.policy
        headers["X-Content-Type-Options"] = "nosniff"
        if accepts_gzip(request.headers.get("Accept-Encoding", "")) and not heading.is_compressed:
            pieces = await answer.gzipped()
            headers["Content-Encoding"] = "gzip"
        self._must_inflate = heading.plain_size is not None and "Content-Encoding" not in headers
        if heading.status == HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="perfbpfd"'
        if heading.status == HTTPStatus.METHOD_NOT_ALLOWED:
            headers["Allow"] = "GET, HEAD"
        if self._is_retiring:
            headers["Connection"] = "close"
        headers.update(self._access.web.headers)
        headers["Content-Length"] = str(heading.plain_size if self._must_inflate else sum(map(len, pieces)))
        self.body = [] if request.method == "HEAD" else pieces
        return HTTPStatus(heading.status), headers

    def retire(self) -> None:
        """End the connection after the response that is under way, or after its first if it is new."""
        self._is_retiring = True
        if self._is_idle:
            self.drop()

    def on_close(self, server_conn: object) -> None:
        self.drop()

    def drop(self) -> None:
        self._allow(None)
        self._task.cancel()
        self._stream.close()
        self.body = []
        self._on_end(self)
