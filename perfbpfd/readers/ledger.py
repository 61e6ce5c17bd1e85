"""Totals by label set. They only grow, whatever becomes of the kernel's keys."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from perfbpfd.export.snapshot import OVERFLOW
from perfbpfd.language.columns import LabelSet

# In a full ledger, the series of a dead process or cgroup makes room once it has been idle this long.
MAKE_ROOM_AFTER = 600.0


class Ledger:
    """A row a label set, and a column a word of the measure. Readers add each raw key's growth to its row."""

    def __init__(self, width: int, label_count: int, max_series: int) -> None:
        self._max_series = max_series
        self._overflow = (OVERFLOW,) * label_count
        self._rows: dict[LabelSet, int] = {}
        self._series: tuple[LabelSet, ...] | None = None
        self.columns: list[list[int]] = [[] for _ in range(width)]
        # When each row last grew.
        self.touched: list[float] = []
        # Whether rows, or the keys that feed them, have come or gone since the last `dump`.
        self.changed = False

    def __len__(self) -> int:
        """The label sets that count against `max_series`."""
        return len(self._rows) - (self.overflow_row >= 0)

    def row(self, labels: LabelSet | None, now: float) -> int:
        """The row for a label set, which is the overflow row for None or if there is no room."""
        if labels is None or (labels not in self._rows and len(self) >= self._max_series):
            labels = self._overflow
        if labels not in self._rows:
            self._rows[labels] = len(self._rows)
            self.touched.append(now)
            for column in self.columns:
                column.append(0)
            self._series, self.changed = None, True
        return self._rows[labels]

    def find(self, labels: LabelSet) -> int:
        """The row of a label set that has one, else -1."""
        return self._rows.get(labels, -1)

    @property
    def overflow_row(self) -> int:
        return self.find(self._overflow) if self._overflow else -1

    def retire(self, now: float, expire: float | None, keyed: Container[int]) -> list[int] | None:
        """Drop idle series. If any went, returns each old row's new number: -1 if gone, or if it is overflow.

        `keyed` are the rows that some key in the kernel still feeds.
        """
        full = len(self) >= self._max_series
        if not (expire or full):
            return None

        def stays(row: int) -> bool:
            idle = now - self.touched[row]
            return not ((expire and idle >= expire) or (full and idle >= MAKE_ROOM_AFTER and row not in keyed))

        kept = {labels: row for labels, row in self._rows.items() if stays(row) or labels == self._overflow}
        if len(kept) == len(self._rows):
            return None
        moves = [-1] * len(self._rows)
        for new, (labels, old) in enumerate(kept.items()):
            moves[old] = -1 if labels == self._overflow else new
        self.columns = [[column[row] for row in kept.values()] for column in self.columns]
        self.touched = [self.touched[row] for row in kept.values()]
        self._rows = {labels: row for row, labels in enumerate(kept)}
        self._series, self.changed = None, True
        return moves

    def snapshot(self) -> tuple[tuple[LabelSet, ...], Sequence[Sequence[int]]]:
        """The first is the same object for as long as the rows are the same."""
        if self._series is None:
            self._series = tuple(self._rows)
        return self._series, [tuple(column) for column in self.columns]

    def dump(self) -> dict[str, Any]:
        self.changed = False
        return {"series": list(self._rows), "columns": self.columns}

    def restore(self, dumped: dict[str, Any], now: float) -> None:
        self._rows = {tuple(labels): row for row, labels in enumerate(dumped["series"])}
        self.columns = dumped["columns"]
        self.touched = [now] * len(self._rows)
        self._series = None
