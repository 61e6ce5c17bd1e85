"""The code that a process has mapped, as /proc/PID/maps lists it."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from perfbpfd.host.reading import read_if_allowed

# What the kernel adds to the path of a file that has lost its name.
DELETED = " (deleted)"
_CODE_LINE = re.compile(rb"^\w+-\w+ ..x. .*", re.MULTILINE)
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

    def link_in(self, pid: int) -> str:
        """The link to its file, which works even if that has been deleted."""
        return f"/proc/{pid}/map_files/{self.start:x}-{self.end:x}"


def code_lines(pid: int) -> list[bytes]:
    """The lines of a process's executable mappings. There are none if it has ended, or is closed to this one."""
    return _CODE_LINE.findall(read_if_allowed(Path(f"/proc/{pid}/maps")) or b"")


def parse(lines: bytes, time: int = 0) -> list[Mapping]:
    """The mappings in lines that were read at this time."""
    found = []
    for *numbers, inode, path in _FIELDS.findall(lines):
        start, end, offset, major, minor = (int(number, 16) for number in numbers)
        name = os.fsdecode(path).removesuffix(DELETED)
        found.append(Mapping(start, end, offset, (major, minor), int(inode), name, time))
    return found
