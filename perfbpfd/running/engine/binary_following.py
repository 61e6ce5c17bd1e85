"""Following the binaries that probes name, and the processes that run them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping

from perfbpfd.base.errors import HostError, ProbeError, ProbeState
from perfbpfd.host import binaries, inodes, locations, maps
from perfbpfd.host.facts import Facts
from perfbpfd.host.file_watch import changed_paths, have_changed
from perfbpfd.host.inodes import Stamp
from perfbpfd.host.program_news import Interests, Listener, News
from perfbpfd.host.runs import Run
from perfbpfd.host.survey import Files, Found
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.running.context import Context
from perfbpfd.running.engine import scope
from perfbpfd.running.engine.coverage import FileRun
from perfbpfd.running.engine.probe import LiveProbe
from perfbpfd.running.engine.supervisor import Supervised, Supervisor

# How often to look for what the kernel does not tell: mounts and remote changes, and moves to another cgroup.
_PATHS_EVERY, _SCOPES_EVERY = 10.0, 1.0
# How often to look whether a starting process has the thread that its hooks wait for.
_STARTS_EVERY = 0.01
# A file that was written this recently may not be whole yet. A look waits for that, but no longer than the second.
_SETTLING, _LONGEST_SETTLING = 0.1, 2.0
# Looks at all processes may take one part in so many of a CPU, as far as the longest pause allows.
# What they leave unused is saved up, for so many seconds.
_PAUSE_PER_CPU_SECOND, _LONGEST_PAUSE, _MOST_SAVED = 50, 10.0, 30.0
# How many seconds a look waits for the listener to catch up.
_LISTENER_PATIENCE = 2.0


def _newest(all_files: Iterable[Files]) -> dict[str, Found]:
    pairs = (pair for files in all_files for pair in files.items())
    return dict(sorted(pairs, key=lambda pair: pair[1].time))


def _is_outdated(probe: LiveProbe, planned: Found, found: Found) -> bool:
    """Whether a probe needs another plan for what is behind one of its locations now."""
    identities = [{(copy.identity, copy.own) for copy in each.copies} for each in (planned, found)]
    if identities[0] != identities[1] or planned.unreachable.keys() != found.unreachable.keys():
        return True
    if probe.state is not ProbeState.ATTACHED:
        return planned.views != found.views
    # A path through a process ends with it, which matters for a file that will be opened again.
    paths = {copy.inode: copy.path for copy in found.copies}
    return any(copy.path != paths[copy.inode] and probe.may_attach_to(copy.inode) for copy in planned.copies)


def _is_being_written(location: str, found: Found) -> bool:
    stamps = map(Stamp.at, {*locations.ways_under(binaries.home_roots(), location), *found.views})
    return any(stamp and 0 <= time.time() - stamp.modified / 1e9 < _SETTLING for stamp in stamps)


def _has_lost_breakpoints(pid: int, inode: str) -> bool:
    """A breakpoint makes its page the process's own, and truncating the file takes such pages away."""
    starts = {start for start, mapped in inodes.mapped_by(pid).items() if mapped == inode}
    return bool(starts) and starts.isdisjoint(maps.code_with_own_pages(pid))


class BinaryFollower:
    """Has the worker act on the listener's news. `on_worker` queues a job under a name."""

    def __init__(
        self, context: Context, supervisor: Supervisor, on_worker: Callable[[str, Callable[[], None]], None]
    ) -> None:
        self.listener = Listener()
        self._context = context
        self._supervisor = supervisor
        self._on_worker = on_worker
        self._interests = Interests()
        self._news: deque[News] = deque()
        self._timers: set[str] = set()
        # What waits for the next look: since when, the runs of files that are not known, and the written files.
        self._look_wanted_at: float | None = None
        self._unknown_runs: list[Run] = []
        self._written: set[str] = set()
        self._rewritten: set[str] = set()
        self._next_look = 0.0
        self._has_given_up_look = False
        # The probes that have lost hooks to a write, and need new ones even if the file is as it was.
        self._unhooked: set[LiveProbe] = set()

    @property
    def is_needed(self) -> bool:
        return bool(self._interests.files)

    def _probes(self) -> list[Supervised]:
        return [each for each in self._supervisor.probes.values() if each.files]

    def aim(self, new_files: Iterable[Files] = (), new_specs: Collection[ProbeSpec] = ()) -> None:
        """On the worker: listen for what the probes need now, and for these that are about to be attached."""
        probes, earlier = self._probes(), self._interests
        files = _newest([*(each.files for each in probes), *new_files])
        files = _newest([files, {location: it for location, it in earlier.files.items() if location in files}])
        scopes = frozenset(filter(None, map(scope.scope_of, (*(each.probe.spec for each in probes), *new_specs))))
        has_process_hooks = bool(new_specs) or any(each.probe.has_process_hooks for each in probes)
        interests = Interests(files, scopes, has_process_hooks)
        if interests != earlier or any(found is not earlier.files[location] for location, found in files.items()):
            self._interests = interests
            self.listener.aim(interests)
        if files:
            self._later("paths", _PATHS_EVERY, self._check_paths)
        if scopes:
            self._later("scopes", _SCOPES_EVERY, self._check_scopes)
        if any(each.probe.has_process_work for each in probes):
            self._on_worker("programs", self._follow)

    def _later(self, name: str, seconds: float, job: Callable[[], None]) -> None:
        """Have the worker run a job, unless one of that name is waiting."""

        def run() -> None:
            self._timers.discard(name)
            job()

        if name not in self._timers:
            self._timers.add(name)
            loop = self._context.loop
            loop.post(lambda: loop.later(seconds, lambda: self._on_worker(name, run)))

    def hear(self, news: News) -> None:
        """For any thread."""
        self._news.append(news)
        self._on_worker("programs", self._follow)

    def _check_paths(self) -> None:
        if files := self._interests.files:
            self._later("paths", _PATHS_EVERY, self._check_paths)
            if have_changed(files) or any(found.unreachable_are_unused for found in files.values()):
                self.hear(News(files_may_differ=True))

    def _check_scopes(self) -> None:
        if self._interests.scopes:
            self._later("scopes", _SCOPES_EVERY, self._check_scopes)
            self.hear(News(ended_in={each: {} for each in self._interests.scopes}))

    def _follow(self) -> None:
        """Raises HostError or ProbeError, and then what is left to do waits for the next call."""
        news = News()
        while self._news:
            news.add(self._news.popleft())
        try:
            self._take_in(news)
        except ProbeError:
            self._news.append(News(has_lost_records=True))
            raise
        if self._look_wanted_at is not None:
            if pause := self._pause_before_look(self._look_wanted_at):
                self._later("look", pause, self._follow)
            else:
                self._look()
        for each in self._probes():
            each.probe.release_a_process()
            if each.probe.has_process_work:
                self._on_worker("programs", self._follow)
            if each.probe.waits_for_processes:
                self._later("starts", _STARTS_EVERY, self._follow)

    def _take_in(self, news: News) -> None:
        """Act on all that needs no look at the host."""
        self._written |= news.written_inodes
        runs = [(run, self._resolved(run)) for run in news.runs]
        self._unknown_runs += (run for run, resolved in runs if resolved.inode is None)
        if news.files_may_differ or news.has_lost_records or self._unknown_runs:
            self._look_wanted_at = self._look_wanted_at or self._context.now()
            self._detach_from_rewritten_files()
        self._tell_probes(news, [resolved for _, resolved in runs if resolved.inode])

    def _resolved(self, run: Run) -> FileRun:
        location = run.file.location
        inode = run.file.inode_in(self._interests.files.get(location, Found()))
        return FileRun(location, inode, run.pid, run.time, [run.moved] if run.moved else ())

    def _tell_probes(self, news: News, runs: list[FileRun]) -> None:
        for each in self._probes():
            each.probe.follow_programs(news, [run for run in runs if run.location in each.files])

    def _detach_from_rewritten_files(self) -> None:
        """At once, since a breakpoint at an offset of the old content would corrupt the new."""
        identities = {}
        for found in self._interests.files.values():
            for path in changed_paths(found):
                before = found.views[path].file
                now = None if before.inode in self._rewritten else inodes.file_at(path)
                if now and now.inode == before.inode and now.checksum != before.checksum:
                    identities[now.inode] = now.identity
        self._rewritten.update(identities)
        self._unhooked.update(self._supervisor.detach_stale_hooks(identities))

    def _pause_before_look(self, wanted_at: float) -> float:
        now = self._context.now()
        if now < self._next_look:
            return self._next_look - now
        may_wait = now < wanted_at + _LONGEST_SETTLING
        return _SETTLING if may_wait and any(_is_being_written(*it) for it in self._interests.files.items()) else 0

    def _look(self) -> None:
        """Find the files anew, and plan again the probes for which they differ."""
        began, facts = time.thread_time(), Facts(known_inodes=self._supervisor.known_inodes())
        files = {location: facts.files(location) for location in self._interests.files}
        pause = min(_PAUSE_PER_CPU_SECOND * (time.thread_time() - began), _LONGEST_PAUSE)
        self._next_look = max(self._next_look, self._context.now() - _MOST_SAVED) + pause
        # Runs of a file that has gone must be taken in while it is still known, so give up; their news brings another
        # look. Never give up twice in a row, or new files might never be hooked.
        self._has_given_up_look = not self._has_given_up_look and self._has_news_of_gone_files(files)
        if self._has_given_up_look:
            return
        self.aim([files])
        self._detach_where_breakpoints_are_lost(files)

        def is_outdated(each: Supervised) -> bool:
            pairs = ((planned, files.get(location, planned)) for location, planned in each.files.items())
            return each.probe in self._unhooked or any(_is_outdated(each.probe, *pair) for pair in pairs)

        self._look_wanted_at = None
        self._rewritten.clear()
        try:
            self._supervisor.refresh(is_outdated, facts)
            self._unhooked.clear()
        except (HostError, ProbeError):
            self._later("retry", _PATHS_EVERY, lambda: self.hear(News(files_may_differ=True)))
            raise
        finally:
            runs, self._unknown_runs = self._unknown_runs, []
            self._tell_probes(News(), list(map(self._resolved, runs)))
        for each in self._probes():
            each.probe.count_moves({location: files[location] for location in each.files if location in files})

    def _has_news_of_gone_files(self, files: Files) -> bool:
        """Whether the waiting news has runs of a known file that is no longer among `files`."""
        gone = {inode for location, it in files.items() for inode in self._interests.files[location].inodes - it.inodes}
        if not gone:
            return False
        self.listener.catch_up(_LISTENER_PATIENCE)
        return any(self._resolved(run).inode in gone for news in tuple(self._news) for run in news.runs)

    def _detach_where_breakpoints_are_lost(self, files: Files) -> None:
        """A file may have been written again with the same content."""
        written, self._written = self._written, set()
        losers: Mapping[str, list[int]] = {
            inode: [pid for pid in found.users[inode] if _has_lost_breakpoints(pid, inode)]
            for found in files.values()
            for inode in written.intersection(found.users)
        }
        self._unhooked.update(each.probe for each in self._probes() if each.probe.detach_lost_breakpoints(losers))
