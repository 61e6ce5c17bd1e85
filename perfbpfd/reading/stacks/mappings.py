"""Which files processes have mapped as code: as /proc shows it now, and as the kernel's records tell of changes."""

from __future__ import annotations

import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfbpfd.host.reading import read_if_allowed
from perfbpfd.kernel import perf
from perfbpfd.ringbuf import Records

# A record for each new mapping of code, and each fork, exec and exit. Each ends in its time.
ATTR = perf.Attr(
    perf.TYPE_SOFTWARE,
    perf.SW_DUMMY,
    sample_type=perf.SAMPLE_TIME,
    flags=perf.MMAP | perf.MMAP2 | perf.COMM | perf.TASK | perf.SAMPLE_ID_ALL | perf.USE_CLOCKID | perf.WATERMARK,
    wakeup=1,
    clock=time.CLOCK_MONOTONIC,
)
# The header's flags and size, and the process. Then for FORK and EXIT its parent and the thread.
_START = struct.Struct("=4xHHIII")
_TIME = struct.Struct("=Q")
# Of MMAP2: the address, length and offset, the device and the inode. The path follows.
_MAPPED = struct.Struct("=16xQQQIIQ16x")
_CODE_LINE = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
_DELETED = " (deleted)"


class Mapping(NamedTuple):
    """Addresses that hold code. Without an inode, there is no file behind them."""

    start: int
    end: int
    offset: int
    device: tuple[int, int]
    inode: int
    # As the process sees it.
    path: str
    # When the file was known to be mapped, in monotonic nanoseconds.
    time: int


class Change(NamedTuple):
    """A record of the kernel's: `kind` is its type. A COMM stands for an exec."""

    time: int
    kind: int
    pid: int
    parent: int = 0
    mapping: Mapping | None = None


def _path(raw: bytes) -> str:
    return os.fsdecode(raw).removesuffix(_DELETED)


def changes(records: Records) -> Iterator[Change]:
    """Those of the records that concern a whole process."""
    data = records.data
    for kind, starts in records.starts.items():
        for at in starts:
            flags, size, pid, parent, thread = _START.unpack_from(data, at)
            (when,) = _TIME.unpack_from(data, at + size - _TIME.size)
            if kind == perf.RECORD_MMAP2:
                start, length, offset, major, minor, inode = _MAPPED.unpack_from(data, at)
                path = _path(data[at + _MAPPED.size : data.index(0, at + _MAPPED.size)])
                mapping = Mapping(start, start + length, offset, (major, minor), inode, path, when)
                yield Change(when, kind, pid, mapping=mapping)
            elif kind == perf.RECORD_COMM and flags & perf.MISC_COMM_EXEC:
                yield Change(when, kind, pid)
            elif kind in (perf.RECORD_FORK, perf.RECORD_EXIT) and thread == pid:
                yield Change(when, kind, pid, parent)


def present_mappings(pid: int) -> list[Mapping]:
    """Those of a running process. There are none if it has ended, or is closed to this one."""
    text, now, found = read_if_allowed(Path(f"/proc/{pid}/maps")) or b"", time.monotonic_ns(), []
    for *numbers, inode, path in _CODE_LINE.findall(text):
        start, end, offset, major, minor = (int(number, 16) for number in numbers)
        found.append(Mapping(start, end, offset, (major, minor), int(inode), _path(path), now))
    return found
