"""`only`: a plan's hooks in binaries, once for each process that is in its scope at this moment."""

from __future__ import annotations

import resource
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from perfbpfd.compiling.compiler.plan import Hook, Plan, SiteHooks
from perfbpfd.host import privileges, processes
from perfbpfd.host.processes import Process

_MOST_HOOKS = 4096


def most_hooks() -> int:
    """How many hooks such a probe may have. Each takes two descriptors, and most must be left for all else."""
    return min(_MOST_HOOKS, privileges.limit(resource.RLIMIT_NOFILE) // 8)


def follows_processes(plan: Plan) -> bool:
    return plan.spec.only is not None and any(group.hooks[0].point.copy for group in plan.groups)


def _for_process(hook: Hook, process: Process) -> Hook:
    point = hook.point
    assert point.open_for_process
    identity, opener = f"{point.identity}/{process.pid}@{process.started}", partial(point.open_for_process, process.pid)
    return replace(hook, point=replace(point, identity=identity, open_event=opener, pid=process.pid))


def groups_now(plan: Plan) -> Iterator[SiteHooks]:
    """The groups of hooks that the probe should have. Raises ProbeError."""
    only = plan.spec.only
    members = processes.members(only.kind, only.value) if only and follows_processes(plan) else None
    copies = {copy for group in plan.groups if (copy := group.hooks[0].point.copy)}
    has_other_copies = not all(copy.own for copy in copies)
    runners = {
        copy: [each for each in members if not has_other_copies or copy.may_be_run_by(each.pid)]
        for copy in copies
        if members is not None
    }
    for group in plan.groups:
        copy = group.hooks[0].point.copy
        if copy is None or members is None:
            yield group
        else:
            for process in runners[copy]:
                yield replace(group, hooks=tuple(_for_process(hook, process) for hook in group.hooks))
