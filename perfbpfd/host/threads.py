"""Looking at a thread of another process without stopping it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from perfbpfd.base.text import from_c
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.host.reading import read_if_allowed
from perfbpfd.kernel import memory
from perfbpfd.kernel.registers import CONVENTIONS
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.language.access import offset_of
from perfbpfd.probes.language.layout import WORD

RUNNING = "running"
# By the letter in /proc. Any other is of a thread that is ending.
_STATES = {"R": RUNNING, "S": "sleeping", "I": "sleeping", "D": "uninterruptible", "T": "stopped", "t": "stopped"}
_FIELDS = (
    *("task_struct.thread_pid", "task_struct.pid_links", "task_struct.pid", "task_struct.stack"),
    *("pid.numbers", "pid.tasks", "upid.ns", "pid_namespace.idr", "xarray.xa_head", "xa_node.shift", "xa_node.slots"),
)
# In an xarray, a pointer to a node has this tag in its two lowest bits. A node has so many slots.
_NODE_TAG, _TAG_MASK, _SLOTS = 2, 3, 64
_DEEPEST_NODE = 8


class Status(NamedTuple):
    """A thread as /proc shows it. If two of these are equal and it is not running, it has not run in between."""

    pid: int
    comm: str
    state: str
    switches: int
    is_of_kernel: bool


def status_of(tid: int) -> Status | None:
    """None if the thread has ended."""
    text = read_if_allowed(Path(f"/proc/{tid}/task/{tid}/status")) or b""
    fields = dict(re.findall(rb"(?m)^(\w+):\t(.*)$", text))
    state = _STATES.get(fields.get(b"State", b"")[:1].decode())
    if state is None:
        return None
    switches = int(fields[b"voluntary_ctxt_switches"]) + int(fields[b"nonvoluntary_ctxt_switches"])
    return Status(int(fields[b"Tgid"]), from_c(fields[b"Name"]), state, switches, b"VmSize" not in fields)


def kernel_stack_of(tid: int) -> tuple[str, ...]:
    """Its functions, from the leaf. Raises OSError."""
    text = Path(f"/proc/{tid}/task/{tid}/stack").read_text(errors="replace")
    return tuple(re.findall(r"(?m)^\S+ ([^\s+]+)\+", text))


class RegisterReader:
    """Reads the registers that a thread's program had when it entered the kernel. /proc has only some of them.

    They lie at the same place in each thread's stack in the kernel. The table of the host's ids leads to the thread.
    """

    def __init__(self, reader: memory.KernelMemory, facts: Facts) -> None:
        """Raises ProbeError if the kernel has no BTF, or OSError."""
        types = KernelTypes(facts)
        self._memory = reader
        self._at = at = {field: offset_of(types, *field.split(".")) for field in _FIELDS}
        own_task = memory.current_task()
        self._in_stack = memory.current_user_registers() - self._pointer(own_task, "task_struct.stack")
        own_number = self._pointer(own_task, "task_struct.thread_pid") + at["pid.numbers"]
        # The xarray is the first member of its idr.
        self._ids = self._pointer(own_number, "upid.ns") + at["pid_namespace.idr"]

    def _pointer(self, struct: int, field: str) -> int:
        return self._memory.u64(struct + self._at[field])

    def _task(self, tid: int) -> int:
        entry = self._pointer(self._ids, "xarray.xa_head")
        for _ in range(_DEEPEST_NODE):
            if entry & _TAG_MASK == _NODE_TAG:
                node = entry - _NODE_TAG
                shift = self._memory.u32(node + self._at["xa_node.shift"]) & 0xFF
                entry = self._memory.u64(node + self._at["xa_node.slots"] + WORD * ((tid >> shift) % _SLOTS))
        return max(self._pointer(entry, "pid.tasks") - self._at["task_struct.pid_links"], 0)

    def of(self, tid: int) -> list[int]:
        """The words of its struct pt_regs, or none if it has ended."""
        task = self._task(tid)
        if self._memory.u32(task + self._at["task_struct.pid"]) != tid:
            return []
        first = self._pointer(task, "task_struct.stack") + self._in_stack
        return [self._memory.u64(first + offset) for offset in range(0, CONVENTIONS[MACHINE].size, WORD)]


@contextlib.contextmanager
def register_reader() -> Iterator[RegisterReader]:
    with contextlib.closing(memory.KernelMemory()) as reader:
        yield RegisterReader(reader, Facts())
