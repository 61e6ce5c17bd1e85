"""What a bundled probe was in version 1. catalog.yaml is a frozen copy of that release's catalog.

It lacks the options that had no part in a stored name, such as `help`.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.config.spec import HookSpec, ProbeSpec

# In a user's file, any one of these options replaced the bundled probe's source, or its measure.
_SOURCES = frozenset({
    "kprobe", "kretprobe", "fentry", "fexit", "syscall", "tracepoint", "rawtracepoint", "uprobe", "uretprobe", "usdt",
    "perf_event",
})  # fmt: skip
_MEASURES = frozenset({"sum", "gauge", "histogram", "latency"})


@functools.cache
def _bundled() -> dict[str, ProbeSpec]:
    path = Path(__file__).with_name("catalog.yaml")
    return {spec.name: spec for spec in load_text(path.read_text(), str(path)).probes}


def as_released(spec: ProbeSpec) -> ProbeSpec:
    """The spec that version 1 made of the same file: its own bundled probe, with the options that the user gave."""
    overrides = spec.overrides
    if overrides is None or not isinstance(spec.body, HookSpec) or spec.name not in _bundled():
        return spec
    bundled = _bundled()[spec.name]

    def giver_of(*options: str) -> ProbeSpec:
        return bundled if overrides.isdisjoint(options) else spec

    measured = giver_of(*_MEASURES)
    body = replace(
        spec.body,
        targets=giver_of(*_SOURCES).hooks[0].targets,
        filter=giver_of("filter").hooks[0].filter,
        labels=giver_of("labels").hooks[0].labels,
        key=measured.hooks[0].key,
        alternatives=giver_of(*_SOURCES).hooks[0].alternatives,
    )
    return replace(
        spec,
        body=body,
        until=measured.until,
        metrics=measured.metrics,
        restart=measured.restart,
        max_pending=measured.max_pending,
        events=giver_of("events").events,
        max_series=giver_of("max_series").max_series,
        ring_pages=giver_of("ring_pages").ring_pages,
    )
