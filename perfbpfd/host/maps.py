"""The code that a process has mapped, as /proc/PID/maps lists it."""

from __future__ import annotations

import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfbpfd.host.reading import link_target, names_in, read_if_allowed

# What the kernel adds to the path of a file that has lost its name.
DELETED = " (deleted)"
_CODE_LINE = re.compile(rb"^\w+-\w+ ..x. .*", re.MULTILINE)
# Code in memory that no named file is behind. Huge pages and memfds show as deleted files.
_ANONYMOUS_CODE = re.compile(rb"^\w+-\w+ ..x. \w+ \S+ (?:0 *(?:\[anon.*)?|.* \(deleted\))$", re.MULTILINE)
_MOST_THREADS_TRIED = 4
_END_OF_ANY_FILE = 1 << 63
_FIELDS = re.compile(rb"^(\w+)-(\w+) .... (\w+) (\w+):(\w+) (\d+) *(.*)", re.MULTILINE)


class Mapping(NamedTuple):
    """Addresses that hold code. Without an inode, there is no file behind them."""

    start: int
    end: int
    offset: int
    device: tuple[int, int]
    inode: int
    # As the process sees it, or saw it before the file was deleted.
    path: str
    # When the file was known to be mapped, in monotonic nanoseconds.
    time: int

    def has_device_of(self, status: os.stat_result) -> bool:
        return (os.major(status.st_dev), os.minor(status.st_dev)) == self.device

    @property
    def is_memfd(self) -> bool:
        return self.path.startswith("/memfd:")

    def link_in(self, pid: int) -> str:
        """The link to its file, which works even if that has been deleted."""
        return f"/proc/{pid}/map_files/{self.start:x}-{self.end:x}"


def read(task: int) -> bytes:
    """All mappings of a thread's process. There are none if the thread has ended, or is closed to this process."""
    return read_if_allowed(Path(f"/proc/{task}/maps")) or b""


def code_in(lines: bytes) -> list[bytes]:
    """The lines of executable mappings."""
    return _CODE_LINE.findall(lines)


def living_thread(pid: int) -> int:
    """A thread through which /proc shows a process's memory and root. The first shows neither once it has ended."""
    if link_target(f"/proc/{pid}/root"):
        return pid
    threads = map(int, names_in(f"/proc/{pid}/task")[:_MOST_THREADS_TRIED])
    return next((each for each in threads if link_target(f"/proc/{each}/root")), pid)


def code_lines(pid: int) -> list[bytes]:
    """The lines of a process's executable mappings."""
    return code_in(read(pid) or read(living_thread(pid)))


def identity_when_mapped(fd: int) -> tuple[tuple[int, int], int]:
    """The device and the inode that a mapping of an open file shows. Raises OSError or ValueError.

    On Linux 6.1 they may be those of the file beneath an overlay, which `stat` hides.
    """
    with mmap.mmap(fd, 1, access=mmap.ACCESS_COPY) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        lines = read_if_allowed(Path("/proc/self/maps")) or b""
    [own] = parse(b"".join(re.findall(rb"^0*%x-.*" % address, lines, re.MULTILINE)))
    return own.device, own.inode


def code_with_own_pages(pid: int) -> set[int]:
    """The starts of the executable mappings in which a process has a private copy of a page."""
    details = read_if_allowed(Path(f"/proc/{pid}/smaps")) or b""
    mappings = re.findall(rb"^(\w+)-\w+ ..x. (?s:.*?)^Anonymous: +(\d+)", details, re.MULTILINE)
    return {int(start, 16) for start, size in mappings if int(size)}


def parse(lines: bytes, time: int = 0) -> list[Mapping]:
    """The mappings in lines that were read at this time."""
    found = []
    for start, end, offset, major, minor, inode, path in _FIELDS.findall(lines):
        device, name = (int(major, 16), int(minor, 16)), os.fsdecode(path).removesuffix(DELETED)
        found.append(Mapping(int(start, 16), int(end, 16), int(offset, 16), device, int(inode), name, time))
    return found


def moved_code(lines: bytes) -> Iterator[tuple[Mapping, list[range]]]:
    """The files that have other code in their midst, as when a program has moved its own to huge pages.

    For each there is one of its mappings, and the offsets that the process does not run from the file.
    """
    for anonymous in _ANONYMOUS_CODE.finditer(lines):
        following = _FIELDS.match(lines, anonymous.end() + 1)
        if following is None:
            return
        before, mapping = parse(lines[anonymous.start() : following.end()])
        file = mapping.device, mapping.inode
        if not mapping.inode or (before.device, before.inode) == file:
            continue
        # The same device and inode, as the lines spell them.
        is_mapped_before = lines.find(b" %b:%b %b " % following.group(4, 5, 6), 0, anonymous.start()) >= 0
        if mapping.offset or is_mapped_before:
            code = parse(b"\n".join(code_in(lines)))
            own = sorted((each.offset, each.end - each.start) for each in code if (each.device, each.inode) == file)
            ends, starts = (offset + size for offset, size in own), (offset for offset, _ in own)
            yield mapping, list(map(range, (0, *ends), (*starts, _END_OF_ANY_FILE)))
