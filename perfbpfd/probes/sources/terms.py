"""The terms that every hook has."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.decoders.ksym import stack
from perfbpfd.probes.decoders.plain import ProcessId
from perfbpfd.probes.decoders.process import CommandLine, User
from perfbpfd.probes.decoders.string import Text
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types, offset_of, struct_named, typed
from perfbpfd.probes.language.nodes import Builtin, Fact
from perfbpfd.probes.language.types import CHAR, UINT32, UINT64, Array, pointer_to
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources.base import fixed, unreadable

COMM = Array(CHAR, 16, "comm")
_LOWER_HALF, _UPPER_HALF = 0, 32


def _in_task(types: Types, member: str) -> int | None:
    """The offset of a member of the task, if the kernel has BTF. A load from there is cheaper than a helper."""
    if types.named("struct task_struct") is None:
        return None
    return offset_of(types, "task_struct", member)


def _process_id(member: str, half: int, types: Types) -> Value:
    offset = _in_task(types, member)
    if offset is None:
        value = typed(nodes.shift_right(Builtin(Fact.PID_AND_TID), half), UINT32)
        return replace(value, printer=ProcessId())
    return Value(UINT32, nodes.TaskField(offset), ProcessId())


def _credential(member: str, half: int, types: Types) -> Value:
    credentials = _in_task(types, "cred")
    if credentials is None:
        return typed(nodes.shift_right(Builtin(Fact.GID_AND_UID), half), UINT32)
    return Value(UINT32, nodes.TaskField(offset_of(types, "cred", member), through=credentials))


def _parent_id(types: Types) -> Value:
    parent = nodes.TaskField(offset_of(types, "task_struct", "tgid"), offset_of(types, "task_struct", "real_parent"))
    return Value(UINT32, parent, ProcessId())


def _comm(types: Types) -> Value:
    return Value(COMM, nodes.TaskName(COMM.size, _in_task(types, "comm")), Text())


def _task(types: Types) -> Value:
    return Value(pointer_to(struct_named(types, "task_struct")), nodes.KnownAddress())


def _owner(decoder: str, types: Types) -> Value:
    return decoders()[decoder].apply(types, _task(types))


def _user_registers(types: Types) -> Value:
    return Value(pointer_to(struct_named(types, "pt_regs")), Builtin(Fact.USER_REGISTERS))


OWNERS = ("cgroup", "unit", "container_id", "pod_uid", "namespace", "pod", "container")
TERMS: dict[str, Operand] = {
    "pid": partial(_process_id, "tgid", _UPPER_HALF),
    "tid": partial(_process_id, "pid", _LOWER_HALF),
    "ppid": _parent_id,
    "uid": partial(_credential, "uid", _LOWER_HALF),
    "gid": partial(_credential, "gid", _UPPER_HALF),
    "cpu": fixed(typed(Builtin(Fact.CPU), UINT32)),
    "time": fixed(Value(UINT64, Builtin(Fact.TIME))),
    "wall_time": fixed(Value(UINT64, Builtin(Fact.WALL_TIME))),
    "comm": _comm,
    "task": _task,
    "registers": _user_registers,
    # Only the check pass knows enough of the hook to make this one.
    "in_interrupt": unreadable("this kernel does not tell whether a hook runs in an interrupt"),
    **{name: partial(_owner, name) for name in OWNERS},
}
# The terms that only events may use.
EVENT_TERMS: dict[str, Operand] = {
    "stack": stack,
    # Only the check pass knows enough of the hook to make this one.
    "ustack": unreadable("ustack must be a whole field of an event"),
    "cmdline": lambda types: replace(TERMS["pid"](types), printer=CommandLine()),
    "user": lambda types: replace(TERMS["uid"](types), printer=User()),
}
# The terms that describe whichever task is running.
TASK_TERMS = frozenset({"pid", "tid", "ppid", "uid", "gid", "comm", "task", "registers", "cmdline", "user", *OWNERS})


def outside_interrupts(name: str, in_interrupt: nodes.InInterrupt, types: Types) -> Value:
    """One of those terms, which has no value in an interrupt."""
    if name in OWNERS:
        return decoders()[name].apply(types, outside_interrupts("task", in_interrupt, types))
    value = (TERMS | EVENT_TERMS)[name](types)
    if isinstance(value.node, nodes.Bytes):
        test = nodes.OfTask(in_interrupt, nodes.Literal(0))
        return replace(value, node=nodes.LetForBytes(value.node.size, test, value.node))
    return replace(value, node=nodes.OfTask(in_interrupt, value.word))
