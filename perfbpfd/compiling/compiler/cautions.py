"""Warnings about probes that run, but may not say what their author thinks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.probes.config.cautions import spec_cautions
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language import syntax
from perfbpfd.probes.sources.base import Site


def cautions(spec: ProbeSpec, sites_by_hook: Sequence[Sequence[Site]]) -> Iterator[str]:
    """The warnings for a generated probe, given the sites of its own hook and then those of its `until`."""
    yield from spec_cautions(spec)
    # A system call such as sched_setaffinity is not of the scheduler.
    others = (site for sites in sites_by_hook for site in sites if not site.entry.is_system_call)
    is_in_scheduler = any("sched_" in site.function for site in others)
    if is_in_scheduler and syntax.Argument("pid") in spec.parts():
        yield "the scheduler's args.pid is a thread's id: it matches tid, not pid"
