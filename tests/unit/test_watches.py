"""Which probes watch for skipped hooks. tests/matrix/crowded.py shows that the watches work."""

import pytest

from perfbpfd.compiling.compiler.watches import Watches
from tests.support.recorded import plan_of

CPUS = 6


@pytest.mark.parametrize(
    ("probe", "watches"),
    [
        ({"fentry": "vfs_write"}, None),
        ({"fentry": ["vfs_write", "do_mmap"], "latency": None}, Watches(2, 2 * CPUS)),
        ({"fentry": "vfs_write", "filter": "retval > 0"}, Watches(1, 2 * CPUS)),
        ({"fentry": "vfs_write", "latency": {"until": {"fentry": ["ksys_dup3", "do_mmap"]}}}, Watches(1, 3 * CPUS)),
        ({"fentry": "vfs_write", "latency": {"after_skip": "record"}}, None),
    ],
)
def test_a_probe_with_two_hooks_has_a_counter_for_each_hook_and_cpu(probe, watches):
    plan = plan_of(**probe)
    assert (plan.watches, plan.warnings) == (watches, ())


def test_a_probe_with_too_many_counters_says_so():
    plan = plan_of(changes=(("sys/devices/system/cpu/possible", "0-2047"),), fentry="vfs_write", latency=None)
    assert plan.watches is None
    assert "too many hooks on too many CPUs" in plan.warnings[0]


def test_the_schedulers_tracepoints_are_never_skipped_and_share_a_program():
    until = {"rawtracepoint": "sched_switch", "key": ["args.next"]}
    plan = plan_of(rawtracepoint="sched_switch", latency={"key": ["args.prev"], "until": until})
    assert (plan.watches, [len(group.hooks) for group in plan.groups]) == (None, [1])
