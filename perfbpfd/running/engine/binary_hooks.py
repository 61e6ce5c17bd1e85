"""Keeping one probe's hooks in binaries up with the host's processes, and counting the gaps where they lag behind."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from perfbpfd.base.errors import Gap, ProbeError, Reason
from perfbpfd.compiling.compiler.plan import SiteHooks
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.host import inodes, processes
from perfbpfd.host.processes import Scope
from perfbpfd.host.program_news import News
from perfbpfd.host.survey import UNKNOWN, Files
from perfbpfd.host.task_records import Ended, Forked
from perfbpfd.running.context import Context
from perfbpfd.running.engine import scope
from perfbpfd.running.engine.blind_spots import BlindSpots
from perfbpfd.running.engine.coverage import Coverage, FileRun
from perfbpfd.running.engine.deployment import Deployment
from perfbpfd.running.engine.hooks import HookSet, Refused
from perfbpfd.running.engine.switch import Switch
from perfbpfd.running.state.names import HookName

# For so many seconds after its first workers, a new process of Node's may yet start the thread that lasts.
LONGEST_START = 0.25


def unreachable_without_hooks(files: Files, hooks: HookSet) -> list[ProbeError]:
    """Why a probe goes without each of the files that processes run, and that it can no longer hook."""
    hooked = hooks.inodes
    lacking = {words for found in files.values() for inode, words in found.unreachable.items() if inode not in hooked}
    return [ProbeError(Reason.BINARY, words) for words in sorted(lacking)]


def unreachable_inodes(files: Files) -> set[str]:
    """The files whose hooks stay although no plan has them, since they could not be attached again."""
    return {inode for found in files.values() for inode in found.unreachable} - {UNKNOWN}


class BinaryHooks:
    """It lasts from the moment at which a probe's hooks go on until they go off. The worker owns it."""

    def __init__(self, deployment: Deployment, switch: Switch, context: Context, has_waited: bool) -> None:
        """`has_waited` if the probe has never had a file, so that the runs before this moment are gaps too."""
        self._deployment = deployment
        self._switch = switch
        self._context = context
        self._has_waited = has_waited
        self._coverage = Coverage(began=0 if has_waited else time.monotonic_ns())
        self._is_new = True
        self._has_read_members = self._has_attached = False
        # Processes to look at, processes whose hooks are yet to be detached, and those with moved code.
        self._unhooked_runs: list[FileRun] = []
        self._leaving: set[int] = set()
        self._movers: set[int] = set()
        # By process, why some of its hooks are missing.
        self._refusals: dict[int, list[ProbeError]] = {}
        # By process, the functions that do the probe's work unseen.
        self._unseen: dict[int, list[ProbeError]] = {}
        self._blind_spots = BlindSpots()
        # The processes whose hooks are tied to a thread that may end before their last hits.
        self._may_outlive_hooks: set[int] = set()
        # The processes whose hooks wait for a thread that lasts, each with the time at which that wait ends.
        self._starting: dict[int, float] = {}

    @property
    def _hooks(self) -> HookSet:
        assert self._deployment.hooks is not None
        return self._deployment.hooks

    @property
    def has_work(self) -> bool:
        return bool(self._leaving or self._unhooked_runs)

    @property
    def is_waiting(self) -> bool:
        """Whether `follow` must be called again soon, even without news."""
        return bool(self._starting)

    @property
    def refusals(self) -> list[ProbeError]:
        """Why some processes lack hooks."""
        return [error for errors in (*self._refusals.values(), *self._unseen.values()) for error in errors]

    def take_has_attached(self) -> bool:
        """Whether it has hooked a process since the last call."""
        has_attached, self._has_attached = self._has_attached, False
        return has_attached

    def _count(self, reason: Gap, gaps: int) -> None:
        if gaps:
            self._deployment.totals.gaps.count(reason, gaps)

    def committed(
        self, build: Build, files: Files, before: Collection[HookName] | None, kept: Collection[HookName] | None
    ) -> None:
        """The hooks are now those of this build. `before` are those that were on until now, unless there was a pause.

        `kept` are those of them that have stayed, unless the set is new.
        """
        self._build, self._files = build, files
        self._per_process = scope.inodes_per_process(build.plan)
        self._planned = {inode for found in files.values() for inode in found.inodes}
        self._offsets: dict[str, set[int]] = defaultdict(set)
        for point in (hook.point for group in build.plan.groups for hook in group.hooks):
            if point.copy:
                self._offsets[point.copy.inode].add(point.offset)
        self._count(Gap.LATE, self._gaps_of_new_hooks(before, kept))
        self._deployment.totals.gaps.note_inodes({location: sorted(found.inodes) for location, found in files.items()})
        hooked, own_scope = {name.pid for name in self._hooks.names}, scope.scope_of(build.plan.spec)
        self._leaving.clear()
        self._starting.clear()
        is_restart = self._is_new and before is not None
        if is_restart and self._per_process and not (own_scope and own_scope.kind == "pid"):
            # Processes may have come and gone while no daemon listened.
            self._count(Gap.RESTART, 1)
        if self._per_process and own_scope:
            for pid in self._coverage.processes.keys() - processes.members(own_scope):
                self._let_go(pid)
        for pid in hooked.intersection(self._coverage.processes):
            self._note_threads(pid)
        self._unhooked_runs = [
            FileRun(location, inode, pid, time.monotonic_ns())
            for location, found in files.items()
            for inode in self._per_process
            for pid in found.users.get(inode, set()) - hooked
        ]
        self._refusals, self._unseen, self._has_read_members = {}, {}, False
        for pid in processes.members(own_scope) if own_scope and build.plan.spec.gap_if_present else ():
            self._look_for_blind_spots(pid)
        # The last daemon has counted those that it knew of.
        self.count_moves(files, is_counted=self._is_new and Gap.MOVED in self._deployment.totals.gaps.counts)
        self._is_new = False

    def _look_for_blind_spots(self, pid: int) -> None:
        self._unseen[pid] = self._blind_spots.of(pid, self._build.plan.spec, self._planned)

    def _gaps_of_new_hooks(self, before: Collection[HookName] | None, kept: Collection[HookName] | None) -> int:
        coverage, now = self._coverage, self._hooks.names
        used = {inode for found in self._files.values() for inode in found.users}
        if self._is_new and self._has_waited:
            return coverage.attached(now, self._planned - used)
        # The hooks of 0.1.0 do not tell their files.
        if before is None or (self._is_new and kept is None and not any(name.file for name in before)):
            coverage.take_over(now)
            return 0
        if self._is_new:
            coverage.take_over(before)
        places_before, places_now = ({(it.file, it.pid, it.thread) for it in each} for each in (before, now))
        coverage.detached(name for name in before if (name.file, name.pid, name.thread) not in places_now)
        coverage.keep_files(self._planned)
        # Nobody has listened for the runs of a file that came while no daemon ran.
        gaps = coverage.attached(now, () if self._is_new else self._planned - used)
        added = () if kept is None else set(now).difference(kept)
        return gaps + any(not name.file or (name.file, name.pid, name.thread) in places_before for name in added)

    def detach_if(self, is_unfit: Callable[[HookName], bool], pid: int = 0) -> bool:
        """Detach all the hooks of some files, for all processes or for one. Returns whether there were any."""
        names = set(filter(is_unfit, self._hooks.of_process(pid) if pid else self._hooks.names))
        if names:
            self._deployment.detach(self._hooks, names)
            self._coverage.detached(names)
        return bool(names)

    def count_moves(self, files: Files, is_counted: bool = False) -> None:
        """Count the processes that a look at the host has found to have moved probed code."""
        moves = [(location, move) for location, found in files.items() for move in found.moves]
        runs = [FileRun(location, move.inode, move.pid, 0, move.offsets) for location, move in moves]
        new_movers = self._movers_in(runs) - self._movers
        self._movers = {pid for pid in self._movers if processes.is_alive(pid)} | new_movers
        self._count(Gap.MOVED, 0 if is_counted else len(new_movers))

    def _movers_in(self, runs: Iterable[FileRun]) -> set[int]:
        def is_probed(run: FileRun) -> bool:
            return any(offset in moved for moved in run.moved for offset in self._offsets.get(run.inode or "", ()))

        has_scope = self._build.plan.spec.only is not None
        return {run.pid for run in runs if is_probed(run) and (not has_scope or self._coverage.knows(run.pid))}

    def follow(self, news: News, runs: Sequence[FileRun]) -> bool:
        """Take in what has happened. Returns whether some process's hooks may have changed. Raises ProbeError."""
        has_scope = self._build.plan.spec.only is not None
        runs, self._unhooked_runs = [*self._unhooked_runs, *runs], []
        of_processes: list[FileRun] = []
        of_files: dict[tuple[str, str | None], FileRun] = {}
        for run in (run for run in runs if not run.moved):
            if run.inode in self._per_process or (has_scope and run.inode not in self._planned):
                of_processes.append(run)
            elif not has_scope:
                of_files.setdefault((run.location, run.inode), run)
        self._count(Gap.LATE, sum(self._coverage.file_ran(run, self._planned) for run in of_files.values()))
        self._count(Gap.LATE, bool(self._files and news.has_lost_records))
        has_changed = bool(self._per_process) and self._follow_processes(news, of_processes)
        new_movers = self._movers_in(runs) - self._movers
        self._movers |= new_movers
        self._count(Gap.MOVED, len(new_movers))
        return has_changed

    def _follow_processes(self, news: News, runs: Sequence[FileRun]) -> bool:
        coverage, own_scope, anchors = self._coverage, scope.scope_of(self._build.plan.spec), self._hooks.threads
        ends = [task for task in news.tasks if isinstance(task, Ended)]
        forks = [task for task in news.tasks if isinstance(task, Forked)]
        ended_anchors = {task.thread for task in ends if task.thread in anchors}
        changed = {anchors[thread] for thread in ended_anchors} | {run.pid for run in runs}
        if own_scope:
            changed |= self._follow_members(own_scope, news)
        else:
            changed |= self._follow_runners(forks, runs) | {task.pid for task in ends if task.thread == task.pid}
        if scope.any_waits_for_start(self._build.plan):
            changed |= {task.pid for task in forks if not self._hooks.of_process(task.pid)}
        if news.has_lost_records:
            for pid in scope.processes_now(self._build.plan):
                coverage.process_came(pid)
            changed.update(coverage.processes)
        self._count(Gap.LATE, sum(map(coverage.process_ran, runs)))
        changed = changed.union(self._starting).intersection(coverage.processes)
        with inodes.held():
            for pid in sorted(changed):
                self._update(pid, ended_anchors)
        return bool(changed)

    def _follow_members(self, own_scope: Scope, news: News) -> set[int]:
        """Take in who has joined or left the scope of `only`, and return those that have joined."""
        coverage = self._coverage
        self._count(Gap.LATE, own_scope in news.missed_in)
        if own_scope not in news.ended_in and self._has_read_members:
            return set()
        self._has_read_members = True
        present = processes.members(own_scope)
        came = present.difference(coverage.processes)
        self._count(Gap.LATE, sum(coverage.process_ended(*each) for each in news.ended_in.get(own_scope, {}).items()))
        for pid in coverage.processes.keys() - present:
            self._let_go(pid)
        for pid in came:
            coverage.process_came(pid)
        return came

    def _follow_runners(self, forks: Iterable[Forked], runs: Iterable[FileRun]) -> set[int]:
        """Without `only`: take in who has begun to run a file that waits for their start, and return the children."""
        coverage = self._coverage
        # A child has its parent's code without mapping it.
        children = {task.pid for task in forks if task.thread == task.pid and self._hooks.of_process(task.parent)}
        for pid in children.union(run.pid for run in runs):
            coverage.process_came(pid)
        self._count(Gap.LATE, sum(map(coverage.process_missed_hits, children)))
        return children

    def _note_threads(self, pid: int) -> None:
        self._may_outlive_hooks.discard(pid)
        if scope.any_waits_for_start(self._build.plan):
            lasting = scope.lasting_thread(pid)
            if {name.thread for name in self._hooks.of_process(pid)} - {pid, lasting.id if lasting else pid}:
                self._may_outlive_hooks.add(pid)

    def _let_go(self, pid: int) -> None:
        if pid in self._may_outlive_hooks:
            self._may_outlive_hooks.remove(pid)
            self._count(Gap.LATE, self._coverage.process_missed_hits(pid))
        self._coverage.process_left(pid)
        self._refusals.pop(pid, None)
        self._unseen.pop(pid, None)
        self._starting.pop(pid, None)
        self._leaving.add(pid)

    def _without_early_groups(self, pid: int, groups: list[SiteHooks]) -> list[SiteHooks]:
        """Moving hooks from a worker to the lasting thread leaves a hole of a tenth of a second. Waiting takes less."""
        now, others = time.monotonic(), [group for group in groups if not scope.waits_for_start(group)]
        end = self._starting.pop(pid, now + LONGEST_START)
        has_such_hooks = any(name.thread != pid for name in self._hooks.of_process(pid))
        if len(others) == len(groups) or has_such_hooks or now >= end or scope.are_on_lasting_thread(groups, pid):
            return groups
        self._starting[pid] = end
        return others

    def _update(self, pid: int, ended_threads: Collection[int] = ()) -> None:
        """Give a process the hooks that it should have."""
        hooks, build, coverage = self._hooks, self._build, self._coverage
        groups = self._without_early_groups(pid, list(scope.groups_of(build.plan, pid)))
        if not (groups or processes.is_alive(pid)):
            # Under `only`, one that has ended unhooked may have had hits that no run tells of, as a fork has.
            has_had_hooks = bool(hooks.of_process(pid))
            self._count(Gap.LATE, 0 if has_had_hooks or not build.plan.spec.only else coverage.process_missed_hits(pid))
            self._let_go(pid)
            return
        self._leaving.discard(pid)
        wanted, kept = hooks.names_of(groups, build), unreachable_inodes(self._files)
        has_lost_hooks = self.detach_if(lambda name: name.thread in ended_threads, pid)
        self.detach_if(lambda name: name not in wanted and name.inode not in kept, pid)
        self._has_attached |= not wanted.issubset(hooks.of_process(pid))
        try:
            refusals = hooks.attach_groups(groups, build, self._switch, self._context)
        except Refused as error:
            refusals = [error]
        self._refusals.pop(pid, None)
        if refusals:
            self._refusals[pid] = refusals
        self._look_for_blind_spots(pid)
        own = hooks.of_process(pid)
        self._note_threads(pid)
        # The process may have ended in the middle of that.
        lacks_hooks = has_lost_hooks or not wanted.issubset(own)
        self._count(Gap.LATE, coverage.attached(own) + (coverage.process_missed_hits(pid) if lacks_hooks else 0))

    def release_one(self) -> bool:
        """Detach the hooks of one process that has gone, if there is one. The kernel takes its time over that."""
        while self._leaving:
            pid = self._leaving.pop()
            if self._hooks.of_process(pid):
                self._hooks.detach_process(self._context, pid)
                # One that found no room may fit now.
                for waiting in list(self._refusals)[:1]:
                    self._update(waiting)
                return True
        return False
