"""The hooks in binaries that each process gets for itself: under `only`, and in programs that must start first.

The kernel gives such a hook to whichever memory one thread has, so it lasts for as long as that thread does.
"""

from __future__ import annotations

import resource
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.compiler.plan import Hook, Plan, SiteHooks
from perfbpfd.host import binaries, inodes, privileges, processes
from perfbpfd.host.binaries import Copy
from perfbpfd.host.processes import Scope, Thread
from perfbpfd.probes.config.spec import ProbeSpec

_MOST_HOOKS = 4096
# A process is hooked ahead of time in the files that it may come to run, if that takes no more hooks than this.
# Each may take a fifth of a second to attach, and a tenth to remove.
_MOST_HOOKS_AHEAD = 48


def most_hooks() -> int:
    """How many hooks such a probe may have. Each takes two descriptors, and most must be left for all else."""
    return min(_MOST_HOOKS, privileges.limit(resource.RLIMIT_NOFILE) // 8)


def scope_of(spec: ProbeSpec) -> Scope | None:
    return Scope(spec.only.kind, spec.only.value) if spec.only else None


def waits_for_start(group: SiteHooks) -> bool:
    return any(hook.point.waits_for_start for hook in group.hooks)


def _is_per_process(group: SiteHooks, plan: Plan) -> bool:
    return group.hooks[0].point.copy is not None and (plan.spec.only is not None or waits_for_start(group))


def follows_processes(plan: Plan) -> bool:
    return any(_is_per_process(group, plan) for group in plan.groups)


def any_waits_for_start(plan: Plan) -> bool:
    return any(map(waits_for_start, plan.groups))


def inodes_per_process(plan: Plan) -> set[str]:
    """The files in which it hooks each process by itself."""
    return {copy.inode for it in plan.groups if (copy := it.hooks[0].point.copy) and _is_per_process(it, plan)}


def processes_now(plan: Plan) -> set[int]:
    """Those in its scope, or else those that run a file in which it waits for their start. Raises ProbeError."""
    if not follows_processes(plan):
        return set()
    if scope := scope_of(plan.spec):
        return processes.members(scope)
    if not privileges.in_initial_namespace("pid"):
        message = "this program is hooked process by process, which needs the host's process ids"
        raise ProbeError(Reason.UNSUPPORTED, message, "run in the host's PID namespace")
    files = inodes_per_process(plan)
    with inodes.held():
        return {pid for pid in binaries.all_pids() if files.intersection(inodes.mapped_by(pid).values())}


def _for_thread(hook: Hook, thread: Thread) -> Hook:
    point = hook.point
    assert point.open_for_process
    identity, opener = f"{point.identity}/{thread.id}@{thread.started}", partial(point.open_for_process, thread.id)
    own = replace(point, identity=identity, open_event=opener, pid=thread.pid, thread=thread.id, multi_link=None)
    return replace(hook, point=own)


def _inodes_seen_by(thread: Thread, copies: Collection[Copy]) -> set[str]:
    """The files that a process would get under the names of these. That is any, if it is closed to this one."""
    if all(copy.own for copy in copies) or binaries.root_of(thread.id) is None:
        return {copy.inode for copy in copies}
    paths = (binaries.inside(f"/proc/{thread.id}/root", name) for name in {copy.real_name for copy in copies})
    return {file.inode for file in map(inodes.file_at, paths) if file}


def lasting_thread(pid: int) -> Thread | None:
    """The thread that waits for a debugger in Node. It alone blocks all signals, and it alone is not joined at exit."""
    return next((it for it in processes.living_threads(pid) if it.id != pid and it.blocks_signals), None)


def are_on_lasting_thread(groups: Iterable[SiteHooks], pid: int) -> bool:
    """Whether the hooks that wait for a process's start are surely tied to its lasting thread.

    Any new thread blocks all signals until it has first run, so only one that is asleep is believed.
    """
    lasting = lasting_thread(pid)
    threads = {hook.point.thread for group in groups if waits_for_start(group) for hook in group.hooks}
    return lasting is not None and lasting.is_asleep and threads == {lasting.id}


def _has_many_optional_hooks(plan: Plan) -> bool:
    """Whether it hooks several files, of which a process may well run only one, and has many hooks in all."""
    own = [point.copy for group in plan.groups for hook in group.hooks if (point := hook.point).copy and point.copy.own]
    return len(own) > _MOST_HOOKS_AHEAD and len(set(own)) > 1


def groups_of(plan: Plan, pid: int) -> Iterator[SiteHooks]:
    """The groups of hooks that one process should have now. Raises ProbeError."""
    groups = [(copy, it) for it in plan.groups if (copy := it.hooks[0].point.copy) and _is_per_process(it, plan)]
    copies, any_waits = {copy for copy, _ in groups}, any(waits_for_start(group) for _, group in groups)
    threads = processes.living_threads(pid)
    if (oldest := next(threads, None)) is None:
        return
    # An exec by the first thread ends all others, and with them their hooks, before the new program is mapped.
    later = (lasting_thread(pid) or (oldest if oldest.id != pid else next(threads, None))) if any_waits else None
    hooks_ahead = plan.spec.only is not None and not _has_many_optional_hooks(plan)
    needs_mappings = any_waits or not hooks_ahead or not all(copy.own for copy in copies)
    mapped = set(inodes.mapped_by(pid).values()) if needs_mappings else set()
    may_run = mapped | _inodes_seen_by(oldest, copies) if hooks_ahead else mapped
    for copy, group in groups:
        thread, files = (later, mapped) if waits_for_start(group) else (oldest, may_run)
        if thread and copy.inode in files:
            yield replace(group, hooks=tuple(_for_thread(hook, thread) for hook in group.hooks))


def groups_now(plan: Plan) -> Iterator[SiteHooks]:
    """The groups of hooks that the probe should have. Raises ProbeError."""
    yield from (group for group in plan.groups if not _is_per_process(group, plan))
    for pid in sorted(processes_now(plan)):
        yield from groups_of(plan, pid)
