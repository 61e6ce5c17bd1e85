"""`sum`, `gauge`, `histogram` and `latency`."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from fractions import Fraction

from perfbpfd.base import quantities, shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings, Shape
from perfbpfd.config.columns import EXPRESSION
from perfbpfd.config.hooks import KEY, UNTIL
from perfbpfd.language.syntax import Term
from perfbpfd.measures import measures
from perfbpfd.measures.base import Measure
from perfbpfd.measures.spec import MeasureSpec

MAX_BUCKETS = 64
# Frozen: dashboards and recording rules depend on them.
TIME_BUCKETS = tuple(Fraction(step) * Fraction(10) ** power for power in range(-6, 1) for step in ("1", "2.5", "5"))
TIME_BUCKETS += (Fraction(10),)
SIZE_BUCKETS = tuple(Fraction(4**power) for power in range(16))

_TIME_UNITS = {"nanoseconds": "ns", "microseconds": "us", "milliseconds": "ms", "seconds": "s"}
_TIME_UNITS |= {short: short for short in _TIME_UNITS.values()}


@dataclass(frozen=True)
class _Bound:
    number: Fraction
    is_duration: bool


def _bound(text: str) -> _Bound | None:
    seconds, number = quantities.duration(text), quantities.decimal(text)
    if seconds is not None:
        return _Bound(seconds, True)
    if text.lower().lstrip("+.") == "inf":
        raise Problem("+Inf is always there", "leave it out")
    return _Bound(number, False) if number is not None and number >= 0 else None


def _scale(text: str) -> Fraction | None:
    number = quantities.decimal(text)
    return number if number and number > 0 else None


_NUMBER = {"type": ["number", "string"]}
_BOUNDS = shapes.list_of(shapes.scalar("a number from 0, or a duration", _bound, _NUMBER), MAX_BUCKETS, least=1)
OPTIONS = {
    "value": Option(EXPRESSION, "The expression to measure", required=True),
    "unit": Option(
        shapes.pattern("a word such as bytes, or one of ns, us, ms and s", "[a-z][a-z0-9_]{0,31}"),
        "The value's unit, for the metric's name; times export as seconds",
    ),
    "scale": Option(shapes.scalar("a number above 0", _scale, _NUMBER), "A factor, such as 512 from sectors to bytes"),
    "buckets": Option(_BOUNDS, "Inclusive upper bounds, rising"),
    "key": KEY,
    "until": Option(UNTIL, "The hook that ends the time; by default the return"),
    "restart": Option(shapes.choice("replace", "keep"), "Which of two starts with one key counts"),
    "timeout": Option(shapes.DURATION, "How long a start may wait for its end; 10m by default"),
    "max_pending": Option(shapes.whole(1, 1 << 20), "How many starts may wait at once"),
}


def unit_and_factor(record: Settings, default_unit: str = "") -> tuple[str, Fraction, Fraction]:
    """The exported unit, one raw unit in it, and one written unit in it."""
    unit = record.values.get("unit", default_unit)
    written = quantities.SECONDS_IN[_TIME_UNITS[unit]] if unit in _TIME_UNITS else Fraction(1)
    return "seconds" if unit in _TIME_UNITS else unit, written * record.values.get("scale", 1), written


def _bounds(record: Settings, unit: str, written: Fraction) -> tuple[Fraction, ...]:
    if "buckets" not in record.values:
        return TIME_BUCKETS if unit == "seconds" else SIZE_BUCKETS
    given, place = record.values["buckets"], record.places["buckets"]
    if unit != "seconds" and any(bound.is_duration for bound in given):
        raise Problem(
            "the buckets are durations, but the value has no unit of time",
            "add one, as in unit: ns",
            place=place,
        )
    bounds = tuple(bound.number * (1 if bound.is_duration else written) for bound in given)
    if any(float(low) >= float(high) for low, high in itertools.pairwise(bounds)):
        raise Problem("the buckets do not rise", "sort them, and list each once", place=place)
    return bounds


def _shape(measure: Measure) -> Shape:
    """Reads as the spec, and the record for the options that belong to the probe as a whole."""

    def finish(record: Settings, place: Place) -> tuple[MeasureSpec, Settings]:
        value = Term(measure.implied_value) if measure.implied_value else record.values["value"]
        unit, factor, written = unit_and_factor(record, "ns" if value == Term("latency") else "")
        # Where the user names no unit, a bare number is in the exported one.
        bounds = _bounds(record, unit, written if "unit" in record.values else Fraction(1))
        spec = MeasureSpec(measure.name, value, unit, factor, bounds if "buckets" in measure.options else (), place)
        return spec, record

    full = shapes.record({name: OPTIONS[name] for name in measure.options})
    if measure.implied_value:
        short = shapes.then(shapes.NOTHING, lambda _, place: Settings(place))
    else:
        short = shapes.then(EXPRESSION, lambda value, place: Settings(place, {"value": value}))
    return shapes.then(shapes.either(full, short), finish)


MEASURE_OPTIONS = {
    name: Option(_shape(measure), measure.help) for name, measure in measures().items() if measure.options
}
