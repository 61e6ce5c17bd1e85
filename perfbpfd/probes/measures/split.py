"""The metric that `split` adds to a timed call: how long its thread ran, waited for a CPU, and was blocked."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.language.updates import AddSplit, CountHit, Update
from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.spec import SPLIT, MeasureSpec

STATE_LABEL = "state"
# In the order of their columns. prelude/split.h has a variable of each name.
STATES = ("running", "runnable", "blocked")


class Split(Measure):
    """Its columns are the number of hits, and then the nanoseconds in each state."""

    name = SPLIT
    help = "Where the time of the calls went"

    def columns(self, spec: MeasureSpec) -> int:
        return 1 + len(STATES)

    def updates(self, spec: MeasureSpec) -> tuple[Update, ...]:
        return AddSplit(first_word=1, states=STATES), CountHit(0)

    def exported(self, spec: MeasureSpec, family: Family) -> Family:
        """Each series becomes one for each state."""
        times = [time for row in zip(*family.columns[1:], strict=True) for time in row]
        return replace(
            family,
            labels=(*family.labels, STATE_LABEL),
            series=tuple((*labels, state) for labels in family.series for state in STATES),
            columns=(times,),
            began=tuple(began for began in family.began for _ in STATES),
        )


MEASURES = [Split()]
