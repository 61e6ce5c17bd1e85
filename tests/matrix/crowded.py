"""Every kind of source with many more busy threads than CPUs, so that programs are preempted, nested and skipped."""

import json
import shutil

from tests.support.counts import Count, Verdict, judge
from tests.support.daemon import Daemon
from tests.support.kernel import SYSTEM_CALL_PREFIX
from tests.support.workloads import build, run

ROUNDS = 100
PREEMPTIONS = 2000
NANOSLEEP = f"{SYSTEM_CALL_PREFIX}nanosleep"
# For each source: its hook at the start of nanosleep, a clause that it needs, and its end if that is no return.
HOOKS = {
    "kprobe": (NANOSLEEP, "", ""),
    "fentry": (NANOSLEEP, "", ""),
    "syscall": ("nanosleep", "", ""),
    "tracepoint": ("syscalls:sys_enter_nanosleep", "", "syscalls:sys_exit_nanosleep"),
    "rawtracepoint": ("sys_enter", ", syscall(arg1) == nanosleep", "sys_exit"),
}
OTHER_PROBES = """
  count_wide:
    syscall: nanosleep
    labels: {comm: comm, cgroup: cgroup, wide: {value: str(arg1), size: 300}}
  count_interrupt: {kprobe: it_real_fn}
  count_uprobe: {uprobe: TARGET:call, labels: {wide: {value: str(arg1), size: 300}}, latency: }
  preempted_uprobe: {uprobe: PREEMPTED:named, labels: {name: {value: str(arg0), size: 64}}}
"""


def _configuration(target, preempted):
    lines = []
    for source, (start, clause, end) in HOOKS.items():
        lines.append(f"  count_{source}: {{{source}: '{start}', filter: 'comm ~ \"crowd-*\"{clause}'}}")
        until = f"{{until: {{{source}: '{end}'}}}}" if end else ""
        lines.append(
            f"  time_{source}: {{{source}: '{start}', filter: 'comm == \"crowd-sleeper\"{clause}', "
            f"events: [tid, time, latency], latency: {until}}}"
        )
    others = OTHER_PROBES.replace("TARGET", target).replace("PREEMPTED", preempted)
    return "inventory: false\nevent_log: stdout\nprobes:\n" + "\n".join(lines) + others


def _judge_times(daemon, metrics, probe, calls):
    """Each time that the probe recorded must lie within one call, as its thread saw that."""
    events = daemon.events(probe, metrics.value("probe_recorded_total", probe=probe))

    def is_within_a_call(event):
        began, ended = event["time"], event["time"] + event["latency"]
        return any(thread == event["tid"] and start <= began and ended <= end for thread, start, end in calls)

    if wrong := [event for event in events if not is_within_a_call(event)]:
        return Verdict.WRONG, f"{len(wrong)} of {len(events)} times span several calls, such as {wrong[0]}"
    return judge(Count(len(events), len(calls), provokes_skips=True), metrics, probe)


def trials(folder):
    """Yields each trial's name, with its verdict and a few words."""
    target, preempted = (shutil.copy(build(name), str(folder / name)) for name in ("target", "preempted"))
    with Daemon(folder, _configuration(target, preempted)) as daemon:
        made = json.loads(run(build("crowd"), ROUNDS))
        run(target, "threads", 24, 500)
        calls_by_name = json.loads(run(preempted, PREEMPTIONS))
        metrics = daemon.scrape()
        for source in (*HOOKS, "wide"):
            probe = f"count_{source}"
            # Every system call passes the raw tracepoint.
            count = Count(metrics.value(f"{probe}_total"), made["calls"], True, is_alone=source != "rawtracepoint")
            yield probe, judge(count, metrics, probe)
        alarms = Count(metrics.value("count_interrupt_total"), made["alarms"], provokes_skips=True, is_alone=True)
        yield "count_interrupt", judge(alarms, metrics, "count_interrupt")
        user_calls = Count(metrics.value("count_uprobe_seconds_count"), 24 * 500)
        yield "count_uprobe", judge(user_calls, metrics, "count_uprobe")
        by_name = Count(metrics.by("preempted_uprobe_total", "name"), calls_by_name)
        yield "preempted_uprobe", judge(by_name, metrics, "preempted_uprobe")
        for source in HOOKS:
            yield f"time_{source}", _judge_times(daemon, metrics, f"time_{source}", made["timed"])
