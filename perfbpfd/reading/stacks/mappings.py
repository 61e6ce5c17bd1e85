"""The kernel's records of new mappings of code, and of forks, execs and exits."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from perfbpfd.host.maps import DELETED, Mapping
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


class Change(NamedTuple):
    """A record of the kernel's: `kind` is its type. A COMM stands for an exec."""

    time: int
    kind: int
    pid: int
    parent: int = 0
    mapping: Mapping | None = None


def changes(records: Records) -> Iterator[Change]:
    """Those of the records that concern a whole process."""
    data = records.data
    for kind, starts in records.starts.items():
        for at in starts:
            flags, size, pid, parent, thread = _START.unpack_from(data, at)
            (when,) = _TIME.unpack_from(data, at + size - _TIME.size)
            if kind == perf.RECORD_MMAP2:
                start, length, offset, major, minor, inode = _MAPPED.unpack_from(data, at)
                path = os.fsdecode(data[at + _MAPPED.size : data.index(0, at + _MAPPED.size)]).removesuffix(DELETED)
                mapping = Mapping(start, start + length, offset, (major, minor), inode, path, when)
                yield Change(when, kind, pid, mapping=mapping)
            elif kind == perf.RECORD_COMM and flags & perf.MISC_COMM_EXEC:
                yield Change(when, kind, pid)
            elif kind in (perf.RECORD_FORK, perf.RECORD_EXIT) and thread == pid:
                yield Change(when, kind, pid, parent)
