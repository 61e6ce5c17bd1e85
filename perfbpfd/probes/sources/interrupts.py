"""Whether a hook runs in an interrupt. The running task is then a bystander, and its terms have no value."""

from __future__ import annotations

import fnmatch
import re

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.btf import VARIABLE
from perfbpfd.host.facts import Facts, KernelTypes
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import offset_of, struct_named
from perfbpfd.probes.sources.base import Site

# Where the count of hardware interrupts begins in the kernel's preempt_count. It moved up in the change that gave
# nested NMIs a variable of their own (include/linux/preempt.h).
_HARDIRQ_SHIFT, _LATER_HARDIRQ_SHIFT = 16, 24
# The entry points and tracepoints of system calls, and the switch of tasks.
_ONLY_IN_TASKS = re.compile(r"__(x64|ia32|arm64)_(compat_)?sys_\w+|(\w+:)?(sys_(enter|exit)(_\w+)?|sched_switch)")
# For a kernel that does not show its preempt_count: the hooks that are known to run in interrupts.
_IN_INTERRUPTS = (
    "timer", "*irq*", "*timer_expire*", "tcp_retransmit*", "tcp_receive_reset", "tcp_probe", "kfree_skb", "netif_*",
    "napi_*", "udp_fail_*", "block_rq_complete", "block_rq_error", "sched_wak*", "inet_sock_set_state",
)  # fmt: skip


def only_in_tasks(site: Site) -> bool:
    """Whether the site is known never to be hit in an interrupt, so that its programs need not ask."""
    return _ONLY_IN_TASKS.fullmatch(site.function) is not None


def _preempt_count(facts: Facts) -> nodes.CpuField | nodes.TaskField | None:
    """The kernel's count of the interrupts under way on this CPU, if a program can read it."""
    btf, types = facts.btf(), KernelTypes(facts)
    if btf is None:
        return None
    if struct_named(types, "thread_info").member("preempt_count"):
        in_task = offset_of(types, "task_struct", "thread_info")
        return nodes.TaskField(in_task + offset_of(types, "thread_info", "preempt_count"))
    for name in ("__preempt_count", "pcpu_hot"):
        if variable := facts.variable(name):
            return nodes.CpuField(variable, offset_of(types, name, "preempt_count") if name == "pcpu_hot" else 0)
    return None


def in_interrupt(site: Site, facts: Facts) -> nodes.InInterrupt | None:
    """The test for a hook at this site, or None if this kernel does not tell."""
    count = _preempt_count(facts)
    if count is None:
        return None
    btf, task = facts.btf(), struct_named(KernelTypes(facts), "task_struct")
    shift = _LATER_HARDIRQ_SHIFT if btf and btf.find("nmi_nesting", VARIABLE) else _HARDIRQ_SHIFT
    # A real-time kernel counts softirqs in the task.
    of_task = task.member("softirq_disable_cnt")
    softirqs = nodes.TaskField(of_task.bit_offset // 8) if of_task else None
    own = nodes.OwnInterrupt.NONE
    if site.entry.is_kprobe:
        own = nodes.OwnInterrupt.BREAKPOINT
    elif site.is_sampled_by_interrupt:
        own = nodes.OwnInterrupt.SAMPLE
    return nodes.InInterrupt(count, shift, softirqs, own)


def bystander_test(site: Site, facts: Facts) -> nodes.InInterrupt | None:
    """The test that the running task's terms need at this site, if any. Raises ProbeError if it cannot be made."""
    if not site.may_interrupt:
        return None
    test = in_interrupt(site, facts)
    name = site.function.rpartition(":")[2]
    if test is None and any(fnmatch.fnmatchcase(name, pattern) for pattern in _IN_INTERRUPTS):
        raise ProbeError(
            Reason.UNSUPPORTED,
            f"{site.function} runs in interrupts, where the running task is a bystander, and this kernel does not "
            "tell when",
            "take the owner from an argument, as in unit(args.sk); or use a kernel with BTF and CONFIG_KALLSYMS_ALL",
        )
    return test
