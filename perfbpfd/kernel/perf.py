"""The perf_event_open(2) system call, and what can be done with the events that it opens."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import time
from dataclasses import dataclass

from perfbpfd.kernel.perf_structs import PerfEventAttr
from perfbpfd.kernel.syscalls import Handle, syscall

# enum perf_type_id
TYPE_HARDWARE = 0
TYPE_SOFTWARE = 1
TYPE_TRACEPOINT = 2
TYPE_RAW = 4

# enum perf_sw_ids
SW_CPU_CLOCK = 0
SW_DUMMY = 9
SW_BPF_OUTPUT = 10

# enum perf_event_sample_format
SAMPLE_TID = 1 << 1
SAMPLE_TIME = 1 << 2
SAMPLE_ADDR = 1 << 3
SAMPLE_RAW = 1 << 10
SAMPLE_WEIGHT = 1 << 14
SAMPLE_DATA_SRC = 1 << 15
SAMPLE_TRANSACTION = 1 << 17
SAMPLE_PHYS_ADDR = 1 << 19
SAMPLE_DATA_PAGE_SIZE = 1 << 22
SAMPLE_CODE_PAGE_SIZE = 1 << 23
SAMPLE_WEIGHT_STRUCT = 1 << 24

# enum perf_event_read_format
FORMAT_TIME_ENABLED = 1 << 0
FORMAT_LOST = 1 << 4

# The bit fields of perf_event_attr, for `Attr.flags`.
DISABLED = 1 << 0
INHERIT = 1 << 1
MMAP = 1 << 8
COMM = 1 << 9
FREQ = 1 << 10
TASK = 1 << 13
WATERMARK = 1 << 14
# The lower of its two bits.
PRECISE_IP = 1 << 15
SAMPLE_ID_ALL = 1 << 18
MMAP2 = 1 << 23
USE_CLOCKID = 1 << 25
NAMESPACES = 1 << 28
KSYMBOL = 1 << 29
BPF_EVENT = 1 << 30
CGROUP = 1 << 32

# enum perf_event_type
RECORD_LOST = 2
RECORD_COMM = 3
RECORD_EXIT = 4
RECORD_FORK = 7
RECORD_SAMPLE = 9
RECORD_MMAP2 = 10
RECORD_NAMESPACES = 16
RECORD_KSYMBOL = 17
RECORD_BPF_EVENT = 18
RECORD_CGROUP = 19

# In the header of a COMM record: the name has changed because of an exec.
MISC_COMM_EXEC = 1 << 13

# The ioctls of an event.
IOC_ENABLE = 0x2400
IOC_SET_BPF = 0x40042408

_FLAG_PID_CGROUP, _FLAG_FD_CLOEXEC = 4, 8
_EVERY_TASK = -1
ANY_CPU = -1
_NO_GROUP = -1
_LONGEST_READING = 64
_MOST_SECONDS_BETWEEN_TICKS = 1.0


@dataclass(frozen=True)
class Attr:
    """The description of an event: those fields of perf_event_attr that are used here.

    `text` is a kprobe's symbol or a uprobe's path. The kernel gets its address in the place of `config1`.
    """

    type: int
    config: int = 0
    period: int = 1
    sample_type: int = 0
    read_format: int = FORMAT_TIME_ENABLED
    flags: int = DISABLED
    wakeup: int = 0
    text: bytes = b""
    config2: int = 0
    clock: int = 0
    config1: int = 0


def open_event(attr: Attr, cpu: int, pid: int = _EVERY_TASK, cgroup: Handle | None = None) -> Handle:
    """Open an event on one CPU: for every task, for one, or for those in and below the folder of a cgroup."""
    text = ctypes.create_string_buffer(attr.text)
    raw = PerfEventAttr(
        type=attr.type,
        size=ctypes.sizeof(PerfEventAttr),
        config=attr.config,
        sample_period=attr.period,
        sample_type=attr.sample_type,
        read_format=attr.read_format,
        flags=attr.flags,
        wakeup_events=attr.wakeup,
        config1=ctypes.addressof(text) if attr.text else attr.config1,
        config2=attr.config2,
        clockid=attr.clock,
    )
    # ctypes cuts a number that is too large without a word, and a probe would then land somewhere else.
    if (raw.config, raw.sample_period, raw.config2) != (attr.config, attr.period, attr.config2):
        raise OverflowError(f"a number does not fit in 64 bits: {attr}")
    target, flags = (cgroup.fd, _FLAG_PID_CGROUP) if cgroup else (pid, 0)
    return Handle(syscall("perf_event_open", ctypes.addressof(raw), target, cpu, _NO_GROUP, flags | _FLAG_FD_CLOEXEC))


def enable(event: Handle) -> None:
    fcntl.ioctl(event.fd, IOC_ENABLE, 0)


def read_event(event: Handle) -> tuple[int, ...]:
    """An event's count, the time that it has been enabled, and with FORMAT_LOST the number of records lost."""
    return tuple(memoryview(os.read(event.fd, _LONGEST_READING)).cast("Q"))


def _time_enabled(event: Handle) -> int:
    return read_event(event)[1]


def _wait_for_clock(cpu: int) -> None:
    """Wait until the CPU's clock has moved, as a new event on that CPU shows."""
    with open_event(Attr(TYPE_SOFTWARE, SW_DUMMY, flags=0), cpu) as clock:
        began = _time_enabled(clock)
        deadline = time.monotonic() + _MOST_SECONDS_BETWEEN_TICKS
        while _time_enabled(clock) == began and time.monotonic() < deadline:
            time.sleep(0.001)


def is_running(event: Handle, cpu: int) -> bool:
    """Whether an enabled event still works. One whose CPU has been offline stays off for good.

    The clock of such an event stands still. But without a stable TSC, so does the CPU's own clock while
    its tick is late. So before giving up on an event, this waits for the CPU's clock to move.
    """
    before = _time_enabled(event)
    if _time_enabled(event) != before:
        return True
    # The CPU may be offline, or go offline now. The event's clock then gives the answer.
    with contextlib.suppress(OSError):
        _wait_for_clock(cpu)
    return _time_enabled(event) != before
