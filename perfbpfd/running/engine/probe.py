"""One probe of the configuration: preparing a new version, switching over to it, and taking it down."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import Gap, ProbeError, ProbeState, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.host.facts import Facts
from perfbpfd.host.program_news import News
from perfbpfd.host.survey import Files
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.running.context import Context
from perfbpfd.running.engine import inheritance, scope
from perfbpfd.running.engine.adoption import adopt, adopt_former, adopt_totals, detach_stored_hooks
from perfbpfd.running.engine.binary_hooks import BinaryHooks, unreachable_inodes, unreachable_without_hooks
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.coverage import FileRun
from perfbpfd.running.engine.deployment import Deployment
from perfbpfd.running.engine.generation import Generation, create_maps
from perfbpfd.running.engine.handover import Handover
from perfbpfd.running.engine.hooks import HookSet, Refused, is_stale
from perfbpfd.running.engine.switch import OFF, Switch
from perfbpfd.running.engine.view import ProbeView
from perfbpfd.running.state.journal import Damaged
from perfbpfd.running.state.names import HOOK_ROLES, MAP_ROLE, HookName, new_generation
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


@frozen
class Prepared:
    """All that a build needs in the kernel. What is new is attached but switched off, so nothing has changed yet."""

    build: Build
    files: Files
    deployment: Deployment
    generation: Generation
    hooks: HookSet
    # Why optional sites were left out.
    skipped: Sequence[ProbeError]
    # Closing it takes back all that is new. `LiveProbe.commit` empties it.
    undo: contextlib.ExitStack


def _memory_of(generations: Sequence[tuple[Generation, int]]) -> int:
    """The bytes of these generations' maps, and of the rings that each had when it was published."""
    return sum(generation.map_bytes + of_rings for generation, of_rings in generations)


def _gap_for(reason: Reason) -> Gap:
    """The gap of a probe that is detached for this reason. One that is starting makes way for its new version."""
    return Gap.RELOAD if reason is Reason.STARTING else Gap(reason.state.value)


class LiveProbe:
    """The worker owns it, and tells the loop of each change by publishing a view.

    A change has two steps. `prepare` may fail, and changes nothing. `commit` then switches over.
    """

    def __init__(self, spec: ProbeSpec, context: Context, board: Board) -> None:
        self.spec = spec
        # What it runs, or last ran.
        self.build: Build | None = None
        self.view = ProbeView(spec, Reason.STARTING)
        self._context = context
        self._board = board
        self._switch: Switch | None = None
        self._deployment: Deployment | None = None
        self._generation: Generation | None = None
        self._kept = Kept.HOOKS
        self._store_warning = ""
        # None until it has attached with its present totals.
        self._has_skipped_sites: bool | None = None
        # Why its last commit has left sites out.
        self._skipped: Sequence[ProbeError] = ()
        # None while its hooks are off.
        self._binaries: BinaryHooks | None = None
        # A file of its own was run while it had never had one to hook.
        self._has_missed_a_run = False
        # The deployment of an earlier release, whose totals go to the next one although its metrics have other shapes.
        self._former: Deployment | None = None

    @property
    def state(self) -> ProbeState:
        return self.view.state

    @property
    def plan(self) -> Plan | None:
        return self.build.plan if self.build else None

    @property
    def generations(self) -> list[Generation]:
        """All the maps that it holds, whatever its state."""
        return self._deployment.generations if self._deployment else []

    @property
    def has_hooks(self) -> bool:
        return bool(self._deployment and self._deployment.hooks)

    @property
    def has_stored_hooks(self) -> bool:
        """Whether hooks that the last daemon left under its name are still counting."""
        return any(name.role.startswith(HOOK_ROLES) for name in self._context.store.inherited(self.spec.name))

    def can_keep_its_hooks(self, build: Build) -> bool:
        """Whether it can run this build on the maps and the set of hooks that it has."""
        deployment = self._continued(build)
        return deployment is not None and deployment.reusable(self._numbered(build))[1] is not None

    def _numbered(self, build: Build) -> Build:
        """The build, with the placeholders of the maps that the probe has or that the last daemon left for it."""
        if self.generations:
            return build.numbered_like(self.generations[-1].description.specs)
        roles = {name.role for name in self._context.store.inherited(self.spec.name)}
        return build.numbered_like([int(role.removeprefix(MAP_ROLE)) for role in roles if role.startswith(MAP_ROLE)])

    def _continued(self, build: Build) -> Deployment | None:
        return self._deployment if self._deployment and self._deployment.can_go_on_with(build) else None

    def prepare(self, build: Build, facts: Facts, files: Files) -> Prepared:
        """`files` are those that the build was planned for. Raises ProbeError or OSError."""
        context, build = self._context, self._numbered(build)
        if any(hook.point.is_kprobe and hook.point.counts_misses for site in build.plan.groups for hook in site.hooks):
            context.skip_counters.learn(facts)
        if Topic.SYMBOLS in build.topics:
            context.names.read_symbols()
        for part in build.parts:
            part.learn(facts, context)
        with contextlib.ExitStack() as undo:
            if self._switch is None:
                self._switch = Switch.of(self.spec.name, context.store)
                undo.callback(self._close_switch)
            if self._deployment is None and (former := adopt_former(build, facts, self._switch, context)):
                self._deployment = self._former = former
                undo.callback(self._close_former)
            deployment = self._continued(build)
            if deployment is None:
                adopted = None if self._former else adopt(build, facts, self._switch, context)
                deployment = adopted or Deployment.create(build, context)
                undo.callback(deployment.close)
            generation, hooks = deployment.reusable(build)
            if generation is None:
                running = deployment.hooks.generation.around.maps if deployment.hooks else {}
                maps = create_maps(build, context, running)
                generation = deployment.new_generation(new_generation(), build.description, maps, {})
                generation.around.running_maps = running
                undo.callback(generation.close)
            generation.open(build.parts)
            skipped: Sequence[ProbeError] = ()
            if hooks is None:
                hooks = HookSet.create(build, generation)
                undo.callback(hooks.close)
                generation.tell_hooks_gone()
                if self._needs_handover(build, deployment):
                    hooks.handover = Handover()
                skipped = hooks.attach_missing(build, self._switch, context)
            return Prepared(build, files, deployment, generation, hooks, skipped, undo.pop_all())

    def _close_former(self) -> None:
        """The store still has it, for the next try."""
        if self._former:
            self._former.close()
        self._deployment = self._former = None

    def _needs_handover(self, build: Build, deployment: Deployment) -> bool:
        """Whether new uprobes are to carry on the totals or the events of hooks that are on."""
        has_uprobes = any(hook.point.copy for group in build.plan.groups for hook in group.hooks)
        sends_events = any(part.sends_events for part in build.parts)
        return has_uprobes and bool(deployment.hooks or (self.has_hooks and sends_events))

    def take_up_stored_totals(self, spec: ProbeSpec, reason: Reason) -> None:
        """For a probe that has no place on this host just now: detach what the last daemon left, and show its totals.

        Those that cannot be read without a build, or at this moment, stay in the store until it can run.
        """
        context = self._context
        if self._deployment or not context.store.inherited(spec.name):
            return
        if reason is Reason.UNSAFE:
            context.store.discard_hooks(spec.name)
        try:
            detach_stored_hooks(spec, _gap_for(reason), context)
            self._switch = self._switch or Switch.of(spec.name, context.store)
            if deployment := adopt_totals(spec, self._switch, context):
                with contextlib.ExitStack() as undo:
                    undo.callback(deployment.close)
                    if any(Topic.SYMBOLS in part.topics for part in deployment.parts):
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
        before = None if deployment.hooks is None else deployment.hooks.names
        if replaced is not deployment:
            self._binaries = None
        with prepared.undo:
            deployment.add(prepared.generation)
            prepared.undo.pop_all()
        self._deployment, self._generation = deployment, prepared.generation
        self.spec, self.build = prepared.build.plan.spec, prepared.build
        with contextlib.ExitStack() as afterwards:
            if replaced and replaced is not deployment:
                self._has_skipped_sites = None
                afterwards.callback(self._dismantle, replaced, deployment)
            self._inherit(deployment, afterwards)
            if prepared.hooks is deployment.hooks:
                self._adjust_hooks(prepared, before)
            else:
                afterwards.callback(deployment.retire_hooks, deployment.hooks)
                afterwards.callback(prepared.hooks.end_handover)
                self._switch_over(prepared, replaced, before)
        self._retire_generations()
        self.store(is_last_try=False)

    def _inherit(self, deployment: Deployment, afterwards: contextlib.ExitStack) -> None:
        """Give a bundled probe the totals that an earlier release has counted under the names of its metrics."""
        name, context, former, self._former = self.spec.name, self._context, self._former, None
        if former:
            inheritance.before_switch(name, former, deployment, context)
            afterwards.callback(inheritance.after_switch, name, former, deployment, context)
        elif self.spec.overrides is not None and not deployment.is_published:
            context.loop.call(lambda: context.estate.pay_out(deployment.totals, context.now()))

    def _dismantle(self, replaced: Deployment, successor: Deployment) -> None:
        """The books of a replaced version go with it, but the event log goes on, and lacks the calls that it drops."""
        if replaced.dismantle() and any(part.sends_events for part in successor.parts):
            successor.totals.gaps.count(Gap.RELOAD)

    def _adjust_hooks(self, prepared: Prepared, before: Collection[HookName] | None) -> None:
        """Keep the hooks that still fit, detach the others, and attach what is missing."""
        hooks, deployment = prepared.hooks, prepared.deployment
        assert self._switch
        if outdated := hooks.outdated(prepared.build, unreachable_inodes(prepared.files)):
            deployment.detach(hooks, outdated)
        if not hooks:
            prepared.generation.tell_hooks_gone()
        deployment.tune(prepared.generation, prepared.build)
        kept = set(hooks.names)
        try:
            skipped = hooks.attach_missing(prepared.build, self._switch, self._context)
        except Refused as error:
            if not (hooks and error.reason.leaves_hooks_valid):
                raise
            self._publish_attached(prepared, before, kept, lacks_sites=True)
            raise SitesMissing(error.reason, error.message, *error.hints) from None
        self._publish_attached(replace(prepared, skipped=skipped), before, kept)

    def _switch_over(
        self, prepared: Prepared, replaced: Deployment | None, before: Collection[HookName] | None
    ) -> None:
        """Let new hooks take over from whichever are on."""
        deployment, switch = prepared.deployment, self._switch
        assert switch
        leaving = (replaced or deployment).stored_names(switch)
        old_hooks, deployment.hooks = (replaced or deployment).hooks, prepared.hooks
        # The maps are stored before the journal names them, and the hooks before they are switched on.
        self._context.store.keep(self.spec.name, deployment.holdings(switch, leaving))
        deployment.tune(prepared.generation, prepared.build)
        if not self._hand_over(prepared, old_hooks, has_same_meaning=before is not None):
            deployment.totals.gaps.count(Gap.RELOAD)
        self._publish_attached(prepared, before)
        for part in prepared.generation.parts.values():
            part.hooks_turned_on()
        prepared.hooks.tell_processes()

    def _hand_over(self, prepared: Prepared, old: HookSet | None, has_same_meaning: bool) -> bool:
        """Turn the switch, if new uprobes take over the hits of old ones. False if a hit may have been miscounted."""
        hooks = prepared.hooks
        assert self._switch
        if not (hooks.handover and old):
            return True
        run_first = hooks.runs_before(old, prepared.build)
        if not run_first and not has_same_meaning:
            # A probe that means something else, at other places, has other hits.
            return True
        return hooks.handover.turn(self._switch, hooks.token, run_first)

    def _publish_attached(
        self,
        prepared: Prepared,
        before: Collection[HookName] | None,
        kept: Collection[HookName] | None = None,
        lacks_sites: bool = False,
    ) -> None:
        """The one hand-off that switches the hooks on and shows the loop what they count into.

        `before` are the hooks that were on, if any were. `kept` are those that others have joined, unless the set is
        new, and `lacks_sites` tells that some could not.
        """
        plan, deployment, hooks, switch = prepared.build.plan, prepared.deployment, prepared.hooks, self._switch
        assert switch
        miss_readers, earlier_parts = hooks.miss_readers(self._context), self.view.parts
        self._skipped = [*prepared.skipped, *unreachable_without_hooks(prepared.files, hooks)]
        has_waited = self.view.reason is Reason.BINARY and self.view.totals is None and before is None

        def switch_on() -> None:
            switch.turn_to(hooks.token)
            deployment.totals.gaps.end(self._context.now())
            # The old hooks' events go out before any of the new ones'.
            for part in earlier_parts:
                part.read()
            deployment.totals.make_current(prepared.generation.name)
            deployment.totals.write_journal()
            deployment.misses.follow(miss_readers)

        self._note_skipped_sites(deployment, lacks_sites or plan.skips_sites or bool(self._skipped))
        view = ProbeView(
            self.spec,
            Reason.NONE,
            warnings=self._warnings(plan, hooks, self._skipped),
            chosen=plan.chosen,
            paths=hooks.paths(prepared.build),
        )
        self._publish(view, switch_on)
        self._binaries = self._binaries or BinaryHooks(deployment, switch, self._context, has_waited)
        self._binaries.committed(prepared.build, prepared.files, before, kept)
        if self._binaries.refusals:
            self._note_process_hooks()
        if self._has_missed_a_run and Gap.LATE not in deployment.totals.gaps.counts:
            deployment.totals.gaps.count(Gap.LATE)
        self._has_missed_a_run = False

    def _note_skipped_sites(self, deployment: Deployment, has_skipped_sites: bool) -> None:
        """Count a gap when the probe begins to go without some of its sites. A restart is no such beginning."""
        gaps = deployment.totals.gaps
        had_skipped_sites = Gap.SKIPPED in gaps.counts if self._has_skipped_sites is None else self._has_skipped_sites
        if has_skipped_sites and not had_skipped_sites:
            gaps.count(Gap.SKIPPED)
        self._has_skipped_sites = has_skipped_sites

    def _warnings(self, plan: Plan, hooks: HookSet, skipped: Sequence[ProbeError]) -> tuple[str, ...]:
        causes = list(dict.fromkeys(error.message for error in skipped))
        warnings = [*plan.warnings, *(f"skipped: {cause}" for cause in causes[:_MOST_SKIPS_SHOWN])]
        if not hooks and plan.spec.only and scope.follows_processes(plan):
            lack = "in its scope runs one of its files" if scope.processes_now(plan) else "is in its scope"
            warnings.append(f"no process {lack} now ({plan.spec.only})")
        return (*warnings, *filter(None, [self._store_warning]))

    def _publish(self, view: ProbeView, first: Callable[[], None] = lambda: None) -> None:
        """Show the loop a view, completed with the totals and parts. `first` runs on the loop just before."""
        deployment = self._deployment
        if deployment and deployment.is_of(view.spec):
            view = replace(
                view,
                totals=deployment.totals,
                parts=tuple(deployment.parts),
                misses=deployment.misses if deployment.knows_misses else None,
                map_bytes=functools.partial(_memory_of, [(each, each.locked_bytes) for each in deployment.generations]),
            )
            deployment.is_published = True
        else:
            has_hidden_totals = bool(deployment or self._context.store.inherited(self.spec.name))
            view = replace(view, totals=None, parts=(), misses=None, has_hidden_totals=has_hidden_totals)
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

    def _retire_generations(self) -> bool:
        """Let go of the maps that no hook counts into any more, unless their hits still wait for a name."""
        deployment, before = self._deployment, len(self.generations)
        if deployment and self._generation:
            with contextlib.ExitStack() as retired:
                for generation in deployment.generations:
                    if generation is not self._generation and deployment.retire(generation):
                        retired.callback(generation.close)
                        self._publish(self.view)
        return len(self.generations) < before

    def store(self, is_last_try: bool = True) -> None:
        """Hand its descriptors to systemd. At the last try, warn of what does not fit."""
        deployment, store = self._deployment, self._context.store
        if deployment is None or self._switch is None:
            return
        self._kept = store.keep(self.spec.name, deployment.holdings(self._switch))
        self._note_attached(deployment)
        warning = _STORE_WARNINGS.get(self._kept, "") if store.is_active else ""
        if warning != self._store_warning and (is_last_try or not warning):
            others = [each for each in self.view.warnings if each != self._store_warning]
            self._store_warning = warning
            self._publish(replace(self.view, warnings=(*others, *filter(None, [warning]))))

    def _note_attached(self, deployment: Deployment) -> None:
        """If its hooks will go with this process, the next daemon counts the gap from the last time that this ran."""
        outlast_process = deployment.hooks is None or (self._kept is Kept.HOOKS and not self.has_process_hooks)
        deployment.totals.gaps.note_attached(None if outlast_process else self._context.now())

    def warn(self, warning: str) -> None:
        """Add a warning, which shows until the next `commit`."""
        if warning not in self.view.warnings:
            self._publish(replace(self.view, warnings=(*self.view.warnings, warning)))

    def take_down(self, spec: ProbeSpec, reason: Reason, cause: str, resume_at: float = 0.0) -> None:
        """Detach its hooks, and show why. Its totals stay, and show for as long as `spec` means the same."""
        deployment, self.spec, self._binaries = self._deployment, spec, None
        view = replace(self.view, spec=spec, reason=reason, cause=cause, chosen=(), paths=(), resume_at=resume_at)
        if deployment is None:
            self._publish(view)
            return
        deployment.totals.gaps.begin(_gap_for(reason), self._context.now())
        self._switch_off()
        hooks, deployment.hooks = deployment.hooks, None
        try:
            self._publish(view, lambda: deployment.misses.follow(()))
        finally:
            deployment.retire_hooks(hooks)
        for generation in deployment.generations:
            generation.tell_hooks_gone()
        self.store(is_last_try=False)

    def vacate(self) -> bool:
        """Detach its hooks and the last daemon's, to free a hook that takes one program. False if there are none."""
        has_stored_hooks, has_own_hooks = self.has_stored_hooks, self.has_hooks
        self._context.store.discard_hooks(self.spec.name)
        if has_own_hooks:
            self.take_down(self.spec, Reason.STARTING, "")
        return has_stored_hooks or has_own_hooks

    def _switch_off(self) -> None:
        if self._switch:
            self._switch.turn_to(OFF)

    def remove(self) -> None:
        """Take it out of the kernel and the store, totals and all. The loop must no longer show it."""
        deployment, self._deployment, self.build, self._binaries = self._deployment, None, None, None
        self._switch_off()
        with contextlib.ExitStack() as each_of:
            each_of.callback(self._close_switch)
            each_of.callback(self._context.store.discard, self.spec.name)
            if deployment:
                each_of.callback(deployment.dismantle)

    def follow_cpus(self) -> None:
        """Tell its parts that CPUs have come or gone. Raises OSError."""
        if Topic.CPUS in self.view.topics():
            for part in self.view.parts:
                part.follow_cpus()
            self.store()

    def follow_cgroups(self, cgroups: Mapping[int, bytes]) -> None:
        """Tell its parts of new cgroups."""
        for part in self.view.parts:
            try:
                part.follow_cgroups(cgroups)
            except ProbeError as error:
                self.warn("; ".join((error.message, *error.hints)))

    def run_times(self) -> tuple[int, int]:
        """The nanoseconds that its attached programs have run together, and how often."""
        hooks = self._deployment.hooks if self._deployment else None
        of_each = hooks.statistics() if hooks else []
        return sum(each.run_time_ns for each in of_each), sum(each.runs for each in of_each)

    @property
    def has_process_hooks(self) -> bool:
        """Whether each process gets hooks of its own."""
        return self.plan is not None and scope.follows_processes(self.plan)

    @property
    def has_process_work(self) -> bool:
        """Whether some processes are yet to be looked at, or to be let go."""
        return self._binaries is not None and self._binaries.has_work

    @property
    def waits_for_processes(self) -> bool:
        """Whether some processes are still starting, and must be looked at again."""
        return self._binaries is not None and self._binaries.is_waiting

    def may_attach_to(self, inode: str) -> bool:
        """Whether it lacks hooks in a file, or will need more there."""
        hooks = self._deployment.hooks if self._deployment else None
        return self.has_process_hooks or hooks is None or inode not in hooks.inodes

    def follow_programs(self, news: News, runs: Sequence[FileRun]) -> None:
        """Hook the processes that have come, and count what was run without hooks. Raises ProbeError."""
        if self._binaries is None:
            self._has_missed_a_run |= bool(runs) and self.view.reason is Reason.BINARY and self._deployment is None
        elif self._binaries.follow(news, runs):
            self._note_process_hooks()

    def release_a_process(self) -> None:
        """Let go of one that has gone. Raises ProbeError."""
        if self._binaries and self._binaries.release_one():
            self._note_process_hooks()

    def _note_process_hooks(self) -> None:
        build, deployment = self.build, self._deployment
        assert build and deployment and deployment.hooks is not None and self._binaries
        # Which processes find no room is decided anew as they come and go.
        skipped = [*(error for error in self._skipped if error.reason is not Reason.LIMIT), *self._binaries.refusals]
        self._note_skipped_sites(deployment, build.plan.skips_sites or bool(skipped))
        if (warnings := self._warnings(build.plan, deployment.hooks, skipped)) != self.view.warnings:
            self._publish(replace(self.view, warnings=warnings))
        if self._context.store.is_active and self._binaries.take_has_attached():
            self.store()

    def count_moves(self, files: Files) -> None:
        """Count a gap for each process that has moved probed code, and has not been counted."""
        if self._binaries:
            self._binaries.count_moves(files)

    def detach_stale_hooks(self, identities: Mapping[str, str]) -> bool:
        """Detach the hooks that were made for another content of these inodes. Returns whether it had any."""
        return bool(self._binaries and self._binaries.detach_if(lambda name: is_stale(name, identities)))

    def detach_lost_breakpoints(self, losers: Mapping[str, Collection[int]]) -> bool:
        """The same for the hooks whose breakpoints some processes have lost, which are given by inode."""

        def is_lost(name: HookName) -> bool:
            pids = losers.get(name.inode, ())
            return name.pid in pids if name.pid else bool(pids)

        return bool(self._binaries and self._binaries.detach_if(is_lost))

    def sweep(self) -> None:
        """Do the housekeeping that is too slow for the loop."""
        if deployment := self._deployment:
            for generation in deployment.generations:
                generation.sweep()
            if self._retire_generations():
                self.store()
            self._note_attached(deployment)
            deployment.journal.compact()

    def stop(self) -> None:
        """The Engine is closing. Under systemd the hooks stay on for the next daemon; otherwise they go."""
        if deployment := self._deployment:
            if self._context.store.is_active:
                self.store()
            elif deployment.hooks:
                self._switch_off()
                deployment.hooks.detach(self._context)
            deployment.stop_reading(deployment.generations)
            deployment.with_totals(deployment.read_totals)

    def close(self) -> None:
        """Close this process's descriptors, after `stop` and after the event log is closed."""
        if deployment := self._deployment:
            EventAccount(deployment.journal).close(self._context.bus)
            deployment.close()
        self._deployment = self._binaries = None
        self._close_switch()

    def _close_switch(self) -> None:
        if self._switch:
            self._switch.close()
        self._switch = None
