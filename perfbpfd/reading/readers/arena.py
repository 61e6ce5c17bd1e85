"""Reading the arena of a generated probe: its books and its series."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from perfbpfd.compiling.compiler.description import (
    COUNTED_GAPS,
    LOSSES,
    PAIR_LOSSES,
    REQUEST_LOSSES,
    ArenaDescription,
    Book,
    MapId,
)
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.values import Names
from perfbpfd.reading.readers.base import MetricReader
from perfbpfd.reading.readers.books import RECORDED, closed_hits
from perfbpfd.reading.readers.exemplars import ExemplarReader
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.series import SeriesReader
from perfbpfd.reading.readers.slots import SlotReader
from perfbpfd.running.state import names as stored
from perfbpfd.running.state.changes import Tables


def _books_of(arena: ArenaDescription, maps: Container[int]) -> list[Book]:
    """The books that an arena's programs keep, in the order in which to read them."""
    books = [Book.FILTERED, *LOSSES, Book.LABELS_CUT]
    if MapId.PODS in maps:
        books.append(Book.UNNAMED)
    books += (book for book in (Book.LONG_KEY, Book.UNTYPED, *REQUEST_LOSSES, *COUNTED_GAPS) if book in arena.books)
    if Book.REPLACED in arena.books:
        books += [Book.REPLACED, Book.PENDING_FULL, Book.UNMATCHED]
    if arena.calls:
        # The starts are read last, so that there are never fewer of them than ends.
        books += [*PAIR_LOSSES, Book.UNMATCHED, Book.HITS]
    if arena.event:
        books += [Book.EVENTS_SENT, Book.EVENTS_LOST]
    return books


class ArenaReader(MetricReader):
    """Reads one metric of the arena in `words`, with plain loads. `generation` is that of the arena's maps."""

    def __init__(
        self,
        generation: str,
        words: memoryview,
        arena: ArenaDescription,
        maps: Mapping[int, bpf.Map],
        totals: MetricTotals,
    ) -> None:
        self.totals = totals
        self._words = words
        position, metric = totals.position, arena.metrics[totals.position]
        self._cpus = metric.per_cpu.count
        self._per_cpu = SeriesReader(metric.per_cpu, metric.feeds, totals, stored.cpus_table(generation, position))
        self._exemplars: ExemplarReader | None = None
        self.slots: SlotReader | None = None
        if metric.exemplars:
            self._exemplars = ExemplarReader(metric.per_cpu, metric.exemplars, self._per_cpu, totals)
        if metric.slots:
            keys, table = maps[metric.slots.keys_map], stored.slots_table(generation, position)
            self.slots = SlotReader(words, metric, keys, totals, table)
        self._series = [self._per_cpu, self.slots.series] if self.slots else [self._per_cpu]
        # Every recorded hit goes to every metric, so the reader of the first one gives the books.
        books = _books_of(arena, maps) if position == 0 else []
        # An arena of an earlier release may lack a book.
        self._book_words = {book: [run.words() for run in arena.books.get(book, ())] for book in books}
        self.describe_anew(arena)

    def restore(self, tables: Tables, now: float) -> None:
        """Go on from where a journal's tables say that the last daemon was."""
        for series in self._series:
            series.restore(tables, now)

    def describe_anew(self, arena: ArenaDescription) -> None:
        """Take up a description of the same layout, whose printers may differ."""
        metric, records = arena.metrics[self.totals.position], []
        if self.slots and metric.slots:
            self.slots.description = metric.slots
            records.append(metric.slots.key)
        for exemplars in (self._exemplars, self.slots.exemplars if self.slots else None):
            if exemplars and metric.exemplars:
                exemplars.description = metric.exemplars
                records.append(metric.exemplars.record)
        self.topics = {column.printer.topic for record in records for column in record.columns}

    def read(self, names: Names, now: float) -> None:
        if self.slots:
            self.slots.read(names, now)
        self._per_cpu.read(self._words, self._cpus, lambda cpu: None, now)
        if self._exemplars:
            self._exemplars.read(self._words, names)

    def books(self) -> dict[str, int]:
        if not self._book_words:
            return {}
        books: dict[str, int] = {RECORDED: sum(series.hits for series in self._series)}
        for book, spans in self._book_words.items():
            books[book] = 0
            for span in spans:
                books[book] += sum(self._words[span])
        # A lone hook books each hit in exactly one place, so counting it once more would only cost time.
        books.setdefault(Book.HITS, closed_hits(books))
        return books

    def forget_labels(self) -> None:
        if self.slots:
            self.slots.series.release_all()

    def begin_sweep(self, write_journal: Callable[[], bool]) -> bool:
        assert self.slots
        self.slots.sweep_lanes(write_journal)
        return self.slots.is_sweep_due()

    def sweep(self, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        assert self.slots
        return self.slots.sweep(names, write_journal, fed)

    def release_rows(self, rows: Container[int]) -> None:
        for series in self._series:
            series.release_rows(rows)

    def renumber(self, new_numbers: Sequence[int]) -> None:
        for series in self._series:
            series.renumber(new_numbers)

    def close(self) -> None:
        for series in self._series:
            series.close()
