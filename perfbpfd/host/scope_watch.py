"""Hearing of each process that is in a unit or a cgroup, however short its life."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path

from perfbpfd.host import processes, task_records
from perfbpfd.host.processes import Scope
from perfbpfd.host.reading import read_if_allowed, status_of
from perfbpfd.host.task_records import Ended, Forked, TaskRings
from perfbpfd.kernel.syscalls import describe

_RING_BYTES = 32 << 10

log = logging.getLogger(__name__)


def _has_been_used(cgroup: Path) -> bool:
    return not re.match(rb"usage_usec 0\n", read_if_allowed(cgroup / "cpu.stat") or b"")


class ScopeWatch:
    """The records of one scope's tasks. One thread may use it, and takes what it has learnt from its attributes."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        # By the id of each of its topmost cgroups. None if the kernel gave no rings for that.
        self._rings: dict[int, TaskRings | None] = {}
        self.clear()
        self.follow_cgroups(is_first=True)

    def clear(self) -> None:
        # The processes that have ended in it, each with the time.
        self.ended: dict[int, int] = {}
        self.may_have_changed = False
        # Some have ended whose ids are not known.
        self.has_missed_any = False

    @property
    def fds(self) -> list[int]:
        return [fd for rings in self._rings.values() if rings for fd in rings.fds]

    def _open(self, cgroup: Path) -> TaskRings | None:
        try:
            return TaskRings(task_records.EXECS, _RING_BYTES, str(cgroup))
        except OSError as error:
            if cgroup.exists():
                log.warning("cannot hear of the processes of %s: %s; that counts as gaps", cgroup, describe(error))
            return None

    def follow_cgroups(self, is_first: bool = False) -> None:
        """Listen to the cgroups that it has now, on the CPUs that there are now."""
        self.read()
        present = {status.st_ino: each for each in processes.top_cgroups(self._scope) if (status := status_of(each))}
        for cgroup_id, rings in list(self._rings.items()):
            if cgroup_id not in present or (rings and not rings.covers_each_cpu):
                self._close(cgroup_id)
        for cgroup_id, cgroup in present.items():
            if cgroup_id not in self._rings:
                self._rings[cgroup_id] = self._open(cgroup)
                self.may_have_changed = True
                # One that still has a process counts as a gap when that is hooked.
                self.has_missed_any |= not (is_first or any(processes.pids_below(cgroup))) and _has_been_used(cgroup)
            self.has_missed_any |= self._rings[cgroup_id] is None

    def cgroups_created(self, paths: Iterable[bytes]) -> None:
        """Take in the host's new cgroups. One of its own may have had processes, and be gone again."""
        own = [path for path in map(os.fsdecode, paths) if self._scope.has_cgroup(path)]
        if any(not self._scope.has_cgroup(os.path.dirname(path)) for path in own):
            before = set(self._rings)
            self.follow_cgroups()
            self.has_missed_any |= self._rings.keys() <= before

    def read(self) -> None:
        for rings in filter(None, self._rings.values()):
            records, has_lost_any = rings.read()
            self.has_missed_any |= has_lost_any
            of_processes = [each for each in records if not isinstance(each, Forked | Ended) or each.thread == each.pid]
            self.may_have_changed |= bool(of_processes)
            self.ended |= {each.pid: each.time for each in of_processes if isinstance(each, Ended)}

    def _close(self, cgroup_id: int) -> None:
        if rings := self._rings.pop(cgroup_id):
            rings.close()

    def close(self) -> None:
        for cgroup_id in list(self._rings):
            self._close(cgroup_id)
