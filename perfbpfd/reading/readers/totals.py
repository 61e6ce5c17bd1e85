"""Everything that a probe has counted, in whichever maps: its ledgers and its books."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from perfbpfd.compiling.compiler.description import Book
from perfbpfd.outputs.export.metric_types import METRIC_TYPES
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.base import MetricReader
from perfbpfd.reading.readers.books import pending_calls
from perfbpfd.reading.readers.gaps import Gaps
from perfbpfd.reading.readers.ledger import NO_ROW
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.state import names as stored
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.journal import Journal

T = TypeVar("T")


class ProbeTotals:
    """The totals of one probe. They outlast its maps, so that the probe can move to maps of another layout.

    Each generation of maps has its readers. While one takes over from another, there are several generations.
    Once this is published it belongs to the loop.
    """

    def __init__(
        self, journal: Journal, tables: Tables, shapes: Sequence[MetricShape], max_series: int, now: float
    ) -> None:
        self.journal = journal
        self.changes = journal.new_changes()
        self.metrics = [
            MetricTotals(shape, position, max_series, self.changes) for position, shape in enumerate(shapes)
        ]
        self.gaps = Gaps(journal, tables)
        # In Unix time: when it began to count, which version 1 did not store, and when this process took it up.
        self.began: float = tables.get(stored.PROBE_TABLE, {}).get("began", 0.0)
        self.opened = time.time()
        for metric in self.metrics:
            metric.restore(tables, now)
            metric.complete_at = self.opened if self.began else 0.0
            # A counter without labels is exported from the start, as 0.
            if not metric.shape.labels and METRIC_TYPES[metric.shape.type].is_cumulative:
                metric.ledger.began[metric.ledger.row((), now)] = self.began
        # By generation. The current one is last, since a gauge of a user's program shows what was read last.
        self._readers: dict[str, Sequence[MetricReader]] = {}
        # The generation of the maps that hits go to now.
        self._current: str = tables.get(stored.PROBE_TABLE, {}).get("current", "")
        # What to add to the readers' books. It is mostly what maps that have gone had counted.
        self._carried: dict[str, int] = dict(tables.get(stored.BOOKS_TABLE, {}))
        self._kept: dict[type, Any] = {}

    @property
    def exported(self) -> list[MetricTotals]:
        """The metrics that a scrape shows."""
        return [metric for metric in self.metrics if not metric.shape.is_hidden]

    def metric(self, shape: MetricShape) -> MetricTotals:
        return next(metric for metric in self.metrics if metric.shape.name == shape.name)

    def kept(self, kind: type[T]) -> T:
        """The probe's one object of this class, for what a part has gathered and must keep when its maps go."""
        found: T = self._kept.get(kind) or self._kept.setdefault(kind, kind())
        return found

    def write_journal(self) -> bool:
        return self.journal.write(self.changes)

    def reshape(self, shapes: Sequence[MetricShape], max_series: int) -> None:
        """Take up another help text or limit."""
        for metric, shape in zip(self.metrics, shapes, strict=True):
            metric.shape = shape
            metric.ledger.max_series = shape.max_stacks or max_series

    def add_readers(self, generation: str, readers: Sequence[MetricReader]) -> None:
        self._readers[generation] = readers
        self._put_current_last()

    def _put_current_last(self) -> None:
        self._readers = dict(sorted(self._readers.items(), key=lambda item: item[0] == self._current))

    def _all_readers(self) -> Iterator[MetricReader]:
        return (reader for readers in self._readers.values() for reader in readers)

    def make_current(self, generation: str) -> None:
        """Say which maps the hits go to from now on.

        End hooks have no switch, so those of other maps take every end for unmatched. Only the current maps'
        count of that is right, and only for the time that they are current.
        """
        if generation != self._current:
            before, after = (self.books_of(each).get(Book.UNMATCHED, 0) for each in (self._current, generation))
            if before or after:
                self.carry({Book.UNMATCHED: before - after})
            self._current = generation
            self._put_current_last()
            self.changes.set(stored.PROBE_TABLE, "current", generation)

    def carry(self, amounts: Mapping[str, int]) -> None:
        """Add to the books what no maps of the probe's have."""
        for book, amount in amounts.items():
            self._carried[book] = self._carried.get(book, 0) + amount
            self.changes.set(stored.BOOKS_TABLE, str(book), self._carried[book])

    def retire(self, generation: str, names: Names, now: float) -> bool:
        """Read for the last time maps whose hooks have gone. Starts that still wait there are booked as expired.

        It returns False, and goes on reading those maps, if some of their hits are still waiting for a name.
        """
        readers = self._readers.get(generation, ())
        for reader in readers:
            reader.read(names, now)
        if any(reader.totals.awaits_names for reader in readers):
            return False
        books = self.books_of(generation)
        for reader in self._readers.pop(generation, ()):
            reader.close()
        self.carry({book: 0 if book == Book.UNMATCHED else count for book, count in books.items()})
        if stranded := pending_calls(books):
            self.carry({Book.EXPIRED: stranded})
        self.changes.set(stored.MAPS_TABLE, generation, None)
        self.changes.drop(stored.rings_table(generation))
        self.write_journal()
        return True

    def read(self, names: Names, now: float, only: MetricTotals | None = None) -> None:
        """Bring the ledgers up to date, or `only` that of one metric."""
        began = time.time()
        try:
            for reader in self._all_readers():
                if only is None or reader.totals is only:
                    reader.read(names, now)
            for metric in [only] if only else self.metrics:
                metric.note_read(began)
        finally:
            # Which key feeds which series must be in the journal before any scrape shows it.
            self.write_journal()

    def books_of(self, generation: str) -> dict[str, int]:
        """The kernel's books in one generation of maps, as of the last `read`."""
        books: dict[str, int] = {}
        for reader in self._readers.get(generation, ()):
            _add(books, reader.books())
        return books

    def books(self) -> dict[str, int]:
        """The same in all that the probe has ever had. A user's program keeps no books of its hits."""
        books = dict(self._carried)
        for generation in self._readers:
            counted = self.books_of(generation)
            if generation != self._current:
                counted.pop(Book.UNMATCHED, None)
            _add(books, counted)
        return books

    def forget_labels(self) -> None:
        for reader in self._all_readers():
            reader.forget_labels()
        self.write_journal()

    def sweep(self, names: Names, now: float, expire: float | None) -> Iterator[None]:
        """Free spare keys and remove idle series. It yields after each short step, to let the loop do other work."""
        generation = self._current
        for metric in self.metrics:
            readers = [reader for reader in self._readers.get(generation, ()) if reader.totals is metric]
            if not (readers and metric.shape.labels):
                continue
            self.read(names, now, only=metric)
            has_pods = any(Topic.PODS in reader.topics for reader in readers)
            # Series that may expire, or may have to make room, do so by the clock.
            goes_by_the_clock = expire or (metric.ledger.is_nearly_full and has_pods)
            keys_are_due = [reader.begin_sweep(self.write_journal) for reader in readers]
            if not (any(keys_are_due) or goes_by_the_clock or metric.ledger.overflow_row != NO_ROW):
                continue
            fed: set[int] = set()
            for reader in readers:
                for _ in reader.sweep(names, self.write_journal, fed):
                    yield
                    if generation not in self._readers:
                        return
            if metric.shape.max_stacks is None:
                idle = metric.ledger.idle_rows(now, expire or metric.shape.expire, fed, has_pods)
            else:
                # A profile's stacks go only to make room, and then whether they still have a key or not.
                idle = metric.ledger.idle_rows(now, None, ())
            if idle:
                self._remove_series(metric, idle, now)
            self.write_journal()

    def _remove_series(self, metric: MetricTotals, rows: set[int], now: float) -> None:
        readers = [reader for reader in self._all_readers() if reader.totals is metric]
        for reader in readers:
            # There is room again, so keys that overflowed get another chance at a series of their own.
            reader.release_rows(rows | {metric.ledger.overflow_row})
        if metric.shape.max_stacks is not None:
            metric.move_to_overflow(rows, now)
        new_numbers = metric.remove(rows)
        for reader in readers:
            reader.renumber(new_numbers)


def _add(books: dict[str, int], amounts: Mapping[str, int]) -> None:
    """Add the amounts to the books of the same names. Mostly there is none yet, and a scrape is quicker for that."""
    sums = {book: books.get(book, 0) + amount for book, amount in amounts.items()} if books else amounts
    books.update(sums)
