"""Whether a probe's descriptors and locked memory fit this process's limits, worked out before it attaches."""

from __future__ import annotations

import mmap
import os
import resource

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiler.plan import Plan
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf

# Kept free for clients, the compiler's pipes and files being read.
_SPARE_DESCRIPTORS = 96


def _rings(plan: Plan, facts: Facts) -> int:
    outputs = sum(spec.type == bpf.MAP_PERF_EVENT_ARRAY for spec in plan.maps.values())
    return outputs * len(facts.online_cpus)


def descriptors(plan: Plan, facts: Facts) -> int:
    """A hook takes two. So do a ring, the arena and the journal, since a mapping holds one of its own."""
    return 2 * sum(len(group.hooks) for group in plan.groups) + 2 * _rings(plan, facts) + len(plan.maps) + 4


def locked_memory(plan: Plan, facts: Facts) -> int:
    return _rings(plan, facts) * (plan.spec.ring_pages + 1) * mmap.PAGESIZE


def lockable(facts: Facts) -> int:
    """Rings may take a share for each CPU, and then RLIMIT_MEMLOCK."""
    if "CAP_IPC_LOCK" in privileges.capabilities() or facts.read("proc/sys/kernel/perf_event_paranoid") == "-1":
        return 1 << 62
    share = int(facts.read("proc/sys/kernel/perf_event_mlock_kb") or 0) * 1024
    return share * len(facts.online_cpus) + privileges.limit(resource.RLIMIT_MEMLOCK)


def check(plan: Plan, facts: Facts, locked_already: int) -> None:
    needed, limit = descriptors(plan, facts), privileges.limit(resource.RLIMIT_NOFILE)
    total = len(os.listdir("/proc/self/fd")) + needed + _SPARE_DESCRIPTORS
    if total > limit:
        raise ProbeError(
            Reason.RESOURCES,
            f"it needs {needed} descriptors, which makes {total} in all; the limit is {limit}",
            "raise it (LimitNOFILE=, ulimit -n), or probe fewer sites",
        )
    locked, left = locked_memory(plan, facts), max(lockable(facts) - locked_already, 0)
    if locked > left:
        raise ProbeError(
            Reason.RESOURCES,
            f"its rings need {locked >> 10} KiB of locked memory; {left >> 10} are left",
            "raise the limit (LimitMEMLOCK=, ulimit -l), or lower ring_pages",
        )
