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
from perfbpfd.compiling.compiler.routines import functions_of
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.builder import preview
from perfbpfd.compiling.loaders.generated import source_of
from perfbpfd.host.facts import Facts
from perfbpfd.outputs.cli import options
from perfbpfd.outputs.serve.endpoint import check_web
from perfbpfd.probes.config.cautions import spec_cautions
from perfbpfd.probes.config.load import load
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.running.engine.memory_limit import MemoryLimit, footprint_of_build, size_text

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


def _describe(spec: ProbeSpec, plan: Plan | ProbeError, memory: MemoryLimit, facts: Facts) -> Report:
    """Build a probe as far as that needs no compiler for generated code, and see whether it fits."""
    build = preview(plan) if isinstance(plan, Plan) else None
    if isinstance(build, Build):
        plan = memory.admit([build]).get(spec.name, build.plan)
    elif build:
        plan = build
    if isinstance(plan, ProbeError):
        return {"name": spec.name, "state": plan.state, "reason": plan.reason, "cause": str(plan)}
    sites = [group.function for group in plan.sites]
    report = {"name": spec.name, "state": "ok", "sites": sites, "chosen": plan.chosen, "warnings": list(plan.warnings)}
    report["passed_over"] = plan.passed_over
    report["skipped"] = [each.what for each in plan.skipped]
    if isinstance(build, Build):
        return report | {"memory_bytes": footprint_of_build(build, facts).own_bytes}
    return report | {"warnings": [*plan.warnings, "its program was not compiled or relocated, which needs root"]}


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
    for cause in report["passed_over"]:
        print(printable(f"    passed over: {cause}"), file=out, flush=True)
    for what in report["skipped"]:
        print(printable(f"    gap: skips {what}"), file=out, flush=True)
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


def _generated_c(plans: Sequence[Plan]) -> str:
    """One source for all these probes. A routine that several of a probe's programs share is there once."""
    functions = []
    for number, plan in enumerate(plans, 1):
        texts = dict.fromkeys(text for body in plan.bodies for text in functions_of(body).values())
        functions += [f"/* probe {number} */\n{text}" for text in texts]
    return source_of(functions)


def main(arguments: argparse.Namespace) -> int:
    if arguments.offline and arguments.emit_c:
        raise ConfigError([Problem("--emit-c needs this kernel's types", "leave out --offline")])
    config, facts = load(arguments.config, arguments.web), Facts()
    check_web(config.web)
    specs, results, reports, memory = config.probes, [], [], None
    if arguments.offline:
        _check_offline(specs)
    else:
        memory, results = MemoryLimit(config.max_memory, facts, {}), plan_all([(spec, {}) for spec in specs], facts)
        reports = [_describe(spec, result, memory, facts) for spec, result in zip(specs, results, strict=True)]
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
        print(_generated_c([each for each in results if isinstance(each, Plan) and each.arena]))
    if memory and memory.total:
        print(f"kernel memory in all: up to {size_text(memory.total)} of {size_text(memory.limit)}", file=out)
    print(_verdict(len(specs), failures), file=out)
    return status
