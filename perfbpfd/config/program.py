"""`program`: a user's own bcc source or compiled object, the hooks of its functions, and the maps to export."""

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
from perfbpfd.config.hooks import PROGRAM_SOURCE_OPTIONS, SOURCE_OPTIONS, targets_of
from perfbpfd.config.spec import MapExport, ProgramSpec, Setting, SumExport, Targets
from perfbpfd.export.metric_types import COUNTER, HISTOGRAM, METRIC_TYPES, MetricType
from perfbpfd.language import syntax as ast
from perfbpfd.measures import measures
from perfbpfd.measures.spec import MeasureSpec

_DEFAULT_SLOTS = 32
_BUCKET_OPTIONS = ("bucket", "buckets", "slots", "sum")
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
        rounds_down=values.get("buckets") == "floor_log2",
        sum=values.get("sum"),
    )


def named_hooks(settings: Settings) -> dict[str, tuple[Targets, ...]]:
    """What `attach` says, by function."""
    return {function: hooks for function, hooks, _ in settings.values.get("attach", ())}


def _bcc_program(path: str, settings: Settings) -> ProgramSpec:
    try:
        text = yamlfile.read_text(path)
        headers = read_headers(path, text)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints, place=settings.places["file"]) from None
    hooks = tuple((function, each) for function, its_hooks in named_hooks(settings).items() for each in its_hooks)
    if not hooks:
        raise Problem("attach names no function", "write, for example: attach: {my_function: {kprobe: vfs_read}}")
    only_for_objects = {
        "constants are": ("constants" in settings.values, "constants"),
        "the types of events are": (any(struct for _, struct in settings.values.get("events", ())), "events"),
        "xdp, tc and lsm are": (any(each.source not in SOURCE_OPTIONS for _, each in hooks), "attach"),
    }
    for subject, (is_given, option) in only_for_objects.items():
        if is_given:
            raise Problem(f"{subject} only for a compiled object, and {path} is C", place=settings.places[option])
    return ProgramSpec(path, text, hooks, (), (), headers)


def _object_program(path: str, settings: Settings) -> ProgramSpec:
    # Imported here, so that a daemon without objects does without its memory.
    from perfbpfd.config.objects import read_object, with_hooks

    try:
        compiled = read_object(path)
    except Problem as problem:
        raise Problem(f"{path}: {problem.message}", *problem.hints, place=settings.places["file"]) from None
    compiled = replace(
        compiled,
        constants=tuple(Setting(*each) for each in settings.values.get("constants", ())),
        record_types=tuple((name, struct) for name, struct in settings.values.get("events", ()) if struct),
    )
    compiled, hooks = with_hooks(compiled, named_hooks(settings), settings.places["file"])
    return ProgramSpec(path, "", hooks, (), (), object=compiled)


def _program(settings: Settings, place: Place) -> ProgramSpec:
    values = settings.values
    path = yamlfile.path_beside(place, values["file"])
    metrics = tuple(
        replace(export, name=name, map=export.map or name, place=name_place)
        for name, export, name_place in values.get("metrics", ())
    )
    program = _object_program(path, settings) if path.endswith(".o") else _bcc_program(path, settings)
    return replace(program, metrics=metrics, outputs=tuple(name for name, _ in values.get("events", ())))


_SUM_SLOT = {"slot": Option(shapes.whole(0, 1 << 32), "The slot in which the program adds up", required=True)}
_SUM = shapes.either(
    shapes.then(_FIELD, lambda name, _: SumExport(name)),
    shapes.then(shapes.record(_SUM_SLOT), lambda settings, _: SumExport(slot=settings.values["slot"])),
)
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
        shapes.choice("log2", "floor_log2", "linear"),
        "Whether a slot is bcc's bpf_log2l(value), as by default, or one less than that, or the value",
    ),
    "slots": Option(shapes.whole(1, measure.MAX_BUCKETS), "How many buckets to export before +Inf; 32 by default"),
    "sum": Option(_SUM, "Where a histogram's sum is: a field of its values, another table, or {slot: N}"),
}
_HOOK = shapes.then(shapes.record(PROGRAM_SOURCE_OPTIONS), lambda settings, _: targets_of(settings))
_EXPORT = shapes.then(shapes.record(_EXPORT_OPTIONS), _map_export)
_STRUCT = shapes.pattern("a struct's name", r"(struct )?[A-Za-z_][A-Za-z0-9_]{0,127}")
# Each output, with the name of its records' struct or else "".
_EVENTS = shapes.either(
    shapes.then(shapes.one_or_more(_NAME, 16), lambda names, _: tuple((name, "") for name in names)),
    shapes.then(shapes.map_of(_NAME, _STRUCT, 16), lambda entries, _: tuple(entry[:2] for entry in entries)),
)
_CONSTANT = shapes.either(shapes.TEXT, shapes.list_of(shapes.TEXT, 4096))
ATTACH = Option(
    shapes.map_of(_NAME, shapes.one_or_more(_HOOK, 16, least=0), 256),
    "For each function, its hook; in an object, for those that are not to go where their section says",
)
_PROGRAM_OPTIONS = {
    "file": Option(shapes.TEXT, "The bcc C file or the object (NAME.o), relative to this one", required=True),
    "attach": ATTACH,
    "constants": Option(shapes.map_of(_NAME, _CONSTANT, 256), "Values for an object's read-only variables"),
    "metrics": Option(shapes.map_of(_NAME, _EXPORT, 64), "For each metric, the table that holds it"),
    "events": Option(_EVENTS, "The outputs to read, by default all; or for each, the struct of its records"),
}
PROGRAM = shapes.then(shapes.record(_PROGRAM_OPTIONS), _program)
