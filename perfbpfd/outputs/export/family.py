"""One metric with all its series, as it was at one moment."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from fractions import Fraction
from typing import NamedTuple

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language.columns import LabelSet

# Every label of the series that takes the hits of label sets past `max_series` has this value.
OVERFLOW = "__overflow__"
# OpenMetrics allows this many in the names and values of an exemplar's labels together.
MOST_EXEMPLAR_CHARACTERS = 128


class Exemplar(NamedTuple):
    """One hit: its Unix time, its value in the kernel's unit, and its labels."""

    time: float
    value: int
    labels: tuple[tuple[str, str], ...]

    def fitting_labels(self, length: Callable[[str], int] = len) -> list[tuple[str, str]]:
        """Its labels, with the longest values cut until all fit what Prometheus takes. `length` measures a value."""
        room = MOST_EXEMPLAR_CHARACTERS - sum(len(name) for name, _ in self.labels)
        values = {}
        for done, (name, value) in enumerate(sorted(self.labels, key=lambda pair: length(pair[1]))):
            values[name] = _cut(value, room // (len(self.labels) - done), length)
            room -= length(values[name])
        return [(name, values[name]) for name, _ in self.labels]


def _cut(text: str, room: int, length: Callable[[str], int]) -> str:
    """The text if it fits the room, or else as much of it as fits with an ellipsis."""
    if length(text) <= room:
        return text
    kept = text[: room - 1]
    while kept and length(kept) >= room:
        kept = kept[:-1]
    return kept + "…"


class NativeBuckets(NamedTuple):
    """The hits of a native histogram, with a number for each series in each column."""

    zeros: Sequence[int]
    # By Prometheus's number of the bucket, rising. Buckets in which no series has a hit are left out.
    columns: Mapping[int, Sequence[int]]


@frozen
class Family:
    """A metric. Each of `columns` has one number for each of `series`.

    A counter or a gauge has one column. A histogram has one per bucket (not cumulative, the last for +Inf), and
    then the sum if that is known. Values and sums are exported times `factor`.
    """

    name: str
    type: str
    help: str
    labels: tuple[str, ...]
    series: tuple[LabelSet, ...]
    columns: Sequence[Sequence[int]]
    factor: Fraction = Fraction(1)
    bounds: tuple[Fraction, ...] = ()
    # By label set and bucket.
    exemplars: Mapping[tuple[LabelSet, int], Exemplar] = field(default_factory=dict)
    native: NativeBuckets | None = None
    # For each series, the Unix time at which it began from 0, or 0 if that is not known. It may be empty if none is.
    began: tuple[float, ...] = ()
    # How the text formats write each bound, if not as Prometheus's client for Python does.
    bound_texts: tuple[str, ...] = ()

    @property
    def has_sum(self) -> bool:
        return len(self.columns) > len(self.bounds) + 1

    def scaled(self, column: Sequence[int]) -> Sequence[float]:
        """A column in the exported unit. Whole numbers stay whole where they can, so that they stay exact."""
        numerator, denominator = self.factor.numerator, self.factor.denominator
        if denominator == 1:
            return column if numerator == 1 else [number * numerator for number in column]
        return [number * numerator / denominator for number in column]

    def total(self, sample: str, labels: Mapping[str, object]) -> float:
        """The sum of the samples that have this name and these labels. For a histogram the name has its suffix."""
        if not sample.startswith(self.name):
            return 0
        suffix, wanted = sample.removeprefix(self.name), {name: str(value) for name, value in labels.items()}
        if not self.bounds:
            return self.scaled([self._sum(self.columns, wanted)])[0] if not suffix else 0
        buckets = self.columns[: len(self.bounds) + 1]
        if suffix == "_sum" and self.has_sum:
            return self.scaled([self._sum(self.columns[-1:], wanted)])[0]
        if suffix == "_count":
            return self._sum(buckets, wanted)
        if suffix == "_bucket":
            edge = wanted.pop("le", None)
            edges = enumerate([*map(float, self.bounds), float("inf")])
            return sum(self._sum(buckets[: n + 1], wanted) for n, each in edges if edge is None or each == float(edge))
        return 0

    def _sum(self, columns: Sequence[Sequence[int]], wanted: Mapping[str, str]) -> int:
        def matches(series: LabelSet) -> bool:
            return wanted.items() <= dict(zip(self.labels, series, strict=True)).items()

        rows = [row for row, series in enumerate(self.series) if matches(series)]
        return sum(column[row] for column in columns for row in rows)


def single(name: str, type_: str, help_: str, value: int, began: float = 0.0, /, **labels: str) -> Family:
    """A family of one series."""
    return Family(name, type_, help_, tuple(labels), (tuple(labels.values()),), ((value,),), began=(began,))
