"""What the daemon knew at one moment. Never changed once made, so any thread may read it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from perfbpfd.language.columns import LabelSet

# Every label of the series that takes the hits of label sets past `max_series` has this value.
OVERFLOW = "__overflow__"


@dataclass(frozen=True)
class Family:
    """A metric. Each of `columns` has a number for each of `series`.

    A counter or gauge has one column. A histogram has one a bucket (not cumulative, the last for
    +Inf) and then the sum, if that is known. Values and sums are exported times `factor`.
    """

    name: str
    type: str
    help: str
    labels: tuple[str, ...]
    series: tuple[LabelSet, ...]
    columns: Sequence[Sequence[int]]
    factor: Fraction = Fraction(1)
    bounds: tuple[Fraction, ...] = ()

    @property
    def has_sum(self) -> bool:
        return len(self.columns) > len(self.bounds) + 1

    def scaled(self, column: Sequence[int]) -> Sequence[float]:
        top, bottom = self.factor.numerator, self.factor.denominator
        if bottom == 1:
            return column if top == 1 else [number * top for number in column]
        return [number * top / bottom for number in column]


def single(name: str, type_: str, help_: str, value: int, **labels: str) -> Family:
    return Family(name, type_, help_, tuple(labels), (tuple(labels.values()),), ((value,),))


@dataclass(frozen=True)
class ProbeStatus:
    """`books` lacks whatever cannot be known."""

    name: str
    help: str
    hook: str
    state: str
    reason: str
    cause: str
    warnings: tuple[str, ...] = ()
    chosen: tuple[str, ...] = ()
    books: Mapping[str, int] = field(default_factory=dict)
    lost: Mapping[str, int] = field(default_factory=dict)
    families: tuple[Family, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    time: float
    ready: bool
    probes: tuple[ProbeStatus, ...]
    families: tuple[Family, ...]
