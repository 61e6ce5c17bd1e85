"""Sites of one hook whose arguments differ, in a probe that tells them apart by `function`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language import syntax
from perfbpfd.probes.language.access import Operand
from perfbpfd.probes.sources.base import Site, may_be_absent

# Among the names of arguments, which never have a space.
_RESULT = "the result"


def tells_sites_apart(spec: ProbeSpec) -> bool:
    """Whether a condition or a filter's `||` asks which function was hit."""
    groups = (clause for hook in spec.hooks for clause in (*hook.filter, *hook.when) if len(clause) > 1)
    comparisons = [comparison for clause in groups for comparison in clause]
    comparisons += (part.condition for part in spec.parts() if isinstance(part, syntax.Conditional))
    return any(comparison.left == syntax.Term("function") for comparison in comparisons)


def _operands(site: Site) -> dict[str, Operand]:
    return {**site.arguments, **({_RESULT: site.retval} if site.retval else {})}


def _wrapped(operand: Operand, absent_as: int) -> Operand:
    return lambda types: may_be_absent(operand(types), absent_as)


def with_each_others_arguments(sites: Sequence[Site]) -> list[Site]:
    """The sites, each with the arguments and the result that any of them has. One that a site lacks has no value."""
    own = [_operands(site) for site in sites]
    first = {name: operand for operands in reversed(own) for name, operand in operands.items()}
    partial = [name for name in first if not all(name in operands for operands in own)]
    completed = []
    for site, operands in zip(sites, own, strict=True):
        for number, name in enumerate(partial, start=1):
            operands[name] = _wrapped(operands[name], 0) if name in operands else _wrapped(first[name], number)
        completed.append(replace(site, retval=operands.pop(_RESULT, None), arguments=operands))
    return completed
