"""The rings through which a probe's user stacks reach the unwinder."""

from __future__ import annotations

import mmap

from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.layout import power_of_two

# A burst of hits on one CPU can fill a megabyte in a few milliseconds. So a small host gets larger rings.
_BYTES_FOR_ALL_CPUS, _LEAST_BYTES, _MOST_BYTES = 16 << 20, 512 << 10, 8 << 20


def stack_ring_pages(spec: ProbeSpec, cpus: int) -> int:
    """The pages of each CPU's ring."""
    size = min(max(_BYTES_FOR_ALL_CPUS // power_of_two(cpus), _LEAST_BYTES), _MOST_BYTES)
    return max(size // mmap.PAGESIZE, spec.ring_pages)


def only_process(plan: Plan) -> int | None:
    """The process whose hits are the probe's only ones, if there is such a one."""
    only = plan.spec.only
    return int(only.value) if only and only.kind == "pid" else None
