"""Taking up what the last daemon left for a probe. Nothing that is stored is lost if this fails."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping, Sequence

from perfbpfd.base.errors import Gap
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.description import Book
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.builder import shapes_without_build, stored_parts
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.host.facts import Facts
from perfbpfd.host.survey import KnownInodes
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.kernel.program_info import program_info
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.reading.readers.gaps import Gaps
from perfbpfd.reading.readers.misses import MissCounter
from perfbpfd.reading.readers.shapes import MetricShape, generated_shapes
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.context import Context
from perfbpfd.running.engine.deployment import Deployment, probe_table
from perfbpfd.running.engine.generation import Generation, borrow_maps
from perfbpfd.running.engine.hooks import HookSet
from perfbpfd.running.engine.switch import Switch
from perfbpfd.running.state import names, v1
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.identity import Identity, identity
from perfbpfd.running.state.journal import Contents, Damaged, Journal
from perfbpfd.running.state.names import HookName, StoredName
from perfbpfd.running.state.reshaped import with_former_metrics
from perfbpfd.running.state.store import Store

log = logging.getLogger(__name__)


@frozen
class _Stored:
    """An open journal with what it holds, and the generation under which it is stored."""

    generation: str
    journal: Journal
    tables: Tables


def _journal_generations(probe: str, store: Store) -> list[str]:
    return [name.generation for name in store.inherited(probe) if name.role == names.JOURNAL_ROLE]


def _journals_of(spec: ProbeSpec, store: Store) -> Iterator[_Stored]:
    """The journals of this version that a probe can go on from, for the caller to close. Raises Damaged or OSError.

    A crash during a reload may have left a second one, of another meaning.
    """
    for generation in filter(names.is_current, _journal_generations(spec.name, store)):
        handle = store.borrow(spec.name, StoredName(generation, names.JOURNAL_ROLE))
        assert handle
        with contextlib.ExitStack() as undo:
            journal, tables = Journal.open(undo.enter_context(handle))
            about_probe = tables.get(names.PROBE_TABLE, {})
            if not about_probe.keys() >= {"identity", "shapes"}:
                raise Damaged
            if not identity(spec).continues(Identity(*about_probe["identity"])):
                continue
            undo.pop_all()
        yield _Stored(generation, journal, tables)


def _journal_for(spec: ProbeSpec, shapes: Sequence[MetricShape], store: Store) -> _Stored | None:
    """The one of those whose metrics have these shapes."""
    for stored in _journals_of(spec, store):
        if stored.tables[names.PROBE_TABLE]["shapes"] == [shape.stored() for shape in shapes]:
            return stored
        stored.journal.close()
    return None


def _converted_journal(
    spec: ProbeSpec, shapes: Sequence[MetricShape], maps: Mapping[int, MapSpec], facts: Facts, store: Store
) -> _Stored | None:
    """A new journal with what version 1 left. The old one stays as it is until this has been stored."""
    converted = v1.convert(store, spec, maps, facts)
    if converted is None:
        return None
    converted.tables[names.PROBE_TABLE].update(probe_table(spec, shapes))
    return _Stored(names.new_generation(), Journal.create(converted), converted.tables)


def _any_journal(
    spec: ProbeSpec, shapes: Sequence[MetricShape], maps: Mapping[int, MapSpec], facts: Facts, store: Store
) -> _Stored | None:
    """The journal to go on from, of either version. One of version 1 beside a later one has been taken up already."""
    if any(map(names.is_current, _journal_generations(spec.name, store))):
        return _journal_for(spec, shapes, store)
    return _converted_journal(spec, shapes, maps, facts, store)


def converted_inventory(store: Store) -> Contents | None:
    """What version 1 left of the inventory. Raises Damaged or OSError."""
    return v1.convert(store, None, {}, None)


def adopt(build: Build, facts: Facts, switch: Switch, context: Context) -> Deployment | None:
    """The probe as the last daemon had it; None if it left nothing that this probe can go on from.

    Raises OSError if that cannot be opened just now.
    """
    spec, store = build.plan.spec, context.store
    if not _journal_generations(spec.name, store):
        return None
    try:
        if stored := _any_journal(spec, build.shapes, build.description.specs, facts, store):
            return _restore(spec, build.shapes, build, stored, switch, context)
        log.info('probe "%s": it has changed since the last daemon ran it, so it starts afresh', spec.name)
    except Damaged:
        log.warning('probe "%s": what was stored is damaged, so it starts afresh', spec.name)
    return None


def adopt_former(build: Build, facts: Facts, switch: Switch, context: Context) -> Deployment | None:
    """The same for a bundled probe whose metrics had other shapes. It serves only to be read and replaced."""
    has_journal = _journal_generations(build.plan.spec.name, context.store)
    former = with_former_metrics(build.plan.spec) if has_journal else None
    if former is None:
        return None
    shapes = generated_shapes(former)
    with contextlib.suppress(Damaged):
        if stored := _any_journal(former, shapes, {}, facts, context.store):
            return _restore(former, shapes, None, stored, switch, context)
    return None


def adopt_totals(spec: ProbeSpec, switch: Switch, context: Context) -> Deployment | None:
    """The same for a probe that has no build, if its totals can be read without one. Raises Damaged or OSError."""
    shapes = shapes_without_build(spec)
    stored = _journal_for(spec, shapes, context.store) if shapes else None
    return _restore(spec, shapes, None, stored, switch, context) if shapes and stored else None


def stored_inodes(spec: ProbeSpec, store: Store) -> KnownInodes:
    """The files that the last daemon had found for a probe. There are none if its journal cannot be read."""
    with contextlib.suppress(Damaged, OSError):
        for stored in _journals_of(spec, store):
            with contextlib.closing(stored.journal):
                return Gaps(stored.journal, stored.tables).inodes
    return {}


def detach_stored_hooks(spec: ProbeSpec, gap: Gap, context: Context) -> None:
    """Detach the last daemon's hooks, if they are those of this very probe. Raises Damaged or OSError.

    Those of a probe that meant something else go on counting, since the change may be a mistake.
    """
    for stored in _journals_of(spec, context.store):
        with contextlib.closing(stored.journal):
            Gaps(stored.journal, stored.tables).begin_at_last_sighting(gap, context.now())
        context.store.discard_hooks(spec.name)


def _restore(
    spec: ProbeSpec,
    shapes: Sequence[MetricShape],
    build: Build | None,
    stored: _Stored,
    switch: Switch,
    context: Context,
) -> Deployment:
    """Open the maps and hooks that a journal names. The journal is closed if that fails."""
    journal, tables = stored.journal, stored.tables
    with contextlib.ExitStack() as undo:
        undo.callback(journal.close)
        totals = ProbeTotals(journal, tables, shapes, spec.max_series, context.now())
        deployment = Deployment(spec, stored.generation, totals, context)
        undo.callback(deployment.close)
        deployment.knows_misses = tables[names.PROBE_TABLE].get("knows_misses", False)
        for name, described in tables.get(names.MAPS_TABLE, {}).items():
            description = MapsDescription.load(described)
            maps = borrow_maps(spec.name, name, description, context)
            generation = deployment.new_generation(name, description, maps, tables)
            undo.callback(generation.close)
            generation.open(stored_parts(description, shapes, build))
            deployment.add(generation)
        deployment.hooks = _live_hooks(spec.name, deployment.generations, switch, context.store)
        deployment.misses = MissCounter(journal, deployment.hooks.miss_readers(context) if deployment.hooks else ())
        if not deployment.hooks:
            totals.gaps.begin_at_last_sighting(Gap.RESTART, context.now())
        elif build and any(part.has_gap_at_restart for part in build.parts):
            totals.gaps.count(Gap.RESTART)
        EventAccount(journal).settle_after_restart(spec.name, totals.books().get(Book.EVENTS_SENT))
        undo.pop_all()
    return deployment


def _live_hooks(probe: str, generations: list[Generation], switch: Switch, store: Store) -> HookSet | None:
    """The stored hooks that are switched on and count into one of these generations. The others are detached.

    Those of version 1 have no switch. They count on, until the probe's new hooks take their place in the store.
    """
    current = (name for name in store.inherited(probe) if names.is_current(name.generation))
    stored, live = [name for name in current if name.role.startswith(names.HOOK_ROLES)], None
    for name in {name.generation for name in stored}:
        if names.token_of(name) == switch.token:
            live = live or _borrow_hooks(probe, name, generations, switch, store)
    store.discard(probe, set(stored).difference(live.handles() if live else ()))
    return live


def _borrow_hooks(probe: str, name: str, generations: list[Generation], switch: Switch, store: Store) -> HookSet | None:
    """The set of hooks of this name, if they are all there and all use the same one of these generations of maps."""
    attachments = {}
    roles = [stored.role for stored in store.inherited(probe) if stored.generation == name]
    with contextlib.ExitStack() as undo:
        for hook in {role.partition("-")[2] for role in roles if role.startswith(names.HOOK_ROLES)}:
            handles = []
            for role in names.HOOK_ROLES:
                handle = store.borrow(probe, StoredName(name, role + hook))
                if handle is None:
                    return None
                handles.append(undo.enter_context(handle))
            attachments[HookName.parse(hook)] = Attachment(*handles)
        if not all(_is_program(each.program) for each in attachments.values()):
            return None
        used = {map_id for each in attachments.values() for map_id in program_info(each.program).map_ids}
        # Maps that were handed on are in two generations, so the one with most of the maps in use is tried first.
        for generation in sorted(generations, key=lambda it: -sum(each.id in used for each in it.own_maps)):
            # Beside one generation, a program may have maps of its own.
            if used <= {switch.map.id} or any(each.id in used for each in generation.own_maps):
                undo.pop_all()
                return HookSet(probe, name, generation, attachments)
    return None


def _is_program(handle: Handle) -> bool:
    return os.readlink(f"/proc/self/fd/{handle.fd}") == "anon_inode:bpf-prog"
