"""Code that a process has generated. Its names are in the process's perf-PID.map, and it has frame pointers."""

from __future__ import annotations

import bisect
import itertools
import os
import re
import stat
import time
from collections import deque
from pathlib import Path

from perfbpfd.host import binaries
from perfbpfd.host.elf.libdw import Rule
from perfbpfd.host.reading import read_if_allowed, status_of
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks import steps
from perfbpfd.reading.stacks.code import Code
from perfbpfd.reading.stacks.frames import GENERATED, packed
from perfbpfd.reading.stacks.steps import Step

_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]{1,16}) (?:0x)?([0-9a-fA-F]{1,16}) ([^\n]{1,1024})", re.MULTILINE)
_LARGEST_MAP = 64 << 20
_MOST_REPLACED = 4096
_MOVE = steps.move_of(steps.BY_FRAME_POINTER)


class JitCode(Code):
    """The generated code of one process. Offsets are addresses."""

    def __init__(self, pid: int, began: int) -> None:
        """The process began no earlier than this Unix time, in nanoseconds. An older map is another's."""
        super().__init__("")
        self._began = began
        status = read_if_allowed(Path(f"/proc/{pid}/status")) or b""
        inner_pid, user = re.search(rb"^NSpid:.*\t(\d+)$", status, re.M), re.search(rb"^Uid:\t\d+\t(\d+)", status, re.M)
        self._owners = (0, int(user[1])) if user else None
        self._root, self._name = f"/proc/{pid}/root", f"/tmp/perf-{int(inner_pid[1]) if inner_pid else pid}.map"
        self._on_host = f"/tmp/perf-{pid}.map"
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
        self.refresh()

    def _new_text(self) -> bytes:
        for path in (binaries.inside(self._root, self._name), self._on_host):
            status = status_of(path)
            if status is None or not stat.S_ISREG(status.st_mode) or status.st_mtime_ns < self._began:
                continue
            if (self._owners and status.st_uid not in self._owners) or status.st_size <= self._bytes_read:
                return b""
            try:
                with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                    return os.pread(
                        file.fileno(), min(status.st_size, _LARGEST_MAP) - self._bytes_read, self._bytes_read
                    )
            except OSError:  # it has gone with its process
                continue
        return b""

    def refresh(self) -> bool:
        """Read the lines that the map has gained, and tell whether there were any. Later ones replace earlier ones."""
        text = self._new_text()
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

    def step(self, offset: int) -> Step:
        position = bisect.bisect(self._starts, offset) - 1
        if position < 0 or offset - self._starts[position] >= self._functions[position][0]:
            return GENERATED, *_MOVE
        return packed(Frame(self._functions[position][1])), *_MOVE

    def rule(self, offset: int) -> Rule | None:
        return steps.BY_FRAME_POINTER
