"""The shapes of a probe's metrics: all that is known of them but their values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.check.profile import WEIGHTS
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.compiling.loaders.tables import ExportedMap, MirroredMap
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.metric_types import METRIC_TYPES
from perfbpfd.probes.config.spec import MetricSpec, ProbeSpec
from perfbpfd.probes.measures import measures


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
