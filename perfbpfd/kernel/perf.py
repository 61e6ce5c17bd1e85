"""perf_event_open(2) and its ioctls."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import struct
import time
from dataclasses import dataclass

from perfbpfd.kernel.syscalls import Handle, syscall

TYPE_HARDWARE, TYPE_SOFTWARE, TYPE_TRACEPOINT = 0, 1, 2
SW_DUMMY, SW_BPF_OUTPUT = 9, 10
SAMPLE_TID, SAMPLE_TIME, SAMPLE_RAW = 0x2, 0x4, 0x400
FORMAT_TIME_ENABLED, FORMAT_LOST = 0x1, 0x10
DISABLED, FREQ, WATERMARK, SAMPLE_ID_ALL = 1 << 0, 1 << 10, 1 << 14, 1 << 18
USE_CLOCKID, KSYMBOL, BPF_EVENT = 1 << 25, 1 << 29, 1 << 30
RECORD_LOST, RECORD_SAMPLE, RECORD_KSYMBOL, RECORD_BPF_EVENT = 2, 9, 17, 18
IOC_ENABLE, IOC_SET_BPF = 0x2400, 0x40042408

_FD_CLOEXEC = 8
_LATEST_TICK = 1.0
_ATTR = struct.Struct("=IIQQQQQI4xQQ20xi32x")


@dataclass(frozen=True)
class Attr:
    """The fields of perf_event_attr that are used here. `text` goes to config1, by address."""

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


def open_event(attr: Attr, cpu: int) -> Handle:
    """An event for every task on one CPU."""
    text = ctypes.create_string_buffer(attr.text)
    packed = _ATTR.pack(
        attr.type,
        _ATTR.size,
        attr.config,
        attr.period,
        attr.sample_type,
        attr.read_format,
        attr.flags,
        attr.wakeup,
        ctypes.addressof(text) if attr.text else 0,
        attr.config2,
        attr.clock,
    )
    raw = ctypes.create_string_buffer(packed)
    return Handle(syscall("perf_event_open", ctypes.addressof(raw), -1, cpu, -1, _FD_CLOEXEC))


def enable(event: Handle) -> None:
    fcntl.ioctl(event.fd, IOC_ENABLE, 0)


def read_event(event: Handle) -> tuple[int, ...]:
    """The count, the time enabled, and with FORMAT_LOST the records lost."""
    return tuple(memoryview(os.read(event.fd, 64)).cast("Q"))


def is_running(event: Handle, cpu: int) -> bool:
    """An event whose CPU has been offline stays off for good, and its clock stands still.

    Without a stable TSC, so does the CPU's own clock while its tick is late. A new event there tells the two apart.
    """
    first = read_event(event)[1]
    if read_event(event)[1] != first:
        return True
    # The CPU may be offline, or go now.
    with contextlib.suppress(OSError), open_event(Attr(TYPE_SOFTWARE, SW_DUMMY, flags=0), cpu) as witness:
        began, deadline = read_event(witness)[1], time.monotonic() + _LATEST_TICK
        while read_event(witness)[1] == began and time.monotonic() < deadline:
            time.sleep(0.001)
    return read_event(event)[1] != first
