"""The probes whose hits are counted in instructions, as each tool says them. bcc's are in peers/bcc_hits.py."""

from __future__ import annotations

import platform
from dataclasses import dataclass, field
from typing import Any

# For each system call of workloads/syscalls.c, a function that it runs once.
FUNCTIONS = {
    "getppid": "__arm64_sys_getppid" if platform.machine() == "aarch64" else "__x64_sys_getppid",
    "getsid": "find_task_by_vpid",
}


@dataclass(frozen=True)
class Case:
    """In `bpftrace`, F stands for the function."""

    bpftrace: str
    perfbpfd: dict[str, Any] = field(default_factory=dict)
    syscall: str = "getppid"
    timed: bool = False
    series: int = 1

    @property
    def function(self) -> str:
        return FUNCTIONS[self.syscall]


CASES = {
    "plain": Case("kprobe:F { @ = count(); }"),
    "by_pid": Case("kprobe:F { @[pid] = count(); }", {"labels": ["pid"]}),
    "by_comm": Case("kprobe:F { @[comm] = count(); }", {"labels": ["comm"]}),
    "by_key": Case("kprobe:F { @[arg0] = count(); }", {"labels": {"key": "arg0"}}, "getsid", series=1000),
    "timed": Case(
        "kprobe:F { @since[tid] = nsecs; } "
        "kretprobe:F { $since = @since[tid]; if ($since) { @ = hist(nsecs - $since); delete(@since[tid]); } }",
        {"latency": {}},
        timed=True,
    ),
    "filtered": Case(
        'kprobe:F /uid == 0 && pid != 1 && comm == "syscalls"/ { @ = count(); }',
        {"filter": 'uid == 0, pid != 1, comm == "syscalls"'},
    ),
}

# Three measures by `comm`, which one probe shares under `metrics` or three probes take one each.
THREE_MEASURES: dict[str, dict[str, Any]] = {"calls": {}, "summed": {"sum": "pid"}, "spread": {"histogram": "pid"}}
