"""The jobs whose whole cost is counted in instructions, as each tool says them. libbpf's are in peers/."""

from __future__ import annotations

import platform
from dataclasses import dataclass, field
from typing import Any

GETPPID = "__arm64_sys_getppid" if platform.machine() == "aarch64" else "__x64_sys_getppid"
# bpftrace knows a function only by the first of its names.
_LISTED_GETPPID = GETPPID.replace("__x64_", "__do_")
# getsid calls it once.
FIND_TASK = "find_task_by_vpid"
ROUND_TRIP = "round trip"


@dataclass(frozen=True)
class Job:
    """One question, put to each tool while a workload runs: a system call of syscalls.c, or ROUND_TRIP."""

    what: str
    # The most instructions that perfbpfd should add, if there is a target.
    limit: int | None
    # Without a script, the job has no peers.
    bpftrace: str = ""
    probes: dict[str, dict[str, Any]] = field(default_factory=dict)
    include: tuple[str, ...] = ()
    workload: str = "getppid"
    # How many hits each call must make, where that is certain.
    hits_per_call: int | None = 1


def _timed(entry: str, exit_: str) -> str:
    return (
        f"{entry} {{ @since[tid] = nsecs; }} "
        f"{exit_} {{ $since = @since[tid]; if ($since) {{ @ = hist(nsecs - $since); $_ = delete(@since, tid); }} }}"
    )


def _timed_syscall(call: str) -> str:
    return _timed(f"tracepoint:syscalls:sys_enter_{call}", f"tracepoint:syscalls:sys_exit_{call}")


_WAITS = """
rawtracepoint:sched_wakeup, rawtracepoint:sched_wakeup_new { @woken[args.p->pid] = nsecs; }
rawtracepoint:sched_switch {
    if (args.prev->pid && (args.preempt || !args.prev->__state)) { @preempted[args.prev->pid] = nsecs; }
    $pid = args.next->pid;
    $since = @woken[$pid];
    if ($since) {
        @[args.next->cgroups->dfl_cgrp->kn->id, 0] = hist(nsecs - $since);
        $_ = delete(@woken, $pid);
    } else {
        $since = @preempted[$pid];
        if ($since) {
            @[args.next->cgroups->dfl_cgrp->kn->id, 1] = hist(nsecs - $since);
            $_ = delete(@preempted, $pid);
        }
    }
}"""
_OFF_CPU = """
rawtracepoint:sched_switch /!args.preempt && args.prev->__state && args.prev->mm/ { @since[tid] = nsecs; }
kprobe:finish_task_switch* {
    $since = @since[tid];
    if ($since) {
        $latency = nsecs - $since;
        $_ = delete(@since, tid);
        if ($latency >= 1000000) { @[cgroup] = hist($latency); @stacks[cgroup, kstack, ustack] = sum($latency); }
    }
}"""
_BY_COMM = {"kprobe": GETPPID, "labels": ["comm"]}
_THREE_MEASURES: dict[str, dict[str, Any]] = {"calls": {}, "summed": {"sum": "pid"}, "spread": {"histogram": "pid"}}

JOBS = {
    "bystander": Job(
        "`getppid`, while `syscall: fsync` is timed",
        0,
        _timed_syscall("fsync"),
        {"job": {"syscall": "fsync", "latency": {}}},
        hits_per_call=0,
    ),
    "syscall_counted": Job(
        "`syscall: getppid`, counted",
        160,
        "tracepoint:syscalls:sys_enter_getppid { @ = count(); }",
        {"job": {"syscall": "getppid"}},
    ),
    "syscall_timed": Job(
        "`syscall: getppid`, timed", 650, _timed_syscall("getppid"), {"job": {"syscall": "getppid", "latency": {}}}
    ),
    "timed": Job(
        "a `kprobe`, timed",
        900,
        _timed(f"kprobe:{_LISTED_GETPPID}", f"kretprobe:{_LISTED_GETPPID}"),
        {"job": {"kprobe": GETPPID, "latency": {}}},
    ),
    "counted": Job(
        "a `kprobe`, counted", 370, f"kprobe:{_LISTED_GETPPID} {{ @ = count(); }}", {"job": {"kprobe": GETPPID}}
    ),
    "by_comm": Job(
        "a `kprobe`, by `comm`", 416, f"kprobe:{_LISTED_GETPPID} {{ @[comm] = count(); }}", {"job": _BY_COMM}
    ),
    "by_key": Job(
        "a `kprobe`, among 1,000 keys",
        None,
        f"kprobe:{FIND_TASK} {{ @[arg0] = count(); }}",
        {"job": {"kprobe": FIND_TASK, "labels": {"key": "arg0"}}},
        workload="getsid",
    ),
    "filtered": Job(
        "a `kprobe` with a filter of three terms",
        None,
        f'kprobe:{_LISTED_GETPPID} /uid == 0 && pid != 1 && comm == "syscalls"/ {{ @ = count(); }}',
        {"job": {"kprobe": GETPPID, "filter": 'uid == 0, pid != 1, comm == "syscalls"'}},
    ),
    "three_measures": Job("three measures in one probe", None, probes={"job": _BY_COMM | {"metrics": _THREE_MEASURES}}),
    "three_probes": Job(
        "the same in three probes", None, probes={name: _BY_COMM | each for name, each in _THREE_MEASURES.items()}
    ),
    "waits": Job(
        "a round trip, under `runqueue_wait` and `preemption_wait`",
        1500,
        _WAITS,
        include=("runqueue_wait", "preemption_wait"),
        workload=ROUND_TRIP,
        hits_per_call=None,
    ),
    "off_cpu": Job(
        "a round trip, under `off_cpu`", 1500, _OFF_CPU, include=("off_cpu",), workload=ROUND_TRIP, hits_per_call=None
    ),
    "defaults": Job(
        "a round trip, under the default probes", 150, include=("default",), workload=ROUND_TRIP, hits_per_call=None
    ),
}
