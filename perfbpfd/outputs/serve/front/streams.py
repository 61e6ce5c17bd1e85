"""Tornado's streams, with two things that they do not do by themselves."""

from __future__ import annotations

import contextlib
from typing import Any

from tornado.iostream import IOStream, SSLIOStream, UnsatisfiableReadError

_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nConnection: close\r\n\r\n"


class Stream(IOStream):
    """It tells a client whose request is too large, and answers one that shuts its side after asking, as nc does."""

    # A client that has shut its side is taken to have left. That is for answers which take long to make.
    ends_when_shut = False

    def read_from_fd(self, buf: bytearray | memoryview) -> int | None:
        size = super().read_from_fd(buf)
        if size == 0 and not self.reading() and not self.ends_when_shut:
            # The socket would stay readable, and keep the loop busy.
            self.io_loop.update_handler(self.fileno(), self.io_loop.ERROR)
            return None
        return size

    def close(self, exc_info: Any = False) -> None:
        if isinstance(exc_info, UnsatisfiableReadError) and not self.closed():
            with contextlib.suppress(OSError):
                self.write_to_fd(memoryview(_TOO_LARGE))
        super().close(exc_info)


class TlsStream(Stream, SSLIOStream):
    """The same over TLS."""
