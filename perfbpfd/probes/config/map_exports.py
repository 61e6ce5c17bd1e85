"""`metrics` of a user's program: how one of its maps becomes a metric."""

from __future__ import annotations

import re
from fractions import Fraction

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.outputs.export.metric_types import COUNTER, HISTOGRAM, METRIC_TYPES, MetricType
from perfbpfd.probes.config import measure
from perfbpfd.probes.config.columns import labels_of
from perfbpfd.probes.config.expressions import check_decoder
from perfbpfd.probes.config.spec import MapExport, SumExport
from perfbpfd.probes.language import syntax as ast
from perfbpfd.probes.measures import measures
from perfbpfd.probes.measures.spec import MeasureSpec

_DEFAULT_SLOTS = 32
_BUCKET_OPTIONS = ("bucket", "buckets", "slots", "sum")
C_NAME = shapes.pattern("a name of letters, digits and _", r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_FIELD = shapes.pattern("a field's name", r"[A-Za-z_][A-Za-z0-9_.]{0,127}")


def _key_field(text: str) -> ast.Expr | None:
    """Parse a label of an exported map: `field` or `decoder(field)`."""
    if re.fullmatch(r"[\w.]+", text):
        return ast.Term(text)
    if call := re.fullmatch(r"(?P<decoder>\w+)\((?P<field>[\w.]+)\)", text):
        check_decoder(call["decoder"])
        return ast.Decode(ast.Term(call["field"]), call["decoder"])
    return None


def _plainest_measure(metric_type: MetricType) -> str:
    """The name of the measure that stands for a map of this type: of those that export it, the simplest."""
    candidates = [each for each in measures().values() if each.type == metric_type.name]
    return min(candidates, key=lambda each: len(each.options)).name


def _slot_bounds(slots: int, linear: bool) -> list[int]:
    """The largest value that each slot of a histogram's map holds."""
    if linear:
        return list(range(slots))
    # bpf_log2l() puts the values up to 2^n - 1 in slot n, and has no use for slot 0.
    return [2**n - 1 for n in range(1, slots + 1)]


def _map_export(settings: Settings, _: Place) -> MapExport:
    """One entry of `metrics`. Its name and place are filled in later, from its key."""
    values = settings.values
    metric_type = METRIC_TYPES[values.get("type", COUNTER.name)]
    unit = measure.read_unit(settings)
    linear = values.get("buckets") == "linear"
    bounds: tuple[Fraction, ...] = ()
    if metric_type.has_buckets:
        bounds = tuple(bound * unit.factor for bound in _slot_bounds(values.get("slots", _DEFAULT_SLOTS), linear))
    else:
        for option in settings.pick(*_BUCKET_OPTIONS):
            raise Problem(f"{option} is for histograms", f"add type: {HISTOGRAM.name}", place=settings.places[option])
    return MapExport(
        name="",
        map=values.get("map", ""),
        type=metric_type.name,
        labels=values.get("labels"),
        value=values.get("value", ""),
        bucket=values.get("bucket", ""),
        measure=MeasureSpec(_plainest_measure(metric_type), None, unit.exported, unit.factor, bounds),
        linear=linear,
        help=values.get("help", ""),
        rounds_down=values.get("buckets") == "floor_log2",
        sum=values.get("sum"),
    )


_SUM_SLOT = {"slot": Option(shapes.whole(0, 1 << 32), "The slot in which the program adds up", required=True)}
_SUM = shapes.either(
    shapes.then(_FIELD, lambda name, _: SumExport(name)),
    shapes.then(shapes.record(_SUM_SLOT), lambda settings, _: SumExport(slot=settings.values["slot"])),
)
_EXPORT_OPTIONS = {
    "map": Option(C_NAME, "The table to read; by default the one with the metric's name"),
    "type": Option(shapes.choice(*METRIC_TYPES), "counter by default"),
    "help": Option(shapes.TEXT, "The metric's help text"),
    "labels": Option(
        labels_of(shapes.scalar("a field of the key, or decoder(field)", _key_field), with_options=False),
        "Fields of the key; by default all of them",
    ),
    "value": Option(_FIELD, "The field to export, if the table's values are structs"),
    "unit": measure.OPTIONS["unit"],
    "scale": measure.OPTIONS["scale"],
    "bucket": Option(_FIELD, "The field of the key that holds a histogram's slot; by default the last"),
    "buckets": Option(
        shapes.choice("log2", "floor_log2", "linear"),
        "Whether a slot is bcc's bpf_log2l(value), as by default, or one less than that, or the value",
    ),
    "slots": Option(shapes.whole(1, measure.MAX_BUCKETS), "How many buckets to export before +Inf; 32 by default"),
    "sum": Option(_SUM, "Where a histogram's sum is: a field of its values, another table, or {slot: N}"),
}
MAP_EXPORT = shapes.then(shapes.record(_EXPORT_OPTIONS), _map_export)
