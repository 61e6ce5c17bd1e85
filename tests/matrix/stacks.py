"""Profiles: kernel stacks from each kind of hook, and user stacks from each kind of place."""

import shutil

from tests.support.counts import Between, Count, judge
from tests.support.daemon import Daemon
from tests.support.kernel import GETPPID
from tests.support.profiles import among, folded
from tests.support.workloads import build, run

HOOKS = {
    "kprobe": f"kprobe: {GETPPID}",
    "kretprobe": f"kretprobe: {GETPPID}",
    "fexit": f"fexit: {GETPPID}",
    "syscall": "syscall: getppid",
}
OTHER_PROBES = """
  both: {kprobe: GETPPID, filter: comm == paths, profile: [user, kernel], labels: {from: ksym(caller)}}
  entry: {uprobe: "PATHS:leaf", profile: user, labels: {from: usym(caller)}}
  timed: {uprobe: "PATHS:leaf", latency: , profile: user, events: [ustack], sample: 5}
  go: {uprobe: "GOPHER:main.(*Conn).Write", profile: user}
  samples: {perf_event: {event: cpu-clock, frequency: 99}, filter: comm == paths, profile: user}
"""
ENTRIES = ("do_syscall_64", "el0_svc")
OWN = ("_start", "main", "direct", "sorting", "compare", "leaf", "handler", "signalled", "in_thread", "wide", "asks")


def _configuration(paths, gopher):
    lines = [f"  in_{source}: {{{hook}, filter: comm == paths, profile: kernel}}" for source, hook in HOOKS.items()]
    others = OTHER_PROBES.replace("GETPPID", GETPPID).replace("PATHS", paths).replace("GOPHER", gopher)
    return "event_log: stdout\nprobes:\n" + "\n".join(lines) + others


def _in_system_call(stacks, leaf):
    """The weight of the stacks that lead from the kernel's entry to this function, and have none of the probe's own."""
    whole = {frames: weight for frames, weight in stacks.items() if not set(frames).isdisjoint(ENTRIES)}
    return sum(weight for frames, weight in whole.items() if leaf in frames[-1] and "bpf_" not in "".join(frames))


def _share_of_whole_samples(daemon):
    """Of those in a loop that reads the clock, through a stub, the C library and the vDSO."""
    in_loop = {frames: weight for frames, weight in folded(daemon, "samples").items() if "clock" in "".join(frames)}
    whole = among(in_loop, "_start", "main", "clocks").get("_start;main;clocks", 0)
    return whole / sum(in_loop.values())


def trials(folder):
    """Yields each trial's name, with its verdict and a few words."""
    paths, gopher = (shutil.copy(each, str(folder)) for each in (build("paths"), build("gopher")))
    with Daemon(folder, _configuration(paths, gopher)) as daemon:
        steps = "asks", 20, "forks", 10, "direct", 30, "sorting", 20, "signalled", 7, "threaded", 11, "wide", 20000
        sorting = int(run(paths, *steps, "clocks", 1000).split()[3])
        run(gopher)
        metrics = daemon.scrape()
        attached = [source for source in HOOKS if metrics.state(f"in_{source}")[0] == "attached"]
        leaves = {source: "" if source == "syscall" else "getppid" for source in HOOKS}
        counts = {f"in_{source}": Count(0, 30) for source in HOOKS}
        for source in attached:
            counts[f"in_{source}"] = Count(_in_system_call(folded(daemon, f"in_{source}"), leaves[source]), 30)
        both = folded(daemon, "both")
        callers = {frames[-2]: 30 for frames in both}
        counts["both"] = Count(
            {
                **among(both, *OWN, "forks"),
                "kernel": _in_system_call(both, "getppid"),
                **metrics.by("both_total", "from"),
            },
            {"_start;main;asks": 20, "_start;main;forks;asks": 10, "kernel": 30, **callers},
        )
        paths_to_leaf = {
            "_start;main;direct;leaf": 30,
            "_start;main;sorting;compare;leaf": sorting,
            "_start;main;signalled;handler;leaf": 7,
            "in_thread;direct;leaf": 11,
            "_start;main;wide;leaf": 1,
        }
        by_caller = {"direct": 41, "compare": sorting, "handler": 7, "wide": 1}
        counts["entry"] = Count(
            among(folded(daemon, "entry"), *OWN) | metrics.by("entry_total", "from"), paths_to_leaf | by_caller
        )
        timed = among(folded(daemon, "timed"), *OWN)
        known = sum(weight for path, weight in timed.items() if path in paths_to_leaf)
        counts["timed"] = Count(known, round(1e9 * metrics.value("timed_seconds_sum")))
        in_go = among(folded(daemon, "go"), "runtime.goexit", "main.(*Conn).Write")
        counts["go"] = Count(in_go, {"runtime.goexit;main.(*Conn).Write": metrics.value("go_total")})
        counts["samples"] = Count(_share_of_whole_samples(daemon), Between(0.97, 1))
    for probe, count in counts.items():
        yield probe, judge(count, metrics, probe)
