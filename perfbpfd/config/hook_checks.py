"""The checks of a probe with a source that span several options, and need no kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set

from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.frozen import frozen
from perfbpfd.config.spec import Column, HookSpec, ProbeSpec
from perfbpfd.config.terms import COMMON_TERMS, describe_own_terms, own_terms
from perfbpfd.config.variants import variants
from perfbpfd.language import syntax as ast
from perfbpfd.sources import sources
from perfbpfd.sources.base import Source
from perfbpfd.sources.terms import EVENT_TERMS


@frozen
class _Use:
    """An expression, and where the configuration uses it."""

    expr: ast.Expr
    place: Place
    in_event: bool = False


def _source_of(hook: HookSpec) -> Source:
    return sources()[hook.targets.source]


def _uses_in(hook: HookSpec) -> Iterator[_Use]:
    yield from (_Use(comparison.left, hook.filter_place) for clause in hook.filter for comparison in clause)
    yield from (_Use(column.value, column.place) for column in hook.labels)
    yield from (_Use(expr, hook.targets.place) for expr in hook.key)


def _late_terms(spec: ProbeSpec) -> Set[str]:
    """The terms that, outside `until`, are not known before the end. A start that is a return has its own retval."""
    if spec.until and _source_of(spec.hooks[0]).returns:
        return ast.LATE_TERMS - {"retval"}
    return ast.LATE_TERMS


def _uses_by_source(spec: ProbeSpec) -> Iterator[tuple[_Use, Source]]:
    """Each expression of the probe, with the source of the hook that reads it."""
    start, end = spec.hooks[0], spec.hooks[-1]
    uses = list(_uses_in(start))
    uses += [_Use(column.value, column.place, in_event=True) for column in spec.events]
    uses += [_Use(metric.measure.value, metric.measure.place) for metric in spec.metrics if metric.measure.value]
    late_terms = _late_terms(spec)
    for use in uses:
        yield use, _source_of(end if ast.terms(use.expr) & late_terms else start)
    if spec.until:
        yield from ((use, _source_of(end)) for use in _uses_in(end))


def _missing_term(use: _Use, source: Source) -> str | None:
    """The first term of the expression that this source cannot supply."""
    for part in ast.walk(use.expr):
        if isinstance(part, ast.Term | ast.Argument):
            name = part.name if isinstance(part, ast.Term) else "args"
            is_common = name in COMMON_TERMS or (use.in_event and name in EVENT_TERMS)
            if not is_common and name not in own_terms(source):
                return name
    return None


def _term_problems(spec: ProbeSpec) -> Iterator[Problem]:
    for use, source in _uses_by_source(spec):
        missing = _missing_term(use, source)
        if missing in EVENT_TERMS:
            yield Problem(f"{missing} is only for events", place=use.place)
        elif missing:
            hint = f"beyond the common terms it has: {describe_own_terms(source)}"
            yield Problem(f"a {source.name} cannot supply {missing}", hint, place=use.place)
        elif "latency" in ast.terms(use.expr) and not spec.until and "retval" not in source.terms:
            hint = "name the end, with latency: {until: ...}"
            yield Problem(f"a {source.name} has no return to time", hint, place=use.place)


def _key_problems(spec: ProbeSpec) -> Iterator[Problem]:
    start = spec.hooks[0]
    yield from _premature_keys(start, _late_terms(spec))
    if spec.until:
        # The end needs its key to find the start, and only then is there a latency.
        yield from _premature_keys(spec.until, {"latency"})
        if len(spec.until.key) != len(start.key):
            message = "the two keys have different numbers of parts"
            yield Problem(message, "give the start and `until` keys of the same length", place=spec.until.targets.place)


def _premature_keys(hook: HookSpec, unknown_terms: Set[str]) -> Iterator[Problem]:
    for expr in hook.key:
        if ast.terms(expr) & unknown_terms:
            yield Problem(f"the key {expr} is not known yet when it is needed", place=hook.targets.place)


def _repeated_names(columns: tuple[Column, ...], what: str) -> Iterator[Problem]:
    seen = set()
    for column in columns:
        if column.name in seen:
            hint = "rename one: {name: expression}"
            yield Problem(f'the {what} "{column.name}" is repeated', hint, place=column.place)
        seen.add(column.name)


def _hooks_and_returns(spec: ProbeSpec) -> Iterator[tuple[HookSpec, bool]]:
    """Each hook, and whether that hook has to run when its function returns."""
    start = spec.hooks[0]
    starts_at_return = _source_of(start).returns
    if not spec.until:
        yield start, starts_at_return or spec.needs_end
        return
    yield start, starts_at_return
    # If the start is a return, `retval` outside `until` is the start's. Otherwise every `retval` is the end's.
    candidates = spec.until.expressions() if starts_at_return else spec.expressions()
    end_reads_retval = any("retval" in ast.terms(expr) for expr in candidates)
    yield spec.until, _source_of(spec.until).returns or end_reads_retval


def _target_problems(spec: ProbeSpec) -> Iterator[Problem]:
    for hook, at_return in _hooks_and_returns(spec):
        for target in hook.targets.names:
            try:
                _source_of(hook).check(target, at_return)
            except Problem as problem:
                yield problem.at(hook.targets.place)


def _variant_problems(spec: ProbeSpec) -> Iterator[Problem]:
    yield from _repeated_names(spec.labels, "label")
    yield from _repeated_names(spec.events, "field")
    yield from _term_problems(spec)
    yield from _key_problems(spec)
    yield from _target_problems(spec)


def hook_problems(spec: ProbeSpec) -> Iterable[Problem]:
    """Everything that would keep a form of this probe from running on any kernel. It must not be a user's program."""
    problems = (problem for variant in variants(spec) for problem in _variant_problems(variant.spec))
    return {str(problem): problem for problem in problems}.values()
