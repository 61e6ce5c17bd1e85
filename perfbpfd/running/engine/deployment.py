"""A probe as it stands in the kernel, for as long as it means the same: its totals, its maps and its hooks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar

from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.reading.readers.books import pending_calls
from perfbpfd.reading.readers.misses import MissCounter
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.context import Context
from perfbpfd.running.engine.generation import Generation
from perfbpfd.running.engine.hooks import HookSet
from perfbpfd.running.engine.switch import Switch
from perfbpfd.running.parts.base import Part, Surroundings
from perfbpfd.running.state import names
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.identity import identity
from perfbpfd.running.state.journal import Contents, Journal
from perfbpfd.running.state.names import HookName, StoredName
from perfbpfd.running.state.store import Holdings

T = TypeVar("T")


def probe_table(spec: ProbeSpec, shapes: Sequence[MetricShape]) -> dict[str, object]:
    """What a journal says of its probe, so that the next daemon can tell whether it runs the same one."""
    own = identity(spec)
    return {"identity": [own.meaning, own.bundled], "shapes": [shape.stored() for shape in shapes]}


class Deployment:
    """The worker owns it. Once it is published the loop owns its totals, and `with_totals` is the way to them."""

    def __init__(self, spec: ProbeSpec, journal_generation: str, totals: ProbeTotals, context: Context) -> None:
        self.journal = totals.journal
        self.totals = totals
        self.misses = MissCounter(self.journal)
        # Whether the kernel tells how many hits it skips at the probe's hooks.
        self.knows_misses = False
        # Usually one. Others are about to be retired, or hold hits that wait for a name.
        self.generations: list[Generation] = []
        # The hooks that are switched on.
        self.hooks: HookSet | None = None
        self.is_published = False
        self._spec = spec
        self._journal_name = StoredName(journal_generation, names.JOURNAL_ROLE)
        self._context = context

    @classmethod
    def create(cls, build: Build, context: Context) -> Deployment:
        """One that has counted nothing, and has no maps yet."""
        spec, shapes = build.plan.spec, build.shapes
        tables: Tables = {names.PROBE_TABLE: {**probe_table(spec, shapes), "began": time.time()}}
        journal = Journal.create(Contents(tables=tables), outlives_process=context.store.is_active)
        totals = ProbeTotals(journal, tables, shapes, spec.max_series, context.now())
        return cls(spec, names.new_generation(), totals, context)

    def is_of(self, spec: ProbeSpec) -> bool:
        """Whether its totals are those of a probe with this spec."""
        return spec == self._spec or identity(spec).continues(identity(self._spec))

    def can_go_on_with(self, build: Build) -> bool:
        ours = [metric.shape.stored() for metric in self.totals.metrics]
        return self.is_of(build.plan.spec) and ours == [shape.stored() for shape in build.shapes]

    @property
    def parts(self) -> list[Part]:
        return [part for generation in self.generations for part in generation.parts.values()]

    def with_totals(self, job: Callable[[], T]) -> T:
        """Run a job on the thread that owns the totals."""
        return self._context.loop.call(job) if self.is_published else job()

    def read_totals(self) -> None:
        """For the thread that owns the totals."""
        for part in self.parts:
            part.read()
        self.totals.read(self._context.names.without_waiting, self._context.now())

    def new_generation(
        self, name: str, description: MapsDescription, maps: Mapping[int, bpf.Map], stored: Tables
    ) -> Generation:
        """One on these maps, which it takes over. `stored` are the journal's tables, if the last daemon left them."""
        around = Surroundings(self._spec.name, name, maps, self.totals, self.with_totals, self._context, stored)
        if self.generations and not stored:
            around.predecessors = self.generations[-1].parts
        return Generation(around, description)

    def add(self, generation: Generation) -> None:
        """Take over a generation, and read it from now on."""
        if generation not in self.generations:
            self.generations = [*self.generations, generation]
        readers = tuple(generation.around.readers)
        self.with_totals(lambda: self.totals.add_readers(generation.name, readers))

    def reusable(self, build: Build) -> tuple[Generation | None, HookSet | None]:
        """The maps that a build can count in, and the hooks that it can go on with, where there are any."""
        fitting = [generation for generation in self.generations if generation.fits(build)]
        if self.hooks and self.hooks.generation in fitting:
            if self.hooks.can_follow(build):
                return self.hooks.generation, self.hooks
            if any(part.serves_one_set_of_hooks for part in build.parts):
                fitting.remove(self.hooks.generation)
        return (fitting[-1] if fitting else None), None

    def tune(self, generation: Generation, build: Build) -> None:
        """Give a generation and the totals what the build says: filter values, printers, help and limits."""
        spec, totals = build.plan.spec, self.totals
        # What has been counted so far is read with the printers that it was counted under.
        self.with_totals(self.read_totals)
        generation.tune(build)
        self._spec = spec
        self.knows_misses = all(hook.point.counts_misses for group in build.plan.groups for hook in group.hooks)
        description, about_probe = generation.description.dump(), probe_table(spec, build.shapes)

        def tell_journal() -> None:
            totals.reshape(build.shapes, spec.max_series)
            totals.changes.set(names.MAPS_TABLE, generation.name, description)
            totals.changes.set(names.PROBE_TABLE, "identity", about_probe["identity"])
            totals.changes.set(names.PROBE_TABLE, "knows_misses", self.knows_misses)
            totals.write_journal()

        self.with_totals(tell_journal)

    def holdings(self, switch: Switch, leaving: Collection[StoredName] = ()) -> Holdings:
        """What systemd is to keep."""
        totals = {name: handle for each in self.generations for name, handle in each.handles().items()}
        if self.journal.handle:
            totals[self._journal_name] = self.journal.handle
        rings = {name: handle for part in self.parts for name, handle in part.rings().items()}
        attached = {names.SWITCH: switch.handle, **self.hooks.handles()} if self.hooks else {}
        return Holdings(totals, attached, rings, leaving)

    def stored_names(self, switch: Switch) -> list[StoredName]:
        holdings = self.holdings(switch)
        return [*holdings.totals, *holdings.hooks, *holdings.rings]

    def stop_reading(self, generations: Sequence[Generation]) -> None:
        """Have their parts read for the last time, and see their events printed while the maps can still name them."""
        for generation in generations:
            self.with_totals(generation.stop_reading)
            if any(part.sends_events for part in generation.parts.values()):
                self._context.bus.wait_until_printed()

    def retire(self, generation: Generation) -> bool:
        """Move what a generation without hooks has counted into the ledgers for good. The caller then closes it.

        It returns False if some of its hits still wait for a name. The generation then stays, and is read as before.
        """
        context = self._context
        self.stop_reading([generation])
        if self.with_totals(lambda: self.totals.retire(generation.name, context.names.without_waiting, context.now())):
            self.generations = [each for each in self.generations if each is not generation]
            return True
        generation.tell_hooks_gone()
        return False

    def detach(self, hooks: HookSet, leaving: Collection[HookName]) -> None:
        """Detach some of the hooks that are on."""
        remaining = hooks.miss_readers(self._context, without=leaving)
        self.with_totals(lambda: self.misses.follow(remaining))
        hooks.detach(self._context, leaving)

    def retire_hooks(self, hooks: HookSet | None) -> None:
        """Detach hooks that are switched off, once the parts have had a moment to finish what those began."""
        if hooks:
            try:
                for part in () if self._context.closing.is_set() else hooks.generation.parts.values():
                    part.hooks_turned_off()
            finally:
                hooks.detach(self._context)

    def dismantle(self) -> bool:
        """Take it out of the kernel, totals and all. The loop must no longer show it.

        Returns whether calls were still under way whose ends it would have sent as events.
        """
        with contextlib.closing(self):
            self.retire_hooks(self.hooks)
            self.stop_reading(self.generations)
            if not any(part.sends_events for part in self.parts):
                return False
            self.with_totals(self.read_totals)
            return pending_calls(self.with_totals(self.totals.books)) > 0

    def close(self) -> None:
        """Close this process's descriptors. The loop must no longer use any of it."""
        with contextlib.ExitStack() as each_of:
            each_of.callback(self.journal.close)
            for generation in self.generations:
                each_of.callback(generation.close)
            if self.hooks:
                each_of.callback(self.hooks.close)
