"""`perfbpfd check`: validates a configuration, and resolves its probes against this kernel without attaching them."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from perfbpfd.base.errors import ConfigError, ProbeError, ProbeState, Problem
from perfbpfd.base.text import printable
from perfbpfd.compiling.compiler.offline import offline_problems
from perfbpfd.compiling.compiler.plan import Plan, plan_all
from perfbpfd.compiling.loaders.build import Builder, source_of
from perfbpfd.compiling.loaders.cache import Cache
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.serve.endpoint import check_web
from perfbpfd.probes.config.cautions import spec_cautions
from perfbpfd.probes.config.load import load
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.running.engine.memory_limit import MemoryLimit, own_bytes, size_text

EXAMPLES = ("sudo perfbpfd check --config probes.yaml", "perfbpfd check --offline --config /etc/perfbpfd")
_SHOWN_SITES = 4

# What was found about one probe, as --json prints it.
Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    options.add_web_config(parser)
    parser.add_argument("--offline", action="store_true", help="do not consult this kernel")
    parser.add_argument("--emit-c", action="store_true", help="print the generated C")
    options.add_json(parser)


def _with_program(result: Plan | ProbeError) -> Plan | ProbeError:
    """Build a user's own program as well, if we have the privileges that bcc and libbpf need."""
    if isinstance(result, ProbeError) or result.arena or not privileges.may_trace():
        return result
    [built] = Builder(Cache(None)).build([result])
    return built if isinstance(built, ProbeError) else built.plan


def _describe(spec: ProbeSpec, result: Plan | ProbeError, facts: Facts) -> Report:
    if isinstance(result, ProbeError):
        return {"name": spec.name, "state": result.state, "reason": result.reason, "cause": str(result)}
    unchecked = (
        ()
        if result.arena or privileges.may_trace()
        else ("its program was not compiled or relocated, which needs root",)
    )
    warnings = [*result.warnings, *unchecked]
    sites = [group.function for group in result.sites]
    report = {"name": spec.name, "state": "ok", "sites": sites, "chosen": result.chosen, "warnings": warnings}
    return report if unchecked else {**report, "memory_bytes": own_bytes(result, facts)}


def _is_failure(spec: ProbeSpec, report: Report) -> bool:
    """Whether the probe fails the check. One that only waits, as for a module, passes unless it is required."""
    return bool(report["state"] == ProbeState.FAILED or (spec.required and report["state"] != "ok"))


def _print_report(spec: ProbeSpec, report: Report, out: TextIO) -> None:
    if report["state"] != "ok":
        print(report["cause"], file=sys.stderr)
        return
    sites = list(dict.fromkeys(report["sites"]))
    more = f" and {len(sites) - _SHOWN_SITES} more" if len(sites) > _SHOWN_SITES else ""
    print(printable(f"ok  {spec.name}: {', '.join(sites[:_SHOWN_SITES])}{more}"), file=out, flush=True)
    if "memory_bytes" in report:
        print(f"    kernel memory: up to {size_text(report['memory_bytes'])}", file=out, flush=True)
    for choice in report["chosen"]:
        print(printable(f"    chose {choice}"), file=out, flush=True)
    _print_warnings(spec, report["warnings"])


def _print_warnings(spec: ProbeSpec, warnings: Sequence[str]) -> None:
    for warning in warnings:
        print(printable(f'{spec.place}: warning: probe "{spec.name}": {warning}'), file=sys.stderr)


def _check_offline(specs: Sequence[ProbeSpec]) -> None:
    """Raise ConfigError for what no kernel would run, and print the warnings that hold on every one."""
    if problems := [problem for spec in specs for problem in offline_problems(spec)]:
        raise ConfigError(problems)
    for spec in specs:
        _print_warnings(spec, spec_cautions(spec))


def _verdict(probes: int, failures: int) -> str:
    count = "1 probe" if probes == 1 else f"{probes} probes"
    return f"{failures} of {count} cannot run on this host" if failures else f"the configuration is valid: {count}"


def main(arguments: argparse.Namespace) -> int:
    if arguments.offline and arguments.emit_c:
        raise ConfigError([Problem("--emit-c needs this kernel's types", "leave out --offline")])
    config, facts = load(arguments.config, arguments.web), Facts()
    check_web(config.web)
    specs, results, memory = config.probes, [], None
    if arguments.offline:
        _check_offline(specs)
    else:
        memory = MemoryLimit(config.max_memory, facts)
        for result in map(_with_program, plan_all([(spec, {}) for spec in specs], facts)):
            lack_of_room = memory.admit(result) if isinstance(result, Plan) else None
            results.append(lack_of_room or result)
    # With --offline there are no results, and so no reports.
    reports = [_describe(spec, result, facts) for spec, result in zip(specs, results, strict=False)]
    failures = sum(map(_is_failure, specs, reports))
    status = 1 if failures else 0
    if arguments.json:
        whole = {"ok": not failures, "probes": reports or [{"name": spec.name} for spec in specs]}
        of_memory = {"memory_bytes": memory.total, "max_memory": memory.limit} if memory else {}
        print(json.dumps(whole | of_memory, indent=2))
        return status
    # With --emit-c, stdout carries nothing but C.
    out = sys.stderr if arguments.emit_c else sys.stdout
    for spec, report in zip(specs, reports, strict=False):
        _print_report(spec, report, out)
    if arguments.emit_c:
        plans = [each for each in results if isinstance(each, Plan) and each.arena]
        print(source_of(f"/* probe {n} */\n{body}" for n, plan in enumerate(plans, 1) for body in plan.bodies))
    if memory and memory.total:
        print(f"kernel memory in all: up to {size_text(memory.total)} of {size_text(memory.limit)}", file=out)
    print(_verdict(len(specs), failures), file=out)
    return status
