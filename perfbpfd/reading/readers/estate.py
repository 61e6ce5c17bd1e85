"""Moving totals from a probe's former metrics to today's of the same names, which may be another probe's."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from perfbpfd.compiling.compiler.description import Book
from perfbpfd.probes.language.columns import LabelSet
from perfbpfd.reading.readers.books import pending_calls
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.totals import ProbeTotals


class _Row(NamedTuple):
    numbers: list[int]
    began: float


class Estate:
    """What former metrics have counted, and how much of that has reached their heirs. The loop owns it."""

    def __init__(self) -> None:
        # By the name and the labels of a metric.
        self._unclaimed: dict[tuple[str, tuple[str, ...]], dict[LabelSet, _Row]] = {}
        self._claimed: dict[tuple[str, LabelSet], list[int]] = {}
        self._claimed_books: dict[str, Counter[str]] = {}

    def take_stock(self, former: ProbeTotals) -> None:
        """Note what a probe's former metrics have now."""
        for metric in former.exported:
            ledger = metric.ledger
            rows = zip(ledger.labels, zip(*ledger.columns, strict=True), ledger.began, strict=True)
            stock = {labels: _Row(list(numbers), began) for labels, numbers, began in rows}
            self._unclaimed[metric.shape.name, metric.shape.labels] = stock

    def pay_out(self, heir: ProbeTotals, now: float) -> None:
        """Add to a probe's metrics what those of the same names have counted, and have not yet passed on."""
        for metric in heir.exported:
            for labels, row in self._unclaimed.pop((metric.shape.name, metric.shape.labels), {}).items():
                self._pay_row(metric, labels, row, now)
        heir.write_journal()

    def _pay_row(self, metric: MetricTotals, labels: LabelSet, former: _Row, now: float) -> None:
        # A count that has become a sum: each of its hits stood for 1.
        numbers = former.numbers * metric.shape.width if len(former.numbers) == 1 else former.numbers
        claimed = self._claimed.get((metric.shape.name, labels), [0] * len(numbers))
        self._claimed[metric.shape.name, labels] = numbers
        row = metric.ledger.row_without_limit(labels, now)
        metric.set_beginning(row, former.began)
        for column, (number, before) in enumerate(zip(numbers, claimed, strict=True)):
            if number > before:
                metric.add(row, column, number - before, now)

    def pay_books(self, probe: str, former: ProbeTotals, heir: ProbeTotals, is_last: bool) -> None:
        """The same for a probe's books. At the last payment, the starts that still wait are booked as expired."""
        books = Counter(former.books())
        if is_last:
            books[Book.EXPIRED] += pending_calls(books)
        heir.carry(books - self._claimed_books.get(probe, Counter()))
        self._claimed_books[probe] = books
        heir.write_journal()
