"""One metric of a running probe: its ledger, and the part of the journal that holds its totals."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from perfbpfd.outputs.export.family import Exemplar, Family
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.reading.readers.ledger import Ledger
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.state import names
from perfbpfd.running.state.changes import Changes, Tables


class MetricTotals:
    """The ledger of a probe's metric at `position`, with its journal.

    The journal does not follow every hit. It holds what has been added to each row for good, and a reader
    notes there which of the kernel's words hold the rest.
    """

    def __init__(self, shape: MetricShape, position: int, max_series: int, changes: Changes) -> None:
        self.shape = shape
        self.position = position
        self.changes = changes
        self.ledger = Ledger(shape.width, len(shape.labels), shape.max_stacks or max_series)
        self._exemplars: dict[tuple[LabelSet, int], Exemplar] = {}
        self._totals_table, self._latest_table = names.totals_table(position), names.latest_table(position)
        self._began_table = names.began_table(position)
        # The latest Unix time at which every hit had its row, or 0 if that is not known. A row that is made later
        # began then: Prometheus takes that time only if it lies before the scrape that first shows the row.
        self.complete_at = 0.0
        # Readers set this when they leave hits for later, since a name is not at hand.
        self.awaits_names = False

    def restore(self, tables: Tables, now: float) -> None:
        """Fill the ledger from a journal's tables."""
        for table, columns in (
            (self._totals_table, self.ledger.columns),
            (self._latest_table, self.ledger.columns[1:]),
        ):
            for labels, numbers in tables.get(table, {}).items():
                row = self.ledger.row_without_limit(labels, now)
                for column, number in zip(columns, numbers, strict=False):
                    column[row] = number
        for labels, began in tables.get(self._began_table, {}).items():
            self.ledger.began[self.ledger.row_without_limit(labels, now)] = began

    def row(self, labels: LabelSet | None, now: float) -> int:
        """As the ledger's, but a new row gets the time at which it began."""
        ledger = self.ledger
        rows_before, row = len(ledger.labels), ledger.row(labels, now)
        if row == rows_before and self.complete_at and self.shape.shows_beginnings:
            self.set_beginning(row, self.complete_at)
        return row

    def set_beginning(self, row: int, unix_time: float) -> None:
        """Say when a series began, or with 0 that this is not known."""
        self.ledger.began[row] = unix_time
        self.changes.set(self._began_table, self.ledger.labels[row], unix_time or None)

    def note_read(self, unix_time: float) -> None:
        """All readers have read what the kernel had at this time."""
        if not self.awaits_names:
            self.complete_at = unix_time
        self.awaits_names = False

    def add(self, row: int, column: int, amount: int, now: float) -> None:
        """Add to one number of the ledger, for good."""
        self.ledger.columns[column][row] += amount
        self.ledger.last_grown[row] = now
        self.note_added(row, [amount if each == column else 0 for each in range(self.shape.width)])

    def note_added(self, row: int, amounts: Sequence[int]) -> None:
        """Note for the journal that these amounts, which the ledger has already, belong to the row for good."""
        labels = self.ledger.labels[row]
        if self.shape.keeps_latest:
            _, values, times = self.ledger.columns
            self.changes.add(self._totals_table, labels, amounts[:1])
            self.changes.set(self._latest_table, labels, [values[row], times[row]])
        else:
            self.changes.add(self._totals_table, labels, amounts)

    def keep_exemplar(self, row: int, bucket: int, exemplar: Exemplar) -> None:
        """Several keys may feed a row, and the latest hit of them all is kept."""
        key = self.ledger.labels[row], bucket
        self._exemplars[key] = max(exemplar, self._exemplars.get(key, exemplar))

    def move_to_overflow(self, rows: Collection[int], now: float) -> None:
        """Add to the overflow series what these rows have, just before they are removed."""
        overflow, columns = self.ledger.row(None, now), self.ledger.columns
        amounts = [sum(column[row] for row in rows) for column in columns]
        for column, amount in zip(columns, amounts, strict=True):
            column[overflow] += amount
        self.note_added(overflow, amounts)

    def remove(self, rows: Collection[int]) -> list[int]:
        """Remove series from the ledger and the journal. Returns each old row's new number."""
        leaving = {self.ledger.labels[row] for row in rows}
        self._exemplars = {key: exemplar for key, exemplar in self._exemplars.items() if key[0] not in leaving}
        for row in rows:
            self.changes.set(self._totals_table, self.ledger.labels[row], None)
            if self.shape.keeps_latest:
                self.changes.set(self._latest_table, self.ledger.labels[row], None)
            if self.ledger.began[row]:
                self.changes.set(self._began_table, self.ledger.labels[row], None)
        return self.ledger.remove(rows)

    def clear(self) -> None:
        """Start with an empty ledger. This is for totals that are not in the journal."""
        self.ledger = Ledger(self.shape.width, len(self.shape.labels), self.ledger.max_series)

    def overflowed_hits(self) -> int:
        row = self.ledger.overflow_row
        return sum(column[row] for column in self.ledger.columns[: self.shape.tallies]) if row >= 0 else 0

    def family(self) -> Family:
        shape = self.shape
        series, columns = self.ledger.snapshot()
        heading = shape.name, shape.type, shape.help, shape.labels
        exemplars, began = dict(self._exemplars), tuple(self.ledger.began)
        return shape.exported(Family(*heading, series, columns, shape.factor, shape.bounds, exemplars, began=began))
