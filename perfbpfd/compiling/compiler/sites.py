"""From a probe's targets to the places where its programs go."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.siblings import tells_sites_apart, with_each_others_arguments
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.hook_checks import HookUse, hook_uses
from perfbpfd.probes.config.spec import ProbeSpec, Targets
from perfbpfd.probes.decoders.plain import Named
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import AttachPoint, Exit, Site, Wanted, check_site_count
from perfbpfd.probes.sources.interrupts import only_in_tasks

_MOST_SKIPS_LISTED, _MOST_NAMES_JOINED = 8, 4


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


class Skipped(NamedTuple):
    """A few words on something that a target stands for, and that gets no hook. That is a gap."""

    target: str
    what: str


@frozen
class Resolved:
    """The placements for one list of targets, with what the user should know about them."""

    placements: tuple[Placement, ...]
    warnings: tuple[str, ...]
    skipped: tuple[Skipped, ...] = ()
    # As in Matches.
    absent: tuple[str, ...] = ()


def site_id(site: Site) -> int:
    """The number by which programs know a site's name. It stays the same when a glob's other matches change.

    It lies in the keys of stored arenas, so this must never give another number for the same name.
    """
    return _id_of_name(site.function)


def _id_of_name(function: str) -> int:
    hashed = hashlib.sha256(f"({function!r},)".encode()).digest()
    first_62_bits = int.from_bytes(hashed[:8], "big") >> 2
    return (1 << 62) | first_62_bits


def function_printer(placements: Iterable[Placement], absent: Iterable[str] = ()) -> Named:
    """The printer of the `function` term. Expressions may also name the `absent` functions, which it never is."""
    ids = {name: _id_of_name(name) for name in (*(placement.site.function for placement in placements), *absent)}
    return Named(tuple(ids.items()))


def skip_warnings(skipped: Iterable[Skipped]) -> Iterator[str]:
    """For each target, a line with the first few things that it leaves out. What several leave out is told once."""
    by_target, first_target = defaultdict(list), dict[str, str]()
    for target, what in skipped:
        if first_target.setdefault(what, target) == target:
            by_target[target].append(what)
    for target, things in by_target.items():
        listed, unlisted = ", ".join(things[:_MOST_SKIPS_LISTED]), len(things) - _MOST_SKIPS_LISTED
        more = f" and {unlisted} more, which `perfbpfd check` lists" if unlisted > 0 else ""
        yield f"{target} skips {listed}{more}"


def count_sites(sites: Iterable[tuple[str, AttachPoint]]) -> int:
    """How many these functions and points count for in the limits.

    An event that is sampled on every CPU is one. So is a function of a binary, with all its places in all copies.
    """
    listed = [(function, point) for function, point in sites if not point.is_twin]
    by_name = {function for function, point in listed if point.sampled_cpu is not None or point.copy}
    return len(by_name) + sum(point.sampled_cpu is None and not point.copy for _, point in listed)


def _one_for_all(alike: Sequence[Placement]) -> Placement:
    """The placement for several matches at one point. Raises ProbeError if others have that code too."""
    first = next((each for each in alike if not each.site.optional), alike[0])
    site, named = first.site, {each.site.own_name for each in alike}
    if missing := [names[0] for names in site.shared_with if named.isdisjoint(names)]:
        others = ", ".join(missing[:_MOST_SKIPS_LISTED])
        message = f"{site.function} has the very same code as {others:.400}, whose calls would count too"
        raise ProbeError(
            Reason.AMBIGUOUS, message, "list them all as targets, or give its address, to count them as one"
        )
    if not site.shared_with:
        return replace(alike[0], site=replace(alike[0].site, optional=site.optional))
    # Their calls cannot be told apart, so no one of them may get the count.
    shown = sorted({each.site.function for each in alike})
    function = "|".join(shown[:_MOST_NAMES_JOINED]) + ("|…" if len(shown) > _MOST_NAMES_JOINED else "")
    return replace(first, site=replace(site, function=function))


def resolve(targets: Targets, facts: Facts, wanted: Wanted, shares_arguments: bool = False) -> Resolved:
    """Find the sites of all the targets, each once. Returns that are hooked alone give a placement for each exit.

    With `shares_arguments`, an expression may name an argument that only some of the sites have.
    """
    at_point: dict[str, list[Placement]] = defaultdict(list)
    placements: list[Placement] = []
    skipped: list[Skipped] = []
    absent: list[str] = []
    refusals = []
    may_come = False
    try:
        for target in targets.names:
            matches = sources()[targets.source].find(target, facts, replace(wanted, targets=len(targets.names)))
            skipped += (Skipped(target, what) for what in matches.skipped)
            absent += matches.absent
            may_come |= matches.may_come
            for site in matches.sites:
                at_point[site.entry.identity].append(Placement(targets.source, target, site, at_return=False))
        for alike in at_point.values():
            try:
                placements.append(_one_for_all(alike))
            except ProbeError as error:
                if not all(each.site.optional for each in alike):
                    raise
                refusals.append(error)
                skipped.append(Skipped(alike[0].target, f"a function ({error.message})"))
        if may_come and not (placements or refusals):
            message = "waiting for a file that has one of its targets"
            raise ProbeError(Reason.BINARY, message, *(each.what for each in skipped[:1]))
        if not (placements or refusals):
            raise ProbeError(Reason.ABSENT, "none of its functions is present", *(each.what for each in skipped[:1]))
        if not placements:
            raise refusals[0]
        check_site_count("the list", count_sites((each.site.function, each.point) for each in placements))
    except ProbeError as error:
        raise error.at(targets.place) from None
    warnings = tuple(warning for each in placements for warning in each.site.warnings)
    skipped += (Skipped(each.target, what) for each in placements for what in each.site.unseen)
    if all(only_in_tasks(each.site) for each in placements):
        placements = [replace(each, site=replace(each.site, may_interrupt=False)) for each in placements]
    if shares_arguments:
        sites = with_each_others_arguments([each.site for each in placements])
        placements = [replace(each, site=site) for each, site in zip(placements, sites, strict=True)]
    if wanted.returns is Returns.ALONE:
        placements = [at_exit for entry in placements for at_exit in entry.at_exits()]
    return Resolved(tuple(placements), warnings, tuple(skipped), tuple(absent))


def alone_if(is_at_return: bool) -> Returns:
    return Returns.ALONE if is_at_return else Returns.UNHOOKED


def pairs_by_call(spec: ProbeSpec) -> bool:
    """Whether a generated probe hooks both the entry and the return of each of its sites."""
    return spec.until is None and (spec.needs_end or sources()[spec.targets[0].source].returns)


def resolve_hooks(
    spec: ProbeSpec, facts: Facts, takes_any_hook: bool = True, needs_tracepoints: bool = False
) -> tuple[Resolved, ...]:
    """The placements of a generated probe's own hook, and then those of its `until`. It must have no `any` left."""

    def resolve_hook(use: HookUse) -> Resolved:
        returns = Returns.PAIRED if pairs_by_call(spec) and use.hook is spec.body else alone_if(use.at_return)
        may_link = spec.multi_links and not (spec.until or spec.release or spec.only or spec.profile)
        terms, is_scoped = frozenset(use.terms), spec.only is not None
        wanted = Wanted(
            returns,
            terms,
            spec.unsafe_returns,
            may_link,
            never_unwind=spec.never_unwind,
            is_scoped=is_scoped,
            takes_any_hook=takes_any_hook,
            needs_tracepoints=needs_tracepoints,
        )
        is_in_kernel = not sources()[use.hook.targets.source].is_in_user_code
        return resolve(use.hook.targets, facts, wanted, shares_arguments=is_in_kernel and tells_sites_apart(spec))

    return tuple(map(resolve_hook, hook_uses(spec)))
