"""What a measure is."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.language.code import Code
from perfbpfd.measures.spec import MeasureSpec


class Measure:
    """A series is a few words in the kernel. The first `tallies` of them add up to the hits that it took."""

    name: str
    help: str
    type = "counter"
    # The keys that it takes, of those that config/measure.py can read.
    options: tuple[str, ...] = ()
    # Its value, where the user does not choose it.
    implied_value: str | None = None
    allows_negative = False
    # Whether the words after the first are a value and its time, not totals.
    keeps_latest = False

    def columns(self, spec: MeasureSpec) -> int:
        raise NotImplementedError

    def tallies(self, spec: MeasureSpec) -> int:
        return 1

    def update(self, code: Code, spec: MeasureSpec, value: str) -> None:
        """Write C that records one hit in `series`, an array of words. Adds go through ADD_SERIES."""
        raise NotImplementedError

    def exported(self, columns: Sequence[Sequence[int]]) -> Sequence[Sequence[int]]:
        """Of the words' totals, the columns of the metric's Family."""
        return columns

    def metric(self, name: str, spec: MeasureSpec) -> str:
        return "_".join(filter(None, ("perfbpfd", name, spec.unit, "total" if self.type == "counter" else "")))
