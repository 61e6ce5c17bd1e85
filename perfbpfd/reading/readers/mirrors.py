"""Reading maps whose series another tool defines: as they stand, or as a count of their records."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from perfbpfd.kernel import bpf
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.base import NameNotReady
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.running.state.changes import Tables

if TYPE_CHECKING:
    from perfbpfd.probes.ebpf_exporter.series import Cell, MapSeries

log = logging.getLogger(__name__)


class _Decoded:
    """A metric whose labels are decoded from a map's keys. It counts the keys that cannot be."""

    def __init__(self, series: MapSeries, totals: MetricTotals, journal_table: str) -> None:
        self.totals = totals
        self.journal_table = journal_table
        self.topics: set[Topic | None] = set(series.topics)
        self.errors = 0
        self._series = series

    def _note_error(self, error: ValueError) -> None:
        if not self.errors:
            log.warning("%s has a key that cannot be decoded: %s", self._series.name, error)
        self.errors += 1

    def forget_labels(self) -> None:
        """A key keeps its labels. New ones would move all that it has counted to another series."""


class Mirror(_Decoded):
    """A map whose series show its values as they are now. The map holds the totals, so they outlast a restart."""

    def __init__(self, series: MapSeries, table: bpf.Map, totals: MetricTotals, journal_table: str) -> None:
        super().__init__(series, totals, journal_table)
        self._table = table
        self._cells: dict[bytes, Cell | None] = {}

    def restore(self, tables: Tables) -> None:
        """Take up the names of things that may have gone since, such as cgroups."""
        stored = tables.get(self.journal_table, {}).items()
        self._cells = {bytes.fromhex(key): (tuple(labels), column) for key, (labels, column) in stored}

    def label_sets(self) -> Iterable[LabelSet]:
        return self.totals.ledger.labels

    def _note_cell(self, key: bytes, cell: Cell | None) -> None:
        if self.topics:
            self.totals.changes.set(self.journal_table, key.hex(), cell)

    def read(self, names: Names, now: float) -> None:
        # The zeros of so large an array would take the series of the entries that are in use.
        skip_unused = self._table.spec.entries > self.totals.ledger.max_series
        values = dict(self._series.entries(self._table, skip_unused))
        for key in self._cells.keys() - values.keys():
            del self._cells[key]
            self._note_cell(key, None)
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
                row = self.totals.row(labels, now)
                if column is not None:
                    self.totals.ledger.columns[column][row] += values[key]


class RecordCounts(_Decoded):
    """A perf event array whose records are keys, and count 1 each. Its stream adds to `unread`."""

    def __init__(self, series: MapSeries, unread: Counter[bytes], totals: MetricTotals, journal_table: str) -> None:
        super().__init__(series, totals, journal_table)
        self._unread = unread

    def restore(self, tables: Tables) -> None:
        """There is nothing to do: all that was read is in the totals."""

    def label_sets(self) -> Iterable[LabelSet]:
        return ()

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
            if cell:
                self.totals.add(self.totals.row(cell[0], now), 0, count, now)
