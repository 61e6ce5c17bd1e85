"""Whether what is read of a JVM now was already there at an earlier hit.

A method or its compiled code can be replaced only after it has been freed, and the JVM counts the occasions on which
it frees any. So what is read holds since the first look that found the present counts. If the very same was read
before the counts changed, it holds since then.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping

from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks.runtimes.hotspot.structs import Structs

# The variables that rise before compiled code is reused: up to version 19, and later. At these values none has been,
# for the sweeper frees code only in its second traversal after that last ran.
COUNTS_OF_CODE = {"_ZN14NMethodSweeper11_traversalsE": 1, "_ZN9CodeCache9_gc_epochE": 2}
_UNLOADED_CLASSES = b"java.cls.unloadedClasses\0"
# One of the counters that jstat shows begins so far before its name. The last 4 bytes there lead to its value.
_COUNTER_HEAD = 20
_MOST_REMEMBERED = 1 << 17


def _counts(structs: Structs, variables: Mapping[str, int]) -> dict[tuple[int, int], int]:
    """The first value of each count, by its address and size. If one is missing, every collection stands in for it."""
    counts = {(variables[name], 4): first for name, first in COUNTS_OF_CODE.items() if name in variables}
    start, top = structs.read("PerfMemory::_start"), structs.read("PerfMemory::_top")
    counters = structs.memory.read(start, top - start) if start else b""
    if (name_at := counters.find(_UNLOADED_CLASSES)) >= _COUNTER_HEAD:
        counts[start + name_at - _COUNTER_HEAD + int.from_bytes(counters[name_at - 4 : name_at], "little"), WORD] = 0
    if len(counts) < 2:
        counts[structs.read("Universe::_collectedHeap") + structs.place("CollectedHeap::_total_collections"), 4] = 0
    return counts


class Freeing:
    """Follows the counts of one JVM. Its methods raise Unreadable."""

    def __init__(self, structs: Structs, variables: Mapping[str, int]) -> None:
        self._memory = structs.memory
        self._counts = _counts(structs, variables)
        self._of_code = {(variables[name], 4) for name in COUNTS_OF_CODE if name in variables}
        # Nothing has been freed between the first two times, and no class since the third.
        self.steady_since = self.looked_at = self._classes_steady_since = 0
        # By address: what was there, and since when. What was read after the latest look may be of a later time.
        self._seen: dict[int, tuple[Hashable, int]] = {}
        self._unconfirmed: dict[int, tuple[Hashable, int]] = {}

    def has_freed(self) -> bool:
        """Since the last call. If so, all that was read must be read again."""
        before, began = self._counts, time.monotonic_ns()
        self._counts = {place: max(self._memory.number(*place), count) for place, count in before.items()}
        self.looked_at = began
        if self._counts != before:
            self.steady_since = time.monotonic_ns()
            if any(self._counts[place] != before[place] for place in before.keys() - self._of_code):
                self._classes_steady_since = self.steady_since
        elif len(self._seen) < _MOST_REMEMBERED:
            self._seen.update(self._unconfirmed)
        else:
            self._seen = dict(self._unconfirmed)
        self._unconfirmed.clear()
        return self._counts != before

    def holds_since(self, address: int, identity: Hashable, is_code: bool) -> int:
        """The time since which an address has had what was just read there, if the next look finds nothing freed."""
        known, since = self._seen.get(address, (None, 0))
        if known != identity:
            since = self.steady_since if is_code else self._classes_steady_since
            self._unconfirmed[address] = identity, since
        return since
