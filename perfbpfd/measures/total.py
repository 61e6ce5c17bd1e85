"""`sum`: add up a value."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.language.code import Code
from perfbpfd.measures.base import Measure
from perfbpfd.measures.spec import MeasureSpec


class Sum(Measure):
    name = "sum"
    help = "The sum of a value"
    options = ("value", "unit", "scale")

    def columns(self, spec: MeasureSpec) -> int:
        return 2

    def update(self, code: Code, spec: MeasureSpec, value: str) -> None:
        code.emit(f"ADD_SERIES(series[1], {value});", "ADD_SERIES(series[0], 1);")

    def exported(self, columns: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        return columns[1:]


MEASURES = [Sum()]
