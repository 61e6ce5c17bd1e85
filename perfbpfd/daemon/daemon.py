"""The loop's duties: start, reload and stop; kernel notifications; sweeps; snapshots."""

from __future__ import annotations

import contextlib
import functools
import logging
import platform
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfbpfd import __version__
from perfbpfd.base.errors import PRIVILEGE_REMEDY, ConfigError, HostError, ProbeError, Stopped
from perfbpfd.base.loop import Loop, Worker, settle
from perfbpfd.config.spec import Config
from perfbpfd.daemon import control, tail
from perfbpfd.engine.chores import Chores
from perfbpfd.engine.host import Host
from perfbpfd.engine.live_inventory import OWNER, LiveInventory
from perfbpfd.engine.supervisor import Supervisor, follows_modules, is_sampling, tidy
from perfbpfd.export.events import check_event_log
from perfbpfd.export.snapshot import Snapshot, single
from perfbpfd.export.summary import summarize
from perfbpfd.host import netlink, privileges
from perfbpfd.host.systemd import ServiceManager
from perfbpfd.inventory.listing import listing
from perfbpfd.kernel.syscalls import describe
from perfbpfd.language.values import Topic
from perfbpfd.loaders.build import Builder
from perfbpfd.loaders.cache import Cache
from perfbpfd.serve.access import Access
from perfbpfd.serve.http import Endpoint
from perfbpfd.state.handover import Handover

_SNAPSHOT_PATIENCE = 30.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    """`load` reads the configuration again at each reload. Without `serve` there is no HTTP and no control socket."""

    load: Callable[[], Config]
    listen: tuple[str, int] | None = None
    cache: Path | None = None
    control: str | None = None
    serve: bool = True


class Daemon:
    """`stop`, `reload` and `snapshot` are for any thread, and the first two for signal handlers."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._config = options.load()
        if not privileges.may_trace():
            raise HostError(f"not privileged to load BPF programs; {PRIVILEGE_REMEDY}")
        privileges.raise_limits()
        self._manager = ServiceManager()
        self.loop = Loop()
        self._host = Host(self.loop, Handover(self._manager))
        self._worker = Worker("worker")
        builder = Builder(Cache(options.cache), self._host.stopping)
        self._supervisor = Supervisor(self._host, builder, self._note_progress)
        self._chores = Chores(self._host, self._supervisor, self._worker)
        self._inventory: LiveInventory | None = None
        self._inventory_refused = False
        self._endpoint: Endpoint | None = None
        self._control: control.ControlServer | None = None
        self._failure: BaseException | None = None
        self._reloaded = True
        self._next_snapshot: futures.Future[Snapshot] | None = None
        self._asking = threading.Lock()
        self.ready = False
        self.progress = "starting"

    def _note_progress(self, text: str) -> None:
        self.progress = text

    def run(self) -> None:
        """Returns after `stop`. Raises HostError, ConfigError or ProbeError if it cannot start."""
        try:
            check_event_log(self._config.event_log)
            if self._options.serve:
                self._serve()
            self._host.bus.log_to(self._config.event_log)
            self._worker.submit(self._start)
            self._chores.reschedule()
            self._tell_manager()
            self.loop.run()
        finally:
            self._stop_serving()
            self._host.bus.log_to("", patience=2)
        if self._failure:
            raise self._failure

    def _serve(self) -> None:
        self._endpoint = Endpoint(self._options.listen or self._config.listen, Access(self._config.web), self.snapshot)
        self.loop.watch(self._endpoint.fileno(), self._endpoint.handle_request)
        commands: dict[str, control.Command] = {
            "status": self._status,
            "reload": lambda *_: self._worker.submit(self._reload).result(),
            "programs": lambda *_: listing(),
            "tail": self._tail,
        }
        try:
            self._control = control.ControlServer(self._options.control or control.default_path(), commands)
            self.loop.watch(self._control.socket.fileno(), self._control.accept)
        except HostError as error:
            if self._options.control:
                raise
            log.warning("%s; status, reload, top and tail will not reach this daemon", error)
        log.info("serving %s/metrics", self._endpoint.url)

    def _stop_serving(self) -> None:
        if self._endpoint:
            self.loop.forget(self._endpoint.fileno())
            self._endpoint.server_close()
        if self._control:
            self.loop.forget(self._control.socket.fileno())
            self._control.close()
        self._endpoint = self._control = None

    def _start(self) -> None:
        try:
            self._set_inventory(self._config)
            self._supervisor.apply(self._config.probes, starting=True)
        except Stopped:
            return
        except Exception as error:
            self._failure = error
            self.stop()
            return
        self.loop.call(self._become_ready)
        self._settle()

    def _become_ready(self) -> None:
        self.ready = True
        if self._endpoint:
            self._endpoint.ready = True
        self._manager.notify(f"READY=1\nSTATUS={self._headline()}")
        log.info("ready: %s", self._headline())

    def _headline(self) -> str:
        probes = self._supervisor.probes.values()
        return f"{sum(probe.state == 'attached' for probe in probes)} of {len(probes)} probes attached"

    def _settle(self) -> None:
        """Following the host costs memory and wake-ups, so it begins only when something depends on it."""
        self.loop.post(self._chores.reschedule)
        tidy()
        supervisor = self._supervisor
        if supervisor.watched_paths():
            self._host.follow(
                "files", supervisor.stirrings, lambda _: self._worker.ensure("files", supervisor.follow_files)
            )
        probes = supervisor.probes.values()
        recorders = [probe.recorder for probe in probes if probe.recorder]
        named = any(recorder.readers or recorder.topics() & {Topic.SYMBOLS, Topic.DEVICES} for recorder in recorders)
        if self._inventory or named or any(follows_modules(probe) or is_sampling(probe) for probe in probes):
            self._host.follow("uevents", netlink.uevents, self._uevent)

    def _set_inventory(self, config: Config) -> None:
        try:
            if config.inventory and not self._inventory and not self._inventory_refused:
                inventory = LiveInventory(self._host)
                self.loop.call(inventory.start)
                self._inventory = inventory
            elif self._inventory and not config.inventory:
                leaving, self._inventory = self._inventory, None
                leaving.forget()
                self.loop.call(leaving.stop)
            if self._inventory:
                self.loop.call(functools.partial(self._inventory.measure_run_time, config.run_time))
        except OSError as error:
            self._inventory_refused = True
            log.warning("no inventory of BPF programs: %s; it needs CAP_SYS_ADMIN and Linux 5.8", describe(error))

    def reload(self) -> None:
        self.loop.post(lambda: self._worker.ensure("reload", self._reload))

    def _reload(self) -> dict[str, Any]:
        """The answer has the exit status for the caller, and what to tell it."""
        try:
            config = self._options.load()
            access = Access(config.web)
            check_event_log(config.event_log)
            self._supervisor.apply(config.probes, starting=False)
        except Stopped:
            return {"status": 1, "messages": ["the daemon is stopping"]}
        except (ConfigError, HostError, ProbeError) as error:
            self._reloaded = False
            log.error("reload refused; nothing has changed:\n%s", error)
            return {
                "status": 2 if isinstance(error, ConfigError) else 1,
                "messages": [str(error), "nothing has changed"],
            }
        except Exception:
            self._reloaded = False
            log.exception("the reload failed halfway; please report it")
            return {"status": 1, "messages": ["the reload failed halfway; see the daemon's log"]}
        self._set_inventory(config)
        self.loop.call(lambda: self._host.bus.log_to(config.event_log))
        if self._endpoint:
            self._endpoint.access = access
        probes = self._supervisor.probes.values()
        messages = [f'probe "{probe.spec.name}" {probe.state}: {probe.cause}' for probe in probes if probe.cause]
        if config.listen != self._config.listen and not self._options.listen:
            messages.append("a new listen address takes effect at the next restart")
            log.warning("%s", messages[-1])
        self._reloaded = True
        self._settle()
        self._manager.notify(f"STATUS={self._headline()}")
        log.info("reloaded: %s", self._headline())
        return {"status": 0, "messages": [*messages, f"reloaded: {self._headline()}"]}

    def stop(self) -> None:
        self.loop.post(self._begin_stopping)

    def _begin_stopping(self) -> None:
        if self._host.stopping.is_set():  # told twice: do not wait for the worker
            self._finish()
        else:
            self._host.stopping.set()
            self._manager.notify("STOPPING=1")
            self._stop_serving()
            # Under systemd the probes stay on for the next daemon. If none comes, systemd closes them.
            closing = self._worker.submit((lambda: None) if self._host.handover.is_active else self._supervisor.close)
            closing.add_done_callback(lambda _: self.loop.post(self._finish))

    def _finish(self) -> None:
        self.loop.stop()
        for recorder in self._host.recorders:
            recorder.drain()
            recorder.read()
            recorder.checkpoint()

    def _uevent(self, subsystem: str | None) -> None:
        worker, supervisor = self._worker, self._supervisor
        if subsystem in ("cpu", None):
            worker.ensure("cpus", lambda: supervisor.refresh(is_sampling))
            readers = [reader for recorder in self._host.recorders for reader in recorder.readers]
            followers: list[Callable[[], object]] = [reader.follow_cpus for reader in readers]
            for follow in followers + ([self._inventory.follow_cpus] if self._inventory else []):
                try:
                    follow()
                except OSError as error:
                    log.error("cannot open a ring on a new CPU: %s; check LimitMEMLOCK=", describe(error))
            worker.ensure("rings", supervisor.store_rings)
        if subsystem in ("module", None):
            worker.ensure("modules", supervisor.follow_modules)
            if self._host.names.kernel_symbols:
                worker.ensure("symbols", self._host.refresh_symbols)
        if subsystem in ("block", None):
            self._host.devices_changed()

    def _tell_manager(self) -> None:
        """Progress until the daemon is ready; and, for the watchdog, that the loop still turns."""
        manager = self._manager
        if manager.watchdog:
            manager.notify("WATCHDOG=1")
        if not self.ready:
            manager.notify(f"STATUS={self.progress}")
        if manager.watchdog or not self.ready:
            self.loop.later(manager.watchdog / 4 if self.ready else 1, self._tell_manager)

    def snapshot(self) -> Snapshot | None:
        """Taken after this call began, and shared with all who wait with it. None if the loop is stuck."""
        with self._asking:
            future = self._next_snapshot
            if future is None:
                future = self._next_snapshot = futures.Future()
                self.loop.post(functools.partial(settle, future, self._take_snapshot))
        with contextlib.suppress(futures.TimeoutError):
            return future.result(_SNAPSHOT_PATIENCE)
        return None

    def _take_snapshot(self) -> Snapshot:
        with self._asking:
            self._next_snapshot = None
        versions = {"version": __version__, "python": platform.python_version(), "kernel": platform.release()}
        families = (
            single("perfbpfd_build_info", "gauge", "The daemon's version", 1, **versions),
            single(
                "perfbpfd_config_last_reload_successful",
                "gauge",
                "0 after a refused reload",
                int(self._reloaded),
            ),
            *(self._inventory.families() if self._inventory else ()),
        )
        probes = tuple(probe.status() for probe in self._supervisor.probes.values())
        return Snapshot(time.monotonic(), self.ready, probes, families)

    def _status(self, *_: object) -> dict[str, Any]:
        snapshot = self.snapshot()
        return summarize(snapshot) if snapshot else {"error": "the daemon does not answer; see its log"}

    def _tail(self, request: dict[str, Any], connection: socket.socket) -> dict[str, Any] | None:
        probes = self._supervisor.probes.values()
        sending = [
            probe.spec.name for probe in probes if probe.spec.events or (probe.recorder and probe.recorder.readers)
        ]
        return tail.serve(self._host, connection, request.get("probe"), sending + [OWNER] * bool(self._inventory))
