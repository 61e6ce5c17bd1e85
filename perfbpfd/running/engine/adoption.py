"""Taking up what the last daemon left for a probe. Nothing that is stored is lost if this fails."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.description import Book
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.program_info import program_info
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.reading.readers.misses import MissCounter
from perfbpfd.reading.readers.shapes import MetricShape, generated_shapes, shapes_of
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.engine.context import Context
from perfbpfd.running.engine.deployment import Deployment, probe_table
from perfbpfd.running.engine.hooks import Attachment, HookSet
from perfbpfd.running.engine.maps import ProbeMaps
from perfbpfd.running.engine.switch import Switch
from perfbpfd.running.state import names, v1
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.identity import Identity, identity
from perfbpfd.running.state.journal import Damaged, Journal
from perfbpfd.running.state.names import StoredName

log = logging.getLogger(__name__)


@frozen
class _Adopter:
    """The probe that is to go on from what was stored. It has no build if it cannot run on this host just now."""

    spec: ProbeSpec
    shapes: Sequence[MetricShape]
    build: Build | None


def adopt(build: Build, facts: Facts, switch: Switch, context: Context) -> Deployment | None:
    """The probe as the last daemon had it; None if it left nothing that this probe can go on from.

    Raises OSError if that cannot be opened just now.
    """
    adopter = _Adopter(build.plan.spec, shapes_of(build), build)
    probe, contents = adopter.spec.name, _journal_contents(adopter, context)
    try:
        # A journal of version 1 beside a later one has been taken up already.
        if any(map(names.is_current, contents)):
            deployment = _from_journals(adopter, switch, context)
        else:
            deployment = _from_version_1(adopter, facts, switch, context)
    except Damaged:
        log.warning('probe "%s": what was stored is damaged, so it starts afresh', probe)
        return None
    if contents and not deployment:
        log.info('probe "%s": it has changed since the last daemon ran it, so it starts afresh', probe)
    return deployment


def adopt_totals(spec: ProbeSpec, switch: Switch, context: Context) -> Deployment | None:
    """The same for a generated probe that has no build, such as one that waits for its module.

    Raises Damaged or OSError.
    """
    return _from_journals(_Adopter(spec, generated_shapes(spec), None), switch, context)


def _journal_contents(adopter: _Adopter, context: Context) -> list[str]:
    return [name.content for name in context.store.inherited(adopter.spec.name) if name.role == names.JOURNAL_ROLE]


def _borrow_journal(adopter: _Adopter, content: str, context: Context) -> Handle:
    handle = context.store.borrow(adopter.spec.name, StoredName(content, names.JOURNAL_ROLE))
    assert handle
    return handle


def _from_journals(adopter: _Adopter, switch: Switch, context: Context) -> Deployment | None:
    """From the journal of this version that is the adopter's. A crash during a reload may have left two."""
    own = probe_table(adopter.spec, adopter.shapes)
    for content in filter(names.is_current, _journal_contents(adopter, context)):
        with contextlib.ExitStack() as undo:
            journal, tables = Journal.open(undo.enter_context(_borrow_journal(adopter, content, context)))
            stored = tables[names.PROBE_TABLE]
            if identity(adopter.spec).continues(Identity(*stored["identity"])) and stored["shapes"] == own["shapes"]:
                undo.pop_all()
                return _restore(adopter, content, journal, tables, switch, context)
    return None


def _from_version_1(adopter: _Adopter, facts: Facts, switch: Switch, context: Context) -> Deployment | None:
    """Its journal is copied into a new one, and stays as it is until that has been stored."""
    assert adopter.build
    converted = v1.convert(context.store, adopter.spec, adopter.build.plan.maps, facts)
    if converted is None:
        return None
    converted.tables[names.PROBE_TABLE].update(probe_table(adopter.spec, adopter.shapes))
    return _restore(adopter, names.new_content(), Journal.create(converted), converted.tables, switch, context)


def _restore(
    adopter: _Adopter, content: str, journal: Journal, tables: Tables, switch: Switch, context: Context
) -> Deployment:
    """Open the maps and hooks that a journal names. The journal is closed if that fails."""
    probe = adopter.spec.name
    with contextlib.ExitStack() as undo:
        undo.callback(journal.close)
        totals = ProbeTotals(journal, tables, adopter.shapes, adopter.spec.max_series, context.now())
        deployment = Deployment(content, totals, context)
        undo.callback(deployment.close)
        deployment.knows_misses = tables[names.PROBE_TABLE].get("knows_misses", False)
        for maps_content, description in tables.get(names.MAPS_TABLE, {}).items():
            maps = ProbeMaps.borrow(probe, maps_content, MapsDescription.load(description), context)
            undo.callback(maps.close)
            maps.ring_roles = dict(tables.get(names.rings_table(maps_content), {}))
            deployment.add_maps(maps, adopter.build, tables)
        deployment.hooks = _live_hooks(probe, deployment.maps, switch, context)
        deployment.misses = MissCounter(journal, deployment.hooks.miss_readers(context) if deployment.hooks else ())
        EventAccount(journal).settle_after_restart(probe, deployment.totals.books().get(Book.EVENTS_SENT))
        undo.pop_all()
    return deployment


def _live_hooks(probe: str, sets: list[ProbeMaps], switch: Switch, context: Context) -> HookSet | None:
    """The stored hooks that are switched on and count into one of these sets of maps. All others are detached."""
    store, live = context.store, None
    stored = [name for name in store.inherited(probe) if name.role.startswith(names.HOOK_ROLES)]
    # Hooks with a token come first: beside them, those of version 1 are left over from an upgrade.
    for content in sorted({name.content for name in stored}, key=names.is_current, reverse=True):
        if names.token_of(content) in (None, switch.token):
            live = live or _borrow_hooks(probe, content, sets, switch, context)
    store.discard(probe, set(stored).difference(live.handles() if live else ()))
    return live


def _borrow_hooks(probe: str, content: str, sets: list[ProbeMaps], switch: Switch, context: Context) -> HookSet | None:
    """The hooks stored under one content, if they are all there and all use the same one of these sets of maps."""
    store, attachments = context.store, {}
    roles = [name.role for name in store.inherited(probe) if name.content == content]
    with contextlib.ExitStack() as undo:
        for hook in {role.partition("-")[2] for role in roles if role.startswith(names.HOOK_ROLES)}:
            handles = []
            for role in names.HOOK_ROLES:
                handle = store.borrow(probe, StoredName(content, role + hook))
                if handle is None:
                    return None
                handles.append(undo.enter_context(handle))
            attachments[hook] = Attachment(*handles)
        if not all(_is_program(each.program) for each in attachments.values()):
            return None
        used = {map_id for each in attachments.values() for map_id in program_info(each.program).map_ids}
        for maps in sets:
            # Beside one set, a program may have maps of its own.
            if used <= {switch.map.id} or any(each.id in used for each in maps.own_maps):
                undo.pop_all()
                return HookSet(probe, content, maps, attachments)
    return None


def _is_program(handle: Handle) -> bool:
    return os.readlink(f"/proc/self/fd/{handle.fd}") == "anon_inode:bpf-prog"
