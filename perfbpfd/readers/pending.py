"""Starts that will never end. The daemon finds them; a program closes and books them, so no end is raced."""

from __future__ import annotations

import itertools
import struct
import time
from collections.abc import Iterator

from perfbpfd.compiler.arena import CELLS, SWEPT, Arena
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.language.values import Names

DEFAULT_TIMEOUT = 600.0
# A start this young may still be half written.
_SETTLED_NS = 100_000_000
_CALL = struct.Struct("=QQ")


class Sweeper:
    def __init__(self, words: memoryview, arena: Arena, pending: bpf.Map, program: Handle) -> None:
        self._words, self._arena, self._pending = words, arena, pending
        self.program = program

    def _starts(self) -> Iterator[tuple[int, bytes, int, int]]:
        """Each one's cell (CELLS if it is in the map), key, time and thread."""
        arena, words = self._arena, self._words
        if arena.by_thread:
            first, stride = arena.layout.word("cells"), arena.cell.words
            for cell in itertools.compress(range(CELLS), words[first : first + CELLS * stride : stride].tolist()):
                at = first + cell * stride
                yield cell, words[at : at + 1].tobytes(), words[at + 1], words[at + 2]
        if not arena.by_thread or words[arena.layout.word("spilled")]:
            for key, call in list(self._pending.items()):
                since, thread = _CALL.unpack_from(call)
                yield CELLS, key, since, thread

    def sweep(self, timeout: float | None, names: Names) -> None:
        """A timeout of 0 closes every start."""
        now = time.monotonic_ns()
        for cell, key, since, thread in self._starts():
            if timeout != 0 and (not since or now - since < _SETTLED_NS):
                continue
            if not names.has_task(thread):
                self._close(cell, key, since, "missed_return")
            elif timeout is not None and now - since >= timeout * 1e9:
                self._close(cell, key, since, "expired")

    def _close(self, cell: int, key: bytes, since: int, book: str) -> None:
        layout, words = self._arena.layout, self._words
        words[layout.word("doomed_cell")], words[layout.word("doomed_since")] = cell, since
        words[layout.word("doomed") : layout.word("doomed") + len(key) // 8] = memoryview(key).cast("Q")
        bpf.run_once(self.program, struct.pack("=Q", SWEPT.index(book)))
