"""The starts that wait for their ends. The daemon finds those that never will see one; a program closes and books
them, so that no end is raced.
"""

from __future__ import annotations

import itertools
import operator
import struct
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from perfbpfd.compiling.compiler.description import CELL_IN_WORK, NO_TIMEOUT_NS, SWEPT, Book, CallsDescription, MapId
from perfbpfd.compiling.compiler.layout.waiting import WaitingLabels
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.host import quiet_maps
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.outputs.export.waiting_call import WaitingCall
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.sources.base import ON_REQUEST
from perfbpfd.reading.readers.books import pending_calls
from perfbpfd.running.parts.base import Cost, Part, bytes_beyond_one_entry

# A start this young may still be half written.
_SETTLED_NS = 100_000_000
# How a saved start begins: its time, the thread that it ends with, and the one that it began in if that is another.
_SAVED_START = struct.Struct("=QII")


class _Start(NamedTuple):
    # The number of its cell, or the number of cells if it is in the map.
    cell: int
    key: bytes
    since: int
    thread: int
    starter: int
    saved: bytes


def _start(cell: int, key: bytes, saved: bytes) -> _Start:
    since, thread, starter = _SAVED_START.unpack_from(saved)
    return _Start(cell, key, since, thread, starter, saved)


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
        labels: WaitingLabels | None,
    ) -> None:
        self.maps = {each: specs[each] for each in (MapId.PENDING, MapId.OUTER) if each in specs}
        self._calls = calls
        self._sweeper = sweeper
        self._timeout = timeout
        self._are_keyed = are_keyed
        self._labels = labels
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
        # For the loop: the start that was the oldest at the last look.
        self._first: _Start | None = None

    def tune(self, newer: PendingCalls) -> None:
        self._timeout = timeout = newer._timeout
        self._are_keyed, self._labels = newer._are_keyed, newer._labels
        if self._calls.timeout is not None:
            self._words[self._calls.timeout] = NO_TIMEOUT_NS if timeout is None else round(timeout * 1e9)

    def growth(self) -> object:
        return self._words[self._calls.spilled]

    def _in_cell(self, cell: int) -> _Start | None:
        assert self._calls.cells
        first, words = self._calls.cells.at(cell), self._words
        cell_id = words[first]
        saved = words[first + 1 : first + 1 + self.maps[MapId.PENDING].value_size // WORD].tobytes()
        is_whole = cell_id not in (0, CELL_IN_WORK) and words[first] == cell_id
        return _start(cell, struct.pack("=Q", cell_id), saved) if is_whole else None

    def _starts(self) -> Iterator[_Start]:
        words, cells, pending = self._words, self._calls.cells, self.around.maps[MapId.PENDING]
        if cells:
            in_use = itertools.compress(range(cells.count), words[cells.words()].tolist())
            yield from filter(None, map(self._in_cell, in_use))
        may_be_in_map = not cells or words[self._calls.spilled]
        if may_be_in_map and not pending.is_empty():
            for key, saved in list(quiet_maps.most_items(pending)):
                yield _start(cells.count if cells else 0, key, saved)

    def _may_yet_end(self, start: _Start) -> bool:
        """Whether it is a call under way. Any other start only waits for the sweep."""
        has_expired = self._timeout is not None and time.monotonic_ns() - start.since >= self._timeout * 1e9
        return not has_expired and self.around.context.names.has_task(start.thread)

    def _is_still_there(self, start: _Start) -> bool:
        if self._calls.cells and start.cell < self._calls.cells.count:
            return self._in_cell(start.cell) == start
        return quiet_maps.editor(self.around.maps[MapId.PENDING]).lookup(start.key) == start.saved

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        """The oldest start stays so for as long as it waits, which spares most scrapes a look at the others."""
        first = self._first if pending_calls(counted) else None
        if pending_calls(counted) and not (first and self._is_still_there(first) and self._may_yet_end(first)):
            by_age = sorted(self._starts(), key=operator.attrgetter("since"))
            first = next(filter(self._may_yet_end, by_age), None)
        self._first = first
        return {"oldest_pending_ns": max(time.monotonic_ns() - first.since, 0) if first else 0}

    def waiting_calls(self) -> Iterator[WaitingCall]:
        assert self._labels
        for start in sorted(filter(self._may_yet_end, self._starts()), key=operator.attrgetter("since")):
            labels, tid = self._labels.of(start.saved, self.around.context.names), start.starter or start.thread
            yield WaitingCall(self.around.probe, start.since, labels, tid, is_in_thread=self._labels.is_in_thread)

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
