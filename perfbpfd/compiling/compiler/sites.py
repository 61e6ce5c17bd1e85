"""From a probe's targets to the places where its programs go."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.frozen import frozen
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.hook_checks import HookUse, hook_uses
from perfbpfd.probes.config.spec import ProbeSpec, Targets
from perfbpfd.probes.decoders.plain import Named
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import AttachPoint, Exit, Site, Wanted, check_site_count

_MOST_SKIPS_LISTED = 8


@frozen
class Placement:
    """Where one program goes: on the entry or the return of a site, which `target` of `source` matched."""

    source: str
    target: str
    site: Site
    at_return: bool
    # At a return, which of the site's exits it is on. A function that never returns has none.
    exit: Exit | None = None

    @property
    def point(self) -> AttachPoint:
        return self.exit.point if self.exit else self.site.entry

    def at_exits(self) -> list[Placement]:
        """A placement on each exit of its site."""
        return [replace(self, at_return=True, exit=each) for each in self.site.exits]


@frozen
class Resolved:
    """The placements for one list of targets, with what the user should know about them."""

    placements: tuple[Placement, ...]
    warnings: tuple[str, ...]
    # Some matches are left out.
    skips_sites: bool = False


def site_id(site: Site) -> int:
    """The number by which programs know a site's name. It stays the same when a glob's other matches change.

    It lies in the keys of stored arenas, so this must never give another number for the same name.
    """
    hashed = hashlib.sha256(f"({site.function!r},)".encode()).digest()
    first_62_bits = int.from_bytes(hashed[:8], "big") >> 2
    return (1 << 62) | first_62_bits


def function_printer(placements: Iterable[Placement]) -> Named:
    """The printer of the `function` term."""
    ids = {placement.site.function: site_id(placement.site) for placement in placements}
    return Named(tuple(ids.items()))


def skip_warning(target: str, skipped: list[str]) -> str:
    """The warning for the matches of a target that are left out."""
    listed = ", ".join(skipped[:_MOST_SKIPS_LISTED])
    unlisted = len(skipped) - _MOST_SKIPS_LISTED
    return f"{target} skips {listed} and {unlisted} more" if unlisted > 0 else f"{target} skips {listed}"


def count_sites(sites: Iterable[tuple[str, AttachPoint]]) -> int:
    """How many these functions and points count for in the limits. An event that is sampled on every CPU is one."""
    listed = list(sites)
    sampled = {function for function, point in listed if point.sampled_cpu is not None}
    return len(sampled) + sum(point.sampled_cpu is None for _, point in listed)


def resolve(targets: Targets, facts: Facts, wanted: Wanted) -> Resolved:
    """Find the sites of all the targets, each once. Returns that are hooked alone give a placement for each exit."""
    entries: dict[str, Placement] = {}
    warnings: list[str] = []
    skips_sites = False
    try:
        for target in targets.names:
            matches = sources()[targets.source].find(target, facts, wanted)
            if matches.skipped:
                warnings.append(skip_warning(target, matches.skipped))
                skips_sites = True
            for site in matches.sites:
                if site.entry.identity not in entries:
                    entries[site.entry.identity] = Placement(targets.source, target, site, at_return=False)
                    warnings += site.warnings
        check_site_count("the list", count_sites((each.site.function, each.point) for each in entries.values()))
    except ProbeError as error:
        raise error.at(targets.place) from None
    placements = list(entries.values())
    if wanted.returns is Returns.ALONE:
        placements = [at_exit for entry in placements for at_exit in entry.at_exits()]
    return Resolved(tuple(placements), tuple(warnings), skips_sites)


def alone_if(is_at_return: bool) -> Returns:
    return Returns.ALONE if is_at_return else Returns.UNHOOKED


def pairs_by_call(spec: ProbeSpec) -> bool:
    """Whether a generated probe hooks both the entry and the return of each of its sites."""
    return spec.until is None and (spec.needs_end or sources()[spec.targets[0].source].returns)


def resolve_hooks(spec: ProbeSpec, facts: Facts) -> tuple[Resolved, ...]:
    """The placements of a generated probe's own hook, and then those of its `until`. It must have no `any` left."""

    def resolve_hook(use: HookUse) -> Resolved:
        returns = Returns.PAIRED if pairs_by_call(spec) else alone_if(use.at_return)
        may_link = spec.multi_links and not (spec.until or spec.only or spec.profile)
        return resolve(use.hook.targets, facts, Wanted(returns, frozenset(use.terms), spec.unsafe_returns, may_link))

    return tuple(map(resolve_hook, hook_uses(spec)))
