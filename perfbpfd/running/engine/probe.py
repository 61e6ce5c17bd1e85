"""One probe of the configuration: preparing a new version, switching over to it, and taking it down."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, ProbeState, Reason
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.spec import HookSpec, ProbeSpec
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.running.engine import scope
from perfbpfd.running.engine.adoption import adopt, adopt_totals
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.context import Context
from perfbpfd.running.engine.deployment import Deployment
from perfbpfd.running.engine.hooks import HookSet, Refused
from perfbpfd.running.engine.maps import ProbeMaps
from perfbpfd.running.engine.prepared import Prepared
from perfbpfd.running.engine.switch import OFF, Switch
from perfbpfd.running.engine.view import ProbeView
from perfbpfd.running.state.journal import Damaged
from perfbpfd.running.state.names import HOOK_ROLES, MAP_ROLE
from perfbpfd.running.state.store import MAX_STORED_HOOKS, Kept

_MOST_SKIPS_SHOWN = 8
_STORE_WARNINGS = {
    Kept.NOTHING: "it will start from 0 after a restart: systemd's descriptor store is full",
    Kept.TOTALS: (
        "it will miss the hits during a restart: systemd's descriptor store has no room for its hooks; "
        f"before systemd 254 it keeps only {MAX_STORED_HOOKS} of the daemon's hooks"
    ),
    Kept.UNKNOWN: "it may start from 0 after a restart: systemd did not take its descriptors",
}

log = logging.getLogger(__name__)


class SitesMissing(ProbeError):
    """A shortage kept new sites from being added to a probe. It stays attached at the others."""


def _memory_of(sets: Sequence[tuple[ProbeMaps, int]]) -> int:
    """The bytes of these maps, and of the rings that each had when it was published."""
    return sum(maps.map_bytes + of_rings for maps, of_rings in sets)


class LiveProbe:
    """The worker owns it, and tells the loop of each change by publishing a view.

    A change has two steps. `prepare` may fail, and changes nothing. `commit` then switches over.
    """

    def __init__(self, spec: ProbeSpec, context: Context, board: Board) -> None:
        self.spec = spec
        # What it runs, or last ran.
        self.plan: Plan | None = None
        self.view = ProbeView(spec, Reason.STARTING)
        # With `only`, the build whose hooks each new process gets.
        self._scoped_build: Build | None = None
        self._context = context
        self._board = board
        self._switch: Switch | None = None
        self._deployment: Deployment | None = None
        self._store_warning = ""

    @property
    def state(self) -> ProbeState:
        return self.view.state

    @property
    def has_totals(self) -> bool:
        return self._deployment is not None

    @property
    def locked_bytes(self) -> int:
        return sum(maps.locked_bytes for maps in self._deployment.maps) if self._deployment else 0

    def can_keep_its_hooks(self, build: Build, keeps_totals: bool) -> bool:
        """Whether it can run this build on the maps and the set of hooks that it has."""
        deployment = self._continued(build, keeps_totals)
        return deployment is not None and deployment.reusable(self._numbered(build))[1] is not None

    def _numbered(self, build: Build) -> Build:
        """The build, with the placeholders of the maps that the probe has or that the last daemon left for it."""
        if self._deployment and self._deployment.maps:
            return build.numbered_like(self._deployment.maps[-1].maps)
        roles = {name.role for name in self._context.store.inherited(self.spec.name)}
        return build.numbered_like([int(role.removeprefix(MAP_ROLE)) for role in roles if role.startswith(MAP_ROLE)])

    def _continued(self, build: Build, keeps_totals: bool) -> Deployment | None:
        deployment = self._deployment
        return deployment if deployment and keeps_totals and deployment.has_metrics_of(build) else None

    def prepare(self, build: Build, keeps_totals: bool, facts: Facts) -> Prepared:
        """Raises ProbeError or OSError."""
        context, build = self._context, self._numbered(build)
        points = (hook.point for group in build.plan.groups for hook in group.hooks)
        if build.plan.watches or any(point.is_kprobe and point.counts_misses for point in points):
            context.skip_counters.learn(facts)
        with contextlib.ExitStack() as undo:
            if self._switch is None:
                self._switch = Switch.of(self.spec.name, context.store)
                undo.callback(self._close_switch)
            deployment = self._continued(build, keeps_totals)
            if deployment is None:
                deployment = adopt(build, facts, self._switch, context) or Deployment.create(build, context)
                undo.callback(deployment.close)
            maps, hooks = deployment.reusable(build)
            if maps is None:
                maps = ProbeMaps.create(build, context)
                undo.callback(maps.close)
            maps.open(build, deployment.journal, deployment.stacks)
            skipped: Sequence[ProbeError] = ()
            if hooks is None:
                hooks = HookSet.create(build, maps)
                undo.callback(hooks.close)
                # Ends passed unseen while no hook was there, and later ones must not be taken for theirs.
                maps.close_all_starts()
                skipped = hooks.attach_missing(build, self._switch, context)
            return Prepared(build, deployment, maps, hooks, skipped, undo.pop_all())

    def take_up_stored_totals(self, spec: ProbeSpec) -> None:
        """For a probe that has no place on this host just now: detach what the last daemon left, and show its totals.

        Those that cannot be read without a build, or at this moment, stay in the store until it can run.
        """
        context = self._context
        context.store.discard_hooks(spec.name)
        if self._deployment or not isinstance(spec.body, HookSpec) or not context.store.inherited(spec.name):
            return
        try:
            self._switch = self._switch or Switch.of(spec.name, context.store)
            if deployment := adopt_totals(spec, self._switch, context):
                with contextlib.ExitStack() as undo:
                    undo.callback(deployment.close)
                    if Topic.SYMBOLS in deployment.totals.topics():
                        context.names.read_symbols()
                    undo.pop_all()
                self._deployment = deployment
        except (Damaged, OSError, ProbeError) as error:
            log.warning('probe "%s": its stored totals cannot be shown: %s', spec.name, str(error) or "damaged")

    def commit(self, prepared: Prepared) -> None:
        """Make the probe run what was prepared, and let go of what it ran before.

        If this raises, the probe keeps its totals. Unless the error is SitesMissing, the caller must take it down.
        """
        deployment, replaced = prepared.deployment, self._deployment
        with prepared.undo:
            if prepared.maps not in deployment.maps:
                deployment.add_maps(prepared.maps, prepared.build)
            prepared.undo.pop_all()
        self._deployment, self.spec, self.plan = deployment, prepared.build.plan.spec, prepared.build.plan
        self._scoped_build = prepared.build if scope.follows_processes(self.plan) else None
        with contextlib.ExitStack() as afterwards:
            if replaced and replaced is not deployment:
                afterwards.callback(replaced.dismantle)
            if prepared.hooks is deployment.hooks:
                self._adjust_hooks(prepared)
            else:
                afterwards.callback(deployment.retire_hooks, deployment.hooks)
                self._switch_over(prepared, replaced)
        self._retire_maps(deployment, but=prepared.maps)

    def _adjust_hooks(self, prepared: Prepared) -> None:
        """Keep the hooks that still fit, detach the others, and attach what is missing."""
        hooks, context = prepared.hooks, self._context
        assert self._switch
        if outdated := hooks.outdated(prepared.build):
            prepared.deployment.detach(hooks, outdated)
        if not hooks:
            prepared.maps.close_all_starts()
        prepared.apply_settings()
        try:
            skipped = hooks.attach_missing(prepared.build, self._switch, context)
        except Refused as error:
            if not (hooks and error.reason.leaves_hooks_valid):
                raise
            self._publish_attached(prepared)
            raise SitesMissing(error.reason, error.message, *error.hints) from None
        self._publish_attached(replace(prepared, skipped=skipped))

    def _switch_over(self, prepared: Prepared, replaced: Deployment | None) -> None:
        """Let new hooks take over from whichever are on."""
        deployment, old, switch = prepared.deployment, prepared.deployment.hooks, self._switch
        assert switch
        leaving = replaced.stored_names(switch) if replaced else deployment.stored_names(switch)
        deployment.hooks = prepared.hooks
        if old and old.is_always_on:
            prepared.take_over_from_version_1(old, switch)
        # The maps are stored before the journal names them, and the hooks before they are switched on.
        self._context.store.keep(self.spec.name, deployment.holdings(prepared.hooks, switch, leaving))
        prepared.apply_settings()
        old_hooks_stay_on = replaced is not None and replaced.hooks is not None and replaced.hooks.is_always_on
        self._publish_attached(prepared, old_hooks_stay_on)
        prepared.hooks.run_starters(prepared.build)

    def _publish_attached(self, prepared: Prepared, old_hooks_stay_on: bool = False) -> None:
        """The one hand-off that switches the hooks on and shows the loop what they count into."""
        plan, deployment, hooks, switch = prepared.build.plan, prepared.deployment, prepared.hooks, self._switch
        miss_readers, earlier_streams = hooks.miss_readers(self._context), self.view.streams

        def switch_on() -> None:
            if switch and hooks.token:
                switch.turn_to(hooks.token)
            # The old hooks' events go out before any of the new ones'.
            for stream in earlier_streams:
                if old_hooks_stay_on:
                    stream.stop()
                else:
                    stream.drain()
            deployment.totals.make_current(prepared.maps.content)
            deployment.totals.write_journal()
            deployment.misses.follow(miss_readers)

        view = ProbeView(
            self.spec,
            Reason.NONE,
            warnings=self._warnings(plan, hooks, prepared.skipped),
            chosen=plan.chosen,
            paths=hooks.paths(prepared.build) if any(group.optional for group in plan.groups) else (),
            programs=hooks.programs(prepared.build) if plan.spec.exporter else (),
        )
        self._publish(view, switch_on)

    def _warnings(self, plan: Plan, hooks: HookSet, skipped: Sequence[ProbeError]) -> tuple[str, ...]:
        warnings = [*plan.warnings, *(f"skipped: {error.message}" for error in skipped[:_MOST_SKIPS_SHOWN])]
        if self._scoped_build and not hooks:
            warnings.append(f"no process is in its scope now ({plan.spec.only})")
        return (*warnings, *filter(None, [self._store_warning]))

    def _publish(self, view: ProbeView, first: Callable[[], None] = lambda: None) -> None:
        """Show the loop a view, completed with the totals and rings. `first` runs on the loop just before."""
        if deployment := self._deployment:
            view = replace(
                view,
                totals=deployment.totals,
                stacks=deployment.stacks,
                misses=deployment.misses if deployment.knows_misses else None,
                streams=tuple(stream for maps in deployment.maps for stream in maps.streams.values()),
                map_bytes=functools.partial(_memory_of, tuple((maps, maps.locked_bytes) for maps in deployment.maps)),
            )
            deployment.is_published = True
        else:
            has_stored_totals = bool(self._context.store.inherited(self.spec.name))
            view = replace(view, totals=None, streams=(), misses=None, has_stored_totals=has_stored_totals)
        for warning in view.warnings:
            if warning not in self.view.warnings:
                log.warning('probe "%s": %s', self.spec.name, warning)

        def publish() -> None:
            try:
                first()
            finally:
                self._board.publish(view)

        self.view = view
        self._context.loop.call(publish)

    def _retire_maps(self, deployment: Deployment, but: ProbeMaps) -> None:
        with contextlib.ExitStack() as retired:
            leaving = [maps for maps in deployment.maps if maps is not but]
            for maps in leaving:
                deployment.retire(maps)
                retired.callback(maps.close)
                self._publish(self.view)
            self.store(is_last_try=False)

    def store(self, is_last_try: bool = True) -> None:
        """Hand its descriptors to systemd. At the last try, warn of what does not fit."""
        deployment, store = self._deployment, self._context.store
        if deployment is None or self._switch is None:
            return
        kept = store.keep(self.spec.name, deployment.holdings(deployment.hooks, self._switch))
        warning = _STORE_WARNINGS.get(kept, "") if store.is_active else ""
        if warning != self._store_warning and (is_last_try or not warning):
            others = [each for each in self.view.warnings if each != self._store_warning]
            self._store_warning = warning
            self._publish(replace(self.view, warnings=(*others, *filter(None, [warning]))))

    def warn(self, warning: str) -> None:
        """Add a warning, which shows until the next `commit`."""
        if warning not in self.view.warnings:
            self._publish(replace(self.view, warnings=(*self.view.warnings, warning)))

    def take_down(self, spec: ProbeSpec, reason: Reason, cause: str, resume_at: float = 0.0) -> None:
        """Detach its hooks, and show why. Its totals stay."""
        deployment, self.spec = self._deployment, spec
        view = replace(self.view, spec=spec, reason=reason, cause=cause, chosen=(), paths=(), resume_at=resume_at)
        if deployment is None:
            self._publish(view)
            return
        self._switch_off()
        hooks, deployment.hooks = deployment.hooks, None
        try:
            self._publish(view, lambda: deployment.misses.follow(()))
        finally:
            deployment.retire_hooks(hooks)
        for maps in deployment.maps:
            maps.close_all_starts()
        self.store(is_last_try=False)

    def vacate(self) -> bool:
        """Detach its hooks and the last daemon's, to free a hook that takes one program. False if there are none."""
        store = self._context.store
        has_stored_hooks = any(name.role.startswith(HOOK_ROLES) for name in store.inherited(self.spec.name))
        has_own_hooks = bool(self._deployment and self._deployment.hooks)
        store.discard_hooks(self.spec.name)
        if has_own_hooks:
            self.take_down(self.spec, Reason.STARTING, "")
        return has_stored_hooks or has_own_hooks

    def _switch_off(self) -> None:
        if self._switch:
            self._switch.turn_to(OFF)

    def remove(self) -> None:
        """Take it out of the kernel and the store, totals and all. It can be prepared again afterwards."""
        deployment, self._deployment, self.plan = self._deployment, None, None
        self._switch_off()
        with contextlib.ExitStack() as each_of:
            each_of.callback(self._close_switch)
            each_of.callback(self._context.store.discard, self.spec.name)
            if deployment:
                each_of.callback(deployment.dismantle)
                self._publish(ProbeView(self.spec, Reason.STARTING))

    def follow_cpus(self) -> None:
        """Open rings on the CPUs that have come online. Raises OSError."""
        if self._deployment and self.view.streams:
            for maps in self._deployment.maps:
                maps.follow_cpus(self._deployment.journal)
            self.store()

    def run_times(self) -> tuple[int, int]:
        """The nanoseconds that its attached programs have run together, and how often."""
        hooks = self._deployment.hooks if self._deployment else None
        of_each = hooks.statistics() if hooks else []
        return sum(each.run_time_ns for each in of_each), sum(each.runs for each in of_each)

    def follow_cgroups(self, cgroups: Mapping[int, bytes]) -> None:
        """Tell its programs of new cgroups, if they ask for that."""
        for maps in self._deployment.maps if self._deployment else ():
            try:
                if maps.chosen_cgroups:
                    maps.chosen_cgroups.add(cgroups)
            except ProbeError as error:
                self.warn(f"{error.message}; {error.hints[0]}")

    def process_hooks(self) -> frozenset[str]:
        """With `only`, the names of the hooks that processes have now. Any thread may ask."""
        deployment = self._deployment
        hooks = deployment.hooks if deployment and self._scoped_build else None
        return hooks.attached if hooks else frozenset()

    def follow_processes(self) -> None:
        """With `only`, hook the processes that have come. Raises ProbeError."""
        build, deployment, switch = self._scoped_build, self._deployment, self._switch
        if not (build and deployment and switch) or deployment.hooks is None:
            return
        hooks = deployment.hooks
        try:
            skipped = hooks.attach_missing(build, switch, self._context)
        except Refused as error:
            skipped = [error]
        if (warnings := self._warnings(build.plan, hooks, skipped)) != self.view.warnings:
            self._publish(replace(self.view, warnings=warnings))
        self.store()

    def release_processes(self) -> Iterator[None]:
        """With `only`, let go of the processes that have gone. It yields after each hook, which takes a while."""
        build, deployment = self._scoped_build, self._deployment
        if build and deployment and deployment.hooks is not None:
            for name in deployment.hooks.outdated(build):
                deployment.detach(deployment.hooks, [name])
                yield

    def sweep(self) -> None:
        """Do the housekeeping that is too slow for the loop."""
        if self._deployment:
            for maps in self._deployment.maps:
                maps.sweep()
            self._deployment.journal.compact()

    def stop(self) -> None:
        """The Engine is closing. Under systemd the hooks stay on for the next daemon; otherwise they go."""
        if deployment := self._deployment:
            if self._context.store.is_active:
                self.store()
            elif deployment.hooks:
                self._switch_off()
                deployment.hooks.detach(self._context)
            deployment.stop_streams(deployment.maps)
            deployment.with_totals(deployment.totals.read)

    def close(self) -> None:
        """Close this process's descriptors, after `stop` and after the event log is closed."""
        if deployment := self._deployment:
            EventAccount(deployment.journal).close(self._context.bus)
            deployment.close()
        self._deployment = None
        self._close_switch()

    def _close_switch(self) -> None:
        if self._switch:
            self._switch.close()
        self._switch = None
