"""Whether a probe's hooks were there when a process ran one of its files. Each time that they were not is a gap."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from perfbpfd.host.processes import is_alive
from perfbpfd.running.state.names import HookName

# The records of a process may arrive this long after it was seen to have gone, in nanoseconds.
_REMEMBERED_FOR = 60 * 10**9


class FileRun(NamedTuple):
    """A process has mapped a file. `inode` is None if that is none of those that were found."""

    location: str
    inode: str | None
    pid: int
    time: int
    # The offsets for which it has put other memory in the file's place, if that is what it has done.
    moved: Collection[range] = ()


@dataclass
class _Hooked:
    """A file that is hooked for all processes, or a process with hooks of its own."""

    # By inode, since when. Times are monotonic nanoseconds.
    since: dict[str, float] = field(default_factory=dict)
    # What it has missed so far counts as a gap already.
    is_counted: bool = False

    def count_once(self) -> int:
        was_counted, self.is_counted = self.is_counted, True
        return int(not was_counted)

    def ran(self, run: FileRun) -> int:
        return 0 if self.since.get(run.inode or "", math.inf) <= run.time else self.count_once()


class Coverage:
    """What one probe has hooked, and since when. A method that returns a number returns the gaps that it has found."""

    def __init__(self, began: int) -> None:
        # What was run before this time is not the probe's concern.
        self._began = began
        self._files: dict[str, _Hooked] = {}
        # The processes that should have hooks of their own, and those that have gone, each with the time of that.
        self.processes: dict[int, _Hooked] = {}
        self._gone: dict[int, tuple[_Hooked, int]] = {}

    def take_over(self, hooks: Iterable[HookName]) -> None:
        """These hooks count as there from the beginning."""
        for name in hooks:
            if name.file:
                self._holder(name).since[name.inode] = 0

    def _holder(self, name: HookName) -> _Hooked:
        if name.pid:
            return self.processes.setdefault(name.pid, _Hooked())
        return self._files.setdefault(name.inode, _Hooked())

    def attached(self, hooks: Iterable[HookName], unused: Collection[str] = ()) -> int:
        """These hooks have just joined. Nothing ran the `unused` inodes when they were found."""
        now, gaps = time.monotonic_ns(), 0
        hooks = [name for name in hooks if name.file]
        new_processes = {name.pid for name in hooks if name.pid and name.pid not in self.processes}
        for name in hooks:
            holder, inode = self._holder(name), name.inode
            if inode not in holder.since:
                holder.since[inode] = now
                gaps += holder.count_once() if inode not in unused or name.pid in new_processes else 0
        return gaps

    def detached(self, hooks: Iterable[HookName]) -> None:
        """These were the last hooks of their files or processes. What is missed from now on is a new gap."""
        for name in hooks:
            holder = self.processes.get(name.pid) if name.pid else self._files.get(name.inode)
            if holder and holder.since.pop(name.inode, None) is not None:
                holder.is_counted = False

    def keep_files(self, present: Collection[str]) -> None:
        self._files = {inode: each for inode, each in self._files.items() if inode in present}

    def file_ran(self, run: FileRun, planned: Collection[str]) -> int:
        """A run of a file that is hooked for all. One that was `planned` and never hooked counts as skipped."""
        if run.time < self._began:
            return 0
        if hooked := self._files.get(run.inode or ""):
            return hooked.ran(run)
        return int(run.inode not in planned)

    def process_came(self, pid: int) -> None:
        # A cgroup lists a process while it ends.
        is_ending = pid in self._gone and not is_alive(pid)
        self.processes.setdefault(pid, _Hooked(is_counted=is_ending))

    def process_missed_hits(self, pid: int) -> int:
        return self.processes[pid].count_once()

    def process_ran(self, run: FileRun) -> int:
        """A run of a file in which each process is hooked by itself. It is no gap if the process is none of those."""
        if run.pid in self.processes:
            process, left = self.processes[run.pid], run.time
        else:
            process, left = self._gone.get(run.pid, (_Hooked(), -1))
        return process.ran(run) if self._began <= run.time <= left else 0

    def process_left(self, pid: int) -> None:
        now = time.monotonic_ns()
        self._gone.pop(pid, None)
        self._gone[pid] = self.processes.pop(pid), now
        while self._gone[oldest := next(iter(self._gone))][1] < now - _REMEMBERED_FOR:
            del self._gone[oldest]

    def knows(self, pid: int) -> bool:
        return pid in self.processes or pid in self._gone

    def process_ended(self, pid: int, when: int) -> int:
        """A process of the probe's scope has ended, which may never have been seen alive."""
        return int(when >= self._began and not self.knows(pid))
