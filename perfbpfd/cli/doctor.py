"""`perfbpfd doctor`"""

from __future__ import annotations

import argparse
import json
import os
import resource
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from perfbpfd.base.errors import HostError
from perfbpfd.cli import options
from perfbpfd.cli.terminal import progress, show, table, text
from perfbpfd.engine import budget
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.loaders.toolchain import CompileError, run_bcc

EXAMPLES = ("sudo perfbpfd doctor",)
_STYLES = {"ok": "green", "warn": "yellow", "fail": "red"}


@dataclass(frozen=True)
class Finding:
    """`fail` stops every probe; `warn`, only some."""

    name: str
    status: str
    detail: str
    remedy: str = ""


def _finding(name: str, good: object, detail: str, problem: str, remedy: str, status: str = "warn") -> Finding:
    return Finding(name, "ok", detail) if good else Finding(name, status, problem, remedy)


def _compiler() -> Finding:
    try:
        run_bcc("int nothing(void *ctx) { return 0; }")
    except HostError as error:
        problem, _, remedy = str(error).partition("; ")
        return Finding("bcc", "fail", problem, remedy)
    except CompileError as error:
        return Finding(
            "bcc",
            "fail",
            f"does not compile: {str(error).strip():.200}",
            "apt install --reinstall python3-bpfcc",
        )
    return Finding("bcc", "ok", "compiles without kernel headers")


def _types(facts: Facts) -> Finding:
    try:
        btf = facts.btf()
    except HostError as error:
        problem, _, remedy = str(error).partition("; ")
        return Finding("BTF", "fail", problem, remedy)
    problem = "missing: no args.NAME, fentry or cgroup labels"
    return _finding("BTF", btf, "arguments have names and types", problem, "use a kernel with CONFIG_DEBUG_INFO_BTF")


def _kernel(facts: Facts) -> Iterator[Finding]:
    for pmu in ("kprobe", "uprobe"):
        remedy = f"use a kernel with CONFIG_{pmu.upper()}_EVENTS"
        yield _finding(f"{pmu} PMU", facts.has_pmu(pmu), "present", f"missing: no {pmu}s", remedy)
    yield _types(facts)
    problem = "not mounted or not readable: no tracepoint or syscall probes"
    yield _finding(
        "tracefs",
        facts.tracefs,
        str(facts.tracefs),
        problem,
        "as root: mount -t tracefs tracefs /sys/kernel/tracing",
    )
    running = facts.read("proc/sys/kernel/ftrace_enabled") != "0"
    yield _finding(
        "ftrace", running, "not switched off", "off: kprobes would not fire", "sysctl kernel.ftrace_enabled=1"
    )
    problem = "not mounted: no cgroup, unit or container labels"
    yield _finding(
        "cgroup v2",
        facts.cgroup_root,
        str(facts.cgroup_root),
        problem,
        "boot with systemd.unified_cgroup_hierarchy=1",
    )
    problem = "confidentiality: no kprobes, and no reads of kernel memory"
    yield _finding(
        "lockdown",
        facts.lockdown != "confidentiality",
        facts.lockdown,
        problem,
        "boot with lockdown=integrity",
        "fail",
    )


def _process(facts: Facts) -> Iterator[Finding]:
    held, as_root = privileges.capabilities(), "run as root, or through the systemd unit"
    yield _finding(
        "privileges",
        privileges.may_trace(),
        "may load BPF programs",
        "may not load BPF programs",
        as_root,
        "fail",
    )
    level = int(facts.read("proc/sys/kernel/perf_event_paranoid") or 2)
    problem = f"{level}: perf events need CAP_SYS_ADMIN here; CAP_PERFMON is not enough"
    yield _finding("paranoid level", level <= 2 or "CAP_SYS_ADMIN" in held, str(level), problem, as_root, "fail")
    visible = any(symbol.address for symbol in facts.symbols.containing(" _stext"))
    problem = f"hidden (kptr_restrict={facts.read('proc/sys/kernel/kptr_restrict')}): ksym() and stack print [unknown]"
    yield _finding(
        "kernel addresses",
        visible,
        "visible",
        problem,
        "give CAP_SYSLOG, with kernel.kptr_restrict at 1 or 0",
    )
    problem = "not the host's: dead processes are not noticed"
    yield _finding(
        "pid namespace",
        privileges.in_initial_namespace("pid"),
        "the host's",
        problem,
        "run with the host's pids",
    )
    privileges.raise_limits()
    files = privileges.limit(resource.RLIMIT_NOFILE)
    yield _finding(
        "open files",
        files >= 4096,
        f"{files:,}",
        f"{files:,}: too few for wide globs",
        "raise LimitNOFILE= or ulimit -Hn",
    )
    locked, wanted = budget.lockable(facts), len(facts.online_cpus) << 20
    detail = "unlimited" if locked >> 60 else f"{locked >> 10:,} KiB for rings"
    yield _finding("locked memory", locked >= wanted, detail, f"only {detail}", "raise LimitMEMLOCK= or ulimit -Hl")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)


def main(arguments: argparse.Namespace) -> int:
    facts = Facts()
    with progress("checking"):
        kernel = Finding("kernel", "ok", f"{os.uname().release} on {facts.machine}")
        findings = [kernel, *_kernel(facts), _compiler(), *_process(facts)]
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=2))
    else:
        rows = table("", "", "")
        rows.columns[0].no_wrap = rows.columns[1].no_wrap = True
        for finding in findings:
            rows.add_row(text(finding.status, _STYLES[finding.status]), text(finding.name), text(finding.detail))
            if finding.remedy:
                rows.add_row("", "", text(f"remedy: {finding.remedy}", "bold"))
        show(rows)
    return int(any(finding.status == "fail" for finding in findings))
