"""Whether a probe's descriptors and locked memory fit this process's limits, worked out before it attaches."""

from __future__ import annotations

import os
import resource

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.compiler.links import with_links
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.host import privileges, quiet_maps
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.running.parts.base import Cost

# Kept free for the endpoint's 64 clients, the compiler's pipes and files being read.
SPARE_DESCRIPTORS = 96
# What must stay free even for the moment in which a probe and its successor are both attached.
LEAST_SPARE_DESCRIPTORS = 16
_UNLIMITED = 1 << 62


def cost(build: Build, facts: Facts) -> Cost:
    """What a probe takes of the process's limits. A hook has two descriptors, as has the switch with its mapping."""
    hooks = sum(len(group.hooks) for group in with_links(build.plan.groups))
    switch, journal = 2, 1
    of_parts = [part.cost(facts) for part in build.parts]
    maps = build.description.specs.values()
    of_maps = len(maps) + quiet_maps.DESCRIPTORS * sum(each.type in bpf.HASHES for each in maps)
    descriptors = 2 * hooks + of_maps + switch + journal
    return Cost(descriptors + sum(each.descriptors for each in of_parts), sum(each.locked_bytes for each in of_parts))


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
