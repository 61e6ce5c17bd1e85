"""The names of a file's functions or variables by address, in little memory: a host's profile keeps many files."""

from __future__ import annotations

import array
import bisect
import itertools
from collections.abc import Mapping


class NameTable:
    """It holds no object for each name, which would take several times the name's bytes."""

    def __init__(self, spans: Mapping[int, tuple[int, str]]) -> None:
        """`spans` has the size and the name of what begins at each address."""
        self._starts = array.array("Q", sorted(start for start in spans if 0 <= start < 1 << 64))
        self._sizes = array.array("Q", (spans[start][0] for start in self._starts))
        names = [spans[start][1].encode(errors="replace") for start in self._starts]
        self._names = b"".join(names)
        self._name_offsets = array.array("Q", itertools.accumulate(map(len, names), initial=0))

    def at(self, address: int) -> tuple[int, str] | None:
        """Where the thing at an address begins, and its name, which may be empty."""
        position = bisect.bisect(self._starts, address) - 1
        if position < 0 or address - self._starts[position] >= self._sizes[position]:
            return None
        first, end = self._name_offsets[position : position + 2]
        return self._starts[position], self._names[first:end].decode()
