"""`gauge`: the last value seen."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.language.updates import KeepLatest, Update
from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.spec import MeasureSpec


class Gauge(Measure):
    """Its columns are the number of hits, the value and its time.

    The time decides between CPUs, and between keys that print alike.
    """

    name = "gauge"
    help = "The last value"
    type = "gauge"
    options = ("value", "unit", "scale")
    allows_negative = True
    keeps_latest = True

    def columns(self, spec: MeasureSpec) -> int:
        return 3

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        return (KeepLatest(count_word=0, value_word=1, time_word=2),)

    def exported(self, spec: MeasureSpec, family: Family) -> Family:
        return replace(family, columns=family.columns[1:2])


MEASURES = [Gauge()]
