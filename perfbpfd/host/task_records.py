"""The kernel's records of what tasks do: they begin, map code, change their namespaces and end."""

from __future__ import annotations

import contextlib
import mmap
import operator
import os
import struct
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from perfbpfd.kernel import cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.ringbuf import HEADER, PerfRing

# Each record ends in its time, and wakes the reader.
_ATTR = perf.Attr(
    perf.TYPE_SOFTWARE,
    perf.SW_DUMMY,
    sample_type=perf.SAMPLE_TIME,
    flags=perf.TASK | perf.WATERMARK | perf.SAMPLE_ID_ALL | perf.USE_CLOCKID,
    wakeup=1,
    clock=time.CLOCK_MONOTONIC,
)
# The flags that ask for more than the beginnings and ends of tasks.
EXECS = perf.COMM
EVERYTHING = EXECS | perf.MMAP | perf.MMAP2 | perf.NAMESPACES | perf.CGROUP
_TIME = struct.Struct("=Q")
# What follows the header. A mapping and a cgroup then have their path.
_TASK = struct.Struct("=8xIII")
_MMAP2 = struct.Struct("=8xI4xQQQIIQ16x")
_PID = struct.Struct("=8xI")
_CGROUP = struct.Struct("=8xQ")
# The mount namespace is the sixth pair of a device and an inode.
_NAMESPACES = struct.Struct("=8xI4x8x80x8xQ")
# No record is larger than a mapping's with the longest path.
_LARGEST_RECORD = 4096 + 128


class Forked(NamedTuple):
    """A new task. It is a thread of its parent if the two have the same pid."""

    time: int
    pid: int
    parent: int
    thread: int


class Ended(NamedTuple):
    time: int
    pid: int
    parent: int
    thread: int


class Executed(NamedTuple):
    time: int
    pid: int


class Mapped(NamedTuple):
    """New code in a process. Without a `number`, no file is behind it."""

    time: int
    pid: int
    start: int
    size: int
    offset: int
    major: int
    minor: int
    number: int
    # From the process's own root.
    path: bytes


class Entered(NamedTuple):
    """The mount namespace of a process that is new, or has changed its namespaces."""

    time: int
    pid: int
    namespace: int


class NewCgroup(NamedTuple):
    time: int
    id: int
    path: bytes


Record = Forked | Ended | Executed | Mapped | Entered | NewCgroup


def _mapped(data: bytes, start: int) -> tuple[object, ...]:
    return (*_MMAP2.unpack_from(data, start), data[start + _MMAP2.size : data.index(0, start + _MMAP2.size)])


def _new_cgroup(data: bytes, start: int) -> tuple[object, ...]:
    return (*_CGROUP.unpack_from(data, start), data[start + _CGROUP.size : data.index(0, start + _CGROUP.size)])


# By the type of a record: its class, and what reads its fields.
_KINDS: dict[int, tuple[type[Record], Callable[[bytes, int], tuple[object, ...]]]] = {
    perf.RECORD_FORK: (Forked, _TASK.unpack_from),
    perf.RECORD_EXIT: (Ended, _TASK.unpack_from),
    perf.RECORD_COMM: (Executed, _PID.unpack_from),
    perf.RECORD_MMAP2: (Mapped, _mapped),
    perf.RECORD_NAMESPACES: (Entered, _NAMESPACES.unpack_from),
    perf.RECORD_CGROUP: (NewCgroup, _new_cgroup),
}


def _parse(data: bytes) -> list[Record]:
    """The records in a ring's data, which begins and ends with whole ones."""
    found, start = [], 0
    while start < len(data):
        kind, misc, size = HEADER.unpack_from(data, start)
        if kind in _KINDS and (kind != perf.RECORD_COMM or misc & perf.MISC_COMM_EXEC):
            record, read_fields = _KINDS[kind]
            when = _TIME.unpack_from(data, start + size - _TIME.size)
            # A busy host sends thousands each second, and this is the quickest way to make one.
            found.append(tuple.__new__(record, when + read_fields(data, start)))
        start += size or len(data)
    return found


class TaskRings:
    """A ring of `size` bytes on each CPU, for all tasks or for those in and below a cgroup. Raises OSError."""

    def __init__(self, flags: int, size: int, cgroup: str | None = None) -> None:
        attr, pages = replace(_ATTR, flags=_ATTR.flags | flags), max(size // mmap.PAGESIZE, 1)
        self._is_full_at = pages * mmap.PAGESIZE - _LARGEST_RECORD
        self._is_for_all_tasks = cgroup is None
        self._rings: dict[int, PerfRing] = {}
        with contextlib.ExitStack() as undo, Handle(os.open(cgroup, os.O_RDONLY) if cgroup else -1) as folder:
            undo.callback(self.close)
            for cpu in cpus.online():
                event = perf.open_event(attr, cpu, cgroup=folder if cgroup else None)
                self._rings[cpu] = PerfRing(attr, cpu, pages, event)
            undo.pop_all()

    @property
    def fds(self) -> list[int]:
        return [ring.event.fd for ring in self._rings.values()]

    @property
    def fill(self) -> float:
        """How full the fullest ring is, from 0 to 1."""
        return max(ring.fill for ring in self._rings.values())

    @property
    def covers_each_cpu(self) -> bool:
        """An event dies when its CPU goes offline. The clock by which that shows is no guide for a cgroup's."""
        if cpus.online() != list(self._rings):
            return False
        return not self._is_for_all_tasks or all(perf.is_running(ring.event, cpu) for cpu, ring in self._rings.items())

    def read(self) -> tuple[list[Record], bool]:
        """The records since the last call in the order of their times, and whether any may be missing."""
        found: list[Record] = []
        has_lost_any = False
        for ring in self._rings.values():
            data = ring.take()
            # The kernel tells of a loss only with the next record, but a ring that has lost one is still full.
            has_lost_any |= len(data) > self._is_full_at
            found += _parse(data)
        return sorted(found, key=operator.itemgetter(0)), has_lost_any

    def close(self) -> None:
        while self._rings:
            self._rings.popitem()[1].close()
