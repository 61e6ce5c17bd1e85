"""Listening to the kernel for all that concerns probes in binaries: files, their runs, and processes."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from perfbpfd.base.frozen import frozen
from perfbpfd.base.watcher import StopSignal
from perfbpfd.host import inodes, task_records
from perfbpfd.host.file_watch import FileWatch
from perfbpfd.host.processes import Scope
from perfbpfd.host.runs import Run, RunFinder
from perfbpfd.host.scope_watch import ScopeWatch
from perfbpfd.host.survey import Files
from perfbpfd.host.task_records import Ended, Forked, Record, TaskRings
from perfbpfd.kernel.syscalls import Handle, describe

# For tests on a shared machine: the folder of a cgroup, outside which no process is heard of.
ONLY_CGROUP = "PERFBPFD_TEST_CGROUP"
# A ring holds the records of some 300 programs. It is read early if it is fuller than this.
_RING_BYTES, _MOST_FILL = 256 << 10, 0.25
# On a busy host, records are read in fewer and larger batches: the pause grows with the CPU time of the last second.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_CPU_SECOND = 0.025, 0.25, 300
_SECONDS_BETWEEN_CHECKS = 10.0

log = logging.getLogger(__name__)


@frozen
class Interests:
    """What to listen for."""

    files: Files = field(default_factory=dict)
    scopes: frozenset[Scope] = frozenset()
    # Some probe has hooks for single processes, and must know of their threads.
    has_process_hooks: bool = False


@dataclass
class News:
    """What has happened since the last news. It is false if nothing has."""

    files_may_differ: bool = False
    written_inodes: set[str] = field(default_factory=set)
    runs: list[Run] = field(default_factory=list)
    # Records are missing, so anything may have been run.
    has_lost_records: bool = False
    tasks: list[Forked | Ended] = field(default_factory=list)
    # For each scope whose processes may be others now, those that have ended in it, with the time.
    ended_in: dict[Scope, dict[int, int]] = field(default_factory=dict)
    # The scopes in which others have ended as well.
    missed_in: set[Scope] = field(default_factory=set)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def add(self, later: News) -> None:
        self.files_may_differ |= later.files_may_differ
        self.written_inodes |= later.written_inodes
        self.runs += later.runs
        self.has_lost_records |= later.has_lost_records
        self.tasks += later.tasks
        for scope, ended in later.ended_in.items():
            self.ended_in.setdefault(scope, {}).update(ended)
        self.missed_in |= later.missed_in


class _Ears:
    """All that is open while the listener runs."""

    def __init__(self, opened: contextlib.ExitStack) -> None:
        self.interests = Interests()
        self._rings: TaskRings | None = None
        self._files: FileWatch | None = None
        self._runs = RunFinder()
        self._scopes: dict[Scope, ScopeWatch] = {}
        # The processes through which files are reached, or for whose sake they are kept.
        self._witnesses: set[int] = set()
        self._news = News()
        opened.callback(self._close)
        try:
            self._files = FileWatch()
        except OSError as error:
            log.warning("cannot watch probed files: %s; raise fs.inotify.max_user_instances", describe(error))
        if failure := self._open_rings():
            self._news.has_lost_records = True
            log.warning("cannot hear of new processes: %s; that counts as gaps", describe(failure))

    def _open_rings(self) -> OSError | None:
        if self._rings:
            self._rings.close()
        try:
            self._rings = TaskRings(task_records.EVERYTHING, _RING_BYTES, os.environ.get(ONLY_CGROUP))
        except OSError as error:
            self._rings = None
            return error
        return None

    def wait(self, stop: StopSignal, doorbell: int, pause_until: float, deadline: float) -> None:
        """Wait for news. That of files and scopes is urgent, but the host's other records are left during the pause."""
        urgent = [doorbell, *([self._files.fd] if self._files else ())]
        urgent += (fd for watch in self._scopes.values() for fd in watch.fds)
        stop.wait_for_any([doorbell], _SHORTEST_PAUSE)
        poller = select.poll()
        for fd in urgent:
            poller.register(fd, select.POLLIN)
        while time.monotonic() < pause_until and not stop.is_set:
            if (self._rings and self._rings.fill > _MOST_FILL) or poller.poll(_SHORTEST_PAUSE * 1000):
                return
        stop.wait_for_any(urgent + (self._rings.fds if self._rings else []), max(deadline - time.monotonic(), 0))

    def aim(self, interests: Interests) -> None:
        # A process may have begun between the look that found a location's files and this moment.
        self._news.files_may_differ |= not interests.files.keys() <= self.interests.files.keys()
        self.interests = interests
        for scope in self._scopes.keys() - interests.scopes:
            self._scopes.pop(scope).close()
        for scope in interests.scopes.difference(self._scopes):
            self._scopes[scope] = ScopeWatch(scope)
        self._runs.aim(interests.files)
        self._witnesses = {pid for found in interests.files.values() for pid in found.witnesses}
        if self._files:
            self._news.files_may_differ |= self._files.aim(interests.files)

    def check(self) -> None:
        """Look for what no record tells of."""
        if not (self._rings and self._rings.covers_each_cpu):
            self._open_rings()
            self._news.has_lost_records = True
        for watch in self._scopes.values():
            watch.follow_cgroups()
        self._news.files_may_differ |= self._runs.suspects_have_moved_code()

    def _take_in(self, records: list[Record]) -> None:
        news = self._news
        news.runs += self._runs.runs_in(records)
        news.files_may_differ |= self._runs.newcomers_see_new_files()
        if self._witnesses:
            news.files_may_differ |= any(isinstance(it, Ended) and it.thread in self._witnesses for it in records)
        if self.interests.has_process_hooks:
            news.tasks += (each for each in records if isinstance(each, (Forked, Ended)))
        for watch in self._scopes.values():
            watch.take_in(records)

    def read(self) -> News:
        news = self._news
        records, has_lost_any = self._rings.read() if self._rings else ([], False)
        news.has_lost_records |= has_lost_any
        self._take_in(records)
        # After the records, so that a run never comes before the news of a write that it followed.
        if self._files:
            has_changed, written = self._files.read()
            news.files_may_differ |= has_changed
            news.written_inodes.update(written)
        for scope, watch in self._scopes.items():
            if watch.may_have_changed:
                news.ended_in[scope] = watch.ended
            if watch.has_missed_any:
                news.missed_in.add(scope)
            watch.clear()
        self._news = News()
        return news

    def _close(self) -> None:
        for each in (self._rings, self._files, *self._scopes.values()):
            if each:
                each.close()


class Listener:
    """`news` runs on a Watcher's thread, and one other thread may call `aim` and `catch_up`."""

    def __init__(self) -> None:
        self._interests = Interests()
        self._doorbell: Handle | None = None
        self._lock = threading.Lock()
        self._has_caught_up = threading.Event()
        # Calls of `aim` and `catch_up` so far. It has caught up after a round during which no new one came.
        self._requests = 0
        self._has_failed = False

    def aim(self, interests: Interests) -> None:
        """Listen for these from now on."""
        self._interests = interests
        self._wake()

    def catch_up(self, seconds: float) -> None:
        """Wait until it listens for the latest interests, and has told all that happened before this call."""
        self._wake()
        self._has_caught_up.wait(seconds)

    def _wake(self) -> None:
        with self._lock:
            self._requests += 1
            self._has_caught_up.clear()
            if self._doorbell:
                os.eventfd_write(self._doorbell.fd, 1)

    def _set_doorbell(self, doorbell: Handle | None) -> None:
        with self._lock:
            self._doorbell = doorbell

    def news(self, stop: StopSignal) -> Iterator[News]:
        """For a Watcher."""
        if self._has_failed:
            yield News(has_lost_records=True)
        self._has_failed = True
        with contextlib.ExitStack() as opened:
            opened.callback(self._has_caught_up.set)
            opened.enter_context(inodes.held())
            doorbell = opened.enter_context(Handle(os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)))
            self._set_doorbell(doorbell)
            opened.callback(self._set_doorbell, None)
            ears, next_check = _Ears(opened), time.monotonic() + _SECONDS_BETWEEN_CHECKS
            pause_until, used = 0.0, time.thread_time()
            while not stop.is_set:
                with contextlib.suppress(BlockingIOError):
                    os.eventfd_read(doorbell.fd)
                requests = self._requests
                while ears.interests is not self._interests:
                    ears.aim(self._interests)
                if time.monotonic() >= next_check:
                    ears.check()
                    next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS
                if news := ears.read():
                    yield news
                with self._lock:
                    if requests == self._requests:
                        self._has_caught_up.set()
                now, used_before, used = time.monotonic(), used, time.thread_time()
                pause_until = max(pause_until, now - 1) + _PAUSE_PER_CPU_SECOND * (used - used_before)
                pause_until = min(pause_until, now + _LONGEST_PAUSE)
                ears.wait(stop, doorbell.fd, pause_until, next_check)
        self._has_failed = False
