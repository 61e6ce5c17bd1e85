"""Reading a probe's series from its arena into its ledger, and freeing the keys that are done with."""

from __future__ import annotations

import array
from collections.abc import Callable
from typing import Any

from perfbpfd.base.quantities import U64, signed
from perfbpfd.compiler.arena import FREE, LIVE, ORPHAN, RETIRED, Arena
from perfbpfd.kernel import bpf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.language.columns import Captured, LabelSet, label_set
from perfbpfd.language.values import Names
from perfbpfd.readers.ledger import Ledger

_LARGEST_IMAGE = 1 << 15


class Series:
    """Series at a fixed stride. The kernel's words are never reset: what counts is their growth."""

    def __init__(self, words: memoryview, first: int, stride: int, ledger: Ledger, tallies: int, latest: bool) -> None:
        self._words, self._first, self._stride = words, first, stride
        self._ledger = ledger
        self._tallies = tallies
        self._latest = latest
        self._image: bytes | None = None
        self.seen: list[list[int]] = [[] for _ in ledger.columns]
        # Each series' row in the ledger, or -1 while that is not known.
        self.rows: list[int] = []

    @property
    def hits(self) -> int:
        return sum(map(sum, self.seen[: self._tallies]))

    def hits_of_each(self) -> list[int]:
        return list(map(sum, zip(*self.seen[: self._tallies], strict=True)))

    def read(self, count: int, labels: Callable[[int], LabelSet | None], now: float) -> None:
        """The first `count` series. `labels` is asked only about those that have grown and have no row."""
        ledger, rows = self._ledger, self.rows
        count = max(count, len(self.seen[0]))
        if self._is_untouched(count):
            return
        rows += [-1] * (count - len(rows))
        for position, seen in enumerate(self.seen[: 1 if self._latest else None]):
            start = self._first + position
            fresh = self._words[start : start + count * self._stride : self._stride].tolist()
            seen += [0] * (count - len(seen))
            if fresh == seen:
                continue
            totals, touched = ledger.columns[position], ledger.touched
            for n, (new, old) in enumerate(zip(fresh, seen, strict=True)):
                if new != old:
                    row = rows[n]
                    if row < 0:
                        row = rows[n] = ledger.row(labels(n), now)
                        ledger.changed = True
                    totals[row] += (new - old) & U64
                    touched[row] = now
                    if self._latest:
                        self._take_latest(n, row)
            self.seen[position] = fresh

    def _is_untouched(self, count: int) -> bool:
        """A few series are compared whole with their last image, which is quicker than column by column."""
        span = self._words[self._first : self._first + (count - 1) * self._stride + len(self.seen)]
        before, self._image = self._image, span.tobytes() if count and span.nbytes <= _LARGEST_IMAGE else None
        return before is not None and before == self._image

    def _take_latest(self, n: int, row: int) -> None:
        fence_for()()
        start = self._first + n * self._stride
        _, values, times = self._ledger.columns
        if self._words[start + 2] >= times[row]:
            values[row], times[row] = signed(self._words[start + 1]), self._words[start + 2]

    def move(self, moves: list[int]) -> None:
        self.rows = [row if row < 0 else moves[row] for row in self.rows]


class Slots:
    """The labelled series. A key is freed in two sweeps: first it is made unreachable, then its slot is reused."""

    def __init__(
        self,
        words: memoryview,
        arena: Arena,
        key: Captured,
        keys: bpf.Map,
        ledger: Ledger,
        tallies: int,
        latest: bool,
    ) -> None:
        self._words, self._arena, self._keys, self._ledger = words, arena, keys, ledger
        self.key = key
        self._unpack = key.layout.unpacker().unpack
        self._first, self._stride = arena.layout.word("slots"), arena.slot.words
        self.series = Series(words, self._first + arena.slot.word("series"), self._stride, ledger, tallies, latest)
        self._claims = self._used = 0
        self._hits_at_sweep: list[int] = []
        self._idle_sweeps: dict[int, int] = {}

    def _states(self) -> memoryview:
        return self._words[self._first : self._first + self._arena.capacity * self._stride : self._stride]

    def _raw_key(self, slot: int) -> bytes:
        fence_for()()
        start = self._first + slot * self._stride + self._arena.slot.word("key")
        return self._words[start : start + self.key.layout.words].tobytes()

    def _row(self, slot: int) -> tuple[Any, ...]:
        return self._unpack(self._raw_key(slot))

    def read(self, names: Names, now: float) -> None:
        # A program counts its claim of a slot after taking it, and before any hit can go there.
        if (claims := self._words[self._arena.layout.word("claims")]) != self._claims:
            fence_for()()
            self._claims, self._used = claims, -(-len(self._states().tobytes().rstrip(b"\0")) // 8)
        self.series.read(self._used, lambda slot: label_set(self.key.columns, self._row(slot), names), now)

    def offer_free(self, first: list[int] | None = None) -> None:
        """Tell the programs which slots to try. They check each, so a list that is a little stale does no harm."""
        layout, first = self._arena.layout, first or []
        free = [slot for slot, state in enumerate(self._states().tolist()) if state == FREE]
        # What was free before may be taken meanwhile, so what has just been freed goes first.
        ordered = array.array("Q", dict.fromkeys((*first, *free)))
        self._words[layout.word("free") : layout.word("free") + len(ordered)] = memoryview(ordered)
        self._words[layout.word("free_count")] = len(ordered)
        self._words[layout.word("cursor")] = 0

    def sweep(self, names: Names, checkpoint: Callable[[], None]) -> set[int]:
        """Call just after `read`. Returns the rows that still have a key."""
        rows, hits = self.series.rows, self.series.hits_of_each()
        states = self._states()[: len(hits)].tolist()
        if retired := [slot for slot, state in enumerate(states) if state == RETIRED]:
            # Their last growth must be on record before another key can add to their words.
            for slot in retired:
                rows[slot] = -1
            checkpoint()
            for slot in retired:
                self._states()[slot] = FREE
        if retired or self._words[self._arena.layout.word("cursor")] > self._arena.capacity // 2:
            self.offer_free(retired)

        before = self._hits_at_sweep + [-1] * (len(hits) - len(self._hits_at_sweep))
        live = [slot for slot, state in enumerate(states) if state == LIVE]
        idle = {slot: self._idle_sweeps.get(slot, 0) + 1 for slot in live if hits[slot] == before[slot]}
        keyed = {rows[slot] for slot in live if slot not in idle}
        crowded = len(live) > self._arena.capacity // 2
        for slot, sweeps in idle.items():
            if self._is_spare(slot, names, keyed if crowded else set(), crowded or not sweeps & (sweeps - 1)):
                self._keys.delete(self._raw_key(slot))
                self._states()[slot] = RETIRED
            else:
                keyed.add(rows[slot])
        for slot in (slot for slot, state in enumerate(states) if state == ORPHAN):
            self._states()[slot] = RETIRED
        self._hits_at_sweep, self._idle_sweeps = hits, idle
        return keyed

    def _is_spare(self, slot: int, names: Names, served: set[int], look: bool) -> bool:
        """An idle key goes if it has no series of its own, if another key serves that, or if its owner is gone.

        Looking for owners takes system calls, so it is done ever more rarely while a key stays idle.
        """
        rows = self.series.rows
        if rows[slot] < 0:
            rows[slot] = self._ledger.find(label_set(self.key.columns, self._row(slot), names))
            self._ledger.changed = True
        if rows[slot] in (-1, self._ledger.overflow_row) or rows[slot] in served:
            return True
        return look and any(column.is_gone(self._row(slot), names) for column in self.key.columns)
