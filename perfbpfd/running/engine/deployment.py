"""A probe as it stands in the kernel, for as long as it means the same: its totals, its maps and its hooks."""

from __future__ import annotations

import concurrent.futures
import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from perfbpfd.compiling.loaders.built import Build
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.arena import ArenaReader
from perfbpfd.reading.readers.misses import MissCounter
from perfbpfd.reading.readers.profile import StackTable
from perfbpfd.reading.readers.shapes import MetricShape, shapes_of
from perfbpfd.reading.readers.tables import TablesReader
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.engine import overlap
from perfbpfd.running.engine.context import Context
from perfbpfd.running.engine.hooks import HookSet
from perfbpfd.running.engine.maps import ProbeMaps
from perfbpfd.running.engine.switch import Switch
from perfbpfd.running.state import names
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.identity import identity
from perfbpfd.running.state.journal import Contents, Journal
from perfbpfd.running.state.names import StoredName
from perfbpfd.running.state.store import Holdings

T = TypeVar("T")


def probe_table(spec: ProbeSpec, shapes: Sequence[MetricShape]) -> dict[str, object]:
    """What a journal says of its probe, so that the next daemon can tell whether it runs the same one."""
    own = identity(spec)
    return {"identity": [own.meaning, own.bundled], "shapes": [shape.stored() for shape in shapes]}


class Deployment:
    """The worker owns it. Once it is published the loop owns its totals, and `with_totals` is the way to them."""

    def __init__(self, content: str, totals: ProbeTotals, context: Context) -> None:
        """`content` is that under which the journal of the totals is stored."""
        self.journal = totals.journal
        self.totals = totals
        self.misses = MissCounter(self.journal)
        self.stacks = StackTable()
        # Whether the kernel tells how many hits it skips at the probe's hooks.
        self.knows_misses = False
        # Usually one set. Others are about to be retired.
        self.maps: list[ProbeMaps] = []
        # The hooks that are switched on.
        self.hooks: HookSet | None = None
        self.arena_readers: dict[str, ArenaReader] = {}
        self.is_published = False
        self._content = content
        self._context = context

    @classmethod
    def create(cls, build: Build, context: Context) -> Deployment:
        """One that has counted nothing, and has no maps yet."""
        spec, shapes = build.plan.spec, shapes_of(build)
        tables: Tables = {names.PROBE_TABLE: {**probe_table(spec, shapes), "began": time.time()}}
        journal = Journal.create(Contents(tables=tables), outlives_process=context.store.is_active)
        return cls(names.new_content(), ProbeTotals(journal, tables, shapes, spec.max_series, context.now()), context)

    def has_metrics_of(self, build: Build) -> bool:
        ours = [metric.shape.stored() for metric in self.totals.metrics]
        return ours == [shape.stored() for shape in shapes_of(build)]

    def with_totals(self, job: Callable[[Names, float], T]) -> T:
        """Run a job on the thread that owns the totals. It is given the names that it may use, and the time."""
        context = self._context
        if self.is_published:
            return context.loop.call(lambda: job(context.names.without_waiting, context.now()))
        return job(context.names, context.now())

    def add_maps(self, maps: ProbeMaps, build: Build | None, tables: Tables | None = None) -> None:
        """Take over maps and start reading them: new ones, or from where a journal's `tables` say that a reader was."""
        reader: ArenaReader | TablesReader | None = None
        if arena := maps.description.arena:
            reader = ArenaReader(maps.content, maps.words, arena, maps.maps, self.totals.metrics)
            if tables is None:
                self._keep_room_for_series(reader)
            else:
                reader.restore(tables, self._context.now())
            reader.offer_free_slots()
            self.arena_readers[maps.content] = reader
        elif build and build.exports and maps.have_tables_of(build):
            reader = TablesReader(maps.content, build.exports, maps.maps, maps.unread, self.totals.metrics)
            reader.restore(tables or {})
        self.maps.append(maps)
        if reader:
            self.with_totals(lambda names, now: self.totals.add_reader(maps.content, reader))

    def _keep_room_for_series(self, new: ArenaReader) -> None:
        """Give the series that exist their slots in a new arena. New keys could otherwise take all of them first."""
        if old := next(reversed(self.arena_readers.values()), None):
            self.with_totals(self.totals.read)
            new.give_slots(self.with_totals(lambda names, now: old.keys_for(new)))

    def reusable(self, build: Build) -> tuple[ProbeMaps | None, HookSet | None]:
        """The maps that a build can count in, and the hooks that it can go on with, where there are any."""
        fitting = [maps for maps in self.maps if maps.fit(build)]
        if self.hooks and self.hooks.maps in fitting:
            if self.hooks.can_follow(build):
                return self.hooks.maps, self.hooks
            # End hooks have no switch, so those of two sets would take each other's starts out of one arena.
            if build.plan.arena:
                fitting.remove(self.hooks.maps)
        return (fitting[0] if fitting else None), None

    def holdings(self, hooks: HookSet | None, switch: Switch, leaving: Collection[StoredName] = ()) -> Holdings:
        """What systemd is to keep, if `hooks` are the ones that count."""
        totals = {name: handle for maps in self.maps for name, handle in maps.handles().items()}
        if self.journal.handle:
            totals[StoredName(self._content, names.JOURNAL_ROLE)] = self.journal.handle
        rings = {name: handle for maps in self.maps for name, handle in maps.ring_handles().items()}
        attached = {names.SWITCH: switch.handle, **hooks.handles()} if hooks else {}
        return Holdings(totals, attached, rings, leaving)

    def stored_names(self, switch: Switch) -> list[StoredName]:
        holdings = self.holdings(self.hooks, switch)
        return [*holdings.totals, *holdings.hooks, *holdings.rings]

    def stop_streams(self, sets: Sequence[ProbeMaps]) -> None:
        """Read these maps' rings for the last time, and see their events printed while the maps can still name them."""
        for maps in sets:
            if maps.streams:
                self._context.loop.call(maps.stop_streams)
                self._context.bus.wait_until_printed()

    def retire(self, maps: ProbeMaps) -> None:
        """Move what these maps have counted into the ledgers for good. No hook may be left on them."""
        self.stop_streams([maps])
        # A first read starts the search for names that are not at hand, so that the last one has them all.
        self.with_totals(self.totals.read)
        concurrent.futures.wait(self._context.names.searches())
        host = self._context.names
        if Topic.PODS in self.with_totals(lambda names, now: self.totals.topics()):
            host.pods.wait_briefly()
        self.with_totals(
            lambda names, now: self.totals.retire(
                maps.content, host.for_last_reading if self.is_published else names, now
            )
        )
        self.maps.remove(maps)
        self.arena_readers.pop(maps.content, None)

    def detach(self, hooks: HookSet, leaving: Collection[str]) -> None:
        """Detach some of the hooks that are on."""
        remaining = hooks.miss_readers(self._context, without=leaving)
        self.with_totals(lambda names, now: self.misses.follow(remaining))
        hooks.detach(self._context, leaving)

    def retire_hooks(self, hooks: HookSet | None) -> None:
        """Detach hooks that are switched off, once the calls that they saw begin have had a moment to end."""
        if hooks:
            reader = self.arena_readers.get(hooks.maps.content)
            if reader and not hooks.is_always_on and not self._context.closing.is_set():
                overlap.let_calls_end(reader)
            hooks.detach(self._context)

    def dismantle(self) -> None:
        """Take it out of the kernel, totals and all. The loop must no longer show it."""
        with contextlib.closing(self):
            self.retire_hooks(self.hooks)
            self.stop_streams(self.maps)

    def close(self) -> None:
        """Close this process's descriptors. The loop must no longer use any of it."""
        with contextlib.ExitStack() as each_of:
            each_of.callback(self.journal.close)
            for maps in self.maps:
                each_of.callback(maps.close)
            if self.hooks:
                each_of.callback(self.hooks.close)
