"""`outstanding`: what has begun and not ended, such as blocks of memory that have not been freed."""

from __future__ import annotations

from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.count import Count
from perfbpfd.probes.measures.spec import OUTSTANDING, MeasureSpec


class Outstanding(Count):
    """In the arena it only counts the starts, for the books. Its gauges come from the tables of prelude/items.h."""

    name = OUTSTANDING
    help = "What has begun and not ended"
    type = "gauge"
    options = ("value", "unit", "scale", "key", "until", "replaces", "max_pending")

    def metric(self, name: str, spec: MeasureSpec) -> str:
        return f"perfbpfd_{name}_outstanding"

    def metrics(self, name: str, spec: MeasureSpec) -> tuple[str, ...]:
        """The number of items and, if they have a value, the sum of that."""
        items = self.metric(name, spec)
        return (items, f"{items}_{spec.unit or 'value'}") if spec.value else (items,)


MEASURES: list[Measure] = [Outstanding()]
