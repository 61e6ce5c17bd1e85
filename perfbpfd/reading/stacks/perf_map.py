"""A process's perf-PID.map: a line for each function that it has generated, with its address, its size and its name.

Lines are only indexed. Names stay in the file, since a map may be huge and few of them are ever needed.
"""

from __future__ import annotations

import array
import bisect
import functools
import itertools
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]{1,16}) (?:0x)?([0-9a-fA-F]{1,8}) ([^\r\n]{1,1024})", re.MULTILINE)
_LONGEST_LINE = 1100
_PIECE = 1 << 20
# Of a longer map only the end is read, which has the latest functions.
MOST_BYTES = 128 << 20
# A line is listed in each bucket of addresses that its function touches, at the first level where those are few.
_LEVELS = (10, 18, 26)
_MOST_BUCKETS_PER_LINE = 16
_MOST_BUCKETS, _MOST_ENTRIES = 1 << 18, 1 << 22
_MOST_ENTRIES_PER_BUCKET = 4096
_WORDS_PER_ENTRY = 2
_SIZE_BITS = 32
_SORTED_BUCKETS_KEPT = 64
# So many bytes at each end of what was read tell whether the file has been written anew.
_COMPARED = 4096


class Line(NamedTuple):
    """Lines sort as they are in the file."""

    position: int
    start: int
    end: int


class _SortedBucket:
    """A bucket's entries by their addresses, so that a search does not go through all that are crowded into it."""

    def __init__(self, entries: bytes) -> None:
        words = array.array("Q", entries)
        pairs = sorted(zip(words[::2], words[1::2], strict=True))
        self._starts = array.array("Q", [start for start, _ in pairs])
        self._positions_and_sizes = array.array("Q", [both for _, both in pairs])
        ends = (start + both % (1 << _SIZE_BITS) for start, both in pairs)
        # For each entry, the furthest that it or any before it reaches.
        self._reaches = list(itertools.accumulate(ends, max))

    def lines_touching(self, start: int, end: int, first: int) -> Iterator[Line]:
        """The lines whose functions have any of these addresses. The entries count their positions from `first`."""
        for number in range(bisect.bisect_right(self._reaches, start), bisect.bisect_left(self._starts, end)):
            begins = self._starts[number]
            position, size = divmod(self._positions_and_sizes[number], 1 << _SIZE_BITS)
            if start < begins + size:
                yield Line(first + position, begins, begins + size)


_sorted_bucket = functools.lru_cache(_SORTED_BUCKETS_KEPT)(_SortedBucket)


class PerfMap:
    """The index of a file from some position on. Its methods raise OSError."""

    def __init__(self, fd: int, first: int) -> None:
        self._fd = fd
        self._first = first
        # The end of the last whole line.
        self.end = first
        self._entries = 0
        # For each level and bucket, pairs of a function's start, and its line's position above its size.
        self._buckets: dict[int, defaultdict[int, array.array[int]]] = {
            level: defaultdict(lambda: array.array("Q")) for level in _LEVELS
        }
        self._ends = b""
        self._checksum = 0

    def _both_ends(self) -> bytes:
        size = min(self.end - self._first, _COMPARED)
        return os.pread(self._fd, size, self._first) + os.pread(self._fd, size, self.end - size)

    def is_rewritten(self) -> bool:
        return self._both_ends() != self._ends

    def is_same_throughout(self) -> bool:
        """Surer than `is_rewritten`, but it reads all of the file again."""
        checksum = 0
        for position in range(self._first, self.end, _PIECE):
            checksum = zlib.crc32(os.pread(self._fd, min(self.end - position, _PIECE), position), checksum)
        return checksum == self._checksum

    def has_room_for(self, size: int) -> bool:
        """Whether it can go on to a file of this size."""
        buckets = sum(map(len, self._buckets.values()))
        return size - self._first <= MOST_BYTES and self._entries < _MOST_ENTRIES and buckets < _MOST_BUCKETS

    def read_up_to(self, size: int) -> bool:
        """Index the whole lines before this size. False if there was no room for all."""
        while self.end < size and self.has_room_for(size):
            text = os.pread(self._fd, min(size - self.end, _PIECE), self.end)
            length = text.rfind(b"\n") + 1 or len(text) // _PIECE * _PIECE
            if not length:
                break
            # What begins in the middle of a line could pass for a whole one.
            is_in_line = self.end and os.pread(self._fd, 1, self.end - 1) != b"\n"
            self._index(text, (text.find(b"\n") + 1 or length) if is_in_line else 0, length)
            self._checksum = zlib.crc32(text[:length], self._checksum)
            self.end += length
        self._ends = self._both_ends()
        return self.has_room_for(size)

    def _index(self, text: bytes, first: int, end: int) -> None:
        position = self.end - self._first
        for found in _LINE.finditer(text, first, end):
            start, size = int(found[1], 16), int(found[2], 16)
            entry = start, (position + found.start()) << _SIZE_BITS | size
            for level in _LEVELS if size else ():
                numbers = range(start >> level, ((start + size - 1) >> level) + 1)
                if len(numbers) <= _MOST_BUCKETS_PER_LINE or level == _LEVELS[-1]:
                    self._entries += len(numbers)
                    for number in numbers:
                        self._buckets[level][number].extend(entry)
                    break

    def lines_touching(self, start: int, end: int) -> list[Line]:
        """Those whose functions have any of these addresses, in order. Of thousands at one place, only the latest."""
        lines: set[Line] = set()
        for level, buckets in self._buckets.items():
            for number in range(start >> level, ((end - 1) >> level) + 1)[:_MOST_BUCKETS_PER_LINE]:
                if entries := buckets.get(number):
                    latest = entries[-_WORDS_PER_ENTRY * _MOST_ENTRIES_PER_BUCKET :].tobytes()
                    lines.update(_sorted_bucket(latest).lines_touching(start, end, self._first))
        return sorted(lines)

    def name(self, line: Line) -> str | None:
        """None if the file has another line there by now."""
        found = _LINE.match(os.pread(self._fd, _LONGEST_LINE, line.position))
        is_same = found and (int(found[1], 16), int(found[2], 16)) == (line.start, line.end - line.start)
        return found[3].decode(errors="replace") if found and is_same else None
