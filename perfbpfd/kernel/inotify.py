"""inotify: the names that appear in folders, and changes to files."""

from __future__ import annotations

import ctypes
import enum
import os
import struct
from collections.abc import Iterator

from perfbpfd.kernel.syscalls import Handle

# struct inotify_event: the watch, what has happened, a cookie, and the size of the name that follows.
_EVENT = struct.Struct("=iIII")
_READ_BYTES = 1 << 16

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


class Change(enum.IntFlag):
    """The kernel's IN_* bits."""

    MODIFY = 0x2
    ATTRIB = 0x4
    CLOSE_WRITE = 0x8
    MOVED_FROM = 0x40
    MOVED_TO = 0x80
    CREATE = 0x100
    DELETE = 0x200
    MOVE_SELF = 0x800
    # Notices have been dropped.
    OVERFLOW = 0x4000


class Inotify(Handle):
    """It is readable when something that it watches has changed. Everything raises OSError."""

    def __init__(self) -> None:
        super().__init__(_checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK)))

    def add(self, path: str, changes: Change) -> int:
        """Watch a file or a folder, and return the number of the watch. All paths to one file give the same."""
        return _checked(_libc.inotify_add_watch(self.fd, os.fsencode(path), int(changes)))

    def remove(self, watch: int) -> None:
        """End a watch, unless it has ended with its file."""
        _libc.inotify_rm_watch(self.fd, watch)

    def notices(self) -> Iterator[tuple[int, int, str]]:
        """The watch, the bits of `Change`, and in a folder the name, of each change so far. It does not wait."""
        try:
            events = os.read(self.fd, _READ_BYTES)
        except BlockingIOError:
            return
        position = 0
        while position < len(events):
            watch, changes, _, size = _EVENT.unpack_from(events, position)
            position += _EVENT.size + size
            yield watch, changes, os.fsdecode(events[position - size : position].rstrip(b"\0"))


class NewNames(Inotify):
    """It is readable when a name has appeared in one of its folders."""

    def __init__(self) -> None:
        super().__init__()
        self._folders: dict[int, str] = {}

    def watch(self, folder: str) -> None:
        """It does no harm to ask twice."""
        self._folders[self.add(folder, Change.CREATE | Change.MOVED_TO)] = folder

    def read(self) -> Iterator[tuple[str, str]]:
        """Each new name after its folder, whether it is still there or not. It does not wait."""
        return ((self._folders[watch], name) for watch, _, name in self.notices() if name)
