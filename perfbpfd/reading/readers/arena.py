"""Reading the arena of a generated probe: its books and its series."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from perfbpfd.compiling.compiler.description import ALL_LOSSES, LOSSES, PAIR_LOSSES, ArenaDescription, Book, MapId
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.base import RECORDED
from perfbpfd.reading.readers.exemplars import ExemplarReader
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.series import SeriesReader
from perfbpfd.reading.readers.slots import SlotReader
from perfbpfd.running.state import names as stored
from perfbpfd.running.state.changes import Tables

_CLOSING_BOOKS = (RECORDED, Book.FILTERED, *ALL_LOSSES)


def closed_hits(books: Mapping[str, int]) -> int:
    """The hits that are no longer pending: recorded, filtered or lost."""
    return sum(map(books.get, _CLOSING_BOOKS, itertools.repeat(0)))


def pending_calls(books: Mapping[str, int]) -> int:
    return max(books.get(Book.HITS, 0) - closed_hits(books), 0)


class ArenaReader:
    """A MapsReader for the arena in `words`, which is stored under `content`. It reads with plain loads.

    Some methods can work on a `copy` of the arena instead, to see it as it was at one moment.
    """

    def __init__(
        self,
        content: str,
        words: memoryview,
        arena: ArenaDescription,
        maps: Mapping[int, bpf.Map],
        metrics: Sequence[MetricTotals],
    ) -> None:
        self._words = words
        self._arena = arena
        self._per_cpu: list[SeriesReader] = []
        self._slots: dict[int, SlotReader] = {}
        # Those of the series on each CPU.
        self._exemplars: dict[int, ExemplarReader] = {}
        for position, (metric, totals) in enumerate(zip(arena.metrics, metrics, strict=True)):
            table = stored.cpus_table(content, position)
            self._per_cpu.append(SeriesReader(metric.per_cpu, metric.feeds, totals, table))
            if metric.exemplars:
                self._exemplars[position] = ExemplarReader(metric.per_cpu, metric.exemplars, self._per_cpu[-1], totals)
            if metric.slots:
                keys, table = maps[metric.slots.keys_map], stored.slots_table(content, position)
                self._slots[position] = SlotReader(words, metric, keys, totals, table)
        books = [Book.FILTERED, *LOSSES, Book.LABELS_CUT]
        if MapId.PODS in maps:
            books.append(Book.UNNAMED)
        if arena.calls:
            # The starts are read last, so that there are never fewer of them than ends.
            books += [*PAIR_LOSSES, Book.UNMATCHED, Book.HITS]
        if arena.event:
            books += [Book.EVENTS_SENT, Book.EVENTS_LOST]
        # An arena of an earlier release may lack a book.
        self._book_words = {book: [run.words() for run in arena.books.get(book, ())] for book in books}

    def _series_of(self, metric: int) -> list[SeriesReader]:
        slots = self._slots.get(metric)
        return [self._per_cpu[metric], slots.series] if slots else [self._per_cpu[metric]]

    def _all_series(self) -> Iterator[SeriesReader]:
        return (series for metric in range(len(self._per_cpu)) for series in self._series_of(metric))

    def restore(self, tables: Tables, now: float) -> None:
        for series in self._all_series():
            series.restore(tables, now)

    def offer_free_slots(self) -> None:
        for slots in self._slots.values():
            slots.offer_free()

    def keys_for(self, successor: ArenaReader) -> dict[int, list[bytes]]:
        """By metric, the keys with a series of their own that mean the same in another arena of this probe."""
        return {
            position: slots.keys_with_series()
            for position, slots in self._slots.items()
            if slots.description.key == successor._slots[position].description.key
        }

    def give_slots(self, keys: Mapping[int, Sequence[bytes]]) -> None:
        for position, of_metric in keys.items():
            self._slots[position].give_slots(of_metric)

    def describe_anew(self, arena: ArenaDescription) -> None:
        """Take up a description of the same layout, whose printers may differ."""
        self._arena = arena
        for position, slots in self._slots.items():
            slots.description = arena.metrics[position].slots or slots.description
        of_slots = ((position, slots.exemplars) for position, slots in self._slots.items() if slots.exemplars)
        for position, exemplars in (*self._exemplars.items(), *of_slots):
            exemplars.description = arena.metrics[position].exemplars or exemplars.description

    def read(self, names: Names, now: float, copy: memoryview | None = None) -> None:
        words = self._words if copy is None else copy
        for slots in self._slots.values():
            slots.read(words, names, now)
        for series, metric in zip(self._per_cpu, self._arena.metrics, strict=True):
            series.read(words, metric.per_cpu.count, lambda cpu: None, now)
        for exemplars in self._exemplars.values():
            exemplars.read(self._words, names)

    def books(self) -> dict[str, int]:
        # Every recorded hit goes to every metric, so the first one knows them all.
        return self._books(self._words, sum(series.hits for series in self._series_of(0)))

    def books_in(self, copy: memoryview) -> dict[str, int]:
        """The books as a copy has them, whether it has been read or not."""
        recorded = self._per_cpu[0].hits_in(copy, self._arena.metrics[0].per_cpu.count)
        if slots := self._slots.get(0):
            recorded += slots.series.hits_in(copy, slots.description.slots.count)
        return self._books(copy, recorded)

    def _books(self, words: memoryview, recorded: int) -> dict[str, int]:
        books: dict[str, int] = {RECORDED: recorded}
        for book, spans in self._book_words.items():
            books[book] = 0
            for span in spans:
                books[book] += sum(words[span])
        # A lone hook books each hit in exactly one place, so counting it once more would only cost time.
        books.setdefault(Book.HITS, closed_hits(books))
        return books

    def copy(self) -> memoryview:
        """The arena as it is now. Unused slots at its end are left out, so that copying takes only a moment."""
        if not self._slots:
            return memoryview(self._words.tobytes()).cast("Q")
        last = max(self._slots.values(), key=lambda slots: slots.description.slots.first)
        where = last.description
        is_at_the_end = where.slots.at(where.slots.count) == len(self._words)
        claims = self._words[where.claims]
        end = where.slots.at(last.used(self._words)) if is_at_the_end else len(self._words)
        content = self._words[:end].tobytes()
        if self._words[where.claims] != claims:
            content = self._words.tobytes()
        return memoryview(content).cast("Q")

    def skip(self, copy: memoryview) -> None:
        """Take the series in a copy as read, without adding them to the ledgers."""
        for slots in self._slots.values():
            slots.series.skip(copy, slots.used(copy))
        for series, metric in zip(self._per_cpu, self._arena.metrics, strict=True):
            series.skip(copy, metric.per_cpu.count)

    def topics(self) -> set[Topic | None]:
        records = [slots.description.key for slots in self._slots.values()]
        records += (exemplars.description.record for exemplars in self._exemplars.values())
        return {column.printer.topic for record in records for column in record.columns}

    def forget_labels(self) -> None:
        for slots in self._slots.values():
            slots.series.release_all()

    def begin_sweep(self, metric: int, write_journal: Callable[[], bool]) -> bool:
        self._slots[metric].sweep_lanes(write_journal)
        return self._slots[metric].is_sweep_due()

    def sweep(self, metric: int, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        return self._slots[metric].sweep(names, write_journal, fed)

    def release_rows(self, metric: int, rows: Container[int]) -> None:
        for series in self._series_of(metric):
            series.release_rows(rows)

    def renumber(self, metric: int, new_numbers: Sequence[int]) -> None:
        for series in self._series_of(metric):
            series.renumber(new_numbers)

    def close(self) -> None:
        for series in self._all_series():
            series.close()
