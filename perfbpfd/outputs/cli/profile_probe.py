"""The probe that `perfbpfd profile` runs for the moment, limited to the processes that were asked for."""

from __future__ import annotations

import argparse
import functools
import re
import sys
from dataclasses import replace
from typing import Any

from perfbpfd.base.errors import ConfigError, HostError, Problem
from perfbpfd.base.text import printable
from perfbpfd.host import privileges, processes
from perfbpfd.host.processes import Scope
from perfbpfd.outputs.cli.targets import config_of, measure_options, split_target
from perfbpfd.probes import catalog
from perfbpfd.probes.config.confinement import RUNNING_TASK, Owner, confined, owner_of
from perfbpfd.probes.config.hooks import HOOK_KINDS
from perfbpfd.probes.config.load import load, load_text
from perfbpfd.probes.config.only import UNIT_PATTERN
from perfbpfd.probes.config.spec import Config, Only, ProbeSpec
from perfbpfd.probes.sources import sources


def _process(pid: int) -> Only:
    if not privileges.in_initial_namespace("pid"):
        raise HostError("--pid needs the host's process ids", "run in the host's PID namespace")
    if not processes.members(Scope("pid", str(pid))):
        raise HostError(f"there is no process {pid}", "give the id of a running process, not that of a thread")
    return Only("pid", str(pid))


def _unit(name: str) -> Only:
    if not re.fullmatch(UNIT_PATTERN, name):
        raise ConfigError([Problem(f"{name} is not a unit with processes", "write its whole name, as in api.service")])
    if not processes.members(Scope("unit", name)):
        print(printable(f"warning: no process is in {name} now"), file=sys.stderr)
    return Only("unit", name)


def _scope(arguments: argparse.Namespace, command_cgroup: str | None) -> Only | None:
    if arguments.pid:
        return _process(arguments.pid)
    if arguments.unit is not None:
        return _unit(arguments.unit)
    return Only("cgroup", command_cgroup) if command_cgroup else None


@functools.cache
def _bundled(name: str) -> ProbeSpec:
    return load_text(f"include: [{name}]").probes[0]


def _probe_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.probe in catalog.bundled():
        used = [targets.source for targets in _bundled(arguments.probe).targets]
    else:
        used = [split_target(arguments.probe)[0]]
    is_in_user_code = all(sources()[source].is_in_user_code for source in used)
    stacks = arguments.stacks or (["user"] if is_in_user_code else ["user", "kernel"])
    sample = {"sample": arguments.sample} if arguments.sample else {}
    return {"profile": stacks, **measure_options(arguments), **sample}


def _from_file(path: str, name: str) -> tuple[Config, ProbeSpec]:
    config = load(path)
    with_profile = {spec.name: spec for spec in config.probes if spec.profile}
    if name not in with_profile:
        hint = f"those with a profile are: {', '.join(with_profile) or 'none'}"
        raise ConfigError([Problem(f"{path} has no probe {name} with a profile", hint)])
    return config, with_profile[name]


def _owner(arguments: argparse.Namespace, spec: ProbeSpec) -> Owner:
    """Whose the probe's hits are. A bundled probe's own file tells, since `--by` or a user may replace its labels."""
    if spec.name in catalog.bundled() and spec.overrides is not None and spec.overrides.isdisjoint(HOOK_KINDS):
        return owner_of(_bundled(spec.name))
    return owner_of(spec) if arguments.config else RUNNING_TASK


def config_for(arguments: argparse.Namespace, command_cgroup: str | None) -> Config:
    """A configuration with that one probe. Raises ConfigError or HostError if it cannot be limited as asked."""
    if arguments.config:
        config, spec = _from_file(arguments.config, arguments.probe)
    else:
        config = config_of([arguments.probe], None, arguments.by, arguments.filter, _probe_options(arguments))
        spec = config.probes[0]
    if only := _scope(arguments, command_cgroup):
        try:
            spec = confined(spec, only, _owner(arguments, spec))
        except Problem as problem:
            raise ConfigError([problem]) from None
    return replace(config, probes=(spec,))
