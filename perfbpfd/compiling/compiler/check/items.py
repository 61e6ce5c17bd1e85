"""What `outstanding` reads beside its keys and labels: whose an item is, and its stacks."""

from __future__ import annotations

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.scope import Scope
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.access import offset_of
from perfbpfd.probes.language.syntax import Term
from perfbpfd.probes.sources import sources

_IDS_OF_TASK = (Term("pid"), Term("tid"))


def check_owner(spec: ProbeSpec, scope: Scope) -> tree.OwnerOffsets | None:
    """How to tell the process that holds an item, or None if the kernel holds it.

    It is a process's if it began in that process's code, or if its key has the process or the thread.
    """
    if scope.types.named("struct task_struct") is None:
        raise ProbeError(Reason.UNSUPPORTED, "`outstanding` needs a kernel with BTF (CONFIG_DEBUG_INFO_BTF)")
    start = spec.hooks[0]
    names_task = not start.key or any(part in _IDS_OF_TASK for part in start.key)
    if not (names_task or sources()[start.targets.source].is_in_user_code):
        return None
    members = ("group_leader", "tgid", "start_time", "self_exec_id", "exit_state", "signal")
    of_task = (offset_of(scope.types, "task_struct", member) for member in members)
    return tree.OwnerOffsets._make((*of_task, offset_of(scope.types, "signal_struct", "live")))
