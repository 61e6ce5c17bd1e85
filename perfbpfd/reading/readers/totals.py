"""Everything that a probe has counted, in whichever maps: its ledgers and its books."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from perfbpfd.compiling.compiler.description import Book
from perfbpfd.outputs.export.metric_types import METRIC_TYPES
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.arena import ArenaReader, pending_calls
from perfbpfd.reading.readers.base import RECORDED, MapsReader
from perfbpfd.reading.readers.ledger import NO_ROW
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.state import names as stored
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.journal import Journal, Tally


class ProbeTotals:
    """The totals of one probe. They outlast its maps, so that the probe can move to maps of another layout.

    Each set of maps has a reader, known by the content under which the maps are stored. While one set takes
    over from another there are two. Once this is published it belongs to the loop.
    """

    def __init__(
        self, journal: Journal, tables: Tables, shapes: Sequence[MetricShape], max_series: int, now: float
    ) -> None:
        self.journal = journal
        self.changes = journal.new_changes()
        self.metrics = [
            MetricTotals(shape, position, max_series, self.changes) for position, shape in enumerate(shapes)
        ]
        # In Unix time: when it began to count, which version 1 did not store, and when this process took it up.
        self.began: float = tables.get(stored.PROBE_TABLE, {}).get("began", 0.0)
        self.opened = time.time()
        for metric in self.metrics:
            metric.restore(tables, now)
            metric.complete_at = self.opened if self.began else 0.0
            # A counter without labels is exported from the start, as 0.
            if not metric.shape.labels and METRIC_TYPES[metric.shape.type].is_cumulative:
                metric.ledger.began[metric.ledger.row((), now)] = self.began
        self._readers: dict[str, MapsReader] = {}
        # The content of the maps that hits go to now.
        self._current: str | None = tables.get(stored.PROBE_TABLE, {}).get("current")
        # What to add to the readers' books. It is mostly what maps that have gone had counted.
        self._carried: dict[str, int] = dict(tables.get(stored.BOOKS_TABLE, {}))

    @property
    def exported(self) -> list[MetricTotals]:
        """The metrics that are not a profile's."""
        return [metric for metric in self.metrics if metric.shape.max_stacks is None]

    def write_journal(self) -> bool:
        return self.journal.write(self.changes)

    def reshape(self, shapes: Sequence[MetricShape], max_series: int) -> None:
        """Take up another help text or limit."""
        for metric, shape in zip(self.metrics, shapes, strict=True):
            metric.shape = shape
            metric.ledger.max_series = shape.max_stacks or max_series

    def add_reader(self, content: str, reader: MapsReader) -> None:
        self._readers[content] = reader

    def describe_maps(self, content: str, description: Mapping[str, Any]) -> None:
        """Tell the journal what a set of maps is, so that the next daemon reads it."""
        self.changes.set(stored.MAPS_TABLE, content, description)

    def make_current(self, content: str) -> None:
        """Say which maps the hits go to from now on.

        End hooks have no switch, so those of other maps take every end for unmatched. Only the current maps'
        count of that is right, and only for the time that they are current.
        """
        if content != self._current:
            before, after = self._unmatched_ends(self._current), self._unmatched_ends(content)
            if before or after:
                self._carry({Book.UNMATCHED: before - after})
            self._current = content
            self.changes.set(stored.PROBE_TABLE, "current", content)

    def _unmatched_ends(self, content: str | None) -> int:
        return self._readers[content].books().get(Book.UNMATCHED, 0) if content in self._readers else 0

    def _carry(self, amounts: Mapping[str, int]) -> None:
        for book, amount in amounts.items():
            self._carried[book] = self._carried.get(book, 0) + amount
            self.changes.set(stored.BOOKS_TABLE, str(book), self._carried[book])

    def retire(self, content: str, names: Names, now: float) -> None:
        """Read for the last time maps whose hooks have gone. Starts that still wait there are booked as expired."""
        if reader := self._readers.get(content):
            reader.read(names, now)
            books = reader.books()
            self._let_go(content, books, stranded=pending_calls(books))
        self._forget_maps(content)

    def cut_over(
        self, contents: tuple[str, str], copies: tuple[memoryview, memoryview], names: Names, now: float
    ) -> None:
        """Move from an old arena whose programs have no switch to a new one, while both count every hit.

        The copies show the two at one moment. Hits up to then are taken from the old, and later ones from the new.
        """
        (old_content, new_content), (old_copy, new_copy) = contents, copies
        old, new = self._readers[old_content], self._readers[new_content]
        assert isinstance(old, ArenaReader) and isinstance(new, ArenaReader)
        old.read(names, now, old_copy)
        new.skip(new_copy)
        books, counted_twice = old.books_in(old_copy), new.books_in(new_copy)
        stranded = max(pending_calls(books) - pending_calls(counted_twice), 0)
        if Book.EVENTS_SENT in books:
            # Nobody read the old rings after the last daemon. Hits that both arenas saw are in the new rings.
            delivered, orphaned = self.journal[Tally.DELIVERED], self.journal[Tally.ORPHANED]
            books[Book.EVENTS_SENT] = delivered + orphaned
            never_read = books[RECORDED] - delivered - orphaned - counted_twice[RECORDED]
            books[Book.EVENTS_LOST] = max(never_read, 0)
        self.make_current(new_content)
        self._let_go(old_content, books, stranded)
        own_books = (Book.UNMATCHED, Book.EVENTS_SENT, Book.EVENTS_LOST)
        self._carry({book: -count for book, count in counted_twice.items() if book not in own_books})
        self._forget_maps(old_content)

    def _let_go(self, content: str, books: Mapping[str, int], stranded: int) -> None:
        self._readers.pop(content).close()
        self._carry({book: 0 if book == Book.UNMATCHED else count for book, count in books.items()})
        if stranded:
            self._carry({Book.EXPIRED: stranded})

    def _forget_maps(self, content: str) -> None:
        self.changes.set(stored.MAPS_TABLE, content, None)
        self.changes.drop(stored.rings_table(content))
        self.write_journal()

    def read(self, names: Names, now: float) -> None:
        """Bring the ledgers up to date."""
        began = time.time()
        try:
            # The current maps go last, since a gauge of a user's program shows the table that was read last.
            for content in sorted(self._readers, key=lambda content: content == self._current):
                self._readers[content].read(names, now)
            for metric in self.metrics:
                metric.note_read(began)
        finally:
            # Which key feeds which series must be in the journal before any scrape shows it.
            self.write_journal()

    def books(self) -> dict[str, int]:
        """The kernel's books, as of the last `read`. They are empty for a user's program."""
        books = dict(self._carried)
        for content, reader in self._readers.items():
            for book, count in reader.books().items():
                if book != Book.UNMATCHED or content == self._current:
                    books[book] = books.get(book, 0) + count
        return books

    def topics(self) -> set[Topic | None]:
        return {topic for reader in self._readers.values() for topic in reader.topics()}

    def forget_labels(self) -> None:
        for reader in self._readers.values():
            reader.forget_labels()
        self.write_journal()

    def sweep(self, names: Names, now: float, expire: float | None) -> Iterator[None]:
        """Free spare keys and remove idle series. It yields after each short step, to let the loop do other work."""
        for metric in self.metrics:
            reader = self._readers.get(self._current or "")
            if reader and metric.shape.labels:
                self.read(names, now)
                # Series that may expire, or may have to make room, do so by the clock.
                goes_by_the_clock = expire or (metric.ledger.is_nearly_full and Topic.PODS in reader.topics())
                has_overflowed = metric.ledger.overflow_row != NO_ROW
                if not (reader.begin_sweep(metric.position, self.write_journal) or goes_by_the_clock or has_overflowed):
                    continue
                fed: set[int] = set()
                for _ in reader.sweep(metric.position, names, self.write_journal, fed):
                    yield
                    if reader not in self._readers.values():
                        return
                if metric.shape.max_stacks is None:
                    idle = metric.ledger.idle_rows(
                        now, expire or metric.shape.expire, fed, Topic.PODS in reader.topics()
                    )
                else:
                    # A profile's stacks go only to make room, and then whether they still have a key or not.
                    idle = metric.ledger.idle_rows(now, None, ())
                self._remove_series(metric, idle, now)
                self.write_journal()

    def _remove_series(self, metric: MetricTotals, rows: set[int], now: float) -> None:
        if rows:
            # There is room again, so keys that overflowed get another chance at a series of their own.
            released = rows | {metric.ledger.overflow_row}
            for reader in self._readers.values():
                reader.release_rows(metric.position, released)
            if metric.shape.max_stacks is not None:
                metric.move_to_overflow(rows, now)
            new_numbers = metric.remove(rows)
            for reader in self._readers.values():
                reader.renumber(metric.position, new_numbers)
