"""A new version of a probe that stands ready in the kernel, and the steps that make it the one that counts."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.probes.language.values import Names
from perfbpfd.reading.readers.records import event_formats
from perfbpfd.reading.readers.shapes import shapes_of
from perfbpfd.running.engine import overlap
from perfbpfd.running.engine.deployment import Deployment, probe_table
from perfbpfd.running.engine.hooks import HookSet
from perfbpfd.running.engine.maps import ProbeMaps
from perfbpfd.running.engine.switch import Switch
from perfbpfd.running.state import names as stored

log = logging.getLogger(__name__)


@frozen
class Prepared:
    """All that a build needs in the kernel. What is new is attached but switched off, so nothing has changed yet."""

    build: Build
    deployment: Deployment
    maps: ProbeMaps
    hooks: HookSet
    # Why optional sites were left out.
    skipped: Sequence[ProbeError]
    # Closing it takes back all that is new. `LiveProbe.commit` empties it.
    undo: contextlib.ExitStack

    def apply_settings(self) -> None:
        """Give the maps and their readers what the build says: filter values, printers, help and limits."""
        build, deployment, maps = self.build, self.deployment, self.maps
        totals, formats = deployment.totals, event_formats(build)
        maps.tune(build)
        if profile := build.plan.spec.profile:
            deployment.stacks.max_stacks = profile.max_stacks
        description, about_probe = maps.description.dump(), probe_table(build.plan.spec, shapes_of(build))
        deployment.knows_misses = all(hook.point.counts_misses for group in build.plan.groups for hook in group.hooks)

        def update_totals(names: Names, now: float) -> None:
            # What has been counted so far is read with the printers that it was counted under.
            for stream in maps.streams.values():
                stream.drain()
            totals.read(names, now)
            for placeholder, format_ in formats.items():
                maps.streams[placeholder].format = format_
            if build.plan.arena:
                deployment.arena_readers[maps.content].describe_anew(build.plan.arena)
            totals.reshape(shapes_of(build), build.plan.spec.max_series)
            totals.describe_maps(maps.content, description)
            totals.changes.set(stored.PROBE_TABLE, "identity", about_probe["identity"])
            totals.changes.set(stored.PROBE_TABLE, "knows_misses", deployment.knows_misses)
            totals.write_journal()

        deployment.with_totals(update_totals)

    def take_over_from_version_1(self, old: HookSet, switch: Switch) -> None:
        """Switch on the new hooks beside old ones that are always on, and stop reading what the old ones count."""
        assert self.hooks.token
        self.apply_settings()
        if old.maps.content in self.deployment.arena_readers:
            self._take_over_arena(old, switch, self.hooks.token)
        else:
            self._take_over_tables(old, switch, self.hooks.token)

    def _take_over_tables(self, old: HookSet, switch: Switch, token: int) -> None:
        """Read a user's old tables and rings for the last time, in the hand-off that switches the new hooks on."""

        def hand_over(names: Names, now: float) -> None:
            switch.turn_to(token)
            old.maps.stop_streams()
            old.maps.streams.clear()
            self.deployment.totals.retire(old.maps.content, names, now)

        self.deployment.with_totals(hand_over)

    def _take_over_arena(self, old: HookSet, switch: Switch, token: int) -> None:
        """Take the hits up to a quiet moment from the old arena, and later ones from the new."""
        deployment, readers = self.deployment, self.deployment.arena_readers
        switch.turn_to(token)
        contents = old.maps.content, self.maps.content
        moment = overlap.find_quiet_moment(readers[contents[0]], readers[contents[1]])
        deployment.with_totals(lambda names, now: deployment.totals.cut_over(contents, moment.copies, names, now))
        if moment.doubtful_hits:
            message = 'probe "%s": it was never quiet during the upgrade, so up to %d hits may count twice'
            log.warning(message, self.build.plan.spec.name, moment.doubtful_hits)
