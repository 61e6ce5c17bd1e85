"""What a probe records: one measure, or several under `metrics`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.probes.config.columns import LABELS
from perfbpfd.probes.config.hooks import only_one
from perfbpfd.probes.config.measure import MEASURE_OPTIONS
from perfbpfd.probes.config.names import NAME, NAME_HINT
from perfbpfd.probes.config.spec import MetricSpec
from perfbpfd.probes.language.syntax import Term
from perfbpfd.probes.measures.spec import SPLIT, MeasureSpec

MAX_METRICS = 8
# These options are written in a measure, but say how the whole probe joins its two hooks.
_PAIRING_OPTIONS = ("key", "from", "until", "restart", "after_skip", "timeout", "max_pending", "replaces")
_METRIC_OPTIONS = {
    **MEASURE_OPTIONS,
    "labels": Option(LABELS, "Labels that only this metric has"),
    "help": Option(shapes.TEXT, "This metric's help text"),
}


def _measure_in(settings: Settings) -> tuple[MeasureSpec, Settings]:
    """The measure that these settings name, and its own settings. Without one, hits are counted."""
    kind = only_one(settings, MEASURE_OPTIONS, "measure", needed=False)
    measure: tuple[MeasureSpec, Settings] = settings.values[kind] if kind else (MeasureSpec(), Settings(settings.place))
    return measure


def _with_split(metric: MetricSpec, settings: Settings) -> list[MetricSpec]:
    """A metric, followed by the one that its option `split` asks for."""
    if not settings.values.get("split"):
        return [metric]
    place = settings.places["split"]
    if metric.measure.value != Term("latency"):
        raise Problem("split divides the time between two hooks, and `value` is another", "remove one", place=place)
    name = f"{metric.name}_spent" if metric.name else "spent"
    measure = replace(metric.measure, kind=SPLIT, bounds=(), is_native=False, place=place)
    help_ = "Time of the recorded calls, by whether their thread was running, runnable or blocked"
    return [metric, MetricSpec(measure, name, metric.labels, help_)]


def _named_metrics(entries: Iterable[tuple[str, Settings, Place]], place: Place) -> tuple[list[MetricSpec], Settings]:
    metrics, pairing = [], Settings(place)
    for name, settings, _ in entries:
        measure, measure_settings = _measure_in(settings)
        metric = MetricSpec(measure, name, **settings.pick("labels", "help"), **measure_settings.pick("exemplar"))
        metrics += _with_split(metric, measure_settings)
        for option, value in measure_settings.pick(*_PAIRING_OPTIONS).items():
            if option in pairing.values:
                hint = "it holds for all the metrics of a probe, so give it in one of them"
                raise Problem(f"{option} is given twice", hint, place=measure_settings.places[option])
            pairing.values[option], pairing.places[option] = value, measure_settings.places[option]
    if not metrics:
        raise Problem("`metrics` is empty", "name a metric, as in calls: {}")
    return metrics, pairing


_METRIC = shapes.either(shapes.record(_METRIC_OPTIONS), shapes.then(shapes.NOTHING, lambda _, place: Settings(place)))
_METRICS = shapes.map_of(shapes.pattern(f"a metric's name: {NAME_HINT}", f"({NAME})?"), _METRIC, MAX_METRICS)
# A probe has at most one of these keys.
RECORDING_OPTIONS = {
    **MEASURE_OPTIONS,
    "metrics": Option(shapes.then(_METRICS, _named_metrics), "Several measures by name, which share the hook"),
}


def metrics_of(settings: Settings) -> tuple[tuple[MetricSpec, ...], Settings]:
    """The metrics of a probe whose settings were read without a problem, and the settings that pair its hooks."""
    if "metrics" in settings.values:
        metrics, pairing = settings.values["metrics"]
        return tuple(metrics), pairing
    measure, pairing = _measure_in(settings)
    return tuple(_with_split(MetricSpec(measure, **pairing.pick("exemplar")), pairing)), pairing
