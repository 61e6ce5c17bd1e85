"""A plan: a spec resolved against one kernel, with its maps, its sites and the code for each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace
from types import MappingProxyType
from typing import TypeGuard

from perfbpfd.base.errors import HostError, ProbeError, ProbeState, Reason, UnknownName, mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.cautions import cautions
from perfbpfd.compiling.compiler.description import ArenaDescription, MapId, RecordFormat, Run
from perfbpfd.compiling.compiler.failures import failing_alone
from perfbpfd.compiling.compiler.layout.arena import counter_addresses, named_cgroups
from perfbpfd.compiling.compiler.layout.items import SENT_STACKS, ItemsLayout
from perfbpfd.compiling.compiler.layout.waiting import WaitingLabels
from perfbpfd.compiling.compiler.passes import CompiledProbe, compile_probe
from perfbpfd.compiling.compiler.program_sites import (
    check_architecture,
    kernel_addresses,
    may_go_without,
    resolve_function,
)
from perfbpfd.compiling.compiler.sites import Placement, Skipped, count_sites, resolve_hooks, site_id, skip_warnings
from perfbpfd.compiling.compiler.watches import SKIP_DETECTOR_POINT, Watches
from perfbpfd.host import privileges
from perfbpfd.host.elf import libdw
from perfbpfd.host.facts import Facts
from perfbpfd.host.privileges import in_initial_namespace
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.only import NEEDS_ONLY
from perfbpfd.probes.config.spec import MAX_TOTAL_SITES, ObjectConstant, ProbeSpec, ProgramSpec
from perfbpfd.probes.config.variants import Choice, Variant, variants
from perfbpfd.probes.language.values import Topic
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import AttachPoint, Route

# The alternatives of `any` that the kernel would not attach to, each with its reason.
Refusals = Mapping[Choice, ProbeError]
# Stands for the hooks on the entry points of system calls. If the kernel refuses one, the tracepoints are next.
_AT_ENTRY_POINTS = Choice(-1, 0, "the entry points of system calls")
_NO_PTRACE = Skipped("naming user code", "containers and processes older than the daemon (give it CAP_SYS_PTRACE)")


@frozen
class Hook:
    """One program at one point. `body` is generated C, or the name of a function in the user's program."""

    point: AttachPoint
    body: str
    site_id: int = 0
    # It only closes starts that another hook of the probe has saved, so it needs no switch of its own.
    is_end: bool = False
    # The number of its site's own watch, if each site has one.
    site_number: int | None = None


@frozen
class SiteHooks:
    """The hooks of one site. They stand or fall together, and are attached in order: an end before its start."""

    function: str
    source: str
    # The alternative that it belongs to, mostly one of `any`.
    choice: Choice | None
    hooks: tuple[Hook, ...]
    # The user did not name the site, so if it will not attach, the probe goes on.
    optional: bool
    # If its hooks are multi-links: the sites that they stand for.
    members: tuple[SiteHooks, ...] = ()
    # No target has matched it. It only tells the probe's other hooks what they need to know.
    is_auxiliary: bool = False


@frozen
class ItemsPlan:
    """What the daemon needs for `outstanding`."""

    layout: ItemsLayout
    # The C of the program that tends the maps.
    keeper: str
    # Places in the arena, whose fields have these names.
    are_items_moving: int
    given_keys: int
    sent_stacks: Run | None


@frozen
class RequestsPlan:
    """What the daemon needs for the source `request`."""

    # The place in the arena of the word of that name.
    epoch: int
    # As in Protocol.
    timeout: float | None


@frozen
class Plan:
    """All that is needed to load, attach and read a probe. It holds none of the facts, so their memory can go."""

    spec: ProbeSpec
    groups: tuple[SiteHooks, ...]
    warnings: tuple[str, ...] = ()
    # What its targets stand for and it leaves out. The warnings name the first few.
    skipped: tuple[Skipped, ...] = ()
    # What `any` settled on, and why the alternatives before that do not work here.
    choices: tuple[Choice, ...] = ()
    passed_over: tuple[str, ...] = ()
    # The rest is for the front end that makes the probe's parts. The maps go by placeholder.
    maps: Mapping[int, bpf.MapSpec] = field(default_factory=dict)
    # None for a user's program.
    arena: ArenaDescription | None = None
    # The words to write into a bank of the arena's filter table.
    filter_table: tuple[int, ...] = ()
    # For a probe with two hooks, the C of the program that closes abandoned starts.
    sweeper: str | None = None
    waiting_labels: WaitingLabels | None = None
    items: ItemsPlan | None = None
    requests: RequestsPlan | None = None
    watches: Watches | None = None
    # For each watch, where the addresses of its counters go in the arena.
    counter_addresses: tuple[Run, ...] = ()
    # The word of the arena from which programs know how far Unix time is ahead of theirs.
    wall_clock_offset: int | None = None
    # The words of the arena in which programs remember the cgroups that they have named.
    named_cgroups: Run | None = None
    # The key in the records of its profile's user stacks.
    stack_key: RecordFormat | None = None
    # The constants through which an object learns where symbols of the kernel are.
    kernel_addresses: tuple[ObjectConstant, ...] = ()

    @property
    def names_user_code(self) -> bool:
        """Whether it is a generated probe that takes user stacks, or prints the name of an address in user code."""
        if self.arena is None:
            return False
        records = [self.arena.event]
        records += [self.items.layout.account.format] if self.items else []
        records += (metric.slots.key for metric in self.arena.metrics if metric.slots)
        records += (metric.exemplars.record for metric in self.arena.metrics if metric.exemplars)
        topics = {column.printer.topic for record in records if record for column in record.columns}
        return MapId.STACKS in self.maps or Topic.USER_CODE in topics

    def with_warnings(self, warnings: Iterable[str]) -> Plan:
        """The same plan with these warnings too, each once."""
        return replace(self, warnings=tuple(dict.fromkeys((*self.warnings, *warnings))))

    def skipping(self, skipped: Iterable[Skipped]) -> Plan:
        """The same plan, which leaves these things out too."""
        more = tuple(dict.fromkeys(skipped))
        return replace(self, skipped=self.skipped + more).with_warnings(skip_warnings(more))

    @property
    def skips_sites(self) -> bool:
        return bool(self.skipped)

    @property
    def sites_in_limit(self) -> int:
        """How many sites it takes of the limit for all probes."""
        return count_sites((group.function, group.hooks[0].point) for group in self.groups)

    @property
    def sites(self) -> list[SiteHooks]:
        """The groups that the probe's targets matched, which is all but the auxiliary ones and the twins of others."""
        return [group for group in self.groups if not (group.is_auxiliary or group.hooks[0].point.is_twin)]

    @property
    def chosen(self) -> tuple[str, ...]:
        return tuple(choice.text for choice in self.choices)

    @property
    def routes(self) -> tuple[Route, ...]:
        """The kinds of hooks that its sources have chosen."""
        return tuple(dict.fromkeys(filter(None, (hook.point.route for group in self.groups for hook in group.hooks))))

    @property
    def bodies(self) -> list[str]:
        """The body of each of its programs, once."""
        bodies = [hook.body for group in self.groups for hook in group.hooks]
        if self.sweeper:
            bodies.append(self.sweeper)
        if self.items:
            bodies.append(self.items.keeper)
        return list(dict.fromkeys(bodies))


def _site_hooks(placement: Placement, choice: Choice | None, *hooks: Hook) -> SiteHooks:
    if placement.point.route and placement.point.program_type != bpf.PROG_TRACEPOINT:
        return SiteHooks(placement.site.function, placement.source, _AT_ENTRY_POINTS, hooks, optional=False)
    return SiteHooks(placement.site.function, placement.source, choice, hooks, placement.site.optional)


def _auxiliary(function: str, point: AttachPoint, body: str) -> SiteHooks:
    hooks = (Hook(point, body, is_end=True),)
    return SiteHooks(function, "rawtracepoint", None, hooks, optional=False, is_auxiliary=True)


def _for_peers(point: AttachPoint) -> AttachPoint:
    """The probe may have a hook of its own at the same place, which must have another name."""
    return replace(point, identity=f"{point.identity} for peers")


def _plan_items(compiled: CompiledProbe) -> ItemsPlan | None:
    layout, arena = compiled.layout.items, compiled.layout.arena
    if layout is None or compiled.keeper is None:
        return None
    sent_stacks = Run(arena.word("sent_stacks"), SENT_STACKS) if "sent_stacks" in arena.fields else None
    return ItemsPlan(layout, compiled.keeper, arena.word("are_items_moving"), arena.word("given_keys"), sent_stacks)


def _plan_requests(compiled: CompiledProbe) -> RequestsPlan | None:
    requests = compiled.layout.requests
    return RequestsPlan(compiled.layout.arena.word("epoch"), requests.protocol.timeout) if requests else None


def _plan_generated(variant: Variant, facts: Facts, needs_tracepoints: bool) -> Plan:
    spec = variant.spec
    resolved = resolve_hooks(spec, facts, needs_tracepoints=needs_tracepoints)
    compiled = compile_probe(spec, facts, resolved)
    groups: list[SiteHooks] = []
    for number, programs in compiled.programs:
        site_number = len(groups) if compiled.watches and not spec.until else None
        hooks = (
            Hook(each.placement.point, each.body, site_id(each.placement.site), each.is_end, site_number)
            for each in programs
        )
        groups.append(_site_hooks(programs[0].placement, variant.choice_for(number), *hooks))
    groups[:0] = (_auxiliary(site.function, _for_peers(site.entry), body) for site, body in compiled.of_peers)
    if compiled.skip_detector:
        groups.insert(0, _auxiliary("sched_switch", SKIP_DETECTOR_POINT, compiled.skip_detector))
    sites = [[placement.site for placement in placements] for placements in compiled.placements]
    warnings = [warning for each in resolved for warning in each.warnings]
    warnings += cautions(spec, sites)
    return Plan(
        spec,
        tuple(groups),
        maps=compiled.layout.maps,
        arena=compiled.layout.description,
        filter_table=compiled.layout.table.words,
        sweeper=compiled.sweeper,
        waiting_labels=compiled.waiting_labels,
        items=_plan_items(compiled),
        requests=_plan_requests(compiled),
        wall_clock_offset=compiled.layout.arena.word("wall_clock_offset"),
        named_cgroups=named_cgroups(compiled.layout.arena),
        watches=compiled.watches,
        counter_addresses=counter_addresses(compiled.layout.arena),
        warnings=tuple(warnings),
        stack_key=stacks.key.format if (stacks := compiled.layout.user_stacks) and stacks.key else None,
    ).skipping((*(skipped for each in resolved for skipped in each.skipped), *compiled.skipped))


def _plan_program(variant: Variant, program: ProgramSpec, facts: Facts) -> Plan:
    if program.object and program.object.fault:
        is_refused = program.exporter and program.exporter.fault
        raise ProbeError(Reason.UNSUPPORTED if is_refused else Reason.COMPILE, *program.object.fault)
    if program.object:
        check_architecture(program, program.object, facts.machine)
    groups: list[SiteHooks] = []
    warnings: list[str] = []
    missing: list[ProbeError] = []
    skipped: list[Skipped] = []
    for number, (function, targets) in enumerate(program.hooks):
        try:
            resolved = resolve_function(variant.spec, program, function, targets, facts)
        except ProbeError as error:
            if not may_go_without(program, function, error):
                raise
            missing.append(error)
            warnings.append(f"{function} is not attached: {error.message}")
            continue
        choice = variant.choice_for(number)
        groups += (_site_hooks(each, choice, Hook(each.point, function)) for each in resolved.placements)
        warnings += resolved.warnings
        skipped += resolved.skipped
    if not groups:
        raise missing[0]
    return Plan(
        variant.spec,
        tuple(groups),
        warnings=tuple(warnings),
        kernel_addresses=kernel_addresses(program, facts),
    ).skipping(skipped)


def _causes(errors: Sequence[ProbeError]) -> tuple[str, ...]:
    """The errors' messages, each once."""
    return tuple(dict.fromkeys(error.message for error in errors))


def _no_alternative_works(errors: Sequence[ProbeError]) -> ProbeError:
    """One error for those of all alternatives. If any of them may work later, the probe waits."""
    causes = _causes(errors)
    if len(causes) == 1:
        return errors[0]
    waiting = [error for error in errors if error.state is ProbeState.WAITING]
    reason = (waiting or errors)[0].reason
    return ProbeError(reason, "none of the targets under `any` works here", *causes)


def _is_misspelt(error: ProbeError, spec: ProbeSpec, facts: Facts) -> TypeGuard[UnknownName]:
    """Whether an alternative of `any` was passed over for a name that no kernel is likely to have."""
    if not isinstance(error, UnknownName) or any(sources()[each.source].is_in_user_code for each in spec.targets):
        return False
    is_declared = any(error.name in each.other_kernels for hook in spec.hooks for each in hook.alternatives)
    return not is_declared and facts.btf() is not None and not facts.has_name(error.name)


def _check_scope(spec: ProbeSpec, facts: Facts) -> None:
    """Raise ProbeError if the processes that `only` names cannot be found on this host."""
    if spec.needs_only and spec.only is None:
        raise mismatch(*NEEDS_ONLY).at(spec.place, spec.name)
    if spec.only is None or not any(sources()[targets.source].is_in_user_code for targets in spec.targets):
        return
    if not in_initial_namespace("pid"):
        raise ProbeError(Reason.UNSUPPORTED, "`only` needs the host's process ids", "run in the host's PID namespace")
    if spec.only.kind != "pid" and facts.cgroup_root is None:
        raise ProbeError(Reason.UNSUPPORTED, f"`only` needs cgroup v2 for a {spec.only.kind}, and that is not mounted")


def _unnamed_code(made: Plan) -> tuple[Skipped, ...]:
    """The user code that a probe cannot name. Raises ProbeError if that cannot be done at all."""
    if not made.names_user_code:
        return ()
    try:
        libdw.library()
        if not in_initial_namespace("pid"):
            raise HostError("naming user code needs the host's process ids", "run in the host's PID namespace")
    except HostError as error:
        raise ProbeError(Reason.UNSUPPORTED, error.problem, error.remedy).at(made.spec.place, made.spec.name) from None
    if privileges.may_trace() and "CAP_SYS_PTRACE" not in privileges.capabilities():
        return (_NO_PTRACE,)
    return ()


def plan(spec: ProbeSpec, facts: Facts, refused: Refusals = MappingProxyType({})) -> Plan:
    """Plan one probe, or raise ProbeError."""
    if facts.lockdown == "confidentiality":
        message = "kernel lockdown (confidentiality) forbids kprobes and reads of the kernel's memory"
        raise ProbeError(Reason.PERMISSION, message, "boot with lockdown=integrity").at(spec.place, spec.name)
    _check_scope(spec, facts)
    errors: list[ProbeError] = []
    for variant in variants(spec):
        if refusals := [refused[choice] for choice in variant.choices if choice in refused]:
            errors.append(refusals[0])
            continue
        try:
            if isinstance(variant.spec.body, ProgramSpec):
                made = _plan_program(variant, variant.spec.body, facts)
            else:
                made = _plan_generated(variant, facts, needs_tracepoints=_AT_ENTRY_POINTS in refused)
        except ProbeError as error:
            # A passing shortage says nothing of this kernel, and a later alternative may be wrong for it.
            if error.reason is Reason.RESOURCES:
                raise error.at(spec.place, spec.name) from None
            errors.append(error)
        else:
            if misspelt := next((error for error in errors if _is_misspelt(error, spec, facts)), None):
                hint = f"no type of this kernel has that name; if another's does, add other_kernels: [{misspelt.name}]"
                raise mismatch(misspelt.message, *misspelt.hints, hint).at(misspelt.place or spec.place, spec.name)
            made = replace(made, spec=spec, choices=variant.choices, passed_over=_causes(errors))
            return made.skipping(_unnamed_code(made))
    raise _no_alternative_works(errors).at(spec.place, spec.name)


def plan_all(
    specs: Sequence[tuple[ProbeSpec, Refusals]], facts: Facts, other_sites: int = 0
) -> list[Plan | ProbeError]:
    """A plan or an error for each spec, which comes with its refused alternatives of `any`.

    `other_sites` is how many sites other probes hold, of the limit for all.
    """
    results: list[Plan | ProbeError] = []
    for spec, refused in specs:
        try:
            with failing_alone(spec):
                made = plan(spec, facts, refused)
                if other_sites + made.sites_in_limit > MAX_TOTAL_SITES:
                    message = f"its {made.sites_in_limit} sites pass the limit of {MAX_TOTAL_SITES} for all probes"
                    raise ProbeError(Reason.LIMIT, message, "narrow the globs")
            other_sites += made.sites_in_limit
            results.append(made)
        except ProbeError as error:
            # Its traceback would keep the facts alive.
            results.append(error.with_traceback(None))
    facts.close_binaries()
    return results
