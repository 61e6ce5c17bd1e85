"""`histogram`: a value's distribution, with inclusive bounds and an exact sum."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base.quantities import U64
from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.language import native_buckets
from perfbpfd.probes.language.updates import CountInBucket, Update
from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.native import split_cells
from perfbpfd.probes.measures.spec import MeasureSpec


def _limits(spec: MeasureSpec) -> tuple[int, ...]:
    """The largest of the kernel's values that each bucket takes."""
    return tuple(min(bound // spec.factor, U64) for bound in spec.bounds)


class Histogram(Measure):
    """Its columns are the buckets, of which the last has no bound, and then the sum. A native one has cells
    in place of buckets.

    There is no column for the count: it is the sum of the buckets, so the two can never differ.
    """

    name = "histogram"
    help = "The distribution of a value"
    type = "histogram"
    options: tuple[str, ...] = ("value", "unit", "scale", "buckets", "exemplar")

    def columns(self, spec: MeasureSpec) -> int:
        return self.tallies(spec) + 1

    def tallies(self, spec: MeasureSpec) -> int:
        return len(spec.bounds) + 1 + (native_buckets.LAST_STEP if spec.is_native else 0)

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        native_edges = native_buckets.edges(spec.factor) if spec.is_native else ()
        return self.add_value(spec, column=self.tallies(spec)), CountInBucket(_limits(spec), native_edges)

    def exported(self, spec: MeasureSpec, family: Family) -> Family:
        if not spec.is_native:
            return family
        buckets, native = split_cells(spec.factor, _limits(spec), family.columns)
        return replace(family, columns=[*buckets, family.columns[-1]], native=native)


MEASURES = [Histogram()]
