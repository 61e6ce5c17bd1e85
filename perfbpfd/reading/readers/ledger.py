"""The ledger: a metric's totals by label set. They only grow, whatever becomes of the kernel's keys."""

from __future__ import annotations

from collections.abc import Container, Sequence

from perfbpfd.outputs.export.family import OVERFLOW
from perfbpfd.probes.language.columns import LabelSet

# In a full ledger, the series of a dead process or cgroup makes room once it has been idle this long.
MAKE_ROOM_AFTER = 600.0
# Pods come and go all day. Theirs go sooner, and before the ledger is full, so that no new pod has to overflow.
MAKE_ROOM_FOR_PODS_AFTER = 60.0
_NEARLY_FULL = 0.75
NO_ROW = -1


class Ledger:
    """A table with one row per label set, and one column per number that the measure keeps.

    Readers add the growth of each key in the kernel to the row of the labels that the key prints as.
    """

    def __init__(self, width: int, label_count: int, max_series: int) -> None:
        self.max_series = max_series
        self.columns: list[list[int]] = [[] for _ in range(width)]
        # Each row's label set, and when it last grew.
        self.labels: list[LabelSet] = []
        self.last_grown: list[float] = []
        # The Unix time at which each row began, or 0 if that is not known.
        self.began: list[float] = []
        self._overflow = (OVERFLOW,) * label_count
        self._rows: dict[LabelSet, int] = {}
        self._series: tuple[LabelSet, ...] | None = None

    def __len__(self) -> int:
        """The number of label sets that count against `max_series`."""
        return len(self._rows) - (self.overflow_row != NO_ROW)

    @property
    def overflow_row(self) -> int:
        return self.find(self._overflow) if self._overflow else NO_ROW

    @property
    def is_nearly_full(self) -> bool:
        return len(self) >= _NEARLY_FULL * self.max_series

    def find(self, labels: LabelSet) -> int:
        """The row of a label set, or NO_ROW."""
        return self._rows.get(labels, NO_ROW)

    def row(self, labels: LabelSet | None, now: float) -> int:
        """The row for a label set, made if need be. It is the overflow row for None, or if there is no room."""
        if labels is None or (labels not in self._rows and len(self) >= self.max_series):
            labels = self._overflow
        return self.row_without_limit(labels, now)

    def row_without_limit(self, labels: LabelSet, now: float) -> int:
        """The row for a label set, made even past `max_series`, as a series needs that had one before a restart."""
        if labels not in self._rows:
            self._rows[labels] = len(self._rows)
            self.labels.append(labels)
            self.last_grown.append(now)
            self.began.append(0.0)
            for column in self.columns:
                column.append(0)
            self._series = None
        return self._rows[labels]

    def idle_rows(self, now: float, expire: float | None, fed: Container[int], of_pods: bool = False) -> set[int]:
        """The rows that should go: the expired ones and, in a full ledger, old ones that no key feeds any more."""
        idle: set[int] = set()
        if expire:
            idle.update(row for row, grown in enumerate(self.last_grown) if now - grown >= expire)
        if self.is_nearly_full if of_pods else len(self) >= self.max_series:
            least_idle = MAKE_ROOM_FOR_PODS_AFTER if of_pods else MAKE_ROOM_AFTER
            old = (row for row, grown in enumerate(self.last_grown) if now - grown >= least_idle)
            idle.update(row for row in old if row not in fed)
        return idle - {self.overflow_row}

    def remove(self, rows: Container[int]) -> list[int]:
        """Remove rows. Returns each old row's new number, or NO_ROW."""
        kept = [row for row in range(len(self.labels)) if row not in rows]
        new_numbers = [NO_ROW] * len(self.labels)
        for new, old in enumerate(kept):
            new_numbers[old] = new
        self.columns = [[column[row] for row in kept] for column in self.columns]
        self.labels = [self.labels[row] for row in kept]
        self.last_grown = [self.last_grown[row] for row in kept]
        self.began = [self.began[row] for row in kept]
        self._rows = {labels: row for row, labels in enumerate(self.labels)}
        self._series = None
        return new_numbers

    def snapshot(self) -> tuple[tuple[LabelSet, ...], Sequence[Sequence[int]]]:
        """The label sets, and a copy of the columns. The former is one object for as long as the rows stay."""
        if self._series is None:
            self._series = tuple(self.labels)
        return self._series, [tuple(column) for column in self.columns]
