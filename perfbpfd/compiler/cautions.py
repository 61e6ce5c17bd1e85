"""Warnings about probes that run, but may not say what their author thinks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.config.spec import ProbeSpec
from perfbpfd.language import syntax as ast
from perfbpfd.sources.base import Site
from perfbpfd.sources.terms import TASK_TERMS
from perfbpfd.sources.tracepoint import runs_for_others


def cautions(spec: ProbeSpec, ends: Sequence[Sequence[Site]]) -> Iterator[str]:
    """`ends` has the sites of each of the spec's ends."""
    parts = [part for expr in spec.expressions() for part in ast.walk(expr)]
    cast = [part.base for part in parts if isinstance(part, ast.Cast | ast.Decode)]
    if parts.count(ast.Term("retval")) > cast.count(ast.Term("retval")) and not all(site.typed for site in ends[-1]):
        yield "retval has no type here and is read as 64 bits; if the function returns an int, write retval.as(int)"
    for end, sites in zip(spec.hooks, ends, strict=True):
        expressions = list(end.expressions())
        if end is spec.body:
            expressions += [column.value for column in spec.events]
        used = sorted({name for expr in expressions for name in ast.terms(expr)} & TASK_TERMS)
        for site in sites:
            if used and runs_for_others(site.function):
                yield (
                    f"{site.function} runs in interrupts or for other tasks, so {', '.join(used)} may name a "
                    "bystander; take the owner from an argument, as in unit(args.sk)"
                )
            if "sched_" in site.function and ast.Argument("pid") in parts:
                yield "the scheduler's args.pid is a thread's id: it matches tid, not pid"
