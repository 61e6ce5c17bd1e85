"""The checks of a probe with a source that span several options, and need no kernel."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.config.spec import Column, HookSpec, ProbeSpec
from perfbpfd.probes.config.terms import COMMON_TERMS, describe_own_terms, own_terms
from perfbpfd.probes.config.variants import variants
from perfbpfd.probes.language import syntax as ast
from perfbpfd.probes.measures.spec import SPLIT
from perfbpfd.probes.measures.split import STATE_LABEL
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import Source
from perfbpfd.probes.sources.terms import EVENT_TERMS, TASK_TERMS

_FROM_RETURN = "here retval is that of `until`; for the start's own, write latency: {from: return, until: ...}"


@frozen
class _Use:
    """An expression, and where the configuration uses it."""

    expr: ast.Expr
    place: Place
    in_event: bool = False


def _source_of(hook: HookSpec) -> Source:
    return sources()[hook.targets.source]


def starts_at_return(spec: ProbeSpec) -> bool:
    """Whether the time up to `until` starts at a return. `retval` outside `until` is then that return's."""
    return spec.until is not None and (spec.from_return or _source_of(spec.hooks[0]).returns)


def _uses_in_filter(clauses: ast.Filter, place: Place) -> Iterator[_Use]:
    for comparison in (comparison for clause in clauses for comparison in clause):
        # A right side that may be a word need not be a term of this source.
        yield from (_Use(side, place) for side in ((comparison.left,) if comparison.word else comparison.sides))


def _uses_in(hook: HookSpec) -> Iterator[_Use]:
    yield from _uses_in_filter(hook.filter, hook.filter_place)
    yield from _uses_in_filter(hook.when, hook.when_place)
    yield from (_Use(column.value, column.place) for column in hook.labels)
    yield from (_Use(column.value, column.place, in_event=True) for column in hook.events)
    yield from (_Use(expr, hook.targets.place) for expr in hook.key)


def _uses_outside_until(spec: ProbeSpec) -> Iterator[_Use]:
    yield from _uses_in(spec.hooks[0])
    yield from (_Use(column.value, column.place, in_event=True) for column in spec.events)
    yield from (_Use(expr, spec.hooks[0].targets.place) for expr in spec.replaces)
    for metric in spec.metrics:
        yield from (_Use(column.value, column.place) for column in (*metric.labels, *metric.exemplar))
        if metric.measure.value:
            yield _Use(metric.measure.value, metric.measure.place)


def _late_terms(spec: ProbeSpec) -> Set[str]:
    """The terms that, outside `until`, are not known before the end. A start that is a return has its own retval."""
    if starts_at_return(spec):
        return ast.LATE_TERMS - {"retval"}
    return ast.LATE_TERMS


def _missing_terms(use: _Use, source: Source, late_terms: Set[str], late_source: Source) -> Iterator[Problem]:
    """A problem for each term that `source` cannot supply, or `late_source` if it is one of the late terms."""
    for part in ast.walk(use.expr):
        if not isinstance(part, ast.Term | ast.Argument):
            continue
        name = part.name if isinstance(part, ast.Term) else "args"
        supplier = late_source if name in late_terms else source
        if name in EVENT_TERMS and not use.in_event:
            yield Problem(f"{name} is only for events", place=use.place)
        elif name == "ustack" and part is not use.expr:
            yield Problem("ustack must be a whole field", "write it alone, as in {stack: ustack}", place=use.place)
        elif name not in (*COMMON_TERMS, *EVENT_TERMS, *own_terms(supplier)):
            hint = f"beyond the common terms it has: {describe_own_terms(supplier) or 'none'}"
            if name == "retval" and "retval" in source.terms:
                hint = _FROM_RETURN
            yield Problem(f"a {supplier.name} cannot supply {name}", hint, place=use.place)


def _term_problems(spec: ProbeSpec) -> Iterator[Problem]:
    start, end = _source_of(spec.hooks[0]), _source_of(spec.until or spec.hooks[0])
    if spec.from_return and "retval" not in start.terms:
        yield Problem(f"a {start.name} has no return to start from", "remove `from`", place=spec.place)
    for use in _uses_outside_until(spec):
        missing = next(_missing_terms(use, start, _late_terms(spec), end), None)
        if missing:
            yield missing
        elif ast.is_late(use.expr) and not (spec.until or "retval" in start.terms or start.pairs_by_itself):
            lacks = "no return to time" if "latency" in ast.terms(use.expr) else "no return for exit()"
            yield Problem(f"a {start.name} has {lacks}", "name the end, with latency: {until: ...}", place=use.place)
    for hook in spec.hooks[1:]:
        for use in _uses_in(hook):
            yield from itertools.islice(_missing_terms(use, _source_of(hook), set(), _source_of(hook)), 1)
            if spec.release and "latency" in ast.terms(use.expr):
                yield Problem("the `until` of `outstanding` has no latency", "remove it", place=use.place)


def _moment_problems(spec: ProbeSpec) -> Iterator[Problem]:
    """Uses of entry() and exit() that ask for a moment at which the probe has no hook."""
    for use in _uses_outside_until(spec):
        for part in ast.walk(use.expr):
            if not isinstance(part, ast.Timed) or part.moment != ast.ENTRY:
                continue
            if starts_at_return(spec):
                hint = "start at the function's entry"
                yield Problem(f"{part} cannot be read: this probe starts at a return", hint, place=use.place)
            elif ast.is_late(part.base):
                yield Problem(f"{part.base} is not known yet at the entry", "take it out of entry()", place=use.place)
    for use in (use for hook in spec.hooks[1:] for use in _uses_in(hook)):
        if ast.moments(use.expr):
            hint = "all that stands there is read at its hook, which a source such as fexit puts at a return"
            yield Problem("entry() and exit() do not apply inside `until`", hint, place=use.place)


def _key_problems(spec: ProbeSpec) -> Iterator[Problem]:
    start, *ends = spec.hooks
    if ends and len(ends[0].key) != len(start.key):
        message = "the two keys have different numbers of parts"
        yield Problem(message, "give the start and `until` keys of the same length", place=ends[0].targets.place)
    if spec.replaces and len(spec.replaces) != len(start.key):
        message = "`replaces` and `key` have different numbers of parts"
        yield Problem(message, "give both, with the same length", place=start.targets.place)
    if spec.until:
        yield from _premature_keys(start, _late_terms(spec))
        # The end needs its key to find the start, and only then is there a latency.
        yield from _premature_keys(spec.until, {"latency"})
        if any("latency" in ast.terms(side) for side in ast.sides(spec.until.when)):
            hint = "`when` decides whether to look for the start; test latency in `filter`"
            yield Problem("latency is not known yet in `when`", hint, place=spec.until.when_place)


def _premature_keys(hook: HookSpec, unknown_terms: Set[str]) -> Iterator[Problem]:
    for expr in hook.key:
        if ast.terms(expr) & unknown_terms or ast.EXIT in ast.moments(expr):
            hint = _FROM_RETURN if "retval" in ast.terms(expr) & unknown_terms else ""
            yield Problem(f"the key {expr} is not known yet when it is needed", hint, place=hook.targets.place)


def _split_problems(spec: ProbeSpec) -> Iterator[Problem]:
    for metric in (metric for metric in spec.metrics if metric.measure.kind == SPLIT):
        place = metric.measure.place
        if spec.follows_requests:
            message = "a request may end in another thread, so its time cannot be split"
            yield Problem(message, "remove split", place=spec.hooks[0].targets.place)
        elif spec.may_end_elsewhere and not all(_names_thread(hook.key, spec.hooks[0].key) for hook in spec.hooks):
            message = "with this `key`, the end may be in another thread, so the time cannot be split"
            yield Problem(message, "put tid at the same place in both keys, or remove split", place=place)
        if any(column.name == STATE_LABEL for column in (*spec.labels, *metric.labels)):
            yield Problem(f'split adds the label "{STATE_LABEL}"', "rename the probe's own", place=place)


def _names_thread(key: Sequence[ast.Expr], start_key: Sequence[ast.Expr]) -> bool:
    """Whether an end with this key can only close a start of its own thread."""
    return any(ours == theirs == ast.Term("tid") for ours, theirs in zip(key, start_key, strict=False))


def _outermost_problems(spec: ProbeSpec) -> Iterator[Problem]:
    if spec.outermost is None:
        return
    source, per, place = _source_of(spec.hooks[0]), spec.outermost.per, spec.outermost.place
    if spec.until:
        yield Problem("outermost does not go with `until`", "it follows calls from entry to return", place=place)
    elif "retval" not in source.terms:
        yield Problem(f"a {source.name} has no calls that could nest", "remove outermost", place=place)
    elif per and ast.is_late(per):
        yield Problem(f"{per} is not known yet at the entry", "give `per` an argument", place=place)
    elif per:
        yield from _missing_terms(_Use(per, place), source, set(), source)


def _request_problems(spec: ProbeSpec) -> Iterator[Problem]:
    for hook in (hook for hook in spec.hooks if _source_of(hook).pairs_by_itself):
        place = hook.targets.place
        if len(hook.targets.names) > 1:
            yield Problem("a probe follows the requests of one protocol", "make one probe for each", place=place)
        if spec.until or spec.release:
            message = "a request has its own start and end, so it does not go with `until` or `outstanding`"
            yield Problem(message, "use latency alone; `perfbpfd pending` lists the requests under way", place=place)


def _walk_problems(spec: ProbeSpec) -> Iterator[Problem]:
    start, *ends = spec.hooks
    for hook in (hook for hook in ends if _source_of(hook).walks_what_exists):
        yield Problem(f"a {hook.targets.source} cannot be an end", "use a tracepoint", place=hook.targets.place)
    if _source_of(start).walks_what_exists and (of_task := sorted(spec.terms_of(start) & TASK_TERMS)):
        hint = "name the socket's owner, as in unit(args.sk)"
        yield Problem(f"a {start.targets.source} is in no task, so it has no {of_task[0]}", hint, place=spec.place)


def _repeated_names(columns: tuple[Column, ...], what: str) -> Iterator[Problem]:
    seen = set()
    for column in columns:
        if column.name in seen:
            hint = "rename one: {name: expression}"
            yield Problem(f'the {what} "{column.name}" is repeated', hint, place=column.place)
        seen.add(column.name)


class HookUse(NamedTuple):
    """What a probe needs of one of its hooks."""

    hook: HookSpec
    # It has to run when its function returns.
    at_return: bool
    terms: set[str]


def hook_uses(spec: ProbeSpec) -> list[HookUse]:
    """What a probe needs of its own hook, and then of that of its `until`."""
    start, end = spec.hooks[0], spec.until
    start_terms = spec.terms_of(start)
    if not end:
        uses = [HookUse(start, _source_of(start).returns or spec.needs_end, start_terms)]
        if release := spec.release:
            terms = spec.terms_of(release)
            uses.append(HookUse(release, _source_of(release).returns or "retval" in terms, terms))
        return uses
    end_terms = spec.terms_of(end)
    # If the start is a return, `retval` outside `until` is the start's. Otherwise every `retval` is the end's.
    if "retval" in start_terms and not starts_at_return(spec):
        start_terms.remove("retval")
        end_terms.add("retval")
    ends_at_return = _source_of(end).returns or "retval" in end_terms
    for part in spec.parts():
        if isinstance(part, ast.Timed) and part.moment == ast.EXIT:
            end_terms |= ast.terms(part)
    return [HookUse(start, starts_at_return(spec), start_terms), HookUse(end, ends_at_return, end_terms)]


def _target_problems(spec: ProbeSpec) -> Iterator[Problem]:
    for hook, at_return, terms in hook_uses(spec):
        for target in hook.targets.names:
            try:
                _source_of(hook).check(target, at_return)
                _source_of(hook).check_terms(target, terms)
            except Problem as problem:
                yield problem.at(hook.targets.place)


def _variant_problems(spec: ProbeSpec) -> Iterator[Problem]:
    for metric in spec.metrics:
        yield from _repeated_names(spec.labels + metric.labels, "label")
        yield from _repeated_names(metric.exemplar, "label")
    yield from _repeated_names(spec.event_fields, "field")
    yield from _term_problems(spec)
    yield from _moment_problems(spec)
    yield from _key_problems(spec)
    yield from _split_problems(spec)
    yield from _outermost_problems(spec)
    yield from _request_problems(spec)
    yield from _walk_problems(spec)
    yield from _target_problems(spec)


def hook_problems(spec: ProbeSpec) -> Iterable[Problem]:
    """Everything that would keep a form of this probe from running on any kernel. It must not be a user's program."""
    problems = (problem for variant in variants(spec) for problem in _variant_problems(variant.spec))
    return {str(problem): problem for problem in problems}.values()
