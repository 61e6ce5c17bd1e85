"""Private kprobes and uprobes, made through perf's kprobe and uprobe PMUs.

Such a probe belongs to its descriptor: it is in no tracefs list and goes when the descriptor does.
There is no fallback to tracefs, whose probes outlive a killed process.
"""

from __future__ import annotations

import os
from pathlib import Path

from perfbpfd.kernel import cpus, perf
from perfbpfd.kernel.syscalls import Handle

_DEVICES = Path("/sys/bus/event_source/devices")


def _first_bit(pmu: str, name: str) -> int:
    """Where a PMU wants a setting in an event's `config`. Its format file reads `config:0` or `config:32-63`."""
    _, _, bits = (_DEVICES / pmu / "format" / name).read_text().partition(":")
    first, _, _ = bits.partition("-")
    return int(first)


def _open(pmu: str, text: bytes, offset: int, retprobe: bool, config: int = 0, pid: int | None = None) -> Handle:
    if retprobe:
        config |= 1 << _first_bit(pmu, "retprobe")
    pmu_type = int((_DEVICES / pmu / "type").read_text())
    attr = perf.Attr(pmu_type, config, text=text, config2=offset)
    if pid is not None:
        return perf.open_event(attr, perf.ANY_CPU, pid)
    # One event is enough: its program runs on every CPU, even while the event is disabled.
    return perf.open_event(attr, cpus.online()[0])


def open_kprobe(symbol: str, offset: int = 0, retprobe: bool = False) -> Handle:
    """Open a probe in the kernel. `symbol` may be `module:symbol`. Raises OSError with the kernel's errno."""
    return _open("kprobe", symbol.encode(), offset, retprobe)


def open_uprobe(path: str, offset: int, retprobe: bool = False, semaphore: int = 0, pid: int | None = None) -> Handle:
    """Open a probe in an executable or a library. Raises OSError with the kernel's errno.

    `offset` and `semaphore` (a USDT probe's) are offsets in the file, not addresses. With a `pid`, only that
    process gets a breakpoint.
    """
    config = semaphore << _first_bit("uprobe", "ref_ctr_offset") if semaphore else 0
    return _open("uprobe", os.fsencode(path), offset, retprobe, config, pid)
