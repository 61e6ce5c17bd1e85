"""Reads the heads of HTTP requests within limits, so that no client can hold a thread or memory for long."""

from __future__ import annotations

import socket
import time

MAX_REQUEST_BYTES = 16384
# The seconds that a client has to send a request, once it has connected or sent the first byte.
REQUEST_TIME = 10.0

_CHUNK_BYTES = 4096
# A timeout of 0 would make the socket non-blocking.
_SHORTEST_TIMEOUT = 1e-6
_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"


class RequestReader:
    """Takes the place of a handler's `rfile`. Its limits on size and time cover a whole head, not each read."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = b""
        self.expect_request(within=REQUEST_TIME)

    def expect_request(self, within: float) -> None:
        """Start the limits afresh for the next request, which must begin within so many seconds."""
        self._deadline = time.monotonic() + within
        self._bytes_left = MAX_REQUEST_BYTES

    def readline(self, _: int = -1) -> bytes:
        """The next line, or nothing if the client has closed. Raises OSError when a limit is passed."""
        while b"\n" not in self._buffer and len(self._buffer) <= self._bytes_left:
            self._connection.settimeout(max(self._deadline - time.monotonic(), _SHORTEST_TIMEOUT))
            received = self._connection.recv(_CHUNK_BYTES)
            if not received:
                return b""
            self._deadline = min(self._deadline, time.monotonic() + REQUEST_TIME)
            self._buffer += received
        line, newline, self._buffer = self._buffer.partition(b"\n")
        self._bytes_left -= len(line) + 1
        if self._bytes_left < 0:
            self._connection.sendall(_TOO_LARGE)
            raise ConnectionAbortedError
        return line + newline

    def close(self) -> None:
        """Do nothing: the server closes the connection."""
