"""The processes of a unit or a cgroup, and their threads. Everything may raise ProbeError."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfbpfd.host.facts import Facts
from perfbpfd.host.reading import names_in, raise_if_temporary, read_if_allowed
from perfbpfd.probes.language import cgroups

# The fields of a thread's `stat`, counted from the one after its name.
_STATE, _FLAGS, _STARTED, _MEMORY, _PENDING_SIGNALS, _BLOCKED_SIGNALS = 0, 6, 19, 20, 28, 29
_PF_EXITING, _PF_IO_WORKER = 0x4, 0x10
_SIGKILL, _SIGTERM = 1 << (signal.SIGKILL - 1), 1 << (signal.SIGTERM - 1)


class Scope(NamedTuple):
    """What `only` names: a "unit", a "cgroup" or a "pid"."""

    kind: str
    value: str

    def has_cgroup(self, path: str) -> bool:
        """Whether the processes of a cgroup are in it. `path` is from the top of the tree."""
        if self.kind == "cgroup":
            return f"{path}/".startswith(f"{self.value.rstrip('/')}/")
        return self.kind == "unit" and cgroups.unit_of(path) == self.value


class Thread(NamedTuple):
    """The time of its start tells it from an earlier one with the same id."""

    pid: int
    id: int
    started: int
    # It is one of the program's own, and blocks SIGTERM.
    blocks_signals: bool
    is_asleep: bool


def _cgroups_of_unit(folder: Path, unit: str) -> Iterator[Path]:
    for name in names_in(folder):
        if name.endswith(cgroups.SLICE_SUFFIX):
            yield from _cgroups_of_unit(folder / name, unit)
        elif cgroups.unit_of(name) == unit:
            yield folder / name


def top_cgroups(scope: Scope) -> list[Path]:
    """The folders in and below which a scope's processes are. They need not exist."""
    if scope.kind == "pid" or (root := Facts().cgroup_root) is None:
        return []
    return list(_cgroups_of_unit(Path(root), scope.value)) if scope.kind == "unit" else [Path(root + scope.value)]


def pids_below(cgroup: Path) -> Iterator[int]:
    for folder, _, _ in os.walk(cgroup, onerror=lambda error: raise_if_temporary(cgroup, error)):
        yield from map(int, (read_if_allowed(Path(folder, "cgroup.procs")) or b"").split())


def members(scope: Scope) -> set[int]:
    """The processes of a unit or of a cgroup and those below it, or the one with a pid."""
    if scope.kind == "pid":
        status = read_if_allowed(Path("/proc", scope.value, "status")) or b""
        is_process = re.search(rf"(?m)^Tgid:\s+{scope.value}$".encode(), status)
        return {int(scope.value)} if is_process and is_alive(int(scope.value)) else set()
    return {pid for folder in top_cgroups(scope) for pid in pids_below(folder)}


def is_alive(pid: int) -> bool:
    """Whether a process has a thread that is not ending. /proc and its cgroup go on listing one that has none."""
    return any(living_threads(pid))


def _thread_ids(pid: int) -> Iterator[str]:
    """The ids of a process's threads. It lists them twice, since one may start another and end before it is read."""
    listed = names_in(f"/proc/{pid}/task")
    yield from listed
    yield from sorted(set(names_in(f"/proc/{pid}/task")).difference(listed), key=int)


def living_threads(pid: int) -> Iterator[Thread]:
    """Those threads of a process that have its memory and are not ending, the oldest first."""
    for name in _thread_ids(pid):
        if status := read_if_allowed(Path(f"/proc/{pid}/task/{name}/stat")):
            fields = status.rpartition(b")")[2].split()
            is_ending = int(fields[_FLAGS]) & _PF_EXITING or int(fields[_PENDING_SIGNALS]) & _SIGKILL
            if int(fields[_MEMORY]) and not is_ending:
                blocks = int(fields[_BLOCKED_SIGNALS]) & _SIGTERM and not int(fields[_FLAGS]) & _PF_IO_WORKER
                yield Thread(pid, int(name), int(fields[_STARTED]), bool(blocks), fields[_STATE] == b"S")
