"""A probe's profile, typed at the hook that records."""

from __future__ import annotations

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.scope import Scope
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.measures import measures
from perfbpfd.probes.measures.spec import MeasureSpec

# The metrics behind a profile add up its weights.
WEIGHTS = MeasureSpec("sum")


def weighs_by_value(spec: ProbeSpec) -> bool:
    """Whether the weight of a hit is the value of the metric that it belongs to. Otherwise it is 1."""
    measure = spec.profiled.measure
    return measure.value is not None and not measures()[measure.kind].keeps_latest


def kernel_columns(scope: Scope, at_start: bool) -> tuple[tree.Column, ...]:
    """The hooked function, where the walk may miss it, and the stack."""
    function, stack = scope.profile_stack(at_start)
    assert function.printer and stack.printer
    return tree.Column("function", function.node, function.printer, None), tree.Column(
        "stack", stack.node, stack.printer, None
    )


def check_profile(spec: ProbeSpec, scope: Scope) -> tree.Profile | None:
    """None also for `outstanding`, whose stacks stay with its items."""
    if spec.profile is None or spec.outstanding:
        return None
    measure = measures()[WEIGHTS.kind]
    return tree.Profile(
        kernel_columns(scope, spec.may_end_elsewhere) if spec.profile.has_kernel else (),
        scope.user_stack() if spec.profile.has_user else None,
        weighs_by_value(spec),
        measure.updates(WEIGHTS),
        measure.feeds(WEIGHTS),
    )
