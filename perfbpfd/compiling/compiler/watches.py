"""How a probe with two hooks notices that the kernel has skipped one of them.

If the kernel skips an end, its start stays behind, and a later end would take it. So an end looks at the kernel's
counters of skips, and books its start as lost if they have grown in the meantime. prelude/skips.h has that part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.sites import Placement, pairs_by_call
from perfbpfd.host.facts import Facts
from perfbpfd.host.skip_counters import KprobeCounters, can_find_for_kprobes, can_find_for_programs
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.sources.base import AttachPoint

# A program reads all counters of a watch in one loop, and the verifier follows no longer one.
MOST_COUNTERS = 2048
_UNWATCHED = "the ends that the kernel skips, after which a time may run from an earlier start"


# Above 0 while the kernel holds off all kprobe and tracepoint programs on a CPU.
_HOLDING_OFF = "bpf_prog_active"
# Its identity is part of the names in the store, so it stays as 0.1.0 wrote it.
SKIP_DETECTOR_POINT = AttachPoint("witness", bpf.PROG_RAW_TRACEPOINT, raw_tracepoint="sched_switch")


@frozen
class Watches:
    """How many watches a probe has, and how many counters each.

    From entry to return, each site has its own, with the entry's counter on each CPU and then the return's.
    With `until`, any end may close any start, so one watch has the counters of all hooks.
    """

    count: int
    counters: int
    has_kprobe_counters: bool = False


@frozen
class SkipPlan:
    """What a probe does to notice skips, and what it cannot do."""

    watches: Watches | None = None
    # Where the kernel does not count them, a skip detector looks for their cause at each switch of tasks. This is the
    # id in BTF of the variable that it reads.
    holding_off_id: int | None = None
    # What it cannot notice. That is a gap.
    unseen: tuple[str, ...] = ()


def _watches(spec: ProbeSpec, points: Sequence[AttachPoint], facts: Facts) -> SkipPlan:
    programs = sum(point.counts_misses and not point.is_never_skipped for point in points)
    if programs and not can_find_for_programs(facts):
        return SkipPlan(unseen=(f"{_UNWATCHED} (to notice them takes Linux 5.19 with BTF)",))
    if spec.until:
        kprobes = sum(point.is_kprobe for point in points)
        has_kprobe_counters = kprobes > 0 and can_find_for_kprobes(facts)
        of_kprobes = kprobes * len(KprobeCounters._fields) if has_kprobe_counters else 0
        watches = Watches(1, programs * facts.cpu_count + of_kprobes, has_kprobe_counters)
    else:
        # A kprobe that is skipped at an entry never sees the return, so its own counters do not matter here.
        watches = Watches(len(points) if programs else 0, 2 * facts.cpu_count)
    if watches.counters > MOST_COUNTERS:
        return SkipPlan(unseen=(f"{_UNWATCHED} (it has too many hooks on too many CPUs to notice them)",))
    return SkipPlan(watches if watches.count and watches.counters else None)


def _is_skipped_unseen(point: AttachPoint) -> bool:
    return (point.is_kprobe or point.program_type == bpf.PROG_TRACEPOINT) and not point.counts_misses


def plan_for_skips(spec: ProbeSpec, hooks: Sequence[Sequence[Placement]], facts: Facts) -> SkipPlan:
    """The plan for a probe with these placements of each of its hooks."""
    if spec.after_skip == "record" or not (spec.until or pairs_by_call(spec)):
        return SkipPlan()
    points = [placement.point for placements in hooks for placement in placements]
    if all(point.is_never_skipped for point in points):
        return SkipPlan()
    plan = _watches(spec, points, facts)
    if not (any(map(_is_skipped_unseen, points)) and facts.preempts_kernel_code):
        return plan
    if variable := facts.variable(_HOLDING_OFF):
        return replace(plan, holding_off_id=variable)
    return replace(plan, unseen=(*plan.unseen, f"{_UNWATCHED} (use fentry or rawtracepoint on this kernel)"))
