"""The names under which version 1 stored a probe's descriptors.

They are hashes of Python's `repr` of that release's classes. This module writes the same text from today's
specs, so that today's classes are free to change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from fractions import Fraction

from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.probes.config.spec import Column, HookSpec, MapExport, ProbeSpec, ProgramSpec, Targets
from perfbpfd.probes.language import syntax
from perfbpfd.probes.measures.spec import MeasureSpec

# Version 1 had this default with any size of page.
_DEFAULT_RING_PAGES = 64


def hash_of(*parts: str) -> str:
    """The hash of a tuple, given the text of each of its items."""
    return hashlib.sha256(tuple_text(parts).encode()).hexdigest()[:24]


def tuple_text(items: Iterable[str]) -> str:
    texts = list(items)
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"


def object_text(class_name: str, /, **fields: object) -> str:
    """A dataclass. Each field is a number, a truth value, None, or text that is already spelled out."""
    return f"{class_name}({', '.join(f'{name}={value}' for name, value in fields.items())})"


def _expression(expr: syntax.Expr) -> str:
    match expr:
        case syntax.Constant(text, number):
            return object_text("Constant", text=repr(text), number=number)
        case syntax.Term(name):
            return object_text("Term", name=repr(name))
        case syntax.Argument(name):
            return object_text("Argument", name=repr(name))
        case syntax.Member(base, name):
            return object_text("Member", base=_expression(base), name=repr(name))
        case syntax.Index(base, position):
            return object_text("Index", base=_expression(base), position=position)
        case syntax.Cast(base, name):
            return object_text("Cast", base=_expression(base), name=repr(name))
        case syntax.Decode(base, name):
            return object_text("Decode", base=_expression(base), name=repr(name))
        case syntax.Binary(base, operator, right):
            return object_text("Binary", base=_expression(base), operator=repr(operator), right=_expression(right))
    raise AssertionError(f"version 1 had nothing like {expr}")


def _columns(columns: Iterable[Column]) -> str:
    def column_text(column: Column) -> str:
        rules = (
            object_text(
                "Rule", low=_expression(rule.low), high=rule.high and _expression(rule.high), text=repr(rule.text)
            )
            for rule in column.rules
        )
        return object_text(
            "Column",
            name=repr(column.name),
            value=_expression(column.value),
            rules=tuple_text(rules),
            default=repr(column.default),
            size=column.size,
        )

    return tuple_text(map(column_text, columns))


def _targets(targets: Targets) -> str:
    return object_text("Targets", source=repr(targets.source), names=repr(targets.names), first=targets.first)


def _hook(hook: HookSpec) -> str:
    def comparison_text(comparison: syntax.Comparison) -> str:
        return object_text("Comparison", left=_expression(comparison.left), operator=repr(comparison.operator))

    return object_text(
        "End",
        targets=_targets(hook.targets),
        filter=tuple_text(tuple_text(map(comparison_text, clause)) for clause in hook.filter),
        labels=_columns(hook.labels),
        key=tuple_text(map(_expression, hook.key)),
    )


def _fraction(number: Fraction) -> str:
    return f"Fraction({number.numerator}, {number.denominator})"


def _measure(measure: MeasureSpec) -> str:
    return object_text(
        "MeasureSpec",
        kind=repr(measure.kind),
        value=measure.value and _expression(measure.value),
        unit=repr(measure.unit),
        factor=_fraction(measure.factor),
        bounds=tuple_text(map(_fraction, measure.bounds)),
    )


def _export(export: MapExport) -> str:
    return object_text(
        "MapExport",
        name=repr(export.name),
        map=repr(export.map),
        type=repr(export.type),
        labels=None if export.labels is None else _columns(export.labels),
        value=repr(export.value),
        bucket=repr(export.bucket),
        measure=_measure(export.measure),
        linear=export.linear,
    )


def _program(program: ProgramSpec) -> str:
    return object_text(
        "ProgramSpec",
        text=repr(program.text),
        hooks=tuple_text(tuple_text((repr(function), _targets(targets))) for function, targets in program.hooks),
        metrics=tuple_text(map(_export, program.metrics)),
        outputs=repr(program.outputs),
    )


def _probe(spec: ProbeSpec) -> str:
    return object_text(
        "ProbeSpec",
        name=repr(spec.name),
        body=_program(spec.body) if isinstance(spec.body, ProgramSpec) else _hook(spec.body),
        until=spec.until and _hook(spec.until),
        measure=_measure(spec.metrics[0].measure),
        events=_columns(spec.events),
        restart=repr(spec.restart),
        max_series=spec.max_series,
        max_pending=spec.max_pending,
        ring_pages=spec.ring_pages or _DEFAULT_RING_PAGES,
    )


def _map(spec: MapSpec) -> str:
    sizes = {"key_size": spec.key_size, "value_size": spec.value_size, "entries": spec.entries}
    return object_text("MapSpec", name=repr(spec.name), type=int(spec.type), **sizes, flags=int(spec.flags))


def needs_a_later_release(spec: ProbeSpec) -> bool:
    """Whether it uses an option or a kind of expression that version 1 lacked, and so has no name there."""
    exports = spec.body.metrics if isinstance(spec.body, ProgramSpec) else ()
    parts = spec.parts() + [
        part for export in exports for column in export.labels or () for part in syntax.walk(column.value)
    ]
    comparisons = (comparison for hook in spec.hooks for clause in hook.filter for comparison in clause)
    return (
        len(spec.metrics) != 1
        or bool(spec.metrics[0].labels or spec.profile or spec.outermost)
        or any(hook.alternatives or hook.when or hook.events for hook in spec.hooks)
        or any(export.sum or export.rounds_down for export in exports)
        or any(isinstance(part, syntax.Quoted | syntax.Global | syntax.Timed | syntax.Conditional) for part in parts)
        or any(comparison.constant is None for comparison in comparisons)
    )


def generation_name(spec: ProbeSpec, maps: Mapping[int, MapSpec], layouts: str = "None") -> str:
    """The GENERATION in PROBE.GENERATION.ROLE. `layouts` is the text of a generated probe's arena and event record."""
    maps_text = "{" + ", ".join(f"{int(placeholder)}: {_map(each)}" for placeholder, each in maps.items()) + "}"
    fingerprint = hash_of(repr(hash_of(_probe(spec))), maps_text, layouts)
    return hash_of("1", repr(fingerprint))
