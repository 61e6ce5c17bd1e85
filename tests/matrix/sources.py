"""Every kind of source on a calm host, and what differs between kernels: stacks, names and modules."""

import json
import os
import shutil
import textwrap
from pathlib import Path

from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.decoders.syscall_name import table
from perfbpfd.probes.sources.syscall import ALIASES
from tests.support import languages
from tests.support.counts import Count, Verdict, judge
from tests.support.daemon import Daemon, cli, sh
from tests.support.kernel import GETPPID
from tests.support.workloads import build, run

CALLS = 500
# Each of these sees the workload's calls of getppid.
KERNEL_HOOKS = {
    "kprobe": f"kprobe: {GETPPID}, filter: comm == calm",
    "kretprobe": f"kretprobe: {GETPPID}, filter: 'comm == calm, retval > 0'",
    "fentry": f"fentry: {GETPPID}, filter: comm == calm",
    "fexit": f"fexit: {GETPPID}, filter: 'comm == calm, retval > 0'",
    "syscall": "syscall: getppid, filter: 'comm == calm, retval > 0'",
    "tracepoint": "tracepoint: syscalls:sys_enter_getppid, filter: comm == calm",
    "rawtracepoint": "rawtracepoint: sys_enter, filter: 'comm == calm, syscall(arg1) == getppid'",
}
STACKS = ("kprobe", "fentry", "syscall", "tracepoint", "rawtracepoint")
OTHER_PROBES = """
  uprobe: {uprobe: TARGET:call, labels: [arg0, arg5]}
  uretprobe: {uretprobe: TARGET:narrow, labels: {result: retval.as(int)}}
  usdt: {usdt: TARGET:target:note, labels: {number: arg0, text: str(arg1)}}
  perf_event: {perf_event: page-faults, filter: "comm == calm, addr == 0x10000000", labels: [comm]}
  module_kprobe: {kprobe: "ext4:parse_options", labels: [args.options]}
  module_fentry: {fentry: "ext4:parse_options", labels: [args.options]}
"""


def _configuration(target):
    lines = [f"  {source}: {{{hook}, labels: [cpu]}}" for source, hook in KERNEL_HOOKS.items()]
    for source in STACKS:
        hook = KERNEL_HOOKS[source].replace("calm", "stacked")
        lines.append(f"  stack_{source}: {{{hook}, events: [stack]}}")
    return "inventory: false\nevent_log: stdout\nprobes:\n" + "\n".join(lines) + OTHER_PROBES.replace("TARGET", target)


def _mount_with_stored_options(folder):
    """ext4 has a parse_options of its own for the options in a superblock, and so has the kernel proper."""
    image, point = folder / "image", folder / "point"
    point.mkdir()
    sh(f"mkfs.ext4 -q {image} 8M && tune2fs -E mount_opts=nodelalloc {image}")
    sh(f"mount -o loop {image} {point} && umount {point}")


def _stack_count(daemon, metrics, source):
    """A stack in a system call ends with the kernel's entry for those."""
    probe = f"stack_{source}"
    events = daemon.events(probe, metrics.value("probe_recorded_total", probe=probe))
    entries = {"do_syscall_64", "el0_svc"}
    return Count(sum(not entries.isdisjoint(event["stack"] or ()) for event in events), 3)


def trials(folder):
    """Yields each trial's name, with its verdict and a few words."""
    target = shutil.copy(build("target"), str(folder / "target"))
    cpus = sorted(os.sched_getaffinity(0))
    sh("modprobe -a ext4 loop")
    with Daemon(folder, _configuration(target)) as daemon:
        on_each_cpu = (step for cpu in cpus for step in ("cpu", cpu, "getppid", CALLS))
        run(build("kernel"), "name", "calm", *on_each_cpu, "faults", 50, "name", "stacked", "getppid", 3)
        run(target, *("six", 1, 2, 3, 4, 5, 6, "narrow", -5, "note", 7) * 20)
        _mount_with_stored_options(folder)
        metrics = daemon.scrape()
        by_cpu = {str(cpu): CALLS for cpu in cpus}
        counts = {source: Count(metrics.by(f"{source}_total", "cpu"), by_cpu) for source in KERNEL_HOOKS}
        counts["uprobe"] = Count(metrics.by("uprobe_total", "arg0", "arg5"), {("1", "6"): 20})
        counts["uretprobe"] = Count(metrics.by("uretprobe_total", "result"), {"-5": 20})
        counts["usdt"] = Count(metrics.by("usdt_total", "number", "text"), {("7", "noted"): 20})
        counts["perf_event"] = Count(metrics.by("perf_event_total", "comm"), {"calm": 50})
        counts |= {f"stack_{source}": _stack_count(daemon, metrics, source) for source in STACKS}
        for probe in ("module_kprobe", "module_fentry"):
            counts[probe] = Count(metrics.by(f"{probe}_total", "options"), {"nodelalloc": 1})
    for probe, count in counts.items():
        yield probe, judge(count, metrics, probe)
    yield from _languages(folder)
    yield "syscall_names", _syscall_names()
    yield "doctor", _doctor()


def _languages(folder):
    """One verdict for all the probes on each of the workloads in C++, in Go and with USDT probes."""
    programs = {name: str(shutil.copy(build(name), folder)) for name in ("thrower", "gopher", "markers")}
    probes = languages.THROWER_PROBES + languages.GOPHER_PROBES + languages.MARKER_PROBES
    for name, path in programs.items():
        probes = probes.replace(name.upper(), path)
    with Daemon(folder, "inventory: false\nprobes:\n" + textwrap.indent(probes, "  ")) as daemon:
        all_counts = {
            "cxx": languages.thrower_counts(daemon, programs["thrower"]),
            "go": languages.gopher_counts(daemon, programs["gopher"]),
            "usdt_arguments": languages.marker_counts(daemon, programs["markers"]),
        }
    for name, counts in all_counts.items():
        wrong = languages.wrong(counts)
        yield name, (Verdict.WRONG, f"{wrong}\n{daemon.log}") if wrong else (Verdict.EXACT, "")


def _syscall_names():
    """Whether syscall() has a name for each system call that this kernel has a tracepoint for."""
    known = {ALIASES.get(name, name) for name in table(MACHINE).values()} | set(table(MACHINE).values())
    events = Path("/sys/kernel/tracing/events/syscalls").glob("sys_enter_*")
    calls = {event.name.removeprefix("sys_enter_") for event in events}
    assert len(calls) > 250
    # Some calls go by another name inside the kernel.
    unnamed = {call for call in calls - known if call.removeprefix("arm64_").removesuffix("_64") not in known}
    return (Verdict.WRONG, f"no name for {sorted(unnamed)}") if unnamed else (Verdict.EXACT, "")


def _doctor():
    """In a guest of another architecture it uses that one's own bcc, which nothing else here does."""
    environment = dict(os.environ)
    if "PERFBPFD_FOREIGN_GUEST" in environment:
        environment.pop("PERFBPFD_BCC_PYTHON", None)
    done = cli("doctor", "--json", env=environment)
    probes = {each["name"]: each for each in json.loads(done.stdout) if each["name"].endswith(" probe")}
    untimed = [name for name, each in probes.items() if each["detail"] != "timed 20 of 20 calls"]
    if done.returncode or len(probes) != 8:
        return Verdict.WRONG, done.stdout
    return (Verdict.REFUSED, ", ".join(untimed)) if untimed else (Verdict.EXACT, "")
