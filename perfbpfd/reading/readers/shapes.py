"""The shapes of a probe's metrics: all that is known of them but their values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from typing import Any

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.check.profile import WEIGHTS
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
    # It holds the weights of a profile, and so has its own limit on label sets.
    max_stacks: int | None = None
    # Its values are those of a map as it stands, and may fall.
    is_mirror: bool = False
    # The seconds after which an idle series goes, if the probe does not say.
    expire: float | None = None
    # It serves only the books or a profile, and no scrape shows it.
    is_hidden: bool = False

    @property
    def shows_beginnings(self) -> bool:
        """Whether a scrape tells when each of its series began."""
        return not self.is_hidden and not self.is_mirror and METRIC_TYPES[self.type].is_cumulative

    def stored(self) -> list[Any]:
        """What must be the same for stored totals to fit this metric, as JSON."""
        return [self.name, list(self.labels), self.width]


def _full_name(spec: ProbeSpec, metric: MetricSpec) -> str:
    return f"{spec.name}_{metric.name}" if metric.name else spec.name


def _generated_shape(spec: ProbeSpec, metric: MetricSpec) -> MetricShape:
    measure = measures()[metric.measure.kind]
    return MetricShape(
        name=measure.metric(_full_name(spec, metric), metric.measure),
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


def generated_shapes(spec: ProbeSpec) -> list[MetricShape]:
    """The shapes of a generated probe's metrics, with those of its profile or its items last. No host changes them."""
    shapes = [_generated_shape(spec, metric) for metric in spec.metrics]
    if spec.outstanding:
        position = spec.metrics.index(spec.outstanding)
        shapes[position] = replace(shapes[position], name="starts", type="counter", labels=(), is_hidden=True)
        return shapes + gauges_of_items(spec)
    return shapes + _profile_shapes(spec, shapes[0].labels)


def gauges_of_items(spec: ProbeSpec) -> list[MetricShape]:
    """For `outstanding`: the shapes of the number of items and, if they have a value, of its sum."""
    metric = spec.outstanding
    assert metric
    shape = replace(_generated_shape(spec, metric), tallies=0, is_mirror=True)
    items, *values = measures()[metric.measure.kind].metrics(_full_name(spec, metric), metric.measure)
    return [replace(shape, name=items, factor=Fraction(1)), *(replace(shape, name=name) for name in values)]


def _profile_shapes(spec: ProbeSpec, labels: tuple[str, ...]) -> list[MetricShape]:
    """Those of the metrics that compiler/tree.py's Profile describes."""
    if spec.profile is None:
        return []
    weights = _generated_shape(spec, MetricSpec(WEIGHTS))
    weights = replace(weights, labels=(), max_stacks=spec.profile.max_stacks, is_hidden=True)
    sampled = replace(weights, name="sampled", labels=() if spec.profile.has_user else (*labels, "function", "stack"))
    return [sampled, replace(weights, name="all")] if spec.sample > 1 else [sampled]
