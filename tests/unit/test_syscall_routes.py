"""Which kind of hook a system call gets. tests/guest/test_hooks.py and the matrix run each kind."""

import json

import pytest

from perfbpfd.compiling.compiler.plan import plan
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.sources.calls_of_32_bits import NATIVE_PREFIXES
from perfbpfd.probes.sources.syscall_routes import MOST_ENTRY_POINTS
from tests.support import recorded

OF_64_BITS, OF_32_BITS = NATIVE_PREFIXES[MACHINE], {"x86_64": "__ia32_sys_", "aarch64": "__arm64_sys_"}[MACHINE]
COMPAT = {"x86_64": "__ia32_compat_sys_", "aarch64": "__arm64_compat_sys_"}[MACHINE]
MANY = [f"many{n}" for n in range(MOST_ENTRY_POINTS + 1)]
DESCRIPTOR = "field:unsigned int fd; offset:16; size:8; signed:0;"
FENTRY, KPROBE, TRACEPOINT = bpf.PROG_TRACING, bpf.PROG_KPROBE, bpf.PROG_TRACEPOINT
PREEMPTING = {"proc/cmdline": "preempt=full"}


def planned(files=None, symbols=("register_ftrace_direct",), has_preemptible_tracepoints=False, **probe):
    """On a kernel whose 32-bit programs call getppid through the very same function as the others."""
    calls = ["getppid", "fsync", "exit_group", *MANY]
    functions = [*(OF_64_BITS + call for call in calls), f"{COMPAT}ioctl", *symbols]
    kallsyms = "".join(f"{0xFFFFFFFF81000000 + 256 * n:x} T {name}\n" for n, name in enumerate(functions))
    events = "sys/kernel/tracing/events/syscalls"
    changes = {
        "proc/kallsyms": kallsyms + f"ffffffff81000000 T {OF_32_BITS}getppid\n",
        "sys/kernel/tracing/available_filter_functions": "\n".join(functions),
        "sys/kernel/tracing/available_events": "\n".join(f"syscalls:sys_enter_{call}" for call in calls),
        **{f"{events}/sys_{side}_{call}/format": "ID: 1\n" for call in calls for side in ("enter", "exit")},
        f"{events}/sys_enter_fsync/format": f"ID: 2\n{DESCRIPTOR}",
        **(files or {}),
    }
    facts = Facts(recorded.facts(MACHINE, tuple(changes.items())).root, MACHINE)
    facts.has_preemptible_syscall_tracepoints = has_preemptible_tracepoints
    return plan(load_text(json.dumps({"probes": {"p": probe}})).probes[0], facts)


@pytest.mark.parametrize(
    ("options", "kinds", "words"),
    [
        ({}, [FENTRY], "fentry"),
        ({"latency": None}, [FENTRY, FENTRY], "fentry"),
        ({"symbols": ()}, [KPROBE], "PMU"),
        ({"symbols": (), "latency": None}, [TRACEPOINT, TRACEPOINT], "no fentry"),
        ({"files": PREEMPTING}, [KPROBE], "PMU"),
        ({"files": PREEMPTING, "latency": None}, [TRACEPOINT, TRACEPOINT], "preempts"),
        ({"files": PREEMPTING, "has_preemptible_tracepoints": True}, [FENTRY], "fentry"),
        ({"files": PREEMPTING, "latency": None, "has_preemptible_tracepoints": True}, [FENTRY, FENTRY], "fentry"),
        ({"files": {"proc/version": "clang, LLD 18)"}, "symbols": ("x64_sys_call",)}, [TRACEPOINT], "inlined"),
    ],
)
def test_a_call_gets_the_cheapest_hook_that_is_as_exact_as_its_tracepoints(options, kinds, words):
    made = planned(syscall="fsync", **options)
    assert [hook.point.program_type for hook in made.sites[0].hooks] == kinds
    [(_, route)] = made.routes
    assert words in route


def test_a_wide_glob_keeps_the_tracepoints():
    why = f"its glob matches more than {MOST_ENTRY_POINTS} calls"
    assert planned(syscall="many*").routes == (
        ("tracepoint", f"tracepoints, which slow all system calls, since {why}"),
    )
    assert planned(syscall="many?").routes == (("kprobe", "the perf_kprobe PMU"),)


def test_one_function_for_callers_of_both_widths_gets_one_hook():
    [[hook]] = (group.hooks for group in planned(syscall="getppid").groups)
    assert hook.point.task_bit is None


def test_a_call_that_never_returns_gets_no_return_hook():
    made = planned(syscall="exit_group", latency=None)
    assert [hook.is_end for group in made.groups for hook in group.hooks] == [False]
