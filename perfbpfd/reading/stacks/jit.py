"""Generated code that has frame pointers, and whose names are in its process's perf map.

A map has no times. A line is known to be older than a hit only if the map was seen to have it before the hit, or was
last written before it. If the lines that may have held at a hit give an address several names, it gets none.
"""

from __future__ import annotations

import bisect
import contextlib
import os
import time
import weakref
from collections import deque
from collections.abc import Callable

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.host.elf.libdw import Rule
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks import messages, perf_map, rules
from perfbpfd.reading.stacks.code import MappedCode
from perfbpfd.reading.stacks.files import Files
from perfbpfd.reading.stacks.frames import note, packed
from perfbpfd.reading.stacks.messages import PackedStack, WantsPerfMap
from perfbpfd.reading.stacks.perf_map import PerfMap
from perfbpfd.reading.stacks.rules import NamedRule

_COMPACT_RULE = rules.compact(rules.BY_FRAME_POINTER)
# In nanoseconds. The time of a file may lag behind by a tick of the kernel's clock.
_TICK = 10**7
# A map that is written anew, again and again, gets no more than this share of the unwinder's time.
_MOST_SHARE = 0.1
# In nanoseconds. Reading for less than this never holds up the next reading.
_NEGLIGIBLE = 50 * 10**6
_MOST_MARKS = 4096
_MOST_NAMES_COMPARED = 16
_NEVER = 1 << 63


class JitCode(MappedCode):
    """The generated code of one process. Offsets are addresses."""

    def __init__(self, files: Files, pid: int, began: int, unnamed: Callable[[bool], PackedStack]) -> None:
        """The process began no earlier than the Unix time `began`, in nanoseconds. An older map is another's.

        `unnamed` gives the frame for code without a name, by whether there is a map.
        """
        super().__init__("")
        self._files = files
        self._wanted = WantsPerfMap(pid, began)
        self._unnamed = {has_map: unnamed(has_map) for has_map in (False, True)}
        self._user: int | None = None
        self._file: Handle | None = None
        self._map: PerfMap | None = None
        self._refreshed_at = self._rests_until = 0
        # The file's time and size when it was last read.
        self._version = 0, 0
        # Times by which the map had been written up to a position, in order.
        self._marks: deque[tuple[int, int]] = deque(maxlen=_MOST_MARKS)
        # The lines before this time were others, since the map has been written anew.
        self._holds_since = 0
        # The lines before this position are older than the hit that is being named. None if no line is known to hold.
        self._older: int | None = 0
        # The map has changed since this was last cleared.
        self.is_reused = False
        self.refresh(time.monotonic_ns())

    def _find_map(self) -> None:
        """Take the map that the process has now, if that is its own user's or root's. Else keep the one it had."""
        file, user = self._files.ask(self._wanted) or messages.PerfMap(None, None)
        self._user = user if self._user is None else self._user
        if file and (self._user is None or os.fstat(file.fd).st_uid in (0, self._user)):
            if self._file:
                self._file.close()
            self._file, self.copy, self._map, self._version = Handle(file.fd), file.copy, None, (0, 0)
            weakref.finalize(self, self._file.close)
        elif file:
            os.close(file.fd)

    def refresh(self, needed_at: int) -> bool:
        """Read what is new in the map, unless that was done after this time. Tells whether there was any."""
        if needed_at < self._refreshed_at:
            return False
        self._refreshed_at = time.monotonic_ns()
        with contextlib.suppress(OSError):  # its file system has gone with the process
            if self._file is None or not os.fstat(self._file.fd).st_nlink:
                self._find_map()
            if self._file and ((status := os.fstat(self._file.fd)).st_mtime_ns, status.st_size) != self._version:
                with self._files.reading(self.copy):
                    self._read(self._file, status)
                self.is_reused = True
                return True
        return False

    def _has_kept_its_lines(self, size: int, may_read_all: bool) -> bool:
        """Linux sets a file's time before it appends, so a new time with the old size need not mean a new map."""
        if self._map is None or size < self._version[1] or self._map.is_rewritten():
            return False
        return size > self._version[1] or (may_read_all and self._map.is_same_throughout())

    def _read(self, file: Handle, status: os.stat_result) -> None:
        size, began = status.st_size, time.monotonic_ns()
        written_at = min(status.st_mtime_ns - wall_clock_offset() + _TICK, began)
        if self._marks and not self._has_kept_its_lines(size, may_read_all=began >= self._rests_until):
            self._map, self._holds_since = None, _NEVER
            if began < self._rests_until:
                return
            self._holds_since = written_at
            self._marks.clear()
        kept = perf_map.MOST_BYTES
        while self._map is None or not self._map.read_up_to(size):
            kept = kept // 2 if self._map else kept
            self._map = PerfMap(file.fd, max(size - kept, 0))
        self._version = status.st_mtime_ns, size
        self._marks.append((written_at, self._map.end))
        if (spent := time.monotonic_ns() - began) > _NEGLIGIBLE:
            self._rests_until = began + round(spent / _MOST_SHARE)

    def _older_than(self, when: int) -> int | None:
        if when < self._holds_since:
            return None
        count = bisect.bisect(self._marks, (when, _NEVER))
        return self._marks[count - 1][1] if count else 0

    def move_to(self, when: int) -> bool:
        """Name addresses as they were at this time. Tells whether that may change any name."""
        before, self._older = self._older, self._older_than(when)
        return before != self._older

    def _functions(self, address: int, older: int | None) -> set[PackedStack]:
        """All that may have been at an address since the map ended at the position `older`."""
        in_doubt, unnamed = (
            note("jit", "the code may have been replaced since the hit"),
            self._unnamed[bool(self._marks)],
        )
        if older is None:
            return {in_doubt}
        if self._map is None or not (lines := self._map.lines_touching(address, address + 1)):
            return {unnamed}
        count = bisect.bisect(lines, (older,))
        lines = lines[max(count - 1, 0) :]
        if len(lines) > _MOST_NAMES_COMPARED:
            return {in_doubt}
        # A later function that takes any part of this one's place has ended all of it.
        last = self._map.lines_touching(lines[-1].start, lines[-1].end)[-1]
        if last != lines[-1] and last.position < older:
            return {unnamed}
        functions = {packed(Frame(name)) if name else in_doubt for name in map(self._map.name, lines)}
        return functions if last == lines[-1] else functions | {unnamed}

    def functions_since(self, when: int, address: int) -> set[PackedStack]:
        """Those that may have been at an address since a time."""
        with contextlib.suppress(OSError):
            return self._functions(address, self._older_than(when))
        return set()

    def named_rule(self, offset: int) -> NamedRule:
        functions = {self._unnamed[True]}
        with contextlib.suppress(OSError):
            functions = self._functions(offset, self._older)
        return (functions if len(functions) == 1 else self._functions(offset, None)).pop(), *_COMPACT_RULE

    def rule(self, offset: int) -> Rule | None:
        return rules.BY_FRAME_POINTER
