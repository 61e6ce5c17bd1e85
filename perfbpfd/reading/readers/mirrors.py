"""Reading maps whose series another tool defines: as they stand, or as a count of their records."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from perfbpfd.kernel import bpf
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.base import MetricReader, NameNotReady
from perfbpfd.reading.readers.books import DECODER_ERRORS
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.running.state.changes import Tables

if TYPE_CHECKING:
    from perfbpfd.probes.ebpf_exporter.series import Cell, MapSeries

log = logging.getLogger(__name__)


class _Decoded(MetricReader):
    """A metric whose labels are decoded from a map's keys. It counts the keys that cannot be.

    A key keeps its labels when names change. New ones would move all that it has counted to another series.
    """

    def __init__(self, series: MapSeries, totals: MetricTotals, journal_table: str) -> None:
        self.totals = totals
        self._journal_table = journal_table
        self.topics: set[Topic | None] = set(series.topics)
        self._errors = 0
        self._series = series

    def _note_error(self, error: ValueError) -> None:
        if not self._errors:
            log.warning("%s has a key that cannot be decoded: %s", self._series.name, error)
        self._errors += 1

    def books(self) -> dict[str, int]:
        return {DECODER_ERRORS: self._errors} if self._errors else {}

    def close(self) -> None:
        self.totals.changes.drop(self._journal_table)


class Mirror(_Decoded):
    """A map whose series show its values as they are now. The map holds the totals, so they outlast a restart."""

    def __init__(self, series: MapSeries, table: bpf.Map, totals: MetricTotals, journal_table: str) -> None:
        super().__init__(series, totals, journal_table)
        self._table = table
        self._cells: dict[bytes, Cell | None] = {}

    def restore(self, tables: Tables) -> None:
        """Take up the names of things that may have gone since, such as cgroups."""
        stored = tables.get(self._journal_table, {}).items()
        self._cells = {bytes.fromhex(key): (tuple(labels), column) for key, (labels, column) in stored}

    def sweep(self, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        fed.update(range(len(self.totals.ledger.labels)))
        return iter(())

    def _note_cell(self, key: bytes, cell: Cell | None) -> None:
        if self.topics:
            self.totals.changes.set(self._journal_table, key.hex(), cell)

    def read(self, names: Names, now: float) -> None:
        # The zeros of so large an array would take the series of the entries that are in use.
        skip_unused = self._table.spec.entries > self.totals.ledger.max_series
        values = dict(self._series.entries(self._table, skip_unused))
        for key in self._cells.keys() - values.keys():
            del self._cells[key]
            self._note_cell(key, None)
        # A series that exists stays, even if max_series has been lowered since.
        existing = set(self.totals.ledger.labels)
        self.totals.clear()
        for key in [key for key in values if key not in self._cells]:
            try:
                self._cells[key] = self._series.cell(key, names)
            except NameNotReady:
                continue
            except ValueError as error:
                # A series that lacked a key would pass for a whole one, so none is shown.
                self._note_error(error)
                return
            self._note_cell(key, self._cells[key])
        for key, cell in self._cells.items():
            if cell:
                labels, column = cell
                make_row = self.totals.ledger.row_without_limit if labels in existing else self.totals.row
                row = make_row(labels, now)
                if column is not None:
                    self.totals.ledger.columns[column][row] += values[key]


class RecordCounts(_Decoded):
    """A perf event array whose records are keys, and count 1 each.

    Records that have not been decoded yet wait in the journal, so that a crash loses none that has left its ring.
    """

    def __init__(self, series: MapSeries, totals: MetricTotals, journal_table: str) -> None:
        super().__init__(series, totals, journal_table)
        self._unread: Counter[bytes] = Counter()

    def restore(self, tables: Tables) -> None:
        self._unread.update({bytes.fromhex(key): count for key, [count] in tables.get(self._journal_table, {}).items()})

    def add(self, keys: Iterable[bytes]) -> None:
        """Count records, and note them for the journal."""
        for key, count in Counter(keys).items():
            self._unread[key] += count
            self.totals.changes.add(self._journal_table, key.hex(), [count])

    def read(self, names: Names, now: float) -> None:
        for key in list(self._unread):
            try:
                cell = self._series.cell(key, names)
            except NameNotReady:
                self.totals.awaits_names = True
                continue
            except ValueError as error:
                self._note_error(error)
                cell = None
            count = self._unread.pop(key)
            self.totals.changes.set(self._journal_table, key.hex(), None)
            if cell:
                self.totals.add(self.totals.row(cell[0], now), 0, count, now)
