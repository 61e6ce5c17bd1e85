"""Code that a process has generated. Its names are in the process's perf-PID.map, and it has frame pointers."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
import time
import weakref
from collections import deque

from perfbpfd.host.elf.libdw import Rule
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks import rules
from perfbpfd.reading.stacks.code import MappedCode
from perfbpfd.reading.stacks.files import Files
from perfbpfd.reading.stacks.frames import GENERATED, packed
from perfbpfd.reading.stacks.messages import PerfMap, WantsPerfMap
from perfbpfd.reading.stacks.rules import NamedRule

_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]{1,16}) (?:0x)?([0-9a-fA-F]{1,16}) ([^\n]{1,1024})", re.MULTILINE)
_LARGEST_MAP = 64 << 20
_MOST_REPLACED = 4096
_COMPACT_RULE = rules.compact(rules.BY_FRAME_POINTER)


class JitCode(MappedCode):
    """The generated code of one process. Offsets are addresses."""

    def __init__(self, files: Files, pid: int, began: int) -> None:
        """The process began no earlier than this Unix time, in nanoseconds. An older map is another's."""
        super().__init__("")
        self._files = files
        self._wanted = WantsPerfMap(pid, began)
        self._user: int | None = None
        self._map: Handle | None = None
        self._refreshed_at = 0
        self._bytes_read = 0
        self._starts: list[int] = []
        self._functions: list[tuple[int, str]] = []
        # The latest functions that others have replaced: when that was seen, and their addresses and names.
        self._replaced: deque[tuple[int, range, str]] = deque(maxlen=_MOST_REPLACED)
        # The same by address, and for each the highest end so far. Some overlap, so their own ends do not rise.
        self._by_address: list[tuple[int, range, str]] = []
        self._highest_ends: list[int] = []
        # Some function has been replaced since this was last cleared.
        self.is_reused = False
        self.refresh(time.monotonic_ns())

    def _find_map(self) -> None:
        """Take the map that the process has now, if that is its own user's or root's."""
        file, user = self._files.ask(self._wanted) or PerfMap(None, None)
        self._user = user if self._user is None else self._user
        if self._map:
            self._map.close()
        self._map = None
        if file and (self._user is None or os.fstat(file.fd).st_uid in (0, self._user)):
            self._map, self.copy = Handle(file.fd), file.copy
            weakref.finalize(self, self._map.close)
        elif file:
            os.close(file.fd)

    def refresh(self, needed_at: int) -> bool:
        """Read the map's new lines, unless that was done after this time. Tells whether there were any."""
        if needed_at < self._refreshed_at:
            return False
        self._refreshed_at = time.monotonic_ns()
        with contextlib.suppress(OSError):  # its file system has gone with the process
            if self._map is None or not os.fstat(self._map.fd).st_nlink:
                self._find_map()
            if self._map and (gained := min(os.fstat(self._map.fd).st_size, _LARGEST_MAP) - self._bytes_read) > 0:
                with self._files.reading(self.copy):
                    return self._take_in(os.pread(self._map.fd, gained, self._bytes_read))
        return False

    def _take_in(self, text: bytes) -> bool:
        """Add the whole lines of a text, and tell whether it has any. Later ones replace earlier ones."""
        text = text[: text.rfind(b"\n") + 1]
        self._bytes_read += len(text)
        for found in _LINE.finditer(text):
            start, size = int(found[1], 16), int(found[2], 16)
            first, end = bisect.bisect_left(self._starts, start), bisect.bisect_left(self._starts, start + size)
            overlaps_previous = first > 0 and self._starts[first - 1] + self._functions[first - 1][0] > start
            if overlaps_previous:
                first -= 1
            for old_start, (old_size, name) in zip(self._starts[first:end], self._functions[first:end], strict=True):
                self._replaced.append((time.monotonic_ns(), range(old_start, old_start + old_size), name))
                self.is_reused = True
            self._starts[first:end] = [start]
            self._functions[first:end] = [(size, found[3].decode(errors="replace"))]
        if text and self.is_reused:
            self._by_address = sorted(self._replaced, key=lambda each: each[1].start)
            self._highest_ends = list(itertools.accumulate((each[1].stop for each in self._by_address), max))
        return bool(text)

    def replaced_at(self, address: int) -> list[tuple[int, str]]:
        """When each function that was at an address was seen to be replaced, and its name."""
        first = bisect.bisect(self._highest_ends, address)
        end = bisect.bisect(self._by_address, address, key=lambda each: each[1].start)
        return [(when, name) for when, addresses, name in self._by_address[first:end] if address in addresses]

    def named_rule(self, offset: int) -> NamedRule:
        position = bisect.bisect(self._starts, offset) - 1
        if position < 0 or offset - self._starts[position] >= self._functions[position][0]:
            return GENERATED, *_COMPACT_RULE
        return packed(Frame(self._functions[position][1])), *_COMPACT_RULE

    def rule(self, offset: int) -> Rule | None:
        return rules.BY_FRAME_POINTER
