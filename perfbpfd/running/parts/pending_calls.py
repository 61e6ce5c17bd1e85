"""The starts that wait for their ends. The daemon finds those that never will see one; a program closes and books
them, so that no end is raced.
"""

from __future__ import annotations

import itertools
import struct
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perfbpfd.compiling.compiler.description import CELL_IN_WORK, NO_TIMEOUT_NS, SWEPT, Book, CallsDescription, MapId
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.host import quiet_maps
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.probes.sources.base import ON_REQUEST
from perfbpfd.running.parts.base import Cost, Part, bytes_beyond_one_entry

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


class PendingCalls(Part):
    """`sweeper` is the program that closes a start. A start may wait for `timeout` seconds, or for ever.

    If the starts `are_keyed`, they belong to no thread, and only the timeout closes them.
    """

    def __init__(
        self,
        calls: CallsDescription,
        specs: Mapping[int, bpf.MapSpec],
        sweeper: Bytecode | None,
        timeout: float | None,
        are_keyed: bool,
    ) -> None:
        self.maps = {each: specs[each] for each in (MapId.PENDING, MapId.OUTER) if each in specs}
        self._calls = calls
        self._sweeper = sweeper
        self._timeout = timeout
        self._are_keyed = are_keyed
        # No start that waits now is older than this.
        self._oldest = 0

    def cost(self, facts: Facts) -> Cost:
        return Cost(descriptors=1)

    def savings(self, facts: Facts) -> Counter[str]:
        return Counter(max_pending=sum(bytes_beyond_one_entry(spec, facts) for spec in self.maps.values()))

    def open(self) -> None:
        assert self._sweeper
        self._words = self.around.words(MapId.ARENA)
        program = self._sweeper.load(ON_REQUEST, "pb_sweeper", self.around.descriptors)
        self._program = self.resources.enter_context(program)

    def tune(self, newer: PendingCalls) -> None:
        self._timeout = timeout = newer._timeout
        self._are_keyed = newer._are_keyed
        if self._calls.timeout is not None:
            self._words[self._calls.timeout] = NO_TIMEOUT_NS if timeout is None else round(timeout * 1e9)

    def growth(self) -> object:
        return self._words[self._calls.spilled]

    def _starts(self) -> Iterator[_Start]:
        words, cells, pending = self._words, self._calls.cells, self.around.maps[MapId.PENDING]
        if cells:
            for cell in itertools.compress(range(cells.count), words[cells.words()].tolist()):
                first = cells.at(cell)
                cell_id, since, thread = words[first : first + 3].tolist()
                if cell_id not in (0, CELL_IN_WORK):
                    yield _Start(cell, struct.pack("=Q", cell_id), since, thread)
        may_be_in_map = not cells or words[self._calls.spilled]
        if may_be_in_map and not pending.is_empty():
            for key, saved in list(quiet_maps.most_items(pending)):
                since, thread = _SAVED_START.unpack_from(saved)
                yield _Start(cells.count if cells else 0, key, since, thread)

    def sweep(self) -> None:
        """Close the starts whose thread has ended, and those that have waited too long."""
        now = time.monotonic_ns()
        if self._are_keyed and self._timeout is not None and now - self._oldest < self._timeout * 1e9:
            return
        starts = list(self._starts())
        self._oldest = min((start.since for start in starts), default=now - _SETTLED_NS)
        for start in starts:
            age = now - start.since
            if age < _SETTLED_NS:
                continue
            if not self.around.context.names.has_task(start.thread):
                self._close_start(start, Book.MISSED_RETURN)
            elif self._timeout is not None and age >= self._timeout * 1e9:
                self._close_start(start, Book.EXPIRED)

    def hooks_gone(self) -> None:
        """Close every start. With no hook attached their ends pass unseen, and a later end is not theirs."""
        has_task = self.around.context.names.has_task
        for start in self._starts():
            self._close_start(start, Book.EXPIRED if has_task(start.thread) else Book.MISSED_RETURN)

    def _close_start(self, start: _Start, book: Book) -> None:
        words, calls, key = self._words, self._calls, memoryview(start.key).cast("Q")
        words[calls.sweep_cell], words[calls.sweep_since] = start.cell, start.since
        words[calls.sweep_key : calls.sweep_key + len(key)] = key
        bpf.run_once(self._program, struct.pack("=Q", SWEPT.index(book)))
