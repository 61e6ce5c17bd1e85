"""The processes of a unit or a cgroup, and noticing quickly that there may be others now."""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfbpfd.base.watcher import StopSignal
from perfbpfd.host.facts import Facts
from perfbpfd.host.reading import names_in, raise_if_temporary, read_if_allowed
from perfbpfd.kernel import cpus, perf
from perfbpfd.probes.language import cgroups
from perfbpfd.ringbuf import RingSet

# Where the time of a process's start is in /proc/PID/stat, counted from the field after its name.
_STARTED = 19
# A record for each fork, exec and exit, each of which wakes the reader.
_TASK_RECORDS = perf.Attr(perf.TYPE_SOFTWARE, perf.SW_DUMMY, flags=perf.TASK | perf.COMM | perf.WATERMARK, wakeup=1)
# No record tells of a process that is moved to another cgroup, so there is a look this often in any case.
_LONGEST_PAUSE = 1.0
# After a look, this many times its CPU time passes before the next.
_PAUSE_PER_CPU_SECOND = 50


class Process(NamedTuple):
    """The time of its start tells it from an earlier one with the same id. Its name changes at an exec."""

    pid: int
    started: int
    name: bytes


def _cgroups_of_unit(folder: Path, unit: str) -> Iterator[Path]:
    for name in names_in(folder):
        if name.endswith(cgroups.SLICE_SUFFIX):
            yield from _cgroups_of_unit(folder / name, unit)
        elif cgroups.unit_of(name) == unit:
            yield folder / name


def _pids_below(cgroup: Path) -> Iterator[int]:
    for folder, _, _ in os.walk(cgroup, onerror=lambda error: raise_if_temporary(cgroup, error)):
        yield from map(int, (read_if_allowed(Path(folder, "cgroup.procs")) or b"").split())


def _pids(kind: str, value: str) -> set[int]:
    if kind == "pid":
        is_process = re.search(
            rf"(?m)^Tgid:\s+{value}$".encode(), read_if_allowed(Path("/proc", value, "status")) or b""
        )
        return {int(value)} if is_process else set()
    root = Facts().cgroup_root
    if root is None:
        return set()
    folders = _cgroups_of_unit(Path(root), value) if kind == "unit" else [Path(root + value)]
    return {pid for folder in folders for pid in _pids_below(folder)}


def members(kind: str, value: str) -> list[Process]:
    """The processes of a unit or of a cgroup and those below it, or the one with a pid. Raises ProbeError."""
    found = []
    for pid in sorted(_pids(kind, value)):
        if status := read_if_allowed(Path(f"/proc/{pid}/stat")):
            name, _, fields = status.rpartition(b")")
            found.append(Process(pid, int(fields.split()[_STARTED]), name))
    return found


def every_second(stop: StopSignal) -> Iterator[None]:
    """Yield once per second, for a Watcher."""
    while stop.sleep(_LONGEST_PAUSE):
        yield


def task_changes(stop: StopSignal) -> Iterator[None]:
    """For a Watcher. Yields soon after any task on the host has begun, ended or run a new program."""
    with contextlib.closing(RingSet(_TASK_RECORDS, pages=1)) as ring_set:
        rings = [ring_set.open(cpu) for cpu in cpus.online()]
        while True:
            for ring in rings:
                ring.read()
            began = time.thread_time()
            yield
            stop.sleep(_PAUSE_PER_CPU_SECOND * (time.thread_time() - began))
            if not stop.wait_for_any([ring.event.fd for ring in rings], _LONGEST_PAUSE):
                return
