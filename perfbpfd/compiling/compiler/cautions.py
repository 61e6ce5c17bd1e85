"""Warnings about probes that run, but may not say what their author thinks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.probes.config.cautions import spec_cautions
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language import syntax
from perfbpfd.probes.sources.base import Site
from perfbpfd.probes.sources.pitfalls import pitfalls

_RETVAL = syntax.Term("retval")


def _uses_bare_retval(parts: Sequence[syntax.Expr]) -> bool:
    """Whether `retval` stands anywhere without a cast or a decoder around it."""
    converted = [part.base for part in parts if isinstance(part, syntax.Cast | syntax.Decode)]
    return parts.count(_RETVAL) > converted.count(_RETVAL)


def cautions(spec: ProbeSpec, sites_by_hook: Sequence[Sequence[Site]]) -> Iterator[str]:
    """The warnings for a generated probe, given the sites of its own hook and then those of its `until`."""
    yield from spec_cautions(spec)
    parts = spec.parts()
    if _uses_bare_retval(parts) and not all(site.typed for site in sites_by_hook[-1]):
        yield "retval has no type here and is read as 64 bits; if the function returns an int, write retval.as(int)"
    for hook, sites in zip(spec.hooks, sites_by_hook, strict=True):
        yield from pitfalls(sites, spec.terms_of(hook), parts)
