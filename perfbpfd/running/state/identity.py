"""What a probe means, written out explicitly. Probes that mean the same share their totals.

The hashes of this data are stored, so what an existing probe serializes to must never change. A new
option is added only where it differs from its default. tests/unit/test_identity.py pins the results.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from perfbpfd.base.digest import digest
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.config.metrics import RECORDING_OPTIONS
from perfbpfd.probes.config.probe import KINDS
from perfbpfd.probes.config.spec import Column, HookSpec, MapExport, ObjectSpec, ProbeSpec, ProgramSpec, Targets
from perfbpfd.probes.language import syntax
from perfbpfd.probes.measures.spec import MeasureSpec


@frozen
class Identity:
    """Two hashes: of all that a probe means and, for a bundled probe, of the part that outlasts a release.

    A bundled probe stands for a question, such as "how many retransmits". A release may answer it with other
    hooks, so only its name, the shape of its metrics and what the user has overridden belong to the second.
    """

    meaning: str
    bundled: str | None

    def continues(self, earlier: Identity) -> bool:
        """Whether a probe of this identity goes on with the totals of the earlier one."""
        return self.meaning == earlier.meaning or (self.bundled is not None and self.bundled == earlier.bundled)


def _expression(expr: syntax.Expr) -> list[Any]:
    match expr:
        case syntax.Constant(text, number):
            return ["word", text] if number is None else ["number", number]
        case syntax.Term(name):
            return ["term", name]
        case syntax.Argument(name):
            return ["argument", name]
        case syntax.Member(base, name):
            return ["member", _expression(base), name]
        case syntax.Index(base, position):
            return ["index", _expression(base), position]
        case syntax.Cast(base, name):
            return ["cast", _expression(base), name]
        case syntax.Decode(base, name):
            return ["decode", _expression(base), name]
        case syntax.Binary(base, operator, right):
            return [operator, _expression(base), _expression(right)]
        case syntax.Counted(base, length):
            return ["counted", _expression(base), _expression(length)]
        case syntax.Routed(base, routes, default):
            return ["routed", _expression(base), routes, default]
        case syntax.Quoted(text):
            return ["string", text]
        case syntax.Global(name):
            return ["global", name]
        case syntax.Timed(base, moment):
            return [moment, _expression(base)]
        case syntax.Magnitude(base):
            return _expression(base)
        case syntax.Conditional(if_true, condition, if_false):
            test = [_expression(condition.left), condition.operator, _expression(condition.right)]
            return ["if", test, _expression(if_true), _expression(if_false)]


def _column(column: Column) -> dict[str, Any]:
    rules = [[_expression(rule.low), rule.high and _expression(rule.high), rule.text] for rule in column.rules]
    value = _expression(column.value)
    return {"name": column.name, "value": value, "map": rules, "default": column.default, "size": column.size}


def _columns(columns: Iterable[Column]) -> list[Any]:
    return [_column(column) for column in columns]


def _comparison(comparison: syntax.Comparison) -> list[Any]:
    """Without its constant: a new one leaves a probe the same."""
    shape = [_expression(comparison.left), comparison.operator]
    return shape if comparison.constant else [*shape, _expression(comparison.right)]


def _filter(clauses: syntax.Filter) -> list[Any]:
    return [[_comparison(comparison) for comparison in clause] for clause in clauses]


def _targets(targets: Targets) -> dict[str, Any]:
    return {"source": targets.source, "any" if targets.first else "all": targets.names}


def _measure_shape(measure: MeasureSpec) -> dict[str, Any]:
    bounds = [str(bound) for bound in measure.bounds]
    native = {"native": True} if measure.is_native else {}
    return {"kind": measure.kind, "unit": measure.unit, "factor": str(measure.factor), "buckets": bounds, **native}


def _measure(measure: MeasureSpec) -> dict[str, Any]:
    return {**_measure_shape(measure), "value": measure.value and _expression(measure.value)}


def _source(hook: HookSpec) -> dict[str, Any]:
    if hook.alternatives:
        return {"alternatives": [_hook(each) for each in hook.alternatives]}
    return _targets(hook.targets)


def _hook(hook: HookSpec) -> dict[str, Any]:
    where_given = {"when": _filter(hook.when), "events": _columns(hook.events)}
    return {
        **{name: value for name, value in where_given.items() if value},
        "source": _source(hook),
        "filter": _filter(hook.filter),
        "labels": _columns(hook.labels),
        "key": [_expression(part) for part in hook.key],
    }


def _export(export: MapExport) -> dict[str, Any]:
    where_given = {"rounds_down": export.rounds_down, "sum": export.sum and [export.sum.name, export.sum.slot]}
    return {
        **{name: value for name, value in where_given.items() if value},
        "name": export.name,
        "map": export.map,
        "labels": None if export.labels is None else _columns(export.labels),
        "value": export.value,
        "bucket": export.bucket,
        "measure": _measure(export.measure),
        "linear": export.linear,
    }


def _object(compiled: ObjectSpec) -> dict[str, Any]:
    return {
        "sha256": compiled.sha256,
        "constants": {constant.name: constant.value for constant in compiled.constants},
    }


def _program(program: ProgramSpec) -> dict[str, Any]:
    where_given = {
        "object": program.object and _object(program.object),
        "ebpf_exporter": program.exporter and program.exporter.meaning(),
    }
    return {
        **{name: value for name, value in where_given.items() if value},
        "texts": [program.text, *program.headers],
        "attach": [[function, _targets(targets)] for function, targets in program.hooks],
        "metrics": [_export(export) for export in program.metrics],
        "events": program.outputs,
    }


def meaning(spec: ProbeSpec) -> dict[str, Any]:
    """Everything that decides what a probe counts, in the parts that a user can override one by one."""
    # As with a filter's constants, another unit or process leaves a probe the same.
    only = {"only": spec.only.kind} if spec.only else {}
    if isinstance(spec.body, ProgramSpec):
        return {"source": _program(spec.body), **only}
    metrics = [[metric.name, _measure(metric.measure), _columns(metric.labels)] for metric in spec.metrics]
    key = [_expression(part) for part in spec.body.key]
    # A profile adds up to its probe's total, so the two begin together.
    profile = {"profile": [spec.profile.has_user, spec.profile.has_kernel, spec.sample]} if spec.profile else {}
    per = spec.outermost and spec.outermost.per
    outermost = {"outermost": {"per": per and _expression(per)}} if spec.outermost else {}
    where_given = {
        "from_return": spec.from_return,
        "release": spec.release and _hook(spec.release),
        "replaces": [_expression(part) for part in spec.replaces],
    }
    return {
        "source": _source(spec.body),
        "filter": _filter(spec.body.filter),
        "labels": _columns(spec.body.labels),
        "measure": {
            "metrics": metrics,
            "key": key,
            "until": spec.until and _hook(spec.until),
            "restart": spec.restart,
            **{name: value for name, value in where_given.items() if value},
        },
        "events": _columns(spec.events),
        **only,
        **profile,
        **outermost,
    }


def _part_of(option: str) -> str:
    """The key in `meaning` that an option of the configuration sets."""
    if option in KINDS:
        return "source"
    if option == "sample":
        return "profile"
    return "measure" if option in RECORDING_OPTIONS else option


def _bundled_meaning(spec: ProbeSpec, parts: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    shapes = [
        [metric.name, _measure_shape(metric.measure), [label.name for label in (*spec.labels, *metric.labels)]]
        for metric in spec.metrics
    ]
    overridden = {part: parts[part] for part in map(_part_of, overrides) if part in parts}
    return {"name": spec.name, "metrics": shapes, "has_events": bool(spec.event_fields), "overridden": overridden}


def identity(spec: ProbeSpec) -> Identity:
    parts = meaning(spec)
    if spec.overrides is None:
        return Identity(digest(parts), None)
    return Identity(digest(parts), digest(_bundled_meaning(spec, parts, spec.overrides)))
