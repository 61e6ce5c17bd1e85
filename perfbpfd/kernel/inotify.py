"""inotify, as far as it tells of the names that appear in folders."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator

from perfbpfd.kernel.syscalls import Handle

_IN_MOVED_TO, _IN_CREATE = 0x80, 0x100
# struct inotify_event: the watch, what has happened, a cookie, and the size of the name that follows.
_EVENT = struct.Struct("=iIII")
_READ_BYTES = 1 << 16

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class NewNames(Handle):
    """It is readable when a name has appeared in one of its folders. Everything raises OSError."""

    def __init__(self) -> None:
        super().__init__(_checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)))
        self._folders: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        """It does no harm to ask twice."""
        self._folders[_checked(_libc.inotify_add_watch(self.fd, os.fsencode(folder), _IN_CREATE | _IN_MOVED_TO))] = (
            folder
        )

    def read(self) -> Iterator[tuple[str, str]]:
        """Each new name after its folder, whether it is still there or not. It does not wait."""
        try:
            events = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return
        position = 0
        while position < len(events):
            watch, _, _, size = _EVENT.unpack_from(events, position)
            position += _EVENT.size + size
            if size:
                yield self._folders[watch], os.fsdecode(events[position - size : position].rstrip(b"\0"))
