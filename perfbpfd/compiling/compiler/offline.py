"""The type errors that a probe has on every kernel, found without asking one.

Each expression goes through the check pass at a site of which nothing is known but its source. Where that would need
the kernel, the expression is given up.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from perfbpfd.base.errors import Place, Problem
from perfbpfd.compiling.compiler.check.columns import check_column
from perfbpfd.compiling.compiler.check.constants import STRING_SIZE, Use
from perfbpfd.compiling.compiler.check.filters import check_clause
from perfbpfd.compiling.compiler.check.probe import check_amount
from perfbpfd.compiling.compiler.check.scope import ProbeContext, Scope
from perfbpfd.compiling.compiler.sites import Placement
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.hook_checks import starts_at_return
from perfbpfd.probes.config.only import NEEDS_ONLY
from perfbpfd.probes.config.spec import HookSpec, ProbeSpec, ProgramSpec
from perfbpfd.probes.config.variants import variants
from perfbpfd.probes.decoders.plain import Named
from perfbpfd.probes.language import nodes, syntax
from perfbpfd.probes.language.types import BUILTIN_INTS, REGISTER, Type
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import AttachPoint, Site, Source
from perfbpfd.probes.sources.terms import OWNERS
from perfbpfd.probes.sources.variables import untyped_variable


class _NeedsKernel(Exception):
    """What is asked for depends on the kernel."""


class _UnknownTypes:
    """The types of no kernel in particular. With `is_bare`, those of a kernel without BTF."""

    def __init__(self, is_bare: bool = False) -> None:
        self._is_bare = is_bare

    def named(self, name: str) -> Type | None:
        if name in BUILTIN_INTS or self._is_bare:
            return BUILTIN_INTS.get(name)
        raise _NeedsKernel

    def enumerator(self, name: str) -> int | None:
        # The kernel's constants are not in lower case.
        if name.islower():
            return None
        raise _NeedsKernel


class _OfflineScope(Scope):
    """A hook of a source, with the source of the hook that supplies `retval`."""

    def __init__(self, source: Source, result_source: Source) -> None:
        site = Site(f"a {source.name}", AttachPoint("", 0))
        super().__init__(Placement(source.name, "", site, at_return=False), ProbeContext(Facts(), Named(())))
        self.types = _UnknownTypes()
        self._is_in_user_code = source.is_in_user_code
        self._has_user_result = result_source.is_in_user_code
        self._known = {**source.known_terms, "retval": result_source.known_terms.get("retval")}

    def term(self, name: str) -> Value:
        if name == "retval" and self._has_user_result:
            raise _NeedsKernel
        if known := self._known.get(name):
            return known
        if name in OWNERS:
            return self._decoded(name, syntax.Term("task"))
        bare = self.on_trial()
        bare.types = _UnknownTypes(is_bare=True)
        if name not in ("function", "ustack", "in_interrupt"):
            with contextlib.suppress(Problem):
                return Scope.term(bare, name)
        raise _NeedsKernel

    def on_trial(self) -> Scope:
        return copy.copy(self)

    def evaluate(self, expr: syntax.Expr) -> Value:
        match expr:
            case syntax.Argument() | syntax.Index(syntax.Term("retval")):
                raise _NeedsKernel
        return super().evaluate(expr)

    def _variable(self, name: str, is_cast: bool) -> Value:
        if self._is_in_user_code and not is_cast:
            raise _NeedsKernel
        return Value(untyped_variable(name), nodes.Literal(0))

    def _decoded(self, name: str, argument: syntax.Expr) -> Value:
        """What a decoder gives is mostly the same, whatever the kernel makes of its argument."""
        try:
            return super()._decoded(name, argument)
        except _NeedsKernel:
            decoder = self.context.decoders[name]
            if decoder.any_result:
                return replace(decoder.any_result, printer=decoder.any_result.printer or decoder.printer)
            if not decoder.takes_any_number:
                raise
            return decoder.apply(_UnknownTypes(is_bare=True), Value(REGISTER, nodes.Literal(0)))


def _checks_of(hook: HookSpec, scope: Scope) -> Iterator[tuple[Place, Callable[[], object]]]:
    for clauses, place in ((hook.filter, hook.filter_place), (hook.when, hook.when_place)):
        yield from ((place, partial(check_clause, scope, [comparison])) for clause in clauses for comparison in clause)
    for column in (*hook.labels, *hook.events):
        yield column.place, partial(check_column, scope, column, STRING_SIZE)
    yield from ((hook.targets.place, partial(scope.read, part, Use.NUMBER, STRING_SIZE)) for part in hook.key)


def _checks(spec: ProbeSpec) -> Iterator[tuple[Place, Callable[[], object]]]:
    start, end = (sources()[hook.targets.source] for hook in (spec.hooks[0], spec.hooks[-1]))
    scope = _OfflineScope(start, end if spec.until and not starts_at_return(spec) else start)
    own_labels = tuple(column for metric in spec.metrics for column in (*metric.labels, *metric.exemplar))
    yield from _checks_of(replace(spec.hooks[0], events=spec.events + own_labels), scope)
    yield from ((metric.measure.place, partial(check_amount, scope, metric.measure)) for metric in spec.metrics)
    for hook in spec.hooks[1:]:
        yield from _checks_of(hook, _OfflineScope(end, end))


def offline_problems(spec: ProbeSpec) -> list[Problem]:
    """The problems that keep a form of this probe from running on any kernel, beyond those that reading it finds."""
    if isinstance(spec.body, ProgramSpec) and spec.body.object and spec.body.object.fault:
        return [Problem(*spec.body.object.fault).at(spec.place, spec.name)]
    if spec.needs_only and spec.only is None:
        return [Problem(*NEEDS_ONLY).at(spec.place, spec.name)]
    problems = {}
    for variant in variants(spec) if spec.hooks else ():
        for place, check in _checks(variant.spec):
            try:
                with contextlib.suppress(_NeedsKernel):
                    check()
            except Problem as problem:
                problems[str(problem.at(place, spec.name))] = problem
    return list(problems.values())
