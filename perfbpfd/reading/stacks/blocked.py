"""What some threads are doing now, with the stacks of those that are blocked. None of them is stopped for that.

A blocked thread's registers and stacks stand still. So they are read as they are, and kept if it has not run meanwhile.
"""

from __future__ import annotations

import array
import concurrent.futures
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from perfbpfd.base.errors import HostError, ProbeError
from perfbpfd.base.worker import Worker
from perfbpfd.host import privileges
from perfbpfd.host.threads import RUNNING, Status, kernel_stack_of, register_reader, status_of
from perfbpfd.outputs.export.waiting_call import ThreadState
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import record
from perfbpfd.reading.stacks.sample import BASE, HEAD, PID, REGISTERS, SIZE, TIME
from perfbpfd.reading.stacks.unwinder import Unwinder

T = TypeVar("T")
# In seconds. Reading a process waits for its locks, which may be what it hangs on.
_PATIENCE = 2.0
_NO_UNWINDER = "[the unwinder does not answer]"
_HIGHEST_OFFSET = (1 << 63) - 1 - record.MOST_BYTES


def _record_of(pid: int, tid: int, registers: list[int]) -> bytes:
    """A record as programs send one, with a copy of the thread's stack. Raises OSError."""
    head, registers_at = array.array("Q", bytes(HEAD.size)), HEAD.word("registers")
    head[registers_at : registers_at + len(registers)] = array.array("Q", registers)
    head[TIME], head[PID] = time.monotonic_ns(), pid
    head[BASE] = min(max(head[REGISTERS["sp"]] - record.RED_ZONE, 0), _HIGHEST_OFFSET) & -WORD
    with open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
        stack = os.pread(memory.fileno(), record.MOST_BYTES, head[BASE])
    head[SIZE] = len(stack)
    return head.tobytes() + stack


def _read_each(threads: Mapping[int, Status], read: Callable[[int], T]) -> dict[int, T | str]:
    """For each thread what `read` gives, or a frame that says why not. A process that hangs holds up no other."""
    of_processes = defaultdict(list)
    for tid, status in threads.items():
        of_processes[status.pid].append(tid)
    jobs: dict[int, concurrent.futures.Future[T]] = {}
    for tids in of_processes.values():
        reader = Worker("threads")
        jobs |= {tid: reader.submit(functools.partial(read, tid)) for tid in tids}
        # Each mostly ends at once, so that few threads are needed at a time.
        reader.close(patience=_PATIENCE / len(of_processes))
    concurrent.futures.wait(jobs.values(), _PATIENCE)
    return {tid: _result(job) for tid, job in jobs.items()}


def _result(job: concurrent.futures.Future[T]) -> T | str:
    try:
        return job.result(0)
    except concurrent.futures.TimeoutError:
        return "[its process is locked]"
    except PermissionError:
        return "[reading it needs CAP_SYS_PTRACE and CAP_SYS_ADMIN]"
    except OSError:
        return "[it cannot be read]"


def _user_records(threads: Mapping[int, Status]) -> dict[int, bytes | str]:
    try:
        with register_reader() as reader:
            registers = {tid: reader.of(tid) for tid in threads}
    except ProbeError as error:
        return dict.fromkeys(threads, f"[{error.message}]")
    living = {tid: status for tid, status in threads.items() if registers[tid]}
    return _read_each(living, lambda tid: _record_of(threads[tid].pid, tid, registers[tid]))


def thread_states(tids: Collection[int], unwinder: Unwinder) -> dict[int, ThreadState]:
    """Those of these threads that live. The unwinder must be following all processes. Raises HostError or OSError."""
    if not privileges.in_initial_namespace("pid"):
        raise HostError("looking at threads needs the host's process ids", "run in the host's PID namespace")
    threads = {tid: status for tid in tids if (status := status_of(tid))}
    blocked = {tid: status for tid, status in threads.items() if status.state != RUNNING}
    kernel_stacks = _read_each(blocked, kernel_stack_of)
    records = _user_records({tid: status for tid, status in blocked.items() if not status.is_of_kernel})
    still_blocked = {tid: status for tid, status in blocked.items() if status_of(tid) == status}

    states = {tid: ThreadState(status.pid, status.comm, RUNNING) for tid, status in threads.items()}
    for tid, status in still_blocked.items():
        kernel, user = kernel_stacks[tid], records.get(tid, ())
        user_stack = (unwinder.unwind(user) or _NO_UNWINDER) if isinstance(user, bytes) else user
        stacks = ((stack,) if isinstance(stack, str) else stack for stack in (kernel, user_stack))
        states[tid] = ThreadState(status.pid, status.comm, status.state, *stacks)
    return states
