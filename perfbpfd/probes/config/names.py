"""Checks the names of probes, and that no two metrics share a name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from perfbpfd.base.errors import Place, Problem
from perfbpfd.outputs.export.metric_types import METRIC_TYPES
from perfbpfd.probes.config.spec import ProbeSpec, ProgramSpec
from perfbpfd.probes.measures import measures

NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
NAME_HINT = "use up to 64 letters, digits and _, and no digit first"
# The daemon's own metrics begin with these, after "perfbpfd_".
RESERVED = ("probe_", "bpf_", "build_", "config_")


def name_problem(name: str, place: Place | None) -> Problem | None:
    """What is wrong with this name for a probe, if anything."""
    if not re.fullmatch(NAME, name):
        return Problem(f'"{name:.70}" is no name for a probe', NAME_HINT, place=place)
    # Metric names go on with _, so the probe "bpf" would clash too.
    if f"{name}_".startswith(RESERVED):
        hint = f"the daemon's own metrics begin {', '.join(RESERVED)}; choose another name"
        return Problem(f'the name "{name}" is reserved', hint, place=place)
    return None


def _sample_names(spec: ProbeSpec) -> Iterator[tuple[list[str], Place]]:
    """For each metric of the probe, every name that it takes up in either text format, and its place."""
    if isinstance(spec.body, ProgramSpec):
        metrics = [(f"{spec.name}_{export.name}", export.measure, export.place) for export in spec.body.metrics]
    else:
        metrics = [
            (f"{spec.name}_{each.name}" if each.name else spec.name, each.measure, spec.place) for each in spec.metrics
        ]
    for metric in spec.exporter.metrics if spec.exporter else ():
        yield metric.sample_names, metric.place
    for name, measure_spec, place in metrics:
        measure = measures()[measure_spec.kind]
        metric_type = METRIC_TYPES[measure.type]
        families = map(metric_type.family_name, measure.metrics(name, measure_spec))
        yield [family + suffix for family in families for suffix in metric_type.sample_suffixes], place


def collisions(specs: Iterable[ProbeSpec]) -> Iterator[Problem]:
    """A problem for each metric that needs a name which an earlier metric has taken."""
    owners: dict[str, tuple[str, Place]] = {}
    for spec in specs:
        for names, place in _sample_names(spec):
            if taken := [name for name in names if name in owners]:
                other, other_place = owners[taken[0]]
                message = f'the metric name {taken[0]} collides with that of probe "{other}" ({other_place})'
                yield Problem(message, "rename one of them").at(place, spec.name)
            owners.update(dict.fromkeys(names, (spec.name, place)))
