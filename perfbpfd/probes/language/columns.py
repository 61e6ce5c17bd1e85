"""Labels and event fields as a program captured them, and how they are printed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.values import Names, Printer, Shown

LabelSet = tuple[str, ...]


@frozen
class CapturedColumn:
    """One label or event field. Its positions are those of the row, which is the unpacked key or record."""

    name: str
    printer: Printer
    position: int
    # For a column with a `map`: where the number of its text is, counted from 1. 0 leaves the value as it is.
    fold_position: int | None = None
    texts: tuple[str, ...] = ()
    # For a read that may fail: the position of the word of failures, and this column's bit in it.
    fault: tuple[int, int] | None = None

    def show(self, row: Sequence[Any], names: Names) -> Shown:
        """The printed value, or None if it could not be read."""
        if self.fault:
            position, bit = self.fault
            if row[position] & (1 << bit):
                return None
        if self.fold_position is not None and row[self.fold_position]:
            return self.texts[int(row[self.fold_position]) - 1]
        return self.printer.show(row[self.position], names)

    def is_gone(self, row: Sequence[Any], names: Names) -> bool:
        """Whether the value names something that has ended, such as a process."""
        folded = self.fold_position is not None and row[self.fold_position]
        return not folded and self.printer.is_gone(row[self.position], names)


def label_set(columns: Sequence[CapturedColumn], row: Sequence[Any], names: Names) -> LabelSet:
    """The labels of a key. What could not be read is an empty label."""
    shown = (column.show(row, names) for column in columns)
    return tuple("" if value is None else str(value) for value in shown)
