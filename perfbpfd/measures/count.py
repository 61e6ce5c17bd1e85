"""No measure: count the hits."""

from __future__ import annotations

from perfbpfd.language.code import Code
from perfbpfd.measures.base import Measure
from perfbpfd.measures.spec import MeasureSpec


class Count(Measure):
    name = "count"
    help = "Hits"

    def columns(self, spec: MeasureSpec) -> int:
        return 1

    def update(self, code: Code, spec: MeasureSpec, value: str) -> None:
        code.emit("ADD_SERIES(series[0], 1);")


MEASURES = [Count()]
