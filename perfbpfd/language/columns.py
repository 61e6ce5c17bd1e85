"""Named values as a program laid them out, and the way back to labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perfbpfd.language.layout import Layout
from perfbpfd.language.values import Names, Printer, Shown

LabelSet = tuple[str, ...]


@dataclass(frozen=True)
class CapturedColumn:
    """Positions are those of the unpacked tuple."""

    name: str
    printer: Printer
    position: int
    # For a column with a `map`: where the number of its text is, counted from 1. 0 leaves the value as it is.
    fold_position: int | None = None
    texts: tuple[str, ...] = ()
    # For a read that may fail: the position of the word of failures, and this column's bit in it.
    fault: tuple[int, int] | None = None

    def show(self, row: Sequence[Any], names: Names) -> Shown:
        if self.fault and row[self.fault[0]] >> self.fault[1] & 1:
            return None
        if self.fold_position is not None and row[self.fold_position]:
            return self.texts[int(row[self.fold_position]) - 1]
        return self.printer.show(row[self.position], names)

    def is_gone(self, row: Sequence[Any], names: Names) -> bool:
        folded = self.fold_position is not None and row[self.fold_position]
        return not folded and self.printer.is_gone(row[self.position], names)


@dataclass(frozen=True)
class Captured:
    layout: Layout
    columns: tuple[CapturedColumn, ...]


def label_set(columns: Sequence[CapturedColumn], row: Sequence[Any], names: Names) -> LabelSet:
    """What could not be read is an empty label."""
    shown = (column.show(row, names) for column in columns)
    return tuple("" if value is None else str(value) for value in shown)
