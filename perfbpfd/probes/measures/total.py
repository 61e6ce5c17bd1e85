"""`sum`: add up a value."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.language.updates import CountHit, Update
from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.spec import MeasureSpec


class Sum(Measure):
    """Its columns are the number of hits and the sum."""

    name = "sum"
    help = "The sum of a value"
    options = ("value", "unit", "scale")

    def columns(self, spec: MeasureSpec) -> int:
        return 2

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        return self.add_value(spec, column=1), CountHit(0)

    def exported(self, spec: MeasureSpec, family: Family) -> Family:
        return replace(family, columns=family.columns[1:])


MEASURES = [Sum()]
