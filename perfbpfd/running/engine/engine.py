"""Engine: the way to run probes from Python. The daemon and `perfbpfd top` both use it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from perfbpfd import __version__
from perfbpfd.base.clock import Clock
from perfbpfd.base.errors import PRIVILEGE_REMEDY, FailedAfterChange, HostError, NoProfile, Stopped
from perfbpfd.base.loop import Loop, run_into
from perfbpfd.base.threads import start_thread
from perfbpfd.base.worker import Worker
from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.compiling.loaders.cache import Cache
from perfbpfd.host import privileges
from perfbpfd.host.requirements import check_kernel
from perfbpfd.kernel.syscalls import describe
from perfbpfd.outputs.export.event_bus import EventBus
from perfbpfd.outputs.export.event_log import check_event_log
from perfbpfd.outputs.export.family import single
from perfbpfd.outputs.export.profile import Profile
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.export.waiting_call import WaitingCall
from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.config.spec import Config
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.profile import Reading
from perfbpfd.running.context import Context
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.chores import Chores
from perfbpfd.running.engine.following import THREAD_PATIENCE, HostFollower
from perfbpfd.running.engine.live_inventory import Inventory
from perfbpfd.running.engine.pending import pending_calls
from perfbpfd.running.engine.program_watch import INVENTORY
from perfbpfd.running.engine.supervisor import Supervisor
from perfbpfd.running.engine.view import ProbeView
from perfbpfd.running.state import journal
from perfbpfd.running.state.store import Store

T = TypeVar("T")
SNAPSHOT_PATIENCE = 30.0
# How long a snapshot waits for a name that is being looked up.
_NAME_PATIENCE = 5.0
# A profile that lacked hits would pass for a whole one, so it waits longer for their names, and then fails.
_PROFILE_PATIENCE = 120.0


class Engine:
    """Runs the probes of a configuration, with no HTTP and no signal handlers.

        with perfbpfd.Engine() as engine:
            engine.apply(yaml_text)
            engine.snapshot().value("perfbpfd_calls_total", comm="app")

    Any thread may call any method. After `close` it leaves no thread and no descriptor behind.
    """

    def __init__(
        self, cache_dir: str | os.PathLike[str] | None = None, *, clock: Clock | None = None, store: Store | None = None
    ) -> None:
        """`cache_dir` keeps compiled programs for later. `store` is systemd's, for the daemon. Raises HostError."""
        if not privileges.may_trace():
            raise HostError("not privileged to load BPF programs", PRIVILEGE_REMEDY)
        privileges.raise_limits()
        check_kernel()
        store = store or Store()
        cache = Cache(Path(cache_dir) if cache_dir else None)
        log_is_torn = any(journal.peek(each, journal.Tally.MID_LINE) for each in store.inherited_journals())
        loop = Loop(clock)
        self._context = context = Context(loop, store, EventBus(log_is_torn), HostNames(loop.clock))
        self._worker = Worker.started("worker")
        self._board = Board(context)
        self._supervisor = Supervisor(context, self._board, Builder(cache, context.closing), self._note_progress)
        self._inventory = Inventory(context, self._board)
        self._follower = HostFollower(context, self._board, self._supervisor, self._inventory, self._worker)
        self._chores = Chores(context, self._board, self._supervisor, self._inventory, self._worker)
        self._next_snapshot: Future[Snapshot] | None = None
        self._asking = threading.Lock()
        self._closing = threading.Lock()
        self._is_ready = False
        # What it is busy with, in a few words.
        self.progress = "starting"
        self._loop_thread = start_thread("loop", context.loop.run)

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _note_progress(self, text: str) -> None:
        self.progress = text

    def apply(self, config: str | Config) -> None:
        """Run this configuration, given as YAML, in the place of the last. It returns when each probe has been tried.

        A new probe that cannot attach fails alone, and `snapshot` says why. If the configuration is refused as a
        whole, nothing changes, and this raises ConfigError for a wrong text, ProbeError for a probe that is
        required or was running, or HostError. FailedAfterChange is the one error after which probes have changed.
        """
        parsed = load_text(config) if isinstance(config, str) else config
        self._worker.submit(lambda: self._apply(parsed)).result()

    def _apply(self, config: Config) -> None:
        context = self._context
        if context.closing.is_set():
            raise Stopped

        def accepted() -> None:
            context.store.discard_all_but([INVENTORY, *(spec.name for spec in config.probes)])
            context.loop.call(lambda: context.bus.log_to(config.event_log))
            self._inventory.configure(config.inventory, config.run_time)

        check_event_log(config.event_log)
        try:
            with context.names.sharing_kallsyms():
                self._supervisor.apply(config, not self._is_ready, accepted)
            self._is_ready = True
        except FailedAfterChange:
            self._is_ready = True
            raise
        finally:
            self._follower.stop_listening_if_idle()
            self._worker.ensure("settle", self._settle)

    def _settle(self) -> None:
        """What follows a change of the probes, and need not hold up the caller."""
        self._context.loop.post(self._chores.reschedule)
        self._supervisor.release_planning_memory()
        self._follower.adjust_watchers()

    def snapshot(self) -> Snapshot:
        """Every metric and the state of every probe, read after this call began. Raises HostError if it is stuck."""
        return self._with_names(self._shared_snapshot)

    def profile(self, probe: str, older: float = 0.0) -> Profile:
        """A probe's stacks since it began, read after this call began. Raises NoProfile or HostError.

        For `outstanding` they are those of what is outstanding now, and has been for at least `older` seconds.
        """
        context = self._context

        def read() -> Reading:
            if probe not in self._board.views:
                others = [view.spec.name for view in self._board.views.values() if view.spec.profile]
                raise NoProfile(f"there is no such probe; those with a profile are: {', '.join(others) or 'none'}")
            return self._board.views[probe].read_profile(context.names.without_waiting, context.now())

        reading = self._with_names(lambda: context.loop.call(read), must_be_whole=True)
        return reading.profile(context.names, older)

    def pending(self, probe: str | None = None, limit: int = 20) -> list[WaitingCall]:
        """The timed calls that are under way: the `limit` oldest of one probe, or of each. Raises HostError."""
        try:
            return pending_calls(self._board, self._context.names, self._worker, probe, limit)
        except OSError as error:
            raise HostError(f"cannot look at the pending calls: {describe(error)}") from None

    def _with_names(self, read: Callable[[], T], must_be_whole: bool = False) -> T:
        """Read, and again if hits were left for want of a name. This thread can wait for those, as the loop cannot.

        If a name does not come in time, its hits are left out, or with `must_be_whole` this raises HostError.
        """
        names = self._context.names
        names.unwinder.check_names()
        finished = [search for search in names.searches() if search.done()]
        result = read()
        if names.searches() == finished:
            return result
        patience = _PROFILE_PATIENCE if must_be_whole else _NAME_PATIENCE
        if concurrent.futures.wait(names.searches(), patience).not_done and must_be_whole:
            raise HostError("the names of some stacks are still being looked up", "ask again")
        return read()

    def _shared_snapshot(self) -> Snapshot:
        """All who ask before the loop gets round to it share one reading."""
        with self._asking:
            if self._context.closing.is_set():
                raise Stopped
            if self._next_snapshot is None:
                new: Future[Snapshot] = Future()
                self._next_snapshot = new
                self._context.loop.post(lambda: run_into(new, self._take_snapshot))
            future = self._next_snapshot
        try:
            return future.result(SNAPSHOT_PATIENCE)
        except concurrent.futures.TimeoutError:
            raise HostError("the probes do not answer", "see the log") from None

    def _take_snapshot(self) -> Snapshot:
        with self._asking:
            self._next_snapshot = None
        versions = {"version": __version__, "python": platform.python_version(), "kernel": platform.release()}
        families = (single("perfbpfd_build_info", "gauge", "The daemon's version", 1, **versions),)
        is_ready, statuses = self._is_ready, self._board.statuses()
        others = (*self._inventory.families(), *self._board.shared_families())
        return Snapshot(time.monotonic(), is_ready, statuses, (*families, *others))

    # What follows is for the daemon, and is no part of the public interface.

    @property
    def bus(self) -> EventBus:
        return self._context.bus

    def views(self) -> list[ProbeView]:
        """Each probe's state, without reading the kernel."""
        return list(self._board.views.values())

    def run_times(self) -> dict[str, tuple[int, int]]:
        """For each probe, the nanoseconds and the runs that the kernel has timed. Raises HostError."""
        probes = self._supervisor.probes
        job = self._worker.submit(lambda: {name: each.probe.run_times() for name, each in probes.items()})
        try:
            return job.result(SNAPSHOT_PATIENCE)
        except concurrent.futures.TimeoutError:
            raise HostError(f"the daemon is busy {self.progress}", "ask again") from None

    def event_sources(self) -> list[str]:
        """The names under which events may come."""
        views = self.views()
        probes = [it.spec.name for it in views if it.spec.event_fields or any(part.sends_events for part in it.parts)]
        return [*probes, INVENTORY] if self._inventory.is_running else probes

    def when_responsive(self, job: Callable[[], object]) -> None:
        """Run a short job on the loop, which shows that the loop still turns."""
        self._context.loop.post(job)

    def flush_events(self) -> None:
        """Write out the events in the rings, for a process that is about to exit without waiting for `close`."""

        def drain() -> None:
            for view in self._board.views.values():
                for part in view.parts:
                    part.stop_reading()

        with contextlib.suppress(Stopped):  # `close` has finished after all
            self._context.loop.call(drain)
            self._context.bus.close()

    def close(self) -> None:
        """Detach every probe, write out its last events, and give everything back. A second call does nothing."""
        with self._closing:
            if self._context.closing.is_set():
                return
            with self._asking:
                self._context.closing.set()
            with contextlib.ExitStack() as in_reverse:
                in_reverse.callback(self._context.skip_counters.close)
                in_reverse.callback(self._context.loop.close)
                in_reverse.callback(self._loop_thread.join)
                in_reverse.callback(self._context.loop.stop)
                in_reverse.callback(self._context.names.close, THREAD_PATIENCE)
                closed = self._worker.submit(self._close_on_worker)
                self._worker.close()
                closed.result()

    def _close_on_worker(self) -> None:
        context = self._context
        with contextlib.ExitStack() as in_reverse:
            in_reverse.callback(context.store.close)
            for probe in self._supervisor.all_probes():
                in_reverse.callback(probe.close)
            in_reverse.callback(self._inventory.close)
            # The journals stay open until here, to take the count of the last lines.
            in_reverse.callback(context.bus.close)
            in_reverse.callback(context.loop.call, lambda: self._board.show_only(()))
            in_reverse.callback(self._inventory.stop)
            in_reverse.callback(self._inventory.store)
            in_reverse.callback(self._supervisor.stop)
            self._follower.close()
