"""`program`: a user's own bcc source, the hooks of its functions, and the maps to export."""

from __future__ import annotations

import re
from dataclasses import replace
from fractions import Fraction

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.config import measure, yamlfile
from perfbpfd.config.columns import labels_of
from perfbpfd.config.expressions import check_decoder
from perfbpfd.config.headers import read_headers
from perfbpfd.config.hooks import SOURCE_OPTIONS, targets_of
from perfbpfd.config.spec import MapExport, ProgramSpec
from perfbpfd.export.metric_types import COUNTER, HISTOGRAM, METRIC_TYPES, MetricType
from perfbpfd.language import syntax as ast
from perfbpfd.measures import measures
from perfbpfd.measures.spec import MeasureSpec

_DEFAULT_SLOTS = 32
_BUCKET_OPTIONS = ("bucket", "buckets", "slots")
_NAME = shapes.pattern("a name of letters, digits and _", r"[A-Za-z_][A-Za-z0-9_]{0,127}")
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
    )


def _program(settings: Settings, place: Place) -> ProgramSpec:
    values = settings.values
    path = yamlfile.path_beside(place, values["file"])
    try:
        text = yamlfile.read_text(path)
        headers = read_headers(path, text)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints, place=settings.places["file"]) from None
    hooks = tuple((function, targets) for function, its_hooks, _ in values["attach"] for targets in its_hooks)
    if not hooks:
        raise Problem("attach names no function", "write, for example: my_function: {kprobe: vfs_read}")
    metrics = tuple(
        replace(export, name=name, map=export.map or name, place=name_place)
        for name, export, name_place in values.get("metrics", ())
    )
    return ProgramSpec(path, text, hooks, metrics, values.get("events", ()), headers)


_EXPORT_OPTIONS = {
    "map": Option(_NAME, "The table to read; by default the one with the metric's name"),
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
        shapes.choice("log2", "linear"), "Whether a slot is bpf_log2l(value), as by default, or the value"
    ),
    "slots": Option(shapes.whole(1, measure.MAX_BUCKETS), "How many buckets to export before +Inf; 32 by default"),
}
_HOOKS = shapes.one_or_more(shapes.then(shapes.record(SOURCE_OPTIONS), lambda settings, _: targets_of(settings)), 16)
_EXPORT = shapes.then(shapes.record(_EXPORT_OPTIONS), _map_export)
_PROGRAM_OPTIONS = {
    "file": Option(shapes.TEXT, "The bcc C file, relative to this one", required=True),
    "attach": Option(shapes.map_of(_NAME, _HOOKS, 64), "For each function, its hook", required=True),
    "metrics": Option(shapes.map_of(_NAME, _EXPORT, 64), "For each metric, the table that holds it"),
    "events": Option(shapes.one_or_more(_NAME, 16), "The perf output tables to read; by default all"),
}
PROGRAM = shapes.then(shapes.record(_PROGRAM_OPTIONS), _program)
