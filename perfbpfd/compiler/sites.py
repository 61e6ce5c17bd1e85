"""From a probe's targets to the places where its programs go."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.frozen import frozen
from perfbpfd.config.spec import ProbeSpec, Targets
from perfbpfd.decoders.plain import Named
from perfbpfd.host.facts import Facts
from perfbpfd.language import syntax
from perfbpfd.sources import sources
from perfbpfd.sources.base import AttachPoint, Site, check_site_count

_MOST_SKIPS_LISTED = 8


@frozen
class Placement:
    """Where one program goes: on the entry or the return of a site, which `target` of `source` matched."""

    source: str
    target: str
    site: Site
    at_return: bool

    @property
    def point(self) -> AttachPoint:
        return self.site.exit if self.at_return and self.site.exit else self.site.entry


@frozen
class Resolved:
    """The placements for one list of targets, with what the user should know about them."""

    placements: tuple[Placement, ...]
    warnings: tuple[str, ...]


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


def resolve(
    targets: Targets, facts: Facts, needs_return: bool, at_return: bool, terms: Collection[str] = ()
) -> Resolved:
    """Find the sites of all the targets, each once. With `needs_return`, their returns will be hooked."""
    placements: dict[str, Placement] = {}
    warnings: list[str] = []
    try:
        for target in targets.names:
            matches = sources()[targets.source].find_for(target, facts, needs_return, terms)
            if matches.skipped:
                warnings.append(skip_warning(target, matches.skipped))
            for site in matches.sites:
                if site.entry.identity not in placements:
                    placements[site.entry.identity] = Placement(targets.source, target, site, at_return)
                    warnings += site.warnings
        check_site_count("the list", len(placements))
    except ProbeError as error:
        raise error.at(targets.place) from None
    return Resolved(tuple(placements.values()), tuple(warnings))


def pairs_by_call(spec: ProbeSpec) -> bool:
    """Whether a generated probe hooks both the entry and the return of each of its sites."""
    return spec.until is None and (spec.needs_end or sources()[spec.targets[0].source].returns)


def resolve_hooks(spec: ProbeSpec, facts: Facts) -> tuple[Resolved, ...]:
    """The placements of a generated probe's own hook, and then those of its `until`. It must have no `any` left."""
    targets, own_terms = spec.targets, spec.terms_of(spec.hooks[0])
    if spec.until is None:
        return (resolve(targets[0], facts, needs_return=pairs_by_call(spec), at_return=False, terms=own_terms),)
    start, end = targets
    starts_at_return = sources()[start.source].returns
    # If the start is itself a return, `retval` outside `until` is the start's.
    read_at_end = spec.until.expressions() if starts_at_return else spec.expressions()
    ends_at_return = sources()[end.source].returns or any("retval" in syntax.terms(expr) for expr in read_at_end)
    return (
        resolve(start, facts, needs_return=starts_at_return, at_return=starts_at_return, terms=own_terms),
        resolve(end, facts, needs_return=ends_at_return, at_return=ends_at_return, terms=spec.terms_of(spec.until)),
    )
