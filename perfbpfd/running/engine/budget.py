"""Whether a probe's descriptors and locked memory fit this process's limits, worked out before it attaches."""

from __future__ import annotations

import mmap
import os
import resource
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.compiling.compiler.links import with_links
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.running.engine.stack_rings import stack_ring_pages

# Kept free for the endpoint's 64 clients, the compiler's pipes and files being read.
SPARE_DESCRIPTORS = 96
# What must stay free even for the moment in which a probe and its successor are both attached.
LEAST_SPARE_DESCRIPTORS = 16
_UNLIMITED = 1 << 62


class Cost(NamedTuple):
    """What a probe takes of the process's limits."""

    descriptors: int = 0
    locked_bytes: int = 0


def cost(plan: Plan, facts: Facts) -> Cost:
    """A hook takes two descriptors. So do a ring, the arena and the switch, since a mapping holds one of its own."""
    hooks = sum(len(group.hooks) for group in with_links(plan.groups))
    rings = sum(spec.type == bpf.MAP_PERF_EVENT_ARRAY for spec in plan.maps.values()) * len(facts.online_cpus)
    arena_mapping, switch, journal = 1, 2, 1
    sweeper = 1 if plan.sweeper else 0
    descriptors = 2 * hooks + 2 * rings + len(plan.maps) + arena_mapping + switch + journal + sweeper
    pages = rings * (plan.spec.ring_pages + 1)
    if MapId.STACKS in plan.maps:
        cpus = len(facts.online_cpus)
        pages += cpus * (stack_ring_pages(plan.spec, cpus) - plan.spec.ring_pages)
    return Cost(descriptors, pages * mmap.PAGESIZE)


def lockable(facts: Facts) -> int:
    """How many bytes of rings this process may have: a share for each CPU, and then RLIMIT_MEMLOCK."""
    if "CAP_IPC_LOCK" in privileges.capabilities() or facts.read("proc/sys/kernel/perf_event_paranoid") == "-1":
        return _UNLIMITED
    share = int(facts.read("proc/sys/kernel/perf_event_mlock_kb") or 0) * 1024
    return share * len(facts.online_cpus) + privileges.limit(resource.RLIMIT_MEMLOCK)


def shortage(needed: Cost, freed: Cost, locked_now: int, facts: Facts, spare: int) -> ProbeError | None:
    """Why a probe does not fit once its predecessor has `freed` its own share; None if it does."""
    limit = privileges.limit(resource.RLIMIT_NOFILE)
    total = len(os.listdir("/proc/self/fd")) - freed.descriptors + needed.descriptors + spare
    if total > limit:
        return ProbeError(
            Reason.RESOURCES,
            f"it needs {needed.descriptors} descriptors, which makes {total} in all; the limit is {limit}",
            "raise it (LimitNOFILE=, ulimit -n), or probe fewer sites",
        )
    if needed.locked_bytes:
        left = max(lockable(facts) - locked_now + freed.locked_bytes, 0)
        if needed.locked_bytes > left:
            return ProbeError(
                Reason.RESOURCES,
                f"its rings need {needed.locked_bytes >> 10} KiB of locked memory; {left >> 10} are left",
                "raise the limit (LimitMEMLOCK=, ulimit -l), or lower ring_pages",
            )
    return None
