"""The gauges of `outstanding`, which are the sums of its accounts as they stand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from perfbpfd.probes.language.columns import LabelSet, label_set
from perfbpfd.probes.language.values import Names
from perfbpfd.reading.readers.base import MetricReader, NameNotReady
from perfbpfd.reading.readers.item_tables import COUNT, SUM, ItemTables
from perfbpfd.reading.readers.metrics import MetricTotals


class ItemGauges(MetricReader):
    """Fills the gauge of the number of items and, if there is a second, that of their values.

    An account keeps its labels when names change, since what it holds began under the old ones.
    """

    def __init__(self, tables: ItemTables, gauges: Sequence[MetricTotals]) -> None:
        self.totals = gauges[0]
        self.topics = {column.printer.topic for column in tables.layout.account.format.columns}
        # By the id of each account. It is replaced whole, so any thread may read it.
        self.labels: dict[int, LabelSet] = {}
        self._tables = tables
        self._gauges = gauges

    def read(self, names: Names, now: float) -> None:
        accounts, known, columns = self._tables.accounts(), self.labels, self._tables.layout.account.format.columns
        labels = {}
        for account_id, row in accounts.items():
            try:
                labels[account_id] = known.get(account_id) or label_set(columns, row, names)
            except NameNotReady:
                self.totals.awaits_names = True
        self.labels = labels
        # If not all fit, series that hold something come first, and among those the ones that exist.
        existing = set(self.totals.ledger.labels)
        in_order = sorted(labels, key=lambda each: (not accounts[each][COUNT], labels[each] not in existing))
        for gauge, field in zip(self._gauges, (COUNT, SUM), strict=False):
            gauge.clear()
            ledger = gauge.ledger
            if not columns:
                ledger.row((), now)
            for account_id in in_order:
                if accounts[account_id][COUNT] or len(ledger) < ledger.max_series:
                    ledger.columns[0][ledger.row(labels[account_id], now)] += accounts[account_id][field]

    def sweep(self, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        fed.update(range(len(self.totals.ledger.labels)))
        return iter(())
