"""How much memory this process may use. The kernel charges a probe's maps to the cgroup that made them."""

from __future__ import annotations

import os
import re
from pathlib import Path

from perfbpfd.host.facts import Facts


def available_bytes(facts: Facts) -> int:
    """The host's memory, or the lowest limit of this process's cgroup and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")]
    own = re.search(r"^0::/(.*)", facts.read("proc/self/cgroup") or "", re.MULTILINE)
    # That path counts from the top of this cgroup namespace, which is what is usually mounted here.
    for folder in (Path(own[1]), *Path(own[1]).parents) if own else ():
        limit = facts.read("sys/fs/cgroup" / folder / "memory.max") or ""
        limits += [int(limit)] if limit.isdigit() else []
    return min(limits)
