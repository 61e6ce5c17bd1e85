"""The daemon: an Engine with an endpoint, a control socket, reloads, and notices to systemd."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from perfbpfd.base.errors import ConfigError, FailedAfterChange, HostError, NoProfile, ProbeError, ProbeState, Stopped
from perfbpfd.base.frozen import frozen
from perfbpfd.base.loop import Loop
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.base.worker import Worker
from perfbpfd.host.systemd import ServiceManager
from perfbpfd.outputs.daemon import control, tail
from perfbpfd.outputs.daemon.config_watch import SECONDS_BETWEEN_LOOKS, ConfigWatch
from perfbpfd.outputs.daemon.pending import answer_pending
from perfbpfd.outputs.daemon.profiles import answer_profile
from perfbpfd.outputs.export.family import single
from perfbpfd.outputs.export.snapshot import Snapshot
from perfbpfd.outputs.export.summary import summarize
from perfbpfd.outputs.serve.answers import Answers, Readiness
from perfbpfd.outputs.serve.endpoint import Endpoint, check_web
from perfbpfd.outputs.serve.profile_source import ProfileSource
from perfbpfd.probes.config.load import PartlyRead
from perfbpfd.probes.config.spec import DEFAULT_LISTEN, Config
from perfbpfd.reading.inventory.listing import listing
from perfbpfd.running.engine.engine import SNAPSHOT_PATIENCE, Engine
from perfbpfd.running.state.store import Store

_PROGRESS_EVERY = 1.0
_PINGS_PER_WATCHDOG_PERIOD = 4
_WAITING = "the stored probes go on counting, but show no metrics until you mend the configuration and reload"

log = logging.getLogger(__name__)


@frozen
class Options:
    """What the command line says. `load` reads the configuration, at the start and at each reload."""

    load: Callable[[], Config]
    listen: tuple[str, int] | None = None
    cache: Path | None = None
    control: str | None = None
    watches_config: bool = False


def _no_profile(probe: str, older: float) -> NoReturn:
    raise NoProfile(_WAITING)


class Daemon:
    """Its own loop, on the main thread, only accepts commands and keeps time. Signals call its public methods.

    A first configuration that is refused ends it, unless the last daemon has left something in systemd's store.
    systemd would then drop that, so the daemon waits for a good reload.
    """

    def __init__(self, options: Options) -> None:
        """Raises ConfigError or HostError."""
        self._options = options
        self._watch = ConfigWatch()
        self._manager = ServiceManager()
        store = Store(self._manager)
        self._is_restart = store.has_inherited_any
        # The latest configuration, as far as it could be read.
        self._config = Config()
        if not self._is_restart:
            self._load()
        self._engine = Engine(options.cache, store=store)
        self.loop = Loop()
        # Reads and applies configurations, one after another.
        self._configurer = Worker.started("configurer")
        self._closer = Worker.started("stopper")
        self._closed: Future[None] | None = None
        self._endpoint: Endpoint | None = None
        self._address = DEFAULT_LISTEN
        self._profiles = ProfileSource(self._engine.profile)
        self._answers = Answers(self._snapshot_to_scrape, self._profiles, self._readiness)
        self._control: control.ControlServer | None = None
        self._failure: BaseException | None = None
        self._last_reload_succeeded = True
        self._started = threading.Event()
        # Why no configuration has been applied yet, if the daemon waits for a reload.
        self._refusal = ""

    def run(self) -> None:
        """Returns after `stop`. Raises HostError, ConfigError or ProbeError if it cannot start."""
        try:
            if not self._is_restart:
                self._serve(self._config.web, self._answers)
            self._accept_commands()
        except BaseException:
            self._stop_serving()
            self._engine.close()
            raise
        self._configurer.submit(self._start)
        self._report_to_systemd()
        self.loop.run()
        if self._closed and self._closed.done():
            self._closed.result()
        else:
            self._engine.flush_events()
        if self._failure:
            raise self._failure

    def _load(self) -> None:
        try:
            self._config = self._watch.load(self._options.load)
        except PartlyRead as error:
            self._config = error.config
            raise

    def _serve(self, web: WebSpec, answers: Answers) -> None:
        """Have an endpoint at the latest configuration's address. Raises ConfigError or HostError."""
        check_web(web)
        endpoint, address = self._endpoint, self._options.listen or self._config.listen
        if endpoint and address == self._address:
            endpoint.configure(web, answers)
            return
        self._endpoint, self._address = None, address
        if endpoint:
            endpoint.close()
        self._endpoint = endpoint = Endpoint(address, web, answers)
        log.info("serving %s/metrics", endpoint.url)

    def _accept_commands(self) -> None:
        commands: dict[str, control.Command] = {
            "status": self._status,
            "reload": lambda *_: self._configurer.submit(self._reload).result(),
            "programs": lambda *_: listing(),
            "tail": self._tail,
            "pending": lambda request, _: answer_pending(self._engine, request),
            "profile": lambda request, connection: answer_profile(self._profiles, request, connection),
        }
        try:
            self._control = control.ControlServer(self._options.control or control.default_path(), commands, self.loop)
        except HostError as error:
            if self._options.control and not self._is_restart:
                raise
            log.warning("%s; status, reload, top, tail, pending and profile will not reach this daemon", error)

    def _stop_serving(self) -> None:
        if self._endpoint:
            self._endpoint.close()
        if self._control:
            self._control.close()
        self._endpoint = self._control = None

    def _start(self) -> None:
        try:
            if self._is_restart:
                self._reload()
            else:
                self._engine.apply(self._config)
            if endpoint := self._endpoint:
                endpoint.wait_until_serving()
        except Stopped:
            return
        except Exception as error:
            self._failure = error
            self.loop.post(self._begin_stopping)
            return
        self._started.set()
        self._manager.notify(f"READY=1\nSTATUS={self._headline()}")
        log.info("ready: %s", self._headline())
        if self._options.watches_config:
            self.loop.post(self._keep_watching)

    def _runs_a_configuration(self) -> bool:
        return self._started.is_set() and not self._refusal

    def _readiness(self) -> Readiness:
        if not self._runs_a_configuration():
            return Readiness.STARTING
        return Readiness.of_probes([view.reason for view in self._engine.views()])

    def _keep_watching(self) -> None:
        def look() -> None:
            if self._watch.is_reload_due(has_failed=not self._last_reload_succeeded):
                self._reload()

        self._configurer.ensure("watch", look)
        self.loop.later(SECONDS_BETWEEN_LOOKS, self._keep_watching)

    def _headline(self) -> str:
        if self._refusal:
            return f"the configuration was refused; {_WAITING}"
        views = self._engine.views()
        return f"{sum(view.state is ProbeState.ATTACHED for view in views)} of {len(views)} probes attached"

    def reload(self) -> None:
        self.loop.post(lambda: self._configurer.ensure("reload", self._reload))

    def reopen_event_log(self) -> None:
        self.loop.post(lambda: self._engine.when_responsive(self._engine.bus.reopen_log))

    def _reload(self) -> dict[str, Any]:
        """Load the configuration and apply it. Returns the exit status for `perfbpfd reload`, and what it prints."""
        succeeded = True
        try:
            self._load()
            if self._runs_a_configuration():
                check_web(self._config.web)
            else:
                self._serve(self._config.web, self._answers)
            self._engine.apply(self._config)
        except FailedAfterChange as error:
            log.error("a probe has failed, though the rest of the reload took effect:\n%s", error)
            succeeded = False
        except Stopped:
            return {"status": 1, "messages": ["the daemon is stopping"]}
        except (ConfigError, HostError, ProbeError) as error:
            what = "reload" if self._started.is_set() else "configuration"
            log.error("%s refused; nothing has changed:\n%s", what, error)
            return self._refuse(2 if isinstance(error, ConfigError) else 1, str(error), "nothing has changed")
        except Exception:
            log.exception("the reload failed halfway; please report it")
            return self._refuse(1, "the reload failed halfway; see the daemon's log")
        if endpoint := self._endpoint:
            endpoint.configure(self._config.web, self._answers)
        messages = [
            f'probe "{view.spec.name}" {view.state}: {view.cause}' for view in self._engine.views() if view.cause
        ]
        if self._config.listen != self._address and not self._options.listen:
            messages.append("a new listen address takes effect at the next restart")
            log.warning("%s", messages[-1])
        self._last_reload_succeeded, self._refusal = succeeded, ""
        if self._started.is_set():
            self._manager.notify(f"STATUS={self._headline()}")
            log.info("reloaded: %s", self._headline())
        return {"status": 0 if succeeded else 1, "messages": [*messages, f"reloaded: {self._headline()}"]}

    def _refuse(self, status: int, cause: str, *messages: str) -> dict[str, Any]:
        """Note a reload that has failed, and return its answer. Scrapes learn of it even if nothing runs yet."""
        self._last_reload_succeeded = False
        if not self._runs_a_configuration():
            self._refusal = cause
            # This endpoint may lack the password, so no request to it can ever reach the probes.
            without_probes = Answers(
                self._snapshot_without_probes, ProfileSource(_no_profile), lambda: Readiness.STARTING
            )
            for web in (self._config.web, WebSpec()):
                if not self._endpoint:
                    with contextlib.suppress(ConfigError, HostError):
                        self._serve(web, without_probes)
        return {"status": status, "messages": [cause, *messages]}

    def stop(self) -> None:
        """Begin to stop. If it is told again, it does not wait for the probes to be detached."""
        self.loop.post(lambda: self.loop.stop() if self._closed else self._begin_stopping())

    def _begin_stopping(self) -> None:
        if self._closed is None:
            self._manager.notify("STOPPING=1")
            self._stop_serving()
            self._closed = self._closer.submit(self._engine.close)
            self._closed.add_done_callback(lambda _: self.loop.stop())

    def _report_to_systemd(self) -> None:
        """Tell of the progress until the daemon is ready and, for the watchdog, that both loops still turn."""
        manager, has_started = self._manager, self._started.is_set()
        if manager.watchdog:
            self._engine.when_responsive(lambda: self.loop.post(lambda: manager.notify("WATCHDOG=1")))
        if not has_started:
            manager.notify(f"STATUS={self._engine.progress}")
        pauses = [] if has_started else [_PROGRESS_EVERY]
        if manager.watchdog:
            pauses.append(manager.watchdog / _PINGS_PER_WATCHDOG_PERIOD)
        if pauses:
            self.loop.later(min(pauses), self._report_to_systemd)

    def _snapshot_without_probes(self) -> Snapshot:
        succeeded = int(self._last_reload_succeeded)
        reloaded = single("perfbpfd_config_last_reload_successful", "gauge", "0 after a refused reload", succeeded)
        return Snapshot(time.monotonic(), False, (), (reloaded,))

    def _snapshot(self) -> Snapshot:
        if self._refusal:
            return self._snapshot_without_probes()
        snapshot = self._engine.snapshot()
        return replace(snapshot, families=(*snapshot.families, *self._snapshot_without_probes().families))

    def _snapshot_to_scrape(self) -> Snapshot | None:
        """None if there is no whole one. Until the last daemon's totals are adopted, their series would be missing."""
        if self._is_restart and not self._started.wait(SNAPSHOT_PATIENCE):
            return None
        with contextlib.suppress(Stopped):
            try:
                return self._snapshot()
            except HostError as error:
                log.error("a scrape failed: %s", error.problem)
        return None

    def _status(self, request: dict[str, Any], *_: object) -> dict[str, Any]:
        summary = summarize(self._snapshot(), self._engine.run_times() if request.get("cost") else None)
        return summary | {"refused": f"{self._refusal}\n{self._headline()}"} if self._refusal else summary

    def _tail(self, request: dict[str, Any], connection: socket.socket) -> None:
        tail.serve(self._engine.bus, connection, request.get("probe"), self._engine.event_sources())
