"""What `split` reads of a thread at both ends of a call. prelude/split.h says what each number is."""

from __future__ import annotations

from perfbpfd.base.errors import ProbeError, Reason, mismatch
from perfbpfd.compiling.compiler.check.end_scope import EndScope
from perfbpfd.probes.language.access import Types, offset_of
from perfbpfd.probes.language.nodes import Operation, Operator, SchedulerCount, Word
from perfbpfd.probes.language.types import UINT64
from perfbpfd.probes.language.values import Value


def _counts(types: Types) -> tuple[SchedulerCount, ...]:
    entity, info = (offset_of(types, "task_struct", name) for name in ("se", "sched_info"))
    of_entity = (
        entity + offset_of(types, "sched_entity", name) for name in ("sum_exec_runtime", "exec_start", "cfs_rq")
    )
    of_queue = offset_of(types, "cfs_rq", "rq"), offset_of(types, "rq", "clock"), offset_of(types, "rq", "clock_task")
    return (
        SchedulerCount("TIME_OFF_CPU", (*of_entity, *of_queue)),
        SchedulerCount("TIME_RUNNABLE", (info + offset_of(types, "sched_info", "run_delay"),)),
        SchedulerCount("SLEEPS", tuple(offset_of(types, "task_struct", name) for name in ("nvcsw", "__state"))),
    )


def check_split(end: EndScope, is_in_go: bool) -> tuple[Word, ...]:
    """How much each of the three numbers has grown since the start. Raises ProbeError."""
    if is_in_go:
        raise mismatch("a call in Go may end in another thread, so its time cannot be split", "remove split")
    try:
        counts = _counts(end.types)
    except ProbeError as error:
        message = "split needs a kernel with BTF, CONFIG_SCHED_INFO and CONFIG_FAIR_GROUP_SCHED"
        raise ProbeError(Reason.UNSUPPORTED, message, error.message) from None
    return tuple(Operation(Operator.SUBTRACT, count, end.save(Value(UINT64, count)).word) for count in counts)
