"""`perfbpfd doctor`: shows what this host allows, proves it with probes, and names the remedy for what fails."""

from __future__ import annotations

import argparse
import json
import logging
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict

from perfbpfd.base.errors import HostError, Keyword, ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders.generated import check_compiler
from perfbpfd.compiling.loaders.toolchain import CompileError
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.host.requirements import check_kernel
from perfbpfd.host.skip_counters import can_find_for_programs
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.cli.terminal import progress, show, table, text
from perfbpfd.running.engine import budget
from perfbpfd.running.engine.self_test import CALLS, Trial, self_test

EXAMPLES = ("sudo perfbpfd doctor", "perfbpfd doctor --passive --json")
_AS_ROOT = "run as root, or through the systemd unit"
# Above this level, which only some distributions have, perf events need CAP_SYS_ADMIN.
_USUAL_PARANOID_LEVEL = 2
_ENOUGH_OPEN_FILES = 4096
_ENOUGH_LOCKED_BYTES_PER_CPU = 1 << 20
_AS_GOOD_AS_UNLIMITED = 1 << 60
# A probe that fails for one of these reasons shows that the toolchain or the kernel will refuse any probe.
_BREAKS_ALL_PROBES = (Reason.COMPILE, Reason.VERIFIER, Reason.INTERNAL)


class Status(Keyword):
    """How one check came out."""

    OK = "ok"
    # Some probes cannot run.
    WARN = "warn"
    # No probe can run, or one gave a wrong number.
    FAIL = "fail"


_STYLES = {Status.OK: "green", Status.WARN: "yellow", Status.FAIL: "red"}


@frozen
class Finding:
    """The result of one check: a line of the output."""

    name: str
    status: Status
    detail: str
    remedy: str = ""


def _check(name: str, passed: object, *, good: str, bad: str, remedy: str, severity: Status = Status.WARN) -> Finding:
    """A finding that says `good` if the check passed, and otherwise `bad` with the remedy."""
    return Finding(name, Status.OK, good) if passed else Finding(name, severity, bad, remedy)


def _unless_stopped(name: str, checks: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """The findings of some checks, and then under `name` the error that stopped them, if one did."""
    try:
        yield from checks()
    except HostError as error:
        yield Finding(name, Status.FAIL, error.problem, error.remedy)
    except ProbeError as error:
        yield Finding(name, Status.FAIL, error.message, "; ".join(error.hints))


def _kernel() -> Iterator[Finding]:
    privileges.raise_limits()
    check_kernel()
    yield Finding("kernel", Status.OK, f"{os.uname().release} on {os.uname().machine}")


def _compiler() -> Iterator[Finding]:
    try:
        check_compiler()
    except CompileError as error:
        detail = f"does not compile: {' '.join(error.error_lines) or error!s:.200}"
        yield Finding("bcc", Status.FAIL, detail, "apt install --reinstall python3-bpfcc")
    else:
        yield Finding("bcc", Status.OK, "compiles without kernel headers")


def _kernel_types(facts: Facts) -> Iterator[Finding]:
    yield _check(
        "BTF",
        facts.btf(),
        good="arguments have names and types",
        bad="missing: no args.NAME, fentry or cgroup labels",
        remedy="use a kernel with CONFIG_DEBUG_INFO_BTF",
    )
    yield _check(
        "skipped hits",
        facts.counts_skipped_hits and can_find_for_programs(facts),
        good="the kernel counts them",
        bad="the kernel does not count those of kprobes, tracepoints and system calls",
        remedy="prefer rawtracepoint and fentry for hooks in interrupts, or use Linux 6.7 or later",
    )


def _kernel_features(facts: Facts) -> Iterator[Finding]:
    for pmu in ("kprobe", "uprobe"):
        remedy = f"use a kernel with CONFIG_{pmu.upper()}_EVENTS"
        yield _check(f"{pmu} PMU", facts.has_pmu(pmu), good="present", bad=f"missing: no {pmu}s", remedy=remedy)
    yield from _unless_stopped("BTF", lambda: _kernel_types(facts))
    yield _check(
        "tracefs",
        facts.tracefs,
        good=str(facts.tracefs),
        bad="not mounted or not readable: no tracepoint or syscall probes",
        remedy="as root: mount -t tracefs tracefs /sys/kernel/tracing",
    )
    yield _check(
        "ftrace",
        facts.read("proc/sys/kernel/ftrace_enabled") != "0",
        good="not switched off",
        bad="off: kprobes would not fire",
        remedy="sysctl kernel.ftrace_enabled=1",
    )
    yield _check(
        "cgroup v2",
        facts.cgroup_root,
        good=str(facts.cgroup_root),
        bad="not mounted: no cgroup, unit or container labels",
        remedy="boot with systemd.unified_cgroup_hierarchy=1",
    )
    yield _check(
        "lockdown",
        facts.lockdown != "confidentiality",
        good=facts.lockdown,
        bad="confidentiality: no kprobes, and no reads of kernel memory",
        remedy="boot with lockdown=integrity",
        severity=Status.FAIL,
    )


def _permissions(facts: Facts) -> Iterator[Finding]:
    """What this process is allowed to do and to see."""
    yield _check(
        "privileges",
        privileges.may_trace(),
        good="may load BPF programs",
        bad="may not load BPF programs",
        remedy=_AS_ROOT,
        severity=Status.FAIL,
    )
    level = int(facts.read("proc/sys/kernel/perf_event_paranoid") or _USUAL_PARANOID_LEVEL)
    yield _check(
        "paranoid level",
        level <= _USUAL_PARANOID_LEVEL or "CAP_SYS_ADMIN" in privileges.capabilities(),
        good=str(level),
        bad=f"{level}: perf events need CAP_SYS_ADMIN here; CAP_PERFMON is not enough",
        remedy=_AS_ROOT,
        severity=Status.FAIL,
    )
    yield _check(
        "kernel addresses",
        any(symbol.address for symbol in facts.symbols.containing(" _stext")),
        good="visible",
        bad=f"hidden (kptr_restrict={facts.read('proc/sys/kernel/kptr_restrict')}): ksym() and stack print [unknown]",
        remedy="give CAP_SYSLOG, with kernel.kptr_restrict at 1 or 0",
    )
    yield _check(
        "other processes",
        "CAP_SYS_PTRACE" in privileges.capabilities(),
        good="visible",
        bad="hidden: uprobes and user stacks miss containers and replaced binaries",
        remedy="give CAP_SYS_PTRACE, as the systemd unit does",
    )
    yield _check(
        "pid namespace",
        privileges.in_initial_namespace("pid"),
        good="the host's",
        bad="not the host's: dead processes are not noticed",
        remedy="run with the host's pids",
    )


def _limits(facts: Facts) -> Iterator[Finding]:
    """This process's resource limits, which have been raised as the daemon would raise them."""
    files = privileges.limit(resource.RLIMIT_NOFILE)
    yield _check(
        "open files",
        files >= _ENOUGH_OPEN_FILES,
        good=f"{files:,}",
        bad=f"{files:,}: too few for wide globs",
        remedy="raise LimitNOFILE= or ulimit -Hn",
    )
    lockable = budget.lockable(facts)
    detail = "unlimited" if lockable >= _AS_GOOD_AS_UNLIMITED else f"{lockable >> 10:,} KiB for rings"
    yield _check(
        "locked memory",
        lockable >= len(facts.online_cpus) * _ENOUGH_LOCKED_BYTES_PER_CPU,
        good=detail,
        bad=f"only {detail}",
        remedy="raise LimitMEMLOCK= or ulimit -Hl",
    )


def _judge(trial: Trial) -> Finding:
    name, timed = f"{trial.source} probe", f"timed {trial.counted} of {CALLS} calls"
    if trial.reason is not Reason.NONE:
        problem, *hints = (line.strip() for line in trial.cause.splitlines())
        status = Status.FAIL if trial.reason in _BREAKS_ALL_PROBES else Status.WARN
        return Finding(name, status, problem, "; ".join(hints) or "use another kind of hook")
    if trial.counted and not trial.has_possible_time:
        return Finding(name, Status.FAIL, f"{timed}, with an impossible time", "please report it, with this output")
    if trial.counted == CALLS:
        return Finding(name, Status.OK, timed)
    if trial.counted < CALLS <= trial.counted + trial.accounted_for:
        return Finding(name, Status.WARN, f"{timed}; the kernel skipped the rest", "try again when the host is calmer")
    return Finding(name, Status.FAIL, timed, "try again; if it stays so, please report it, with this output")


def _findings(is_passive: bool) -> list[Finding]:
    facts = Facts()
    findings = [
        *_unless_stopped("kernel", _kernel),
        *_unless_stopped("features", lambda: _kernel_features(facts)),
        *_unless_stopped("bcc", _compiler),
        *_unless_stopped("permissions", lambda: _permissions(facts)),
        *_unless_stopped("limits", lambda: _limits(facts)),
    ]
    if not is_passive and all(finding.status is not Status.FAIL for finding in findings):
        # The findings say all that the engine would log.
        logging.getLogger("perfbpfd").addHandler(logging.NullHandler())
        findings += _unless_stopped("probes", lambda: map(_judge, self_test()))
    return findings


def _print_findings(findings: list[Finding]) -> None:
    rows = table("", "", "")
    rows.columns[0].no_wrap = rows.columns[1].no_wrap = True
    for finding in findings:
        rows.add_row(text(finding.status, _STYLES[finding.status]), text(finding.name), text(finding.detail))
        if finding.remedy:
            rows.add_row("", "", text(f"remedy: {finding.remedy}", "bold"))
    show(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--passive", action="store_true", help="only look; attach no trial probes")
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    with progress("checking"):
        findings = _findings(arguments.passive)
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        _print_findings(findings)
    return 1 if any(finding.status is Status.FAIL for finding in findings) else 0
