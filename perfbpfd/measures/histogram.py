"""`histogram`: a value's distribution, with inclusive bounds and an exact sum."""

from __future__ import annotations

from perfbpfd.base.quantities import U64
from perfbpfd.language.updates import CountInBucket, Update
from perfbpfd.measures.base import Measure
from perfbpfd.measures.spec import MeasureSpec


class Histogram(Measure):
    """Its columns are the buckets, of which the last has no bound, and then the sum.

    There is no column for the count: it is the sum of the buckets, so the two can never differ.
    """

    name = "histogram"
    help = "The distribution of a value"
    type = "histogram"
    options: tuple[str, ...] = ("value", "unit", "scale", "buckets", "exemplar")

    def columns(self, spec: MeasureSpec) -> int:
        return len(spec.bounds) + 2

    def tallies(self, spec: MeasureSpec) -> int:
        return len(spec.bounds) + 1

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        limits = tuple(min(bound // spec.factor, U64) for bound in spec.bounds)
        return self.add_value(spec, column=self.tallies(spec)), CountInBucket(limits)


MEASURES = [Histogram()]
