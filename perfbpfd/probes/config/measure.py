"""The options of the measures: the value to measure, its unit, its buckets, and how a start meets its end."""

from __future__ import annotations

import itertools
from fractions import Fraction

from perfbpfd.base import quantities, shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.frozen import frozen
from perfbpfd.base.shapes import Option, Settings, Shape
from perfbpfd.probes.config.columns import EXEMPLAR, EXPRESSION
from perfbpfd.probes.config.hooks import KEY, UNTIL
from perfbpfd.probes.language.syntax import Term
from perfbpfd.probes.measures import measures
from perfbpfd.probes.measures.base import Measure
from perfbpfd.probes.measures.spec import OUTSTANDING, MeasureSpec

MAX_BUCKETS = 64
# The default buckets must never change: dashboards and recording rules depend on them.
TIME_BUCKETS = tuple(Fraction(step) * Fraction(10) ** power for power in range(-6, 1) for step in ("1", "2.5", "5"))
TIME_BUCKETS += (Fraction(10),)
SIZE_BUCKETS = tuple(Fraction(4**power) for power in range(16))

_NATIVE = "native"
_ELAPSED_TIME = Term("latency")
_TIME_UNITS = {"nanoseconds": "ns", "microseconds": "us", "milliseconds": "ms", "seconds": "s"}
_TIME_UNITS |= {short: short for short in _TIME_UNITS.values()}


@frozen
class _Bound:
    """A bucket's bound as the user wrote it: a bare number, or a duration in seconds."""

    number: Fraction
    is_duration: bool


def _parse_bound(text: str) -> _Bound | None:
    seconds, number = quantities.duration(text), quantities.decimal(text)
    if seconds is not None:
        return _Bound(seconds, True)
    if text.lower().lstrip("+.") == "inf":
        raise Problem("+Inf is always there", "leave it out")
    return _Bound(number, False) if number is not None and number >= 0 else None


def _parse_scale(text: str) -> Fraction | None:
    number = quantities.decimal(text)
    return number if number and number > 0 else None


_NUMBER_SCHEMA = {"type": ["number", "string"]}
_BOUNDS = shapes.list_of(
    shapes.scalar("a number from 0, or a duration", _parse_bound, _NUMBER_SCHEMA), MAX_BUCKETS, least=1
)
OPTIONS = {
    "value": Option(EXPRESSION, "The expression to measure", required=True),
    "unit": Option(
        shapes.pattern("a word such as bytes, or one of ns, us, ms and s", "[a-z][a-z0-9_]{0,31}"),
        "The value's unit, for the metric's name; times export as seconds",
    ),
    "scale": Option(
        shapes.scalar("a number above 0", _parse_scale, _NUMBER_SCHEMA), "A factor, such as 512 from sectors to bytes"
    ),
    "buckets": Option(
        shapes.either(_BOUNDS, shapes.pattern("the word native", _NATIVE)),
        "Inclusive upper bounds, rising; or native, for exponential buckets beside the default ones",
    ),
    "exemplar": Option(EXEMPLAR, "What to keep of the latest hit of each bucket, such as [pid, comm]"),
    "key": KEY,
    "until": Option(UNTIL, "The hook that ends the time; by default the return"),
    "from": Option(
        shapes.choice("entry", "return"), "With `until`: whether the time starts at the entry or the return"
    ),
    "split": Option(shapes.BOOLEAN, "Also count how long the thread ran, waited for a CPU, and was blocked"),
    "replaces": Option(KEY.shape, "The key of an earlier start that this one ends, as realloc ends its old block"),
    "restart": Option(shapes.choice("replace", "keep"), "Which of two starts with one key counts"),
    "after_skip": Option(
        shapes.choice("lose", "record"), "What becomes of a start that waited while the kernel skipped a hook"
    ),
    "timeout": Option(shapes.DURATION, "How long a start may wait for its end; with `until`, 10m by default"),
    "max_pending": Option(shapes.whole(1, 1 << 20), "How many starts may wait at once"),
}
# Where `outstanding` differs.
_OF_OUTSTANDING = {
    "value": Option(EXPRESSION, "What each start adds to a second gauge, such as its size"),
    "until": Option(UNTIL, "The hook that ends what a start has begun", required=True),
    "max_pending": Option(shapes.whole(1, 1 << 24), "How many starts may be outstanding at once"),
}


@frozen
class Unit:
    """How a measured value becomes an exported one."""

    # The unit in the metric's name. Every unit of time exports as seconds.
    exported: str
    # One of the units that the user named, in the exported unit: 1/1000 for ms.
    named_factor: Fraction
    # One raw unit from the kernel, in the exported unit: `named_factor` times `scale`.
    factor: Fraction


def read_unit(settings: Settings, default_unit: str = "") -> Unit:
    """Interpret the options `unit` and `scale`."""
    name = settings.values.get("unit", default_unit)
    scale = settings.values.get("scale", Fraction(1))
    if name in _TIME_UNITS:
        seconds = quantities.SECONDS_IN[_TIME_UNITS[name]]
        return Unit("seconds", seconds, seconds * scale)
    return Unit(name, Fraction(1), scale)


def _bucket_bounds(settings: Settings, unit: Unit) -> tuple[Fraction, ...]:
    """The upper bounds of the classic buckets, in the exported unit."""
    is_time = unit.exported == "seconds"
    if settings.values.get("buckets", _NATIVE) == _NATIVE:
        return TIME_BUCKETS if is_time else SIZE_BUCKETS
    given, place = settings.values["buckets"], settings.places["buckets"]
    if not is_time and any(bound.is_duration for bound in given):
        message = "the buckets are durations, but the value has no unit of time"
        raise Problem(message, "add one, as in unit: ns", place=place)
    # A bare number is in the unit that the user names, or without one in the exported unit.
    bare_factor = unit.named_factor if "unit" in settings.values else 1
    bounds = tuple(bound.number if bound.is_duration else bound.number * bare_factor for bound in given)
    # They are compared as floats, because that is how they are exported.
    if any(float(low) >= float(high) for low, high in itertools.pairwise(bounds)):
        raise Problem("the buckets do not rise", "sort them, and list each once", place=place)
    return bounds


def _measure_shape(measure: Measure) -> Shape:
    """The shape of one measure's options, written out or in short form.

    It reads as a MeasureSpec and the Settings, because some options, such as `until`, belong to the whole probe.
    """

    def finish(settings: Settings, place: Place) -> tuple[MeasureSpec, Settings]:
        value = settings.values.get("value") or (Term(measure.implied_value) if measure.implied_value else None)
        unit = read_unit(settings, default_unit="ns" if value == _ELAPSED_TIME or measure.times_calls else "")
        bounds = _bucket_bounds(settings, unit) if "buckets" in measure.options else ()
        is_native = settings.values.get("buckets") == _NATIVE
        return MeasureSpec(measure.name, value, unit.exported, unit.factor, bounds, place, is_native), settings

    options = {name: OPTIONS[name] for name in measure.options}
    if measure.name == OUTSTANDING:
        return shapes.then(shapes.record(options | _OF_OUTSTANDING), finish)
    if measure.implied_value:
        options["value"] = Option(EXPRESSION, "Nanoseconds to record in place of the time between the two hooks")
        short = shapes.then(shapes.NOTHING, lambda _, place: Settings(place))
    else:
        short = shapes.then(EXPRESSION, lambda value, place: Settings(place, {"value": value}))
    return shapes.then(shapes.either(shapes.record(options), short), finish)


# A measure without options has no key of its own: it is what a probe does by default.
MEASURE_OPTIONS = {
    name: Option(_measure_shape(measure), measure.help) for name, measure in measures().items() if measure.options
}
