"""Reading the tables of a user's own program."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence

from perfbpfd.base.quantities import signed
from perfbpfd.export.metric_types import METRIC_TYPES
from perfbpfd.kernel import bpf
from perfbpfd.language.columns import LabelSet, label_set
from perfbpfd.language.values import Names, Topic
from perfbpfd.loaders.tables import ExportedMap
from perfbpfd.readers.cgroups import NameNotReady
from perfbpfd.readers.metrics import MetricTotals
from perfbpfd.state import names as stored
from perfbpfd.state.changes import Tables

# The kernel pads each CPU's value in a per-CPU map to a multiple of this.
_VALUE_ALIGNMENT = 8


class _Table:
    """One table, as one metric.

    The program owns the table, and may delete a key or lower its value at any time. A value that has fallen is
    taken to have begun again from 0, and all growth goes into the journal as it is read.
    """

    def __init__(self, exported: ExportedMap, table: bpf.Map, totals: MetricTotals, journal_table: str) -> None:
        self.exported = exported
        self.totals = totals
        self.journal_table = journal_table
        self.seen: dict[bytes, int] = {}
        self.labels: dict[bytes, LabelSet] = {}
        self._table = table

    def _value(self, raw: bytes) -> int:
        """A key's value, summed over CPUs if the table has one for each."""
        value, position = self.exported.value, self.exported.value_position
        stride = value.size + -value.size % _VALUE_ALIGNMENT
        return sum(signed(value.row(raw, offset)[position]) for offset in range(0, len(raw), stride))

    def _column(self, key: bytes) -> int:
        """The ledger column of a key: for a histogram its bucket, and otherwise the only one."""
        exported = self.exported
        if exported.bucket_position is None:
            return 0
        slot = signed(exported.key.row(key)[exported.bucket_position])
        # bpf_log2l() has no use for slot 0.
        bucket = slot if exported.export.linear else slot - 1
        return min(max(bucket, 0), self.totals.shape.width - 1)

    def _row(self, key: bytes, names: Names, now: float) -> int | None:
        """The ledger row of a key; None while a name in it is being looked up."""
        if key not in self.labels:
            try:
                self.labels[key] = label_set(self.exported.labels, self.exported.key.row(key), names)
            except NameNotReady:
                self.totals.awaits_names = True
                return None
        return self.totals.row(self.labels[key], now)

    def read(self, names: Names, now: float) -> None:
        values = {key: self._value(raw) for key, raw in self._table.items()}
        if METRIC_TYPES[self.totals.shape.type].is_cumulative:
            self._add_growth(values, names, now)
        else:
            self._show_values(values, names, now)
        self.labels = {key: labels for key, labels in self.labels.items() if key in values}

    def _show_values(self, values: Mapping[bytes, int], names: Names, now: float) -> None:
        self.totals.clear()
        for key, value in values.items():
            if (row := self._row(key, names, now)) is not None:
                self.totals.ledger.columns[0][row] += value

    def _add_growth(self, values: Mapping[bytes, int], names: Names, now: float) -> None:
        ledger, changes = self.totals.ledger, self.totals.changes
        for key, value in values.items():
            before = self.seen.get(key, 0)
            if value == before:
                continue
            # All that can fail comes first, so that growth is never added without being remembered as read.
            column, row = self._column(key), self._row(key, names, now)
            if row is None:
                continue
            amounts = [0] * len(ledger.columns)
            amounts[column] = max(value - before if value > before else value, 0)
            ledger.columns[column][row] += amounts[column]
            ledger.last_grown[row] = now
            self.seen[key] = value
            self.totals.note_added(row, amounts)
            changes.set(self.journal_table, key.hex(), value)
        for key in self.seen.keys() - values.keys():
            del self.seen[key]
            changes.set(self.journal_table, key.hex(), None)


class TablesReader:
    """A MapsReader for the tables of a user's program, whose maps are stored under `content`."""

    def __init__(
        self,
        content: str,
        exported: Sequence[ExportedMap],
        maps: Mapping[int, bpf.Map],
        metrics: Sequence[MetricTotals],
    ) -> None:
        self._tables = [
            _Table(each, maps[each.placeholder], totals, stored.keys_table(content, totals.position))
            for each, totals in zip(exported, metrics, strict=True)
        ]

    def restore(self, tables: Tables) -> None:
        for table in self._tables:
            table.seen = {bytes.fromhex(key): value for key, value in tables.get(table.journal_table, {}).items()}

    def read(self, names: Names, now: float) -> None:
        for table in self._tables:
            table.read(names, now)

    def books(self) -> dict[str, int]:
        """It has none: only the program knows how often it ran."""
        return {}

    def topics(self) -> set[Topic | None]:
        return {column.printer.topic for table in self._tables for column in table.exported.labels}

    def forget_labels(self) -> None:
        for table in self._tables:
            table.labels = {}

    def sweep(self, metric: int, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        """The keys are the program's, so none is freed."""
        table = self._tables[metric]
        fed.update(map(table.totals.ledger.find, table.labels.values()))
        return iter(())

    def release_rows(self, metric: int, rows: Container[int]) -> None:
        """There is nothing to do: a key's row is looked up each time that it grows."""

    def renumber(self, metric: int, new_numbers: Sequence[int]) -> None:
        """There is nothing to do, as for `release_rows`."""

    def close(self) -> None:
        for table in self._tables:
            table.totals.changes.drop(table.journal_table)
