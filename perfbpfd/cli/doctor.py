"""`perfbpfd doctor`: shows what this host allows, and the remedy for what it does not."""

from __future__ import annotations

import argparse
import json
import os
import resource
from collections.abc import Iterator
from dataclasses import asdict

from perfbpfd.base.errors import HostError, Keyword
from perfbpfd.base.frozen import frozen
from perfbpfd.cli import options
from perfbpfd.cli.terminal import progress, show, table, text
from perfbpfd.engine import budget
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.loaders.toolchain import CompileError, run_bcc

EXAMPLES = ("sudo perfbpfd doctor",)
_AS_ROOT = "run as root, or through the systemd unit"
# Above this level, which only some distributions have, perf events need CAP_SYS_ADMIN.
_USUAL_PARANOID_LEVEL = 2
_ENOUGH_OPEN_FILES = 4096
_ENOUGH_LOCKED_BYTES_PER_CPU = 1 << 20
_AS_GOOD_AS_UNLIMITED = 1 << 60


class Status(Keyword):
    """How one check came out."""

    OK = "ok"
    # Some probes cannot run.
    WARN = "warn"
    # No probe can run.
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


def _compiler() -> Finding:
    try:
        run_bcc("int nothing(void *ctx) { return 0; }")
    except HostError as error:
        return Finding("bcc", Status.FAIL, error.problem, error.remedy)
    except CompileError as error:
        detail = f"does not compile: {str(error).strip():.200}"
        return Finding("bcc", Status.FAIL, detail, "apt install --reinstall python3-bpfcc")
    return Finding("bcc", Status.OK, "compiles without kernel headers")


def _kernel_types(facts: Facts) -> Finding:
    try:
        btf = facts.btf()
    except HostError as error:
        return Finding("BTF", Status.FAIL, error.problem, error.remedy)
    return _check(
        "BTF",
        btf,
        good="arguments have names and types",
        bad="missing: no args.NAME, fentry or cgroup labels",
        remedy="use a kernel with CONFIG_DEBUG_INFO_BTF",
    )


def _kernel_features(facts: Facts) -> Iterator[Finding]:
    for pmu in ("kprobe", "uprobe"):
        remedy = f"use a kernel with CONFIG_{pmu.upper()}_EVENTS"
        yield _check(f"{pmu} PMU", facts.has_pmu(pmu), good="present", bad=f"missing: no {pmu}s", remedy=remedy)
    yield _kernel_types(facts)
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
        "pid namespace",
        privileges.in_initial_namespace("pid"),
        good="the host's",
        bad="not the host's: dead processes are not noticed",
        remedy="run with the host's pids",
    )


def _limits(facts: Facts) -> Iterator[Finding]:
    """This process's resource limits, once raised as the daemon would raise them."""
    privileges.raise_limits()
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


def _print_findings(findings: list[Finding]) -> None:
    rows = table("", "", "")
    rows.columns[0].no_wrap = rows.columns[1].no_wrap = True
    for finding in findings:
        rows.add_row(text(finding.status, _STYLES[finding.status]), text(finding.name), text(finding.detail))
        if finding.remedy:
            rows.add_row("", "", text(f"remedy: {finding.remedy}", "bold"))
    show(rows)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    facts = Facts()
    with progress("checking"):
        kernel = Finding("kernel", Status.OK, f"{os.uname().release} on {facts.machine}")
        findings = [kernel, *_kernel_features(facts), _compiler(), *_permissions(facts), *_limits(facts)]
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        _print_findings(findings)
    return 1 if any(finding.status is Status.FAIL for finding in findings) else 0
