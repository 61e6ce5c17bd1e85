"""Hearing of each process that is in a unit or a cgroup, however short its life."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from perfbpfd.host import processes, task_records
from perfbpfd.host.processes import Scope
from perfbpfd.host.reading import read_if_allowed, status_of
from perfbpfd.host.task_records import Ended, Executed, Forked, NewCgroup, Record, TaskRings

_RING_BYTES = 32 << 10
# A kernel that gives a cgroup no rings does not tell of a new one either. So while tasks come and go,
# there is a look this often.
_SECONDS_BETWEEN_LOOKS = 1.0


def _cpu_time(cgroup: Path) -> int:
    """What its processes have used so far. It is 0 if the cgroup has gone."""
    found = re.match(rb"usage_usec (\d+)", read_if_allowed(cgroup / "cpu.stat") or b"")
    return int(found[1]) if found else 0


def _of_processes(records: Iterable[Record]) -> list[Record]:
    """Those of forks, execs and exits, without the ones of further threads."""
    return [
        it for it in records if isinstance(it, Executed) or (isinstance(it, (Forked, Ended)) and it.thread == it.pid)
    ]


class _Cgroup:
    """One of a scope's topmost cgroups, with the records of the tasks in and below it.

    The kernel gives a cgroup no rings if perf is bound to cgroup v1, or if no controller has ever been enabled. Its
    records are then picked from the host's, by who has forked whom.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self.rings: TaskRings | None = TaskRings(task_records.EXECS, _RING_BYTES, str(folder))
        except OSError:
            self.rings = None
        self._pids = set(processes.pids_below(folder))
        self._just_left: set[int] = set()
        self._cpu_time = _cpu_time(folder)
        # A process that is ending is still listed, though the record of its end may have passed.
        has_living_process = any(map(processes.is_alive, self._pids))
        may_have_been_used = bool(self._cpu_time or self._pids) or not status_of(folder)
        self.may_have_been_used_and_left = may_have_been_used and not has_living_process

    def read(self, of_host: Sequence[Record]) -> tuple[list[Record], bool]:
        """The records of its processes since the last call, and whether some have come and gone without any."""
        if self.rings:
            records, has_lost_any = self.rings.read()
            return _of_processes(records), has_lost_any
        if not (of_host := _of_processes(of_host)):
            return [], False
        cpu_time, present = _cpu_time(self._folder), set(processes.pids_below(self._folder))
        own, pids = [], self._pids | present
        for record in of_host:
            if isinstance(record, Forked) and record.parent in pids:
                pids.add(record.pid)
            if record[1] in pids:
                own.append(record)
        has_missed_any = not pids and cpu_time > self._cpu_time
        # One that has just left may have its last record in the next batch.
        just_left = pids - present - self._just_left - {record.pid for record in own if isinstance(record, Ended)}
        self._pids, self._just_left = present | just_left, just_left
        self._cpu_time = cpu_time
        return own, has_missed_any

    def close(self) -> None:
        if self.rings:
            self.rings.close()


class ScopeWatch:
    """Follows one scope. One thread may use it, and takes what it has learnt from its attributes."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._cgroups: dict[int, _Cgroup] = {}
        self.clear()
        self.follow_cgroups()
        self.has_missed_any = False

    def clear(self) -> None:
        # The processes that have ended in it, each with the time.
        self.ended: dict[int, int] = {}
        self.may_have_changed = False
        # Some have ended whose ids are not known.
        self.has_missed_any = False

    @property
    def fds(self) -> list[int]:
        return [fd for each in self._cgroups.values() if each.rings for fd in each.rings.fds]

    def follow_cgroups(self) -> None:
        """Listen to the cgroups that it has now, on the CPUs that there are now."""
        self._looked_at = time.monotonic()
        present = {status.st_ino: each for each in processes.top_cgroups(self._scope) if (status := status_of(each))}
        # Read after the listing: a cgroup that has gone by then can get no further records.
        self._read(())
        for cgroup_id, cgroup in list(self._cgroups.items()):
            # Without rings, only a cgroup's CPU time shows that a process was moved in, and its removal erases that.
            self.has_missed_any |= cgroup_id not in present and not cgroup.rings
            if cgroup_id not in present or (cgroup.rings and not cgroup.rings.covers_each_cpu):
                self._cgroups.pop(cgroup_id).close()
        for cgroup_id in present.keys() - self._cgroups.keys():
            cgroup = self._cgroups[cgroup_id] = _Cgroup(present[cgroup_id])
            self.may_have_changed = True
            # One that still has a process counts as a gap when that is hooked.
            self.has_missed_any |= cgroup.may_have_been_used_and_left

    def take_in(self, of_host: Sequence[Record]) -> None:
        """Read its own records, and those of the host's that concern it."""
        self._read(of_host)
        if of_host and time.monotonic() > self._looked_at + _SECONDS_BETWEEN_LOOKS:
            self.follow_cgroups()
        created = (each for each in of_host if isinstance(each, NewCgroup))
        if ids := {each.id for each in created if self._is_topmost(os.fsdecode(each.path))}:
            self.follow_cgroups()
            # One may have had processes, and be gone again.
            self.has_missed_any |= not ids.issubset(self._cgroups)

    def _is_topmost(self, path: str) -> bool:
        return self._scope.has_cgroup(path) and not self._scope.has_cgroup(os.path.dirname(path))

    def _read(self, of_host: Sequence[Record]) -> None:
        for cgroup in self._cgroups.values():
            records, has_missed_any = cgroup.read(of_host)
            self.has_missed_any |= has_missed_any
            self.may_have_changed |= bool(records)
            self.ended |= {each.pid: each.time for each in records if isinstance(each, Ended)}

    def close(self) -> None:
        while self._cgroups:
            self._cgroups.popitem()[1].close()
