"""`gauge`: the last value seen."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.language.code import Code
from perfbpfd.measures.base import Measure
from perfbpfd.measures.spec import MeasureSpec


class Gauge(Measure):
    name = "gauge"
    help = "The last value"
    type = "gauge"
    options = ("value", "unit", "scale")
    allows_negative = True
    keeps_latest = True

    def columns(self, spec: MeasureSpec) -> int:
        return 3

    def update(self, code: Code, spec: MeasureSpec, value: str) -> None:
        # The time decides between CPUs, and between keys that print alike. The count goes last:
        # a reader that sees it grow finds the value there.
        code.emit(f"ONCE(series[1]) = {value};", "ONCE(series[2]) = now();", "PUBLISH(series[0], 1);")

    def exported(self, columns: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        return columns[1:2]


MEASURES = [Gauge()]
