"""One metric of a running probe: its shape, its ledger, and the part of the journal that holds its totals."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from perfbpfd.base.frozen import frozen
from perfbpfd.compiler.check.profile import WEIGHTS
from perfbpfd.config.spec import MetricSpec, ProbeSpec
from perfbpfd.export.family import Exemplar, Family
from perfbpfd.export.metric_types import METRIC_TYPES
from perfbpfd.language.columns import LabelSet
from perfbpfd.loaders.built import Build
from perfbpfd.loaders.tables import ExportedMap, MirroredMap
from perfbpfd.measures import measures
from perfbpfd.readers.ledger import Ledger
from perfbpfd.state import names
from perfbpfd.state.changes import Changes, Tables


@frozen
class MetricShape:
    """All that is known of a metric but its values."""

    name: str
    type: str
    help: str
    labels: tuple[str, ...]
    # How many columns its ledger has, and how many of the first add up to the hits that a series took.
    width: int
    tallies: int = 0
    factor: Fraction = Fraction(1)
    bounds: tuple[Fraction, ...] = ()
    # The columns are a count, the latest value and the time of that.
    keeps_latest: bool = False
    # Makes what a scrape shows from a Family with the columns of the ledger.
    exported: Callable[[Family], Family] = lambda family: family
    # It holds the weights of a profile, and no scrape shows it. Such a one has its own limit on label sets.
    max_stacks: int | None = None
    # Its values are those of a map as it stands, and may fall.
    is_mirror: bool = False
    # The seconds after which an idle series goes, if the probe does not say.
    expire: float | None = None

    @property
    def shows_beginnings(self) -> bool:
        """Whether a scrape tells when each of its series began."""
        return self.max_stacks is None and not self.is_mirror and METRIC_TYPES[self.type].is_cumulative

    def stored(self) -> list[Any]:
        """What must be the same for stored totals to fit this metric, as JSON."""
        return [self.name, list(self.labels), self.width]


def _generated_shape(spec: ProbeSpec, metric: MetricSpec) -> MetricShape:
    measure = measures()[metric.measure.kind]
    return MetricShape(
        name=measure.metric(f"{spec.name}_{metric.name}" if metric.name else spec.name, metric.measure),
        type=measure.type,
        help=metric.help.strip() or spec.help.strip() or f"{measure.help}, at {spec.hook_text}",
        labels=tuple(column.name for column in (*spec.labels, *metric.labels)),
        width=measure.columns(metric.measure),
        tallies=measure.tallies(metric.measure),
        factor=metric.measure.factor,
        bounds=metric.measure.bounds,
        keeps_latest=measure.keeps_latest,
        exported=functools.partial(measure.exported, metric.measure),
    )


def _table_shape(spec: ProbeSpec, table: ExportedMap) -> MetricShape:
    export = table.export
    return MetricShape(
        name=measures()[export.measure.kind].metric(f"{spec.name}_{export.name}", export.measure),
        type=export.type,
        help=export.help.strip() or spec.help.strip() or f"The table {export.map} of the program {spec.name}",
        labels=tuple(column.name for column in table.parts[0].labels),
        width=len(export.measure.bounds) + (2 if export.sum else 1),
        factor=export.measure.factor,
        bounds=export.measure.bounds,
    )


def _mirrored_shape(mirrored: MirroredMap) -> MetricShape:
    series = mirrored.series
    return MetricShape(
        name=series.name,
        type=series.type,
        help=series.metric.help,
        labels=series.labels,
        width=series.width,
        factor=series.factor,
        bounds=series.bounds,
        exported=lambda family: replace(family, bound_texts=series.bound_texts),
        is_mirror=not series.counts_records,
        expire=series.metric.flush_interval,
    )


def shapes_of(build: Build) -> list[MetricShape]:
    """The shapes of a probe's metrics."""
    spec = build.plan.spec
    if build.exports:
        of_tables = [_table_shape(spec, table) for table in build.exports.maps]
        return of_tables or list(map(_mirrored_shape, build.exports.mirrored))
    return generated_shapes(spec)


def generated_shapes(spec: ProbeSpec) -> list[MetricShape]:
    """The same for a probe that is not a user's program. They do not depend on the host."""
    shapes = [_generated_shape(spec, metric) for metric in spec.metrics]
    return shapes + _profile_shapes(spec, shapes[0].labels)


def _profile_shapes(spec: ProbeSpec, labels: tuple[str, ...]) -> list[MetricShape]:
    """Those of the metrics that compiler/tree.py's Profile describes."""
    if spec.profile is None:
        return []
    weights = replace(_generated_shape(spec, MetricSpec(WEIGHTS)), labels=(), max_stacks=spec.profile.max_stacks)
    sampled = replace(weights, name="sampled", labels=() if spec.profile.has_user else (*labels, "function", "stack"))
    return [sampled, replace(weights, name="all")] if spec.sample > 1 else [sampled]


class MetricTotals:
    """The ledger of a probe's metric at `position`, with its journal.

    The journal does not follow every hit. It holds what has been added to each row for good, and a reader
    notes there which of the kernel's words hold the rest.
    """

    def __init__(self, shape: MetricShape, position: int, max_series: int, changes: Changes) -> None:
        self.shape = shape
        self.position = position
        self.changes = changes
        self.ledger = Ledger(shape.width, len(shape.labels), shape.max_stacks or max_series)
        self._exemplars: dict[tuple[LabelSet, int], Exemplar] = {}
        self._totals_table, self._latest_table = names.totals_table(position), names.latest_table(position)
        self._began_table = names.began_table(position)
        # The latest Unix time at which every hit had its row, or 0 if that is not known. A row that is made later
        # began then: Prometheus takes that time only if it lies before the scrape that first shows the row.
        self.complete_at = 0.0
        # Readers set this when they leave hits for later, since a name is not at hand.
        self.awaits_names = False

    def restore(self, tables: Tables, now: float) -> None:
        """Fill the ledger from a journal's tables."""
        for table, columns in (
            (self._totals_table, self.ledger.columns),
            (self._latest_table, self.ledger.columns[1:]),
        ):
            for labels, numbers in tables.get(table, {}).items():
                row = self.ledger.restored_row(labels, now)
                for column, number in zip(columns, numbers, strict=False):
                    column[row] = number
        for labels, began in tables.get(self._began_table, {}).items():
            self.ledger.began[self.ledger.restored_row(labels, now)] = began

    def row(self, labels: LabelSet | None, now: float) -> int:
        """As the ledger's, but a new row gets the time at which it began."""
        ledger = self.ledger
        rows_before, row = len(ledger.labels), ledger.row(labels, now)
        if row == rows_before and self.complete_at and self.shape.shows_beginnings:
            ledger.began[row] = self.complete_at
            self.changes.set(self._began_table, ledger.labels[row], self.complete_at)
        return row

    def note_read(self, unix_time: float) -> None:
        """All readers have read what the kernel had at this time."""
        if not self.awaits_names:
            self.complete_at = unix_time
        self.awaits_names = False

    def add(self, row: int, column: int, amount: int, now: float) -> None:
        """Add to one number of the ledger, for good."""
        self.ledger.columns[column][row] += amount
        self.ledger.last_grown[row] = now
        self.note_added(row, [amount if each == column else 0 for each in range(self.shape.width)])

    def note_added(self, row: int, amounts: Sequence[int]) -> None:
        """Note for the journal that these amounts, which the ledger has already, belong to the row for good."""
        labels = self.ledger.labels[row]
        if self.shape.keeps_latest:
            _, values, times = self.ledger.columns
            self.changes.add(self._totals_table, labels, amounts[:1])
            self.changes.set(self._latest_table, labels, [values[row], times[row]])
        else:
            self.changes.add(self._totals_table, labels, amounts)

    def keep_exemplar(self, row: int, bucket: int, exemplar: Exemplar) -> None:
        """Several keys may feed a row, and the latest hit of them all is kept."""
        key = self.ledger.labels[row], bucket
        self._exemplars[key] = max(exemplar, self._exemplars.get(key, exemplar))

    def move_to_overflow(self, rows: Collection[int], now: float) -> None:
        """Add to the overflow series what these rows have, just before they are removed."""
        overflow, columns = self.ledger.row(None, now), self.ledger.columns
        amounts = [sum(column[row] for row in rows) for column in columns]
        for column, amount in zip(columns, amounts, strict=True):
            column[overflow] += amount
        self.note_added(overflow, amounts)

    def remove(self, rows: Collection[int]) -> list[int]:
        """Remove series from the ledger and the journal. Returns each old row's new number."""
        leaving = {self.ledger.labels[row] for row in rows}
        self._exemplars = {key: exemplar for key, exemplar in self._exemplars.items() if key[0] not in leaving}
        for row in rows:
            self.changes.set(self._totals_table, self.ledger.labels[row], None)
            if self.shape.keeps_latest:
                self.changes.set(self._latest_table, self.ledger.labels[row], None)
            if self.ledger.began[row]:
                self.changes.set(self._began_table, self.ledger.labels[row], None)
        return self.ledger.remove(rows)

    def clear(self) -> None:
        """Start with an empty ledger. This is for totals that are not in the journal."""
        self.ledger = Ledger(self.shape.width, len(self.shape.labels), self.ledger.max_series)

    def overflowed_hits(self) -> int:
        row = self.ledger.overflow_row
        return sum(column[row] for column in self.ledger.columns[: self.shape.tallies]) if row >= 0 else 0

    def family(self) -> Family:
        shape = self.shape
        series, columns = self.ledger.snapshot()
        heading = shape.name, shape.type, shape.help, shape.labels
        exemplars, began = dict(self._exemplars), tuple(self.ledger.began)
        return shape.exported(Family(*heading, series, columns, shape.factor, shape.bounds, exemplars, began=began))
