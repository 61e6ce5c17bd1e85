"""A spec resolved against one kernel: its maps, its sites and the C for each."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from perfbpfd.base.errors import ProbeError, Reason, mismatch
from perfbpfd.base.text import digest
from perfbpfd.compiler import arena
from perfbpfd.compiler import description as where
from perfbpfd.compiler.cautions import cautions
from perfbpfd.compiler.generate import Anchor, Programs, Recording
from perfbpfd.config.spec import MAX_TOTAL_SITES, HookSpec, ProbeSpec, ProgramSpec, Targets
from perfbpfd.decoders.plain import Named
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.language.syntax import terms
from perfbpfd.sources import sources
from perfbpfd.sources.base import AttachPoint, Site, cap

_MOST_CGROUPS = 4096


@dataclass(frozen=True)
class Hook:
    """`body` is generated C, or the name of a function in the user's program."""

    point: AttachPoint
    body: str
    site_id: int = 0
    # It only closes starts that another hook of the probe has saved, so it needs no switch of its own.
    is_end: bool = False


@dataclass(frozen=True)
class SiteHooks:
    """Hooks that stand or fall together, in the order of attaching: an end before its start."""

    function: str
    source: str
    target: str
    hooks: tuple[Hook, ...]
    optional: bool


@dataclass(frozen=True)
class Plan:
    """Holds nothing of the kernel's facts, so that their memory can go."""

    spec: ProbeSpec
    groups: tuple[SiteHooks, ...]
    maps: Mapping[int, bpf.MapSpec] = field(default_factory=dict)
    recording: Recording | None = None
    sweeper: str | None = None
    loses_returns: bool = False
    warnings: tuple[str, ...] = ()
    # What `any` settled on.
    chosen: tuple[str, ...] = ()

    @property
    def filter_table(self) -> tuple[int, ...]:
        return self.recording.table if self.recording else ()

    @property
    def arena(self) -> where.ArenaDescription | None:
        return self.recording and _describe(self.recording)

    @property
    def bodies(self) -> list[str]:
        found = [hook.body for group in self.groups for hook in group.hooks]
        return list(dict.fromkeys(filter(None, (*found, self.sweeper))))


@dataclass
class _Resolved:
    targets: Targets
    anchors: list[tuple[str, Anchor]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def group(self, target: str, site: Site, *hooks: Hook) -> SiteHooks:
        return SiteHooks(site.function, self.targets.source, target, hooks, site.optional)


def _describe(recording: Recording) -> where.ArenaDescription:
    memory, key, event = recording.arena, recording.key, recording.event
    word = memory.layout.word

    def per_cpu(name: str) -> where.Run:
        return where.Run(word("cpus") + memory.cpu.word(name), memory.cpus, memory.cpu.words)

    books: dict[where.Book, tuple[where.Run, ...]] = {book: (per_cpu(book),) for book in where.Book}
    for n, book in enumerate(where.SWEPT):
        books[book] += (where.Run(word("swept") + n),)
    slots = key and where.SlotsDescription(
        where.Run(word("slots"), memory.capacity, memory.slot.words),
        memory.slot.word("key"),
        memory.slot.word("series"),
        where.RecordFormat(key.layout.unpacker().format, key.columns),
        arena.KEYS,
        *map(word, ("free", "free_count", "cursor", "claims")),
    )
    calls = memory.match and where.CallsDescription(
        where.Run(word("cells"), arena.CELLS, memory.cell.words) if memory.by_thread else None,
        word("spilled"),
        word("doomed_cell"),
        word("doomed_since"),
        word("doomed"),
        None,
    )
    return where.ArenaDescription(
        books,
        (where.MetricDescription(tuple((n, 0) for n in range(memory.series_words)), per_cpu("home"), slots),),
        where.FilterDescription(word("bank"), word("tables"), memory.table_words),
        calls,
        event and where.RecordFormat(event.layout.unpacker().format, event.columns),
        word("cgroups_met") if recording.uses_cgroups else None,
    )


def _site_id(site: Site) -> int:
    """A number for the function's name that stays the same when a glob's other matches change."""
    return int(digest(site.function), 16) >> 34 | 1 << 62


def _resolve(targets: Targets, facts: Facts, needs_return: bool, at_return: bool) -> _Resolved:
    resolved, seen = _Resolved(targets), set()
    try:
        for target in targets.names:
            found = sources()[targets.source].find(target, facts, needs_return)
            if found.skipped:
                more = f" and {len(found.skipped) - 8} more" if len(found.skipped) > 8 else ""
                resolved.warnings.append(f"{target} skips {', '.join(found.skipped[:8])}{more}")
            for site in found.sites:
                if site.entry.identity not in seen:
                    seen.add(site.entry.identity)
                    resolved.anchors.append((target, Anchor(site, at_return)))
                    resolved.warnings += site.warnings
        cap("the list", len(seen))
    except ProbeError as error:
        raise error.at(targets.place) from None
    return resolved


def _maps(spec: ProbeSpec, recording: Recording) -> dict[int, bpf.MapSpec]:
    memory = recording.arena
    maps = {arena.ARENA: bpf.MapSpec("pb_arena", bpf.MAP_ARRAY, 4, memory.layout.size, 1, bpf.F_MMAPABLE)}
    if memory.key:
        maps[arena.KEYS] = bpf.MapSpec("pb_keys", bpf.MAP_HASH, memory.key.size, 8, memory.capacity)
    if memory.match and memory.call:
        maps[arena.PENDING] = bpf.MapSpec(
            "pb_pending", bpf.MAP_HASH, memory.match.size, memory.call.size, spec.max_pending
        )
    if recording.event:
        maps[arena.EVENTS] = bpf.MapSpec("pb_events", bpf.MAP_PERF_EVENT_ARRAY, 4, 4, memory.cpus)
    if recording.uses_cgroups:
        maps[arena.CGROUPS] = bpf.MapSpec("pb_cgroups", bpf.MAP_HASH, 8, arena.CGROUP_NAME_SIZE, _MOST_CGROUPS)
    return maps


def _agree(reference: Programs, other: Programs, names: tuple[str, str], same_text: bool = True) -> None:
    if other.recording != reference.recording or not same_text:
        raise mismatch(
            f"the types that this probe reads differ between {names[0]} and {names[1]}",
            "cast them to one type with .as(), or make two probes",
        )


def _one_site_each(
    spec: ProbeSpec, facts: Facts, targets: Targets
) -> tuple[Programs, list[SiteHooks], list[_Resolved]]:
    """A lone hook at each site, or its entry and its return."""
    paired = spec.needs_end or sources()[targets.source].returns
    start = _resolve(targets, facts, paired, at_return=False)
    functions = _functions(start)
    groups, reference = [], None
    for target, anchor in start.anchors:
        end = Anchor(anchor.site, at_return=True) if paired else None
        programs = Programs(spec, facts, functions, anchor, end)
        reference = reference or programs
        _agree(reference, programs, (start.anchors[0][1].site.function, anchor.site.function))
        hooks = [Hook(end.point, programs.last, _site_id(anchor.site), is_end=True)] if end else []
        groups.append(
            start.group(target, anchor.site, *hooks, Hook(anchor.point, programs.first, _site_id(anchor.site)))
        )
    assert reference
    return reference, groups, [start]


def _any_to_any(
    spec: ProbeSpec, facts: Facts, first: Targets, last: Targets
) -> tuple[Programs, list[SiteHooks], list[_Resolved]]:
    """With `until`: any end closes any start with its key."""
    assert spec.until
    starts_at_return = sources()[first.source].returns
    late = spec.until.expressions() if starts_at_return else spec.expressions()
    ends_at_return = sources()[last.source].returns or any("retval" in terms(expr) for expr in late)
    start = _resolve(first, facts, starts_at_return, starts_at_return)
    end = _resolve(last, facts, ends_at_return, ends_at_return)
    functions = _functions(start, end)
    opener, closer = start.anchors[0][1], end.anchors[0][1]
    reference = Programs(spec, facts, functions, opener, closer)
    groups = []
    for target, anchor in end.anchors:
        programs = Programs(spec, facts, functions, opener, anchor)
        _agree(
            reference,
            programs,
            (closer.site.function, anchor.site.function),
            programs.first == reference.first,
        )
        groups.append(
            end.group(target, anchor.site, Hook(anchor.point, programs.last, _site_id(anchor.site), is_end=True))
        )
    for target, anchor in start.anchors:
        programs = Programs(spec, facts, functions, anchor, closer)
        _agree(reference, programs, (opener.site.function, anchor.site.function), programs.last == reference.last)
        groups.append(start.group(target, anchor.site, Hook(anchor.point, programs.first, _site_id(anchor.site))))
    return reference, groups, [start, end]


def _functions(*ends: _Resolved) -> Named:
    return Named(
        tuple({anchor.site.function: _site_id(anchor.site) for end in ends for _, anchor in end.anchors}.items())
    )


def _plan_generated(spec: ProbeSpec, facts: Facts, targets: tuple[Targets, ...]) -> Plan:
    programs, groups, ends = (_any_to_any if spec.until else _one_site_each)(spec, facts, *targets)
    sites = [[anchor.site for _, anchor in end.anchors] for end in ends]
    warnings = (*(warning for end in ends for warning in end.warnings), *cautions(spec, sites))
    return Plan(
        spec,
        tuple(groups),
        _maps(spec, programs.recording),
        programs.recording,
        sweeper=programs.sweeper,
        loses_returns=sites[0][0].loses_returns,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _plan_program(spec: ProbeSpec, facts: Facts, targets: tuple[Targets, ...]) -> Plan:
    """Its maps are known only once it is compiled."""
    assert isinstance(spec.body, ProgramSpec)
    groups, warnings = [], []
    for (function, _), each in zip(spec.body.hooks, targets, strict=True):
        returns = sources()[each.source].returns
        resolved = _resolve(each, facts, returns, returns)
        groups += [
            resolved.group(target, anchor.site, Hook(anchor.point, function)) for target, anchor in resolved.anchors
        ]
        warnings += resolved.warnings
    return Plan(spec, tuple(groups), warnings=tuple(dict.fromkeys(warnings)))


def _alternatives(targets: Targets) -> Iterator[Targets]:
    if targets.first:
        yield from (replace(targets, names=(name,)) for name in targets.names)
    else:
        yield targets


def plan(spec: ProbeSpec, facts: Facts, refused: Collection[str] = ()) -> Plan:
    """Raises ProbeError. `refused` are the alternatives of `any` that would not attach."""
    if facts.lockdown == "confidentiality":
        message = "kernel lockdown (confidentiality) forbids kprobes and reads of the kernel's memory"
        raise ProbeError(Reason.PERMISSION, message, "boot with lockdown=integrity").at(spec.place, spec.name)
    errors: list[ProbeError] = []
    for targets in itertools.islice(itertools.product(*map(_alternatives, spec.targets)), 256):
        chosen = tuple(each.names[0] for each in targets if each.first)
        if any(name in refused for name in chosen):
            continue
        try:
            made = (_plan_generated if isinstance(spec.body, HookSpec) else _plan_program)(spec, facts, targets)
            return replace(made, chosen=chosen)
        except ProbeError as error:
            error.at(spec.place, spec.name)
            errors.append(error)
    causes = list(dict.fromkeys(error.message for error in errors))
    if len(causes) == 1:
        raise errors[0]
    reason = next(
        (error.reason for error in errors if error.state == "waiting"),
        errors[0].reason if errors else Reason.ATTACH,
    )
    raise ProbeError(reason, "none of the targets under `any` works here", *causes).at(spec.place, spec.name)


def plan_all(
    specs: Sequence[tuple[ProbeSpec, Collection[str]]], facts: Facts, other_sites: int = 0
) -> list[Plan | ProbeError]:
    """Each spec comes with the alternatives of `any` that have been refused."""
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
            results.append(error.with_traceback(None))
    return results
