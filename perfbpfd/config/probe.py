"""One probe: its options, and the checks that need no kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, Option, Settings
from perfbpfd.config.columns import EVENTS
from perfbpfd.config.expressions import POSITIONAL
from perfbpfd.config.hooks import END_OPTIONS, SOURCE_OPTIONS, end_of, only_one
from perfbpfd.config.measure import MEASURE_OPTIONS
from perfbpfd.config.program import PROGRAM
from perfbpfd.config.spec import HookSpec, MetricSpec, ProbeSpec
from perfbpfd.language import syntax as ast
from perfbpfd.measures.spec import MeasureSpec
from perfbpfd.sources import sources
from perfbpfd.sources.terms import EVENT_TERMS, TERMS

KINDS = (*SOURCE_OPTIONS, "program")
OPTIONS = {
    **END_OPTIONS,
    "program": Option(PROGRAM, "A bcc program of your own, in place of a source"),
    **MEASURE_OPTIONS,
    "help": Option(shapes.TEXT, "The metric's help text"),
    "events": Option(EVENTS, "Fields of a record for each hit: a list of terms, or a map of names to expressions"),
    "max_series": Option(
        shapes.whole(1, 1_000_000), "Label sets beyond this many land in __overflow__; 1024 by default"
    ),
    "expire": Option(shapes.DURATION, "Retire a series that has been idle this long"),
    "max_rate": Option(shapes.whole(1, 10**10), "Suspend the probe above this many hits a second"),
    "required": Option(shapes.BOOLEAN, "Exit at start, or refuse a reload, if it cannot attach"),
    "ring_pages": Option(
        shapes.whole(1, 1 << 16), "Pages of each CPU's ring for events, a power of two; 64 by default"
    ),
    "hot": Option(shapes.BOOLEAN, "Marks a probe whose hook fires very often"),
}
_PLAIN = ("help", "max_series", "expire", "max_rate", "required", "ring_pages", "hot")


def _uses(end: HookSpec) -> Iterator[tuple[ast.Expr, Place]]:
    yield from ((comparison.left, end.filter_place) for clause in end.filter for comparison in clause)
    yield from ((column.value, column.place) for column in end.labels)
    yield from ((expr, end.targets.place) for expr in end.key)


def _unsupplied(expr: ast.Expr, source: str, in_event: bool) -> str | None:
    """The first term of the expression that this source lacks."""
    for part in ast.walk(expr):
        name = part.name if isinstance(part, ast.Term) else "args" if isinstance(part, ast.Argument) else None
        everywhere = name in (None, "function", "latency", *TERMS) or (in_event and name in EVENT_TERMS)
        if not everywhere and ("argN" if name in POSITIONAL else name) not in sources()[source].terms:
            return name
    return None


def _term_problems(spec: ProbeSpec, body: HookSpec) -> Iterator[Problem]:
    first, last = body.targets.source, spec.hooks[-1].targets.source
    late = {"latency"} if spec.until and sources()[first].returns else ast.LATE_TERMS
    uses = [(expr, place, False) for expr, place in _uses(body)]
    uses += [(column.value, column.place, True) for column in spec.events]
    uses += (
        [(spec.metrics[0].measure.value, spec.metrics[0].measure.place, False)] if spec.metrics[0].measure.value else []
    )
    checks = [(last if ast.terms(expr) & late else first, expr, place, event) for expr, place, event in uses]
    checks += [(last, expr, place, False) for expr, place in (_uses(spec.until) if spec.until else ())]
    for source, expr, place, in_event in checks:
        name = _unsupplied(expr, source, in_event)
        if name in EVENT_TERMS:
            yield Problem(f"{name} is only for events", place=place)
        elif name:
            has = (
                ", ".join(sorted(sources()[source].terms)).replace("args", "args.NAME").replace("argN", "arg0 to arg5")
            )
            yield Problem(f"a {source} cannot supply {name}", f"beyond the common terms it has: {has}", place=place)
        elif "latency" in ast.terms(expr) and not spec.until and "retval" not in sources()[source].terms:
            yield Problem(f"a {source} has no return to time", "name the end, with latency: {until: ...}", place=place)
    for end, unknown in zip(spec.hooks, (late, {"latency"}), strict=False):
        for expr in end.key:
            if ast.terms(expr) & unknown:
                yield Problem(f"the key {expr} is not known yet when it is needed", place=end.targets.place)


def _problems(spec: ProbeSpec, body: HookSpec) -> Iterator[Problem]:
    for columns, what in ((spec.labels, "label"), (spec.events, "field")):
        for n, column in enumerate(columns):
            if any(other.name == column.name for other in columns[:n]):
                yield Problem(
                    f'the {what} "{column.name}" is repeated',
                    "rename one: {name: expression}",
                    place=column.place,
                )
    if spec.until and len(spec.until.key) != len(body.key):
        yield Problem(
            "the two keys have different numbers of parts",
            "give latency a key too",
            place=spec.until.targets.place,
        )
    yield from _term_problems(spec, body)
    source = sources()[body.targets.source]
    for end in spec.hooks:
        for target in end.targets.names:
            try:
                sources()[end.targets.source].check(target, source.returns or (spec.needs_end and not spec.until))
            except Problem as problem:
                yield problem.at(end.targets.place)


def _assemble(name: str, record: Settings) -> ProbeSpec | None:
    """None if a part that the rest depends on could not be read."""
    kind = only_one(record, KINDS, "source", needed=True)
    measure_kind = only_one(record, MEASURE_OPTIONS, "measure", needed=False)
    if kind not in record.values or (measure_kind and measure_kind not in record.values):
        return None
    pages = record.values.get("ring_pages", 1)
    if pages & (pages - 1):
        raise Problem(f"ring_pages must be a power of two, and {pages} is not", place=record.places["ring_pages"])
    if kind == "program":
        for option in record.places.keys() & {"filter", "labels", "events", "max_rate", *MEASURE_OPTIONS}:
            raise Problem(f"{option} does not apply to a program of your own", "remove it", place=record.places[option])
        return ProbeSpec(name, record.values["program"], place=record.place, **record.pick(*_PLAIN))
    measure, timing = record.values[measure_kind] if measure_kind else (MeasureSpec(), Settings(record.place))
    body, until = end_of(record, timing.values.get("key", ())), timing.values.get("until")
    for option in ("key", "restart") if until is None else ():
        if option in timing.values:
            raise Problem(
                f"{option} needs `until`",
                "from entry to return, calls pair by thread",
                place=timing.places[option],
            )
    if until and not until.key:
        until = replace(until, key=body.key)
    options = {**record.pick("events", *_PLAIN), **timing.pick("restart", "timeout", "max_pending")}
    return ProbeSpec(name, body, until, (MetricSpec(measure),), place=record.place, **options)


def read_probe(name: str, node: Node, problems: list[Problem]) -> ProbeSpec | None:
    found: list[Problem] = []
    record = shapes.read_record(OPTIONS, node, found)
    misspelt = any(problem.message.startswith(("unknown key", "expected a map of")) for problem in found)
    spec = None
    try:
        # A source that is only misspelt has been reported already.
        if not misspelt or record.places.keys() & set(KINDS):
            spec = _assemble(name, record)
        if spec and isinstance(spec.body, HookSpec):
            found += _problems(spec, spec.body)
    except Problem as problem:
        found.append(problem)
    problems += (problem.at(node.head, name) for problem in found)
    return spec
