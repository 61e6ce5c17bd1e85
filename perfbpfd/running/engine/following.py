"""Following the host: modules, CPUs, devices, interfaces, probed binaries, processes and pods come and go."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from perfbpfd.base.errors import HostError, ProbeError, ProbeState
from perfbpfd.base.text import is_glob
from perfbpfd.base.watcher import StopSignal, Watcher
from perfbpfd.base.worker import Worker
from perfbpfd.host import netlink
from perfbpfd.host.facts import Facts
from perfbpfd.host.kernel_addresses import SECONDS_OF_DOUBT
from perfbpfd.host.survey import Files
from perfbpfd.kernel.syscalls import describe
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.syntax import Global, walk
from perfbpfd.probes.language.values import Topic
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.files import FileSource
from perfbpfd.running.context import Context
from perfbpfd.running.engine.binary_following import BinaryFollower
from perfbpfd.running.engine.board import Board
from perfbpfd.running.engine.live_inventory import Inventory
from perfbpfd.running.engine.probe import LiveProbe
from perfbpfd.running.engine.supervisor import Supervisor

# What a Watcher is made of: its changes, and what to do with each.
_Watch = tuple[Callable[[StopSignal], Iterable[Any]], Callable[[Any], object]]
# How long to wait for a thread that may hang in the host.
THREAD_PATIENCE = 5.0
_TOPICS_OF_UEVENTS = {Topic.CPUS, Topic.SYMBOLS, Topic.DEVICES, Topic.USER_CODE}
_MOST_INTERFACES = 16384
# The seconds after which a change that could not be followed is looked at again.
_RETRY = 10

log = logging.getLogger(__name__)


def _follows_modules(probe: LiveProbe) -> bool:
    """Whether loading or removing a module could change its sites."""
    targets = probe.spec.targets
    if all(isinstance(sources()[each.source], FileSource) for each in targets):
        return False
    may_choose_better = probe.plan is not None and bool(probe.plan.passed_over)
    has_variable = any(isinstance(part, Global) for expr in probe.spec.expressions() for part in walk(expr))
    has_glob = any(is_glob(name) for each in targets for name in each.names)
    depends_on_modules = probe.build is not None and probe.build.depends_on_modules
    is_flexible = may_choose_better or has_variable or has_glob or depends_on_modules
    hooks = (hook for group in probe.plan.groups for hook in group.hooks) if probe.plan else ()
    is_in_module = any(hook.point.module for hook in hooks)
    return is_flexible or is_in_module or probe.state in (ProbeState.WAITING, ProbeState.FAILED)


def _follows_cpus(probe: LiveProbe) -> bool:
    """Whether it has a site on each CPU."""
    return any(sources()[each.source].follows_cpus for each in probe.spec.targets)


def _follows_interfaces(probe: LiveProbe) -> bool:
    return any(sources()[each.source].follows_interfaces for each in probe.spec.targets)


class HostFollower:
    """Keeps the watchers that the probes need, and has the worker or the loop act on what they see."""

    def __init__(
        self, context: Context, board: Board, supervisor: Supervisor, inventory: Inventory, worker: Worker
    ) -> None:
        self._context = context
        self._board = board
        self._supervisor = supervisor
        self._inventory = inventory
        self._worker = worker
        self._binaries = BinaryFollower(context, supervisor, self._on_worker)
        self._new_cgroups: deque[dict[int, bytes]] = deque()
        self._watchers: dict[str, Watcher[Any]] = {}
        supervisor.on_files_found = self._listen_ahead
        context.names.unwinder.on_death = lambda: self._on_worker("user code", self._revive_unwinder)
        context.names.unwinder.on_renaming = lambda: context.loop.post(self._forget_user_symbols)
        context.names.pods.on_late_name = lambda: context.loop.post(lambda: self._board.forget_labels(Topic.PODS))

    def adjust_watchers(self) -> None:
        """On the worker, whenever probes have changed. A watcher has a cost, so it runs only while needed."""
        self._binaries.aim()
        needed = dict(self._needed_watchers())
        for subject in self._watchers.keys() - needed.keys():
            self._watchers.pop(subject).close(THREAD_PATIENCE)
            # Names that nobody follows would be stale by the time that a probe needs them again.
            if subject == "interfaces":
                self._context.loop.post(self._context.names.interfaces.clear)
            elif subject == "uevents":
                self._context.loop.post(self._context.names.devices.clear)
        for subject, watch in needed.items():
            self._start(subject, watch)

    def stop_listening_if_idle(self) -> None:
        """On the worker: give back the listener's rings and program, if no probe names a binary any more."""
        self._binaries.aim()
        if not self._binaries.is_needed and "programs" in self._watchers:
            self._watchers.pop("programs").close(THREAD_PATIENCE)

    def _start(self, subject: str, watch: _Watch) -> None:
        if subject not in self._watchers and not self._context.closing.is_set():
            self._watchers[subject] = Watcher(subject, *watch)

    def _listen_ahead(self, files: Iterable[Files], specs: Sequence[ProbeSpec]) -> None:
        """Listen before probes go into binaries, so that nothing can run unheard once they count."""
        if specs:
            self._binaries.aim(files, specs)
            self._start("programs", (self._binaries.listener.news, self._binaries.hear))
            self._binaries.listener.catch_up(THREAD_PATIENCE)

    def _needed_watchers(self) -> Iterator[tuple[str, _Watch]]:
        """The watchers that the probes need now, each with its subject."""
        probes, names = [each.probe for each in self._supervisor.probes.values()], self._context.names
        topics = {topic for probe in probes for topic in probe.view.topics()}
        if self._binaries.is_needed:
            yield "programs", (self._binaries.listener.news, self._binaries.hear)
        if Topic.PODS in topics:
            yield "pods", (names.pods.folders.changes, names.pods.learn)
        if Topic.CGROUPS in topics:
            yield "cgroups", (names.cgroups.tree.changes, self._cgroups_created)
        if Topic.INTERFACES in topics or any(map(_follows_interfaces, probes)):
            yield "interfaces", (netlink.interfaces, self._interfaces_changed)
        has_sites_to_follow = any(_follows_modules(probe) or _follows_cpus(probe) for probe in probes)
        if has_sites_to_follow or self._inventory.is_running or topics & _TOPICS_OF_UEVENTS:
            yield "uevents", (netlink.uevents, self._uevent)

    def _on_worker(self, name: str, job: Callable[[], None]) -> None:
        """Queue a job that may attach probes. One that attaches for the first time may need another watcher."""

        def run() -> None:
            if self._context.closing.is_set():
                return
            views_before = self._board.views
            try:
                job()
            except (HostError, ProbeError) as error:
                log.error("cannot follow a change of the host's %s: %s; trying again in %d s", name, error, _RETRY)
                loop = self._context.loop
                loop.post(lambda: loop.later(_RETRY, lambda: self._on_worker(name, job)))
            if self._board.views is not views_before:
                self.adjust_watchers()

        self._worker.ensure(name, run)

    def _revive_unwinder(self) -> None:
        try:
            self._context.names.unwinder.revive()
        except OSError as error:
            raise HostError(f"the unwinder cannot start: {describe(error)}") from None

    def _uevent(self, uevent: netlink.Uevent | None) -> None:
        subsystem = uevent.subsystem if uevent else None
        if uevent is None:
            self._context.names.note_lost_uevents()
        elif uevent.loaded_module:
            self._context.names.note_loaded_module(uevent.loaded_module)
        if subsystem in ("cpu", None):
            self._on_worker("cpus", self._follow_cpus)
        if subsystem in ("module", None):
            # Until the symbols have been read again, no key may go on under the name that its address had.
            self._context.loop.post(lambda: self._board.forget_labels(Topic.SYMBOLS))
            self._on_worker("modules", self._follow_modules)
        if subsystem in ("block", None):
            self._context.loop.post(self._forget_devices)

    def _follow_cpus(self) -> None:
        of_probes = (each.probe.follow_cpus for each in self._supervisor.probes.values())
        for open_rings in (self._inventory.follow_cpus, self._context.names.unwinder.revive, *of_probes):
            try:
                open_rings()
            except OSError as error:
                log.error("cannot open a ring on a new CPU: %s; check LimitMEMLOCK=", describe(error))
        self._supervisor.refresh(lambda each: _follows_cpus(each.probe))

    def _follow_modules(self) -> None:
        loaded, names = Facts().loaded_modules, self._context.names
        if names.kernel_symbols:
            # The table goes in first: what has not been read yet may lie in a module that only it has.
            names.read_symbols()
            self._context.loop.call(self._outlast_doubt)
        self._supervisor.refresh(lambda each: each.modules != loaded and _follows_modules(each.probe))

    def _rename_symbols(self) -> None:
        with self._board.renaming(Topic.SYMBOLS):
            pass

    def _outlast_doubt(self) -> None:
        """Read the probes and have their labels named anew, three times, after modules have changed.

        The first reading asks for the names of hits that may lie in code that has gone, and the second takes them.
        The third drops the labels that were given an old answer meanwhile.
        """
        self._rename_symbols()
        for delay in (SECONDS_OF_DOUBT, 2 * SECONDS_OF_DOUBT):
            self._context.loop.later(delay, self._rename_symbols)

    def _forget_user_symbols(self) -> None:
        """Nothing is read first: the hits since the last read may be of the old code or of the new."""
        self._board.forget_labels(Topic.USER_CODE)

    def _forget_devices(self) -> None:
        with self._board.renaming(Topic.DEVICES):
            self._context.names.devices.clear()

    def _interfaces_changed(self, names: dict[int, str]) -> None:
        known = self._context.names.interfaces

        def rename() -> None:
            if any(known.get(index) != name for index, name in names.items()):
                with self._board.renaming(Topic.INTERFACES):
                    known.update(names)
                    # Indexes are not reused soon, so a host with many containers would fill this for ever.
                    for index in list(known)[:-_MOST_INTERFACES]:
                        del known[index]

        self._context.loop.post(rename)
        self._on_worker("interfaces", lambda: self._supervisor.refresh(lambda each: _follows_interfaces(each.probe)))

    def _cgroups_created(self, cgroups: dict[int, bytes]) -> None:
        self._context.names.cgroups.learn(cgroups)
        self._new_cgroups.append(cgroups)
        self._on_worker("cgroups", self._follow_cgroups)

    def _follow_cgroups(self) -> None:
        while self._new_cgroups:
            cgroups = self._new_cgroups.popleft()
            for each in self._supervisor.probes.values():
                each.probe.follow_cgroups(cgroups)

    def close(self) -> None:
        while self._watchers:
            self._watchers.popitem()[1].close(THREAD_PATIENCE)
