"""Warnings about probes that run, but may not say what their author thinks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.probes.config.cautions import spec_cautions
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.sources.base import Site
from perfbpfd.probes.sources.pitfalls import pitfalls


def cautions(spec: ProbeSpec, sites_by_hook: Sequence[Sequence[Site]]) -> Iterator[str]:
    """The warnings for a generated probe, given the sites of its own hook and then those of its `until`."""
    yield from spec_cautions(spec)
    parts = spec.parts()
    for hook, sites in zip(spec.hooks, sites_by_hook, strict=True):
        yield from pitfalls(sites, spec.terms_of(hook), parts)
