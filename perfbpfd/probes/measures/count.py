"""No measure: count the hits."""

from __future__ import annotations

from perfbpfd.probes.language.updates import CountHit, Update
from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.spec import MeasureSpec


class Count(Measure):
    """Its one column is the number of hits."""

    name = "count"
    help = "Hits"

    def columns(self, spec: MeasureSpec) -> int:
        return 1

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        return (CountHit(0),)


MEASURES = [Count()]
