"""The terms that every hook has."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from perfbpfd.decoders import decoders
from perfbpfd.decoders.ksym import stack
from perfbpfd.decoders.plain import ProcessId
from perfbpfd.decoders.process import CommandLine, User
from perfbpfd.decoders.string import Text
from perfbpfd.language.code import Code, Operand
from perfbpfd.language.types import CHAR, UINT32, UINT64, Array, pointer_to
from perfbpfd.language.values import Value

COMM = Array(CHAR, 16, "comm")


def _in_task(code: Code, member: str) -> str | None:
    """The address of a member of the current task. A load from there is cheaper than a helper, but needs BTF."""
    if code.types.named("struct task_struct") is None:
        return None
    return f"{code.once('task', 'typed_task()')} + {code.offset('task_struct', member)}"


def _process_id(member: str, shift: int, code: Code) -> Value:
    address = _in_task(code, member)
    number = f"*(volatile u32 *)({address})" if address else f"(u32)(pid_and_tid() >> {shift})"
    return Value(UINT32, code.let(number), printer=ProcessId())


def _credential(member: str, shift: int, code: Code) -> Value:
    if address := _in_task(code, "cred"):
        return Value(
            UINT32,
            code.let(f"*(volatile u32 *)(*(volatile u64 *)({address}) + {code.offset('cred', member)})"),
        )
    return Value(UINT32, code.let(f"(u32)(gid_and_uid() >> {shift})"))


def _comm(code: Code) -> Value:
    def copy(destination: str, _: int) -> str:
        address = _in_task(code, "comm")
        if address:
            code.emit(*(f"{destination}[{n}] = *(volatile u64 *)({address} + {8 * n});" for n in range(2)))
        else:
            code.emit(f"get_comm({destination}, 16);")
        return ""

    return Value(COMM, "", printer=Text(), copy=copy, size=COMM.size)


def _task(code: Code) -> Value:
    return Value(pointer_to(code.struct("task_struct")), code.let("task_address()"))


def _owner(name: str, code: Code) -> Value:
    return decoders()[name].apply(code, _task(code))


OWNERS = ("cgroup", "unit", "container_id", "pod_uid")
TERMS: dict[str, Operand] = {
    "pid": partial(_process_id, "tgid", 32),
    "tid": partial(_process_id, "pid", 0),
    "uid": partial(_credential, "uid", 0),
    "gid": partial(_credential, "gid", 32),
    "cpu": lambda code: Value(UINT32, code.let("(u32)cpu_number()")),
    "time": lambda code: Value(UINT64, code.let("now()")),
    "comm": _comm,
    "task": _task,
    **{name: partial(_owner, name) for name in OWNERS},
}
EVENT_TERMS: dict[str, Operand] = {
    "stack": stack,
    "cmdline": lambda code: replace(TERMS["pid"](code), printer=CommandLine()),
    "user": lambda code: replace(TERMS["uid"](code), printer=User()),
}
# Those that speak of whichever task is running.
TASK_TERMS = frozenset({"pid", "tid", "uid", "gid", "comm", "task", "cmdline", "user", *OWNERS})
