"""A plan: a spec resolved against one kernel, with its maps, its sites and the code for each."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import field, replace

from perfbpfd.base.errors import ProbeError, ProbeState, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiler.cautions import cautions
from perfbpfd.compiler.description import ArenaDescription
from perfbpfd.compiler.passes import compile_probe
from perfbpfd.compiler.sites import Placement, alternatives, resolve, resolve_hooks, site_id
from perfbpfd.config.spec import MAX_TOTAL_SITES, ProbeSpec, ProgramSpec, Targets
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.sources import sources
from perfbpfd.sources.base import AttachPoint


@frozen
class Hook:
    """One program at one point. `body` is generated C, or the name of a function in the user's program."""

    point: AttachPoint
    body: str
    site_id: int = 0
    # It only closes starts that another hook of the probe has saved, so it needs no switch of its own.
    is_end: bool = False


@frozen
class SiteHooks:
    """The hooks of one site. They stand or fall together, and are attached in order: an end before its start."""

    function: str
    source: str
    target: str
    hooks: tuple[Hook, ...]
    # The user did not name the site, so if it will not attach, the probe goes on.
    optional: bool


@frozen
class Plan:
    """All that is needed to load, attach and read a probe. It holds none of the facts, so their memory can go."""

    spec: ProbeSpec
    groups: tuple[SiteHooks, ...]
    # By placeholder. Those of a user's program are known only once it is compiled.
    maps: Mapping[int, bpf.MapSpec] = field(default_factory=dict)
    # None for a user's program.
    arena: ArenaDescription | None = None
    # The words to write into a bank of the arena's filter table.
    filter_table: tuple[int, ...] = ()
    # For a probe with two hooks, the C of the program that closes abandoned starts.
    sweeper: str | None = None
    # The kernel may skip the return of a call whose entry it has shown.
    loses_returns: bool = False
    warnings: tuple[str, ...] = ()
    # What `any` settled on.
    chosen: tuple[str, ...] = ()

    @property
    def bodies(self) -> list[str]:
        """The body of each of its programs, once."""
        bodies = [hook.body for group in self.groups for hook in group.hooks]
        if self.sweeper:
            bodies.append(self.sweeper)
        return list(dict.fromkeys(bodies))


def _site_hooks(placement: Placement, *hooks: Hook) -> SiteHooks:
    return SiteHooks(placement.site.function, placement.source, placement.target, hooks, placement.site.optional)


def _plan_generated(spec: ProbeSpec, facts: Facts, targets: tuple[Targets, ...]) -> Plan:
    resolved = resolve_hooks(spec, targets, facts)
    compiled = compile_probe(spec, facts, resolved)
    groups = []
    for programs in compiled.programs:
        hooks = (Hook(each.placement.point, each.body, site_id(each.placement.site), each.is_end) for each in programs)
        groups.append(_site_hooks(programs[0].placement, *hooks))
    sites = [[placement.site for placement in placements] for placements in compiled.placements]
    warnings = [warning for each in resolved for warning in each.warnings]
    warnings += compiled.warnings
    warnings += cautions(spec, sites)
    return Plan(
        spec,
        tuple(groups),
        maps=compiled.layout.maps,
        arena=compiled.layout.description,
        filter_table=compiled.layout.table.words,
        sweeper=compiled.sweeper,
        loses_returns=sites[0][0].loses_returns,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _plan_program(spec: ProbeSpec, program: ProgramSpec, facts: Facts, targets: tuple[Targets, ...]) -> Plan:
    groups: list[SiteHooks] = []
    warnings: list[str] = []
    for (function, _), each in zip(program.hooks, targets, strict=True):
        returns = sources()[each.source].returns
        resolved = resolve(each, facts, needs_return=returns, at_return=returns)
        groups += (_site_hooks(placement, Hook(placement.point, function)) for placement in resolved.placements)
        warnings += resolved.warnings
    return Plan(spec, tuple(groups), warnings=tuple(dict.fromkeys(warnings)))


def _no_alternative_works(errors: Sequence[ProbeError]) -> ProbeError:
    """One error for those of all alternatives. If any of them may work later, the probe waits."""
    causes = list(dict.fromkeys(error.message for error in errors))
    if len(causes) == 1:
        return errors[0]
    waiting = [error for error in errors if error.state is ProbeState.WAITING]
    telling = waiting or errors
    reason = telling[0].reason if telling else Reason.ATTACH
    return ProbeError(reason, "none of the targets under `any` works here", *causes)


def plan(spec: ProbeSpec, facts: Facts, refused: Collection[str] = ()) -> Plan:
    """Plan one probe, or raise ProbeError. `refused` are the alternatives of `any` that would not attach."""
    if facts.lockdown == "confidentiality":
        message = "kernel lockdown (confidentiality) forbids kprobes and reads of the kernel's memory"
        raise ProbeError(Reason.PERMISSION, message, "boot with lockdown=integrity").at(spec.place, spec.name)
    errors: list[ProbeError] = []
    for targets in alternatives(spec):
        chosen = tuple(each.names[0] for each in targets if each.first)
        if any(name in refused for name in chosen):
            continue
        try:
            if isinstance(spec.body, ProgramSpec):
                made = _plan_program(spec, spec.body, facts, targets)
            else:
                made = _plan_generated(spec, facts, targets)
        except ProbeError as error:
            errors.append(error)
        else:
            return replace(made, chosen=chosen)
    raise _no_alternative_works(errors).at(spec.place, spec.name)


def plan_all(
    specs: Sequence[tuple[ProbeSpec, Collection[str]]], facts: Facts, other_sites: int = 0
) -> list[Plan | ProbeError]:
    """A plan or an error for each spec, which comes with its refused alternatives of `any`.

    `other_sites` is how many sites other probes hold, of the limit for all.
    """
    results: list[Plan | ProbeError] = []
    for spec, refused in specs:
        try:
            made = plan(spec, facts, refused)
            if other_sites + len(made.groups) > MAX_TOTAL_SITES:
                message = f"its {len(made.groups)} sites would pass the limit of {MAX_TOTAL_SITES} for all probes"
                raise ProbeError(Reason.LIMIT, message, "narrow the globs")
            other_sites += len(made.groups)
            results.append(made)
        except ProbeError as error:
            error.at(spec.place, spec.name)
            # Its traceback would keep the facts alive.
            results.append(error.with_traceback(None))
    return results
