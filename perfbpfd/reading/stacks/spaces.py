"""The code in each process's memory, followed through forks, execs and exits."""

from __future__ import annotations

import time
from collections import OrderedDict, deque

from perfbpfd.host import maps
from perfbpfd.host.maps import Mapping
from perfbpfd.kernel import perf
from perfbpfd.reading.stacks.files import Files
from perfbpfd.reading.stacks.mappings import Change
from perfbpfd.reading.stacks.messages import Maps
from perfbpfd.reading.stacks.space import KEPT, Space

_MOST_ENDED = 8192
_EARLIER_PROGRAMS = 3


class Spaces:
    """The space of each process that runs or has lately ended."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self.by_pid: dict[int, Space] = {}
        # When each process ended. Its other threads may go on, and each sample then puts that time off.
        self.ended: OrderedDict[int, int] = OrderedDict()
        # What each process ran before its latest execs.
        self._earlier: dict[int, deque[Space]] = {}
        # The spaces whose runtimes have tables of their generated code.
        self._with_tables: set[Space] = set()

    def of(self, pid: int) -> Space:
        if pid not in self.by_pid:
            self.by_pid[pid] = Space(self._files, (pid,), 0)
            self.ended[pid] = time.monotonic_ns()
        return self.by_pid[pid]

    def note_alive(self, pid: int) -> None:
        if pid in self.ended:
            self.ended[pid] = time.monotonic_ns()
            self.ended.move_to_end(pid)

    def with_earlier(self, pid: int) -> list[Space]:
        """Its space, and those that it has lately left by an exec."""
        if self.of(pid).began < time.monotonic_ns() - KEPT:
            self._earlier.pop(pid, None)
        return [self.of(pid), *self._earlier.get(pid, ())]

    def take_survey(self, survey: Maps, taken_at: int) -> None:
        """Take these to be the mappings of the processes that run."""
        now = time.monotonic_ns()
        for pid in self.by_pid.keys() - survey.lines.keys():
            self.ended.setdefault(pid, now)
        for pid, lines in survey.lines.items():
            self.by_pid[pid] = space = Space(self._files, (pid,), 0, maps.parse(lines, taken_at))
            for mapping in space.mappings:
                self._note_mapping(space, mapping)

    def _note_mapping(self, space: Space, mapping: Mapping) -> None:
        if space.find_generated_code(mapping):
            self._with_tables.add(space)

    def look_at_generated_code(self) -> None:
        """Runtimes free code whether or not there are hits, and only a look before a hit can tell when."""
        self._with_tables = {each for each in self._with_tables if self.by_pid.get(each.pids[0]) is each}
        for space in self._with_tables:
            space.look_at_generated_code()

    @property
    def learned_at(self) -> int:
        """When any runtime last had generated code that was new."""
        return max((each.generated.learned_at for each in self._with_tables if each.generated), default=0)

    def apply(self, change: Change) -> None:
        pid = change.pid
        if change.kind == perf.RECORD_EXIT:
            self.ended[pid] = change.time
            return
        if change.mapping:
            self.of(pid).add(change.mapping)
            self._note_mapping(self.of(pid), change.mapping)
        elif change.kind == perf.RECORD_FORK:
            self.by_pid[pid] = self.of(change.parent).forked(pid, change.time)
            self.ended.pop(change.parent, None)
            self._earlier.pop(pid, None)
        else:
            old = self.of(pid)
            self._earlier.setdefault(pid, deque(maxlen=_EARLIER_PROGRAMS)).append(old)
            self.by_pid[pid] = Space(self._files, old.pids, change.time)
        self.ended.pop(pid, None)

    def drop_ended(self) -> None:
        too_old = time.monotonic_ns() - KEPT
        while self.ended and (len(self.ended) > _MOST_ENDED or next(iter(self.ended.values())) < too_old):
            pid, _ = self.ended.popitem(last=False)
            self.by_pid.pop(pid, None)
            self._earlier.pop(pid, None)

    def forget(self) -> None:
        """Let go of all that was read."""
        self._files.forget()
        for pid in list(self.by_pid):
            for space in self.with_earlier(pid):
                space.forget()
