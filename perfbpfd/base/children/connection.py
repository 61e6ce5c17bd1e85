"""One end of the socket between the daemon and a child."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import threading
from typing import Any

from perfbpfd.base.children import codec

# Before each message: the sizes of its JSON and of its bytes.
HEADER = struct.Struct("II")
_MOST_DESCRIPTORS = 16
_PIECE_BYTES = 1 << 18


class Connection:
    """Sends and receives messages, from any thread. This is the child's end, which waits as long as it takes.

    Its methods raise ConnectionError once the other end has gone.
    """

    def __init__(self, end: socket.socket | None = None) -> None:
        """A child finds its end as its standard input."""
        self.socket = end or socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=0)
        self._sending, self._receiving = threading.RLock(), threading.RLock()
        self._descriptors: list[int] = []

    def _wait(self, event: int) -> None:
        """Return when the socket is ready for POLLIN or POLLOUT. One that blocks needs no waiting."""

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            self._wait(select.POLLOUT)
            with contextlib.suppress(BlockingIOError):
                rest = rest[os.write(self.socket.fileno(), rest) :]

    def _read_piece(self, most: int) -> bytes:
        """Up to so many bytes, and none if the other end has gone."""
        piece, descriptors, _, _ = socket.recv_fds(self.socket, most, _MOST_DESCRIPTORS)
        self._descriptors += descriptors
        return piece

    def _read(self, size: int) -> bytes:
        pieces = []
        while size:
            pieces.append(self._read_piece(min(size, _PIECE_BYTES)))
            if not pieces[-1]:
                raise ConnectionResetError
            size -= len(pieces[-1])
        return b"".join(pieces)

    def _read_sizes(self) -> tuple[int, ...]:
        return HEADER.unpack(self._read(HEADER.size))

    def send(self, message: object, trailer: bytes = b"") -> None:
        """The `trailer` follows the message as it is, uncopied. The receiver must know of it from the message."""
        text, content, descriptors = codec.encode(message)
        head = HEADER.pack(len(text), len(content)) + text
        with self._sending:
            if descriptors:
                self._wait(select.POLLOUT)
                head = head[socket.send_fds(self.socket, [head], descriptors) :]
            self._write(head)
            self._write(content)
            self._write(trailer)

    def receive(self, kind: Any) -> Any:
        """The next message. Raises ValueError unless it is of this class, or of this union of classes."""
        with self._receiving:
            text, content = map(self._read, self._read_sizes())
            descriptors, self._descriptors = self._descriptors, []
        return codec.decode(kind, text, content, descriptors)
