"""`perfbpfd check`"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

from perfbpfd.base.errors import ConfigError, ProbeError, Problem
from perfbpfd.base.text import printable
from perfbpfd.cli import options
from perfbpfd.compiler.plan import Plan, plan_all
from perfbpfd.config.load import load
from perfbpfd.config.spec import ProbeSpec
from perfbpfd.host import privileges
from perfbpfd.host.facts import Facts
from perfbpfd.loaders.build import Builder, source_of
from perfbpfd.loaders.cache import Cache

EXAMPLES = ("sudo perfbpfd check --config probes.yaml", "perfbpfd check --offline --config /etc/perfbpfd")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--offline", action="store_true", help="do not consult this kernel")
    parser.add_argument("--emit-c", action="store_true", help="print the generated C")
    options.add_json(parser)


def _with_program(result: Plan | ProbeError) -> Plan | ProbeError:
    """A user's program is compiled too, where bcc may create its maps."""
    if isinstance(result, ProbeError) or result.recording or not privileges.may_trace():
        return result
    [built] = Builder(Cache(None)).build([result])
    return built if isinstance(built, ProbeError) else built.plan


def _describe(spec: ProbeSpec, result: Plan | ProbeError) -> dict[str, Any]:
    if isinstance(result, ProbeError):
        return {"name": spec.name, "state": result.state, "reason": result.reason, "cause": str(result)}
    unchecked = () if result.recording or privileges.may_trace() else ("its C was not compiled, which needs root",)
    sites = [group.function for group in result.groups]
    return {"name": spec.name, "state": "ok", "sites": sites, "warnings": [*result.warnings, *unchecked]}


def main(arguments: argparse.Namespace) -> int:
    if arguments.offline and arguments.emit_c:
        raise ConfigError([Problem("--emit-c needs this kernel's types", "leave out --offline")])
    specs = load(arguments.config).probes
    results = [] if arguments.offline else list(map(_with_program, plan_all([(spec, ()) for spec in specs], Facts())))
    reports = list(map(_describe, specs, results))
    failed = [
        each
        for spec, each in zip(specs, reports, strict=False)
        if each["state"] == "failed" or (spec.required and each["state"] != "ok")
    ]
    if arguments.json:
        print(json.dumps({"ok": not failed, "probes": reports or [{"name": spec.name} for spec in specs]}, indent=2))
        return int(bool(failed))
    out = sys.stderr if arguments.emit_c else sys.stdout
    for spec, report in zip(specs, reports, strict=False):
        if report["state"] != "ok":
            print(report["cause"], file=sys.stderr)
            continue
        sites = list(dict.fromkeys(report["sites"]))
        more = f" and {len(sites) - 4} more" if len(sites) > 4 else ""
        print(printable(f"ok  {spec.name}: {', '.join(sites[:4])}{more}"), file=out, flush=True)
        for warning in report["warnings"]:
            print(printable(f'{spec.place}: warning: probe "{spec.name}": {warning}'), file=sys.stderr)
    if arguments.emit_c:
        plans = [each for each in results if isinstance(each, Plan) and each.recording]
        print(source_of(f"/* probe {n} */\n{body}" for n, plan in enumerate(plans, 1) for body in plan.bodies))
    count = f"{len(specs)} probe{'s' * (len(specs) != 1)}"
    print(
        f"{len(failed)} of {count} cannot run on this host" if failed else f"the configuration is valid: {count}",
        file=out,
    )
    return int(bool(failed))
