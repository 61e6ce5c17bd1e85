"""The option `only`, which limits a probe to a unit, a cgroup or a process."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.probes.config.expressions import within_limit
from perfbpfd.probes.config.hooks import only_one
from perfbpfd.probes.config.spec import HookSpec, Only, ProbeSpec
from perfbpfd.probes.language import cgroups
from perfbpfd.probes.language.syntax import Clause, Comparison, Constant, Expr, Term
from perfbpfd.probes.sources import sources

_LARGEST_PID = 1 << 22
UNIT_PATTERN = rf"[^/\x00*]{{1,240}}({'|'.join(cgroups.UNIT_SUFFIXES).replace('.', '[.]')})"
# The message and the remedy for a probe with `needs_only` and no `only`.
NEEDS_ONLY = (
    "it must be limited to some processes, since each of its hits traps into the kernel",
    "give it only: {unit: NAME} or only: {pid: N}; with `perfbpfd profile`, give --unit or --pid",
)
_OPTIONS = {
    "unit": Option(
        shapes.pattern("a unit such as api.service; for a slice, use cgroup", UNIT_PATTERN), "A systemd unit"
    ),
    "cgroup": Option(
        shapes.pattern("a cgroup's path, such as /system.slice", r"(?!(.*/)?\.\.?(/|$))[^\x00*?\[]{1,500}"),
        "A cgroup, with those below it",
    ),
    "pid": Option(shapes.whole(1, _LARGEST_PID), "One process, without its children"),
}


def _read(settings: Settings, _: Place) -> Only:
    kind = only_one(settings, _OPTIONS, "scope", needed=True)
    value = str(settings.values[str(kind)])
    if kind == "cgroup":
        value = cgroups.from_root(value).rstrip("/") or "/"
    return Only(str(kind), value)


ONLY = Option(shapes.then(shapes.record(_OPTIONS), _read), "Limit the probe to a unit, a cgroup or a process")


def clause_for(only: Only, subject: Expr) -> Clause:
    """The clause that holds if a unit, a cgroup or a pid is in a scope of that kind."""
    same = Comparison(subject, "==", Constant(only.value, int(only.value) if only.kind == "pid" else None))
    if only.kind != "cgroup":
        return (same,)
    return same, Comparison(subject, "~", Constant(only.value.rstrip("/") + "/*"))


def _filtered(hook: HookSpec, only: Only) -> HookSpec:
    """A hook in the kernel runs for every process anyway, so it gets a filter."""
    if hook.alternatives:
        return replace(hook, alternatives=tuple(_filtered(each, only) for each in hook.alternatives))
    if sources()[hook.targets.source].is_in_user_code:
        return hook
    return replace(hook, filter=within_limit((clause_for(only, Term(only.kind)), *hook.filter)))


def limited(spec: ProbeSpec, settings: Settings) -> ProbeSpec:
    """The probe with its option `only`, if it has one."""
    only: Only | None = settings.values.get("only")
    if only is None:
        return spec
    if isinstance(spec.body, HookSpec):
        return replace(spec, only=only, body=_filtered(spec.body, only))
    if not all(sources()[targets.source].is_in_user_code for targets in spec.targets):
        hint = "test the process in the program itself"
        raise Problem("`only` cannot limit a program of your own in the kernel", hint, place=settings.places["only"])
    return replace(spec, only=only)
