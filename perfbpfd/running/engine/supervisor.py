"""Making the live probes fit the configuration and the host. All of this runs on the worker."""

from __future__ import annotations

import contextlib
import gc
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from perfbpfd.base.errors import FailedAfterChange, HostError, ProbeError, ProbeState, Reason
from perfbpfd.base.heap import release_memory
from perfbpfd.compiling.compiler.failures import failing_alone
from perfbpfd.compiling.compiler.plan import Plan, Refusals
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.host.facts import Facts
from perfbpfd.host.survey import Files, KnownInodes
from perfbpfd.probes.config.spec import Config, ProbeSpec
from perfbpfd.running.context import Context
from perfbpfd.running.engine import budget, scope
from perfbpfd.running.engine.adoption import stored_inodes
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.diff import Action, Step, diff
from perfbpfd.running.engine.hooks import Refused, is_stale
from perfbpfd.running.engine.memory_limit import MemoryLimit, footprint_held, size_text
from perfbpfd.running.engine.planning import Batch, locations_of
from perfbpfd.running.engine.probe import LiveProbe, Prepared, SitesMissing
from perfbpfd.running.engine.throttle import Backoff
from perfbpfd.running.parts.base import Cost

log = logging.getLogger(__name__)


@dataclass
class Supervised:
    """A live probe, and what it was last planned for."""

    probe: LiveProbe
    files: Files = field(default_factory=dict)
    modules: object = None
    # None if its last attempt has left something undone.
    settings: object = None
    refused: Refusals = field(default_factory=dict)
    backoff: Backoff = field(default_factory=Backoff)


def _sites_text(plan: Plan) -> str:
    return "1 site" if len(plan.sites) == 1 else f"{len(plan.sites)} sites"


def _is_fixed(build: Build) -> bool:
    """Whether a build depends on no more than a Batch compares.

    A glob in a binary may find a debug file, processes come and go, and a sampling event dies with its CPU.
    """
    plan = build.plan
    has_user_glob = any(group.optional and group.hooks[0].point.copy for group in plan.groups)
    is_sampled = any(group.hooks[0].point.sampled_cpu is not None for group in plan.groups)
    return not (build.depends_on_files or plan.spec.only or has_user_glob or is_sampled)


def _memory_limit(limit: int | None, probes: Mapping[str, Supervised], batch: Batch) -> MemoryLimit:
    """The limit, with the room that these probes hold."""
    held = {name: footprint_held(each.probe.generations, batch.facts) for name, each in probes.items()}
    return MemoryLimit(limit, batch.facts, held)


class Supervisor:
    """Owns the live probes. `probes` is replaced whole at each reload, so other threads may look at it."""

    def __init__(self, context: Context, board: Board, builder: Builder, progress: Callable[[str], None]) -> None:
        self.probes: dict[str, Supervised] = {}
        self._context = context
        self._board = board
        self._builder = builder
        self._progress = progress
        self._max_memory: int | None = None
        # Probes that a reload removes. They go last, or sooner if their room is needed.
        self._leaving: list[LiveProbe] = []
        self._has_garbage = False
        # It is told of the binaries that probes name, after they were found and before any is hooked.
        self.on_files_found: Callable[[Iterable[Files], Sequence[ProbeSpec]], None] = lambda files, specs: None

    def known_inodes(self, new_specs: Sequence[ProbeSpec] = ()) -> KnownInodes:
        """The files that were found for the probes, and those that the last daemon had found for these."""
        known: dict[str, set[str]] = defaultdict(set)
        for each in self.probes.values():
            for location, found in each.files.items():
                known[location] |= found.inodes
        for spec in filter(locations_of, new_specs):
            for location, inodes in stored_inodes(spec, self._context.store).items():
                known[location].update(inodes)
        return known

    def _batch(self, specs: Sequence[ProbeSpec], refused: Mapping[str, Refusals], facts: Facts | None = None) -> Batch:
        facts = facts or Facts(known_inodes=self.known_inodes(specs))
        batch = Batch(specs, refused, self._builder, self._progress, facts)
        copies = (copy for files in batch.files.values() for found in files.values() for copy in found.copies)
        self.detach_stale_hooks({copy.inode: copy.identity for copy in copies})
        self.on_files_found(batch.files.values(), [spec for spec in specs if batch.files[spec.name]])
        return batch

    def detach_stale_hooks(self, identities: Mapping[str, str]) -> list[LiveProbe]:
        """Detach all hooks that were made for another content of these inodes. Returns the probes that had any.

        None may be left when a new one comes, since the kernel keeps the old instruction while a place has any hook.
        """
        if not identities:
            return []
        self._context.store.discard_hooks_if(lambda name: is_stale(name, identities))
        return [probe for probe in self.all_probes() if probe.detach_stale_hooks(identities)]

    def release_planning_memory(self) -> None:
        """Planning reads megabytes of BTF and symbols. Give them back, if any probe has been planned or removed.

        Collecting stops all threads, for a fifth of a second with 512 probes.
        """
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()
            release_memory()

    def apply(self, config: Config, is_first: bool, accepted: Callable[[], None]) -> None:
        """Run its probes, and no others.

        It raises ProbeError or HostError if it refuses them, and then nothing has changed. `accepted` is called
        once it is past that point, before any hit goes to a new probe. After it, only FailedAfterChange is raised.
        """
        specs = config.probes
        steps = diff((each.probe.spec for each in self.probes.values()), specs)
        removed = [self.probes[step.spec.name].probe for step in steps if step.action is Action.REMOVE]
        steps = [step for step in steps if step.action is not Action.REMOVE]
        probes = {
            spec.name: self.probes.get(spec.name) or Supervised(LiveProbe(spec, self._context, self._board))
            for spec in specs
        }
        refused = {step.spec.name: probes[step.spec.name].refused for step in steps if step.action.keeps_totals}
        batch = self._batch(specs, refused)
        settled = {step.spec.name: plan for step in steps if (plan := self._plan_that_stands(step, batch))}
        steps = [step for step in steps if step.spec.name not in settled]
        self._has_garbage |= bool(steps or removed)
        # A probe that is running has its room before any that is new.
        by_claim = sorted(steps, key=lambda step: not self._is_running(step))
        memory = _memory_limit(config.max_memory, probes, batch)
        batch.build([step.spec for step in by_claim], list(settled.values()), memory)
        self._refuse_if_unfit(steps, batch, is_first)
        if memory.total > memory.limit and config.max_memory != self._max_memory:
            message = f"the probes that are running can take {size_text(memory.total)} of kernel memory"
            raise ProbeError(Reason.LIMIT, message, "raise max_memory, or remove or shrink some of them")

        vital = {step.spec.name for step in steps if self._must_succeed(step)}
        with contextlib.ExitStack() as undo:
            prepared: dict[str, Prepared] = {}
            for step in steps:
                name = step.spec.name
                if name in vital and (ready := self._prepare_ahead(probes[name].probe, step, batch)):
                    prepared[name] = ready
                    undo.enter_context(ready.undo)
            accepted()
            self.probes, self._leaving, self._max_memory = probes, removed, config.max_memory
            self._context.loop.call(lambda: self._board.show_only(list(probes)))
            failures = [self._take_step(step, batch, prepared.get(step.spec.name)) for step in steps]

        self._remove_leaving()
        self._builder.keep_only(probes)
        for each in probes.values():
            each.probe.store()
        for step, failure in zip(steps, failures, strict=True):
            if failure and step.spec.name in vital:
                raise FailedAfterChange(failure)

    def _plan_that_stands(self, step: Step, batch: Batch) -> Plan | None:
        """The plan of a probe for which planning again could only give the same, since nothing has changed."""
        if step.action is not Action.KEEP:
            return None
        supervised = self.probes[step.spec.name]
        probe, planned_for = supervised.probe, (supervised.settings, supervised.modules, supervised.files)
        if probe.build is None or planned_for != (batch.settings, batch.modules, batch.files[step.spec.name]):
            return None
        is_whole = probe.state is ProbeState.ATTACHED and probe.view.warnings == probe.build.plan.warnings
        return probe.plan if is_whole and _is_fixed(probe.build) else None

    def _is_running(self, step: Step) -> bool:
        """Whether the step is for a probe that has its hooks, or is to have them back after a pause."""
        states = (ProbeState.ATTACHED, ProbeState.SUSPENDED)
        return step.action is not Action.ADD and self.probes[step.spec.name].probe.state in states

    def _must_succeed(self, step: Step) -> bool:
        """Whether the configuration stands or falls with this step. No edit may cost a running probe its hooks."""
        return step.spec.required or (step.action is not Action.KEEP and self._is_running(step))

    def _refuse_if_unfit(self, steps: Sequence[Step], batch: Batch, is_first: bool) -> None:
        """Raise the error that must stop this configuration before anything is attached, if there is one."""
        failed = [(step, error) for step in steps if isinstance(error := batch.results[step.spec.name], ProbeError)]
        lacks_pmu = [error for _, error in failed if error.reason is Reason.NO_PMU]
        if is_first and lacks_pmu and len(lacks_pmu) == len(steps):
            raise HostError(lacks_pmu[0].message)
        for step, error in failed:
            # These can come of an edit outside the probe's own entry, as in a header that it includes.
            may_be_a_mistake = error.reason in (Reason.MISMATCH, Reason.COMPILE, Reason.LIMIT)
            if self._must_succeed(step) or (may_be_a_mistake and self._is_running(step)):
                raise error
        for step in filter(self._is_running, steps):
            probe, build = self.probes[step.spec.name].probe, batch.results[step.spec.name]
            has_new_scope = step.spec.only not in (None, probe.spec.only)
            if has_new_scope and probe.has_hooks and isinstance(build, Build) and not any(scope.groups_now(build.plan)):
                message, remedy = f"no process is in its new scope ({step.spec.only})", "check `only`, or start one"
                raise ProbeError(Reason.ABSENT, message, remedy).at(step.spec.place, step.spec.name)

    def _prepare_ahead(self, probe: LiveProbe, step: Step, batch: Batch) -> Prepared | None:
        """Prepare a probe while the configuration can still be refused. None if that has to wait. Raises ProbeError."""
        if self._stays_suspended(probe, step):
            return None
        try:
            return self._prepare(probe, step.spec, batch, may_miss_hits=False)
        except Refused as error:
            # A hook that takes only one program may be held by the probe's old version.
            if step.spec.required or not error.is_occupied:
                raise
            return None

    @staticmethod
    def _stays_suspended(probe: LiveProbe, step: Step) -> bool:
        is_the_same = step.action.keeps_totals and step.spec.max_rate == probe.spec.max_rate
        return probe.state is ProbeState.SUSPENDED and is_the_same

    def _take_step(self, step: Step, batch: Batch, prepared: Prepared | None) -> ProbeError | None:
        """Bring one probe up to date. One that was running and loses its hooks over that gets its old version back."""
        supervised = self.probes[step.spec.name]
        probe, old_files = supervised.probe, supervised.files
        if self._stays_suspended(probe, step):
            probe.take_down(step.spec, probe.view.reason, probe.view.cause, probe.view.resume_at)
            return None
        was_running = probe.build if step.action is not Action.KEEP and probe.state is ProbeState.ATTACHED else None
        failure = self._bring_up(step, batch, prepared)
        if was_running and probe.state is not ProbeState.ATTACHED:
            log.warning('probe "%s": going back to its old version', step.spec.name)
            batch.results[step.spec.name], batch.files[step.spec.name] = was_running, old_files
            self._bring_up(Step(Action.KEEP, was_running.plan.spec), batch)
        return failure

    def _bring_up(self, step: Step, batch: Batch, prepared: Prepared | None = None) -> ProbeError | None:
        """Make one probe run its build. If it cannot, it shows why, and the error is returned."""
        spec, supervised = step.spec, self.probes[step.spec.name]
        probe, failure = supervised.probe, None
        was_attached = probe.state is ProbeState.ATTACHED and step.action.keeps_totals
        chosen_before = probe.view.chosen
        try:
            prepared = prepared or self._prepare(probe, spec, batch, may_miss_hits=True)
        except ProbeError as error:
            failure = error
            self._fail(probe, step, error, could_be_built=isinstance(batch.results[spec.name], Build))
        else:
            try:
                with failing_alone(spec):
                    probe.commit(prepared)
            except SitesMissing as error:
                failure = error
                probe.warn(f"it goes on without some of its sites: {error.message}")
            except ProbeError as error:
                failure = error
                self._take_down(probe, spec, error)
                if isinstance(error, Refused) and error.choice:
                    batch.build_without(spec, error.choice, error)
                    return self._bring_up(Step(Action.KEEP, spec), batch)
            else:
                if not was_attached:
                    log.info('probe "%s": attached at %s', spec.name, _sites_text(prepared.build.plan))
                if chosen_before and probe.view.chosen != chosen_before:
                    log.warning('probe "%s": `any` has now chosen %s', spec.name, " and ".join(probe.view.chosen))
        supervised.settings = None if failure else batch.settings
        supervised.refused = {} if failure else batch.refused[spec.name]
        # After a temporary shortage it is left as planned for the old host, so that it is tried again.
        if not (failure and probe.state is ProbeState.ATTACHED):
            supervised.modules = batch.modules
            supervised.files = batch.files[spec.name]
        return failure

    def _prepare(self, probe: LiveProbe, spec: ProbeSpec, batch: Batch, may_miss_hits: bool) -> Prepared:
        """Prepare a probe for the first of its alternatives under `any` that attaches. Raises ProbeError.

        With `may_miss_hits`, probes that are leaving may be removed early, and this one's old hooks may be detached.
        """
        while isinstance(build := batch.results[spec.name], Build):
            self._progress(f"attaching {spec.name}: {_sites_text(build.plan)}")
            try:
                with failing_alone(spec):
                    if may_miss_hits and self._leaving and self._shortage(probe, build, batch.facts):
                        self._remove_leaving()
                    if shortage := self._shortage(probe, build, batch.facts):
                        raise shortage
                    return probe.prepare(build, batch.facts, batch.files[spec.name])
            except Refused as error:
                if error.is_occupied and may_miss_hits and probe.vacate():
                    continue
                if error.choice is None or error.reason is Reason.RESOURCES:
                    raise
                batch.build_without(spec, error.choice, error)
        raise build

    def _shortage(self, probe: LiveProbe, build: Build, facts: Facts) -> ProbeError | None:
        """Why a build does not fit the process's limits, in the place of the last one or for a moment beside it."""
        needed = budget.cost(build, facts)
        if probe.build:
            own = budget.cost(probe.build, facts)
        else:
            own = Cost(descriptors=len(self._context.store.inherited(probe.spec.name)))
        keeps_its_hooks = probe.can_keep_its_hooks(build)
        if keeps_its_hooks and needed.descriptors <= own.descriptors and needed.locked_bytes <= own.locked_bytes:
            return None
        generations = (generation for each in self.all_probes() for generation in each.generations)
        locked = sum(generation.locked_bytes for generation in generations) if needed.locked_bytes else 0
        error = budget.shortage(needed, own, locked, facts, budget.SPARE_DESCRIPTORS)
        if probe.build and not (error or keeps_its_hooks):
            return budget.shortage(needed, Cost(), locked, facts, budget.LEAST_SPARE_DESCRIPTORS)
        return error

    def _remove_leaving(self) -> None:
        while self._leaving:
            self._leaving.pop().remove()

    def _fail(self, probe: LiveProbe, step: Step, error: ProbeError, could_be_built: bool) -> None:
        """Deal with a probe that could not be prepared."""
        if probe.state is ProbeState.ATTACHED and (error.reason.leaves_hooks_valid or step.action is not Action.KEEP):
            probe.warn(f"it goes on as it was, since it cannot be brought up to date: {error.message}")
            return
        # What the last daemon left goes on counting for the next try, unless this host has no place for it.
        if not (could_be_built or error.reason.leaves_hooks_valid or error.reason is Reason.LIMIT):
            probe.take_up_stored_totals(step.spec, error.reason)
        if probe.has_stored_hooks:
            error.hints += ("what the last daemon ran under this name goes on counting, until a reload takes it up",)
        self._take_down(probe, step.spec, error)

    @staticmethod
    def _take_down(probe: LiveProbe, spec: ProbeSpec, error: ProbeError) -> None:
        if (probe.state, probe.view.cause) != (error.state, error.cause):
            log.log(logging.ERROR if error.state is ProbeState.FAILED else logging.WARNING, "%s", error)
        probe.take_down(spec, error.reason, error.cause)

    def refresh(self, concerns: Callable[[Supervised], bool], facts: Facts | None = None) -> None:
        """Plan some probes again, because the host has changed. Suspended ones are planned when they resume.

        It raises HostError or ProbeError if some must be tried again later, and those then run on as they were.
        """
        chosen = [each for each in self.probes.values() if each.probe.state is not ProbeState.SUSPENDED]
        self._replan(list(filter(concerns, chosen)), facts)

    def resume(self) -> None:
        """Try again the suspended probes whose pause is over."""
        suspended = [each for each in self.probes.values() if each.probe.state is ProbeState.SUSPENDED]
        try:
            self._replan([each for each in suspended if each.backoff.resume_at <= self._context.now()])
        except (HostError, ProbeError) as error:
            log.error("cannot resume a suspended probe: %s", error)

    def _replan(self, chosen: Sequence[Supervised], facts: Facts | None = None) -> None:
        if not chosen:
            return
        specs = [each.probe.spec for each in chosen]
        refused = {each.probe.spec.name: each.refused for each in chosen}
        others = [each.probe.plan for name, each in self.probes.items() if name not in refused and each.probe.plan]
        batch = self._batch(specs, refused, facts)
        batch.build(specs, others, _memory_limit(self._max_memory, self.probes, batch))
        failures = [self._bring_up(Step(Action.KEEP, spec), batch) for spec in specs]
        del batch, facts
        self._has_garbage = True
        self.release_planning_memory()
        for each in chosen:
            each.probe.store()
        for each, failure in zip(chosen, failures, strict=True):
            if failure and each.probe.state is ProbeState.ATTACHED:
                raise failure

    def suspend(self, name: str, rate: float) -> None:
        """Detach a probe for a while, unless a reload has meanwhile allowed its rate."""
        supervised = self.probes.get(name)
        if supervised is None or supervised.probe.state is not ProbeState.ATTACHED:
            return
        spec, backoff = supervised.probe.spec, supervised.backoff
        if spec.max_rate and rate > spec.max_rate:
            backoff.suspend(self._context.now())
            cause = (
                f"{rate:,.0f} hits per second is over max_rate ({spec.max_rate:,}); "
                f"trying again in {backoff.pause:.0f} s"
            )
            log.warning('probe "%s": suspended: %s', name, cause)
            supervised.probe.take_down(spec, Reason.MAX_RATE, cause, backoff.resume_at)

    def all_probes(self) -> list[LiveProbe]:
        """With those that a reload which was cut short had yet to remove."""
        return [*(each.probe for each in self.probes.values()), *self._leaving]

    def stop(self) -> None:
        """The first half of closing, after which no event is published any more."""
        with contextlib.ExitStack() as each_of:
            for probe in reversed(self.all_probes()):
                each_of.callback(probe.stop)
                if probe.plan:
                    each_of.callback(self._progress, f"detaching {probe.spec.name}: {_sites_text(probe.plan)}")
