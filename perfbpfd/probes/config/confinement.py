"""Limiting a probe that has been read to the hits of a unit, a cgroup or a process, from each one's first hit.

The option `only` hooks a new process a moment late, and asks which task is running. This is a filter on the hit's
owner, which need not be the running task: a wait for a CPU begins in the task that does the waking.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from perfbpfd.base.errors import Problem
from perfbpfd.probes.config.expressions import within_limit
from perfbpfd.probes.config.only import clause_for
from perfbpfd.probes.config.spec import HookSpec, Only, ProbeSpec
from perfbpfd.probes.language.syntax import Clause, Conditional, Decode, Expr, Term, Timed

_UNIT = "unit"
_FILTER_YOURSELF = "choose its hits with --filter instead"


class Owner(NamedTuple):
    """The expression for the unit to which a probe's hit belongs, and whether it is read in `until`."""

    unit: Expr
    is_in_until: bool = False


RUNNING_TASK = Owner(Term(_UNIT))


def owner_of(spec: ProbeSpec) -> Owner:
    """The owner that a probe names as `unit`, in a label or else in an event. Raises Problem if it has none.

    Without that, a hit is the running task's. But a bundled probe then counts the host's own work, and a probe with a
    `key` may start and end in any two tasks.
    """
    labelled = {
        Owner(column.value, hook is spec.until)
        for hook in spec.hooks
        for alternative in hook.alternatives or (hook,)
        for column in alternative.labels
        if column.name == _UNIT
    }
    owners = labelled or {Owner(column.value) for column in spec.events if column.name == _UNIT}
    if len(owners) == 1:
        return owners.pop()
    if owners or spec.overrides is not None or (spec.until and spec.may_end_elsewhere):
        raise Problem(f"{spec.name} cannot be limited: no label `unit` tells whose each hit is", _FILTER_YOURSELF)
    return RUNNING_TASK


def _as_kind(unit: Expr, kind: str) -> Expr | None:
    """From the expression for an owner's unit, that for its unit, its cgroup or its pid. None if there is none."""
    match unit:
        case Term("unit"):
            return Term(kind)
        case Decode(base, "unit") if kind != "pid":
            return Decode(base, kind)
        case Timed() if inner := _as_kind(unit.base, kind):
            return replace(unit, base=inner)
        case Conditional():
            if_true, if_false = _as_kind(unit.if_true, kind), _as_kind(unit.if_false, kind)
            return replace(unit, if_true=if_true, if_false=if_false) if if_true and if_false else None
    return None


def _filtered(hook: HookSpec, clause: Clause) -> HookSpec:
    alternatives = tuple(_filtered(each, clause) for each in hook.alternatives)
    return replace(hook, filter=within_limit((clause, *hook.filter)), alternatives=alternatives)


def confined(spec: ProbeSpec, only: Only, owner: Owner) -> ProbeSpec:
    """A probe with a source, limited to the hits whose owner is in a scope. Raises Problem if that cannot be done."""
    assert isinstance(spec.body, HookSpec)
    subject = _as_kind(owner.unit, only.kind)
    if subject is None:
        hint = f"use --unit or a COMMAND; or {_FILTER_YOURSELF}" if only.kind == "pid" else _FILTER_YOURSELF
        raise Problem(f"{spec.name} cannot be limited to a {only.kind}: its hits belong to {owner.unit}", hint)
    if (only.kind == "pid" or spec.needs_only) and spec.only is None:
        # One process is hooked before anything counts, so the others need no breakpoint.
        spec = replace(spec, only=only)
    clause = clause_for(only, subject)
    if spec.until and owner.is_in_until:
        return replace(spec, until=_filtered(spec.until, clause))
    return replace(spec, body=_filtered(spec.hooks[0], clause))
