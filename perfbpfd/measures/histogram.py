"""`histogram`: a value's distribution, with inclusive bounds and an exact sum."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.quantities import U64
from perfbpfd.language.code import Code, literal
from perfbpfd.measures.base import Measure
from perfbpfd.measures.spec import MeasureSpec


def _search(value: str, limits: Sequence[int], first: int) -> str:
    if not limits:
        return str(first)
    middle = len(limits) // 2
    below = _search(value, limits[:middle], first)
    above = _search(value, limits[middle + 1 :], first + middle + 1)
    return f"({value} <= {literal(limits[middle])} ? {below} : {above})"


class Histogram(Measure):
    """There is no word for the count: it is the sum of the buckets, so the two can never differ."""

    name = "histogram"
    help = "The distribution of a value"
    type = "histogram"
    options: tuple[str, ...] = ("value", "unit", "scale", "buckets")

    def columns(self, spec: MeasureSpec) -> int:
        return len(spec.bounds) + 2

    def tallies(self, spec: MeasureSpec) -> int:
        return len(spec.bounds) + 1

    def update(self, code: Code, spec: MeasureSpec, value: str) -> None:
        limits = [min(bound // spec.factor, U64) for bound in spec.bounds]
        bucket = code.let(_search(value, limits, 0))
        code.emit(f"ADD_SERIES(series[{len(limits) + 1}], {value});", f"ADD_SERIES(series[{bucket}], 1);")


MEASURES = [Histogram()]
