"""Starts that will never see their end. The daemon finds them; a program closes and books them, so no end is raced."""

from __future__ import annotations

import itertools
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from perfbpfd.compiling.compiler.description import SWEPT, Book, CallsDescription
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.values import Names

# A start this young may still be half written.
_SETTLED_NS = 100_000_000
# How a saved start begins: its time and its thread.
_SAVED_START = struct.Struct("=QQ")


class _Start(NamedTuple):
    # The number of its cell, or the number of cells if it is in the map.
    cell: int
    key: bytes
    since: int
    thread: int


class Sweeper:
    """Closes abandoned starts. That takes a system call for each, so it is not for the loop."""

    def __init__(self, words: memoryview, calls: CallsDescription, pending: bpf.Map, program: Handle) -> None:
        self._words = words
        self._calls = calls
        self._pending = pending
        self._program = program

    def _starts(self) -> Iterator[_Start]:
        words, cells = self._words, self._calls.cells
        if cells:
            for cell in itertools.compress(range(cells.count), words[cells.words()].tolist()):
                first = cells.at(cell)
                yield _Start(cell, words[first : first + 1].tobytes(), words[first + 1], words[first + 2])
        may_be_in_map = not cells or words[self._calls.spilled]
        if may_be_in_map and not self._pending.is_empty():
            for key, saved in list(self._pending.items()):
                since, thread = _SAVED_START.unpack_from(saved)
                yield _Start(cells.count if cells else 0, key, since, thread)

    def sweep(self, timeout: float | None, names: Names) -> None:
        """Close the starts whose thread has ended, and those older than `timeout` seconds."""
        now = time.monotonic_ns()
        for start in self._starts():
            age = now - start.since
            if not start.since or age < _SETTLED_NS:
                continue
            if not names.has_task(start.thread):
                self._close(start, Book.MISSED_RETURN)
            elif timeout is not None and age >= timeout * 1e9:
                self._close(start, Book.EXPIRED)

    def close_all(self, names: Names) -> None:
        """Close every start. With no hook attached their ends pass unseen, and a later end is not theirs."""
        for start in self._starts():
            self._close(start, Book.EXPIRED if names.has_task(start.thread) else Book.MISSED_RETURN)

    def _close(self, start: _Start, book: Book) -> None:
        words, calls, key = self._words, self._calls, memoryview(start.key).cast("Q")
        words[calls.sweep_cell], words[calls.sweep_since] = start.cell, start.since
        words[calls.sweep_key : calls.sweep_key + len(key)] = key
        bpf.run_once(self._program, struct.pack("=Q", SWEPT.index(book)))
