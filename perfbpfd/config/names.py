"""The names of probes and of their metrics."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from perfbpfd.base.errors import Place, Problem
from perfbpfd.config.spec import ProbeSpec, ProgramSpec
from perfbpfd.measures import measures

NAME = r"[A-Za-z_][A-Za-z0-9_]{0,63}"
RESERVED = ("probe_", "bpf_", "build_", "config_")


def name_problem(name: str, place: Place | None) -> Problem | None:
    if not re.fullmatch(NAME, name):
        return Problem(
            f'"{name:.70}" is no name for a probe',
            "use up to 64 letters, digits and _, and no digit first",
            place=place,
        )
    if f"{name}_".startswith(RESERVED):
        hint = f"the daemon's own metrics begin {', '.join(RESERVED)}; choose another name"
        return Problem(f'the name "{name}" is reserved', hint, place=place)
    return None


def _claims(spec: ProbeSpec) -> Iterator[tuple[list[str], Place]]:
    """For each metric, every name that it takes in either format."""
    if isinstance(spec.body, ProgramSpec):
        metrics = [(f"{spec.name}_{export.name}", export.measure, export.place) for export in spec.body.metrics]
    else:
        metrics = [(spec.name, spec.metrics[0].measure, spec.place)]
    for name, measure_spec, place in metrics:
        measure = measures()[measure_spec.kind]
        metric = measure.metric(name, measure_spec)
        suffixes = {
            "counter": ("_total", "", "_created"),
            "histogram": ("", "_bucket", "_sum", "_count", "_created"),
        }
        stem = metric.removesuffix("_total") if measure.type == "counter" else metric
        yield [stem + suffix for suffix in suffixes.get(measure.type, ("",))], place


def collisions(specs: Iterable[ProbeSpec]) -> Iterator[Problem]:
    owners: dict[str, tuple[str, Place]] = {}
    for spec in specs:
        for names, place in _claims(spec):
            if taken := next((name for name in names if name in owners), None):
                other, other_place = owners[taken]
                message = f'the metric name {taken} collides with that of probe "{other}" ({other_place})'
                yield Problem(message, "rename one of them").at(place, spec.name)
            owners.update(dict.fromkeys(names, (spec.name, place)))
