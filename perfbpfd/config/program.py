"""`program`: a user's own bcc source, its hooks and the maps to export."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from fractions import Fraction

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem, suggest
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.config import measure
from perfbpfd.config.columns import labels_of
from perfbpfd.config.hooks import SOURCE_OPTIONS, only_one
from perfbpfd.config.spec import MapExport, ProgramSpec, Targets
from perfbpfd.config.yamlfile import read_text
from perfbpfd.decoders import decoders
from perfbpfd.language import syntax as ast
from perfbpfd.measures.spec import MeasureSpec

_KINDS = {"counter": "count", "gauge": "gauge", "histogram": "histogram"}
_NAME = shapes.pattern("a name of letters, digits and _", r"[A-Za-z_][A-Za-z0-9_]{0,127}")
_FIELD = shapes.pattern("a field's name", r"[A-Za-z_][A-Za-z0-9_.]{0,127}")


def _key_field(text: str) -> ast.Expr | None:
    found = re.fullmatch(r"(\w+)\(([\w.]+)\)|([\w.]+)", text)
    if found and found[1] and found[1] not in decoders():
        raise Problem(f"unknown decoder {found[1]}()", suggest(found[1], decoders()))
    return found and (ast.Decode(ast.Term(found[2]), found[1]) if found[1] else ast.Term(found[3]))


def _export(record: Settings, place: Place) -> MapExport:
    values = record.values
    type_ = values.get("type", "counter")
    for name in ("bucket", "buckets", "slots") if type_ != "histogram" else ():
        if name in values:
            raise Problem(f"{name} is for histograms", "add type: histogram", place=record.places[name])
    unit, factor, _ = measure.unit_and_factor(record)
    linear = values.get("buckets") == "linear"
    # bpf_log2l() puts the values up to 2^n - 1 in slot n, and has no use for slot 0.
    slots = range(values.get("slots", 32)) if linear else range(1, values.get("slots", 32) + 1)
    bounds = tuple(Fraction(n if linear else 2**n - 1) * factor for n in slots) if type_ == "histogram" else ()
    return MapExport(
        "",
        values.get("map", ""),
        type_,
        values.get("labels"),
        values.get("value", ""),
        values.get("bucket", ""),
        MeasureSpec(_KINDS[type_], None, unit, factor, bounds),
        linear,
        values.get("help", ""),
    )


def _targets(record: Settings, _: Place) -> Targets:
    targets: Targets = record.values[str(only_one(record, SOURCE_OPTIONS, "source", needed=True))]
    return targets


def _program(record: Settings, place: Place) -> ProgramSpec:
    values = record.values
    path = os.path.join(os.path.dirname(place.file), values["file"])
    try:
        text = read_text(path)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints, place=record.places["file"]) from None
    hooks = tuple((function, targets) for function, several, _ in values["attach"] for targets in several)
    if not hooks:
        raise Problem("attach names no function", "write, for example: my_function: {kprobe: vfs_read}")
    metrics = tuple(
        replace(export, name=name, map=export.map or name, place=at) for name, export, at in values.get("metrics", ())
    )
    return ProgramSpec(path, text, hooks, metrics, values.get("events", ()))


_EXPORT_OPTIONS = {
    "map": Option(_NAME, "The table to read; by default the one with the metric's name"),
    "type": Option(shapes.choice(*_KINDS), "counter by default"),
    "help": Option(shapes.TEXT, "The metric's help text"),
    "labels": Option(
        labels_of(shapes.scalar("a field of the key, or decoder(field)", _key_field), maps=False),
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
_HOOKS = shapes.one_or_more(shapes.then(shapes.record(SOURCE_OPTIONS), _targets), 16)
_EXPORT = shapes.then(shapes.record(_EXPORT_OPTIONS), _export)
PROGRAM = shapes.then(
    shapes.record(
        {
            "file": Option(shapes.TEXT, "The bcc C file, relative to this one", required=True),
            "attach": Option(shapes.map_of(_NAME, _HOOKS, 64), "For each function, its hook", required=True),
            "metrics": Option(shapes.map_of(_NAME, _EXPORT, 64), "For each metric, the table that holds it"),
            "events": Option(shapes.one_or_more(_NAME, 16), "The perf output tables to read; by default all"),
        }
    ),
    _program,
)
