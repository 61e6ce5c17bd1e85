"""What a program must know of the kernel to copy a user's stack."""

from __future__ import annotations

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, offset_of
from perfbpfd.probes.language.layout import WORD

# As in nodes.UserStack.
_POINTERS = {"x86_64": ("ip", "sp", "bp", None), "aarch64": ("ip", "sp", "x29", "x30")}


def _thread_pointer(types: Types, machine: str) -> int:
    """Where a task has the address of its thread's own data. In arm64's `uw`, that is the first member."""
    member = "fsbase" if machine == "x86_64" else "uw"
    return offset_of(types, "task_struct", "thread") + offset_of(types, "thread_struct", member)


def user_stack(types: Types, machine: str, returned_from: nodes.Word | None) -> nodes.UserStack:
    """In a return probe, `returned_from` is the address of the function, or 0 if that is not known."""
    if types.named("struct task_struct") is None:
        raise ProbeError(Reason.UNSUPPORTED, "user stacks need a kernel with BTF (CONFIG_DEBUG_INFO_BTF)")
    offsets = [
        offset_of(types, "task_struct", "mm"),
        *(offset_of(types, "mm_struct", name) for name in ("start_stack", "end_code", "exec_vm")),
    ]
    offsets.append(_thread_pointer(types, machine))
    if types.named("struct uprobe_task"):
        offsets += offset_of(types, "task_struct", "utask"), offset_of(types, "uprobe_task", "return_instances")
        offsets += (offset_of(types, "return_instance", name) for name in ("stack", "orig_ret_vaddr", "next"))
    positions = (-1 if name is None else CONVENTIONS[machine].offsets[name] // WORD for name in _POINTERS[machine])
    return nodes.UserStack(tuple(offsets), tuple(positions), returned_from)
