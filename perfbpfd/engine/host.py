"""What the probes of one daemon share, and the changes of the host that concern them."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from perfbpfd.base.loop import Loop
from perfbpfd.engine.recorder import Recorder
from perfbpfd.export.events import EventBus
from perfbpfd.host import netlink
from perfbpfd.language.values import Topic
from perfbpfd.readers.names import HostNames, read_symbols
from perfbpfd.state.handover import Handover

T = TypeVar("T")
_MOST_INTERFACES = 16384

log = logging.getLogger(__name__)


class Host:
    def __init__(self, loop: Loop, handover: Handover) -> None:
        self.loop = loop
        self.handover = handover
        self.names = HostNames()
        self.bus = EventBus()
        self.stopping = threading.Event()
        # The loop's own.
        self.recorders: set[Recorder] = set()
        self._followed: set[str] = set()

    @contextlib.contextmanager
    def renaming(self, topic: Topic) -> Iterator[None]:
        """On the loop, around a change of names: what was counted before it keeps the old ones."""
        concerned = [recorder for recorder in self.recorders if topic in recorder.topics()]
        for recorder in concerned:
            recorder.drain()
            recorder.read()
        yield
        for recorder in concerned:
            recorder.forget_labels()

    def follow(self, name: str, changes: Callable[[], Iterable[T]], changed: Callable[[T], None]) -> None:
        """From now on, hand each of a blocking stream of changes to the loop."""

        def run() -> None:
            try:
                for change in changes():
                    self.loop.post(functools.partial(changed, change))
            except Exception as error:
                log.warning("cannot follow the host's %s: %s; allow AF_NETLINK sockets", name, error)

        if name not in self._followed:
            self._followed.add(name)
            threading.Thread(target=run, name=name, daemon=True).start()

    def prepare(self, topics: set[Topic | None]) -> None:
        """On the worker: have ready the names that a probe will need."""
        if Topic.SYMBOLS in topics and self.names.kernel_symbols is None:
            self.refresh_symbols()
        if Topic.INTERFACES in topics:
            self.follow("interfaces", netlink.interfaces, self._interfaces_changed)

    def refresh_symbols(self) -> None:
        """On the worker."""
        table = read_symbols()

        def install() -> None:
            # What has not been read yet may lie in a module that only the new table has.
            self.names.kernel_symbols = table
            with self.renaming(Topic.SYMBOLS):
                pass

        self.loop.call(install)

    def _interfaces_changed(self, names: dict[int, str]) -> None:
        known = self.names.interfaces
        if any(known.get(index) != name for index, name in names.items()):
            with self.renaming(Topic.INTERFACES):
                known.update(names)
                # Indexes are not reused soon, so a host with many containers would fill this for ever.
                for index in list(known)[:-_MOST_INTERFACES]:
                    del known[index]

    def devices_changed(self) -> None:
        with self.renaming(Topic.DEVICES):
            self.names.devices.clear()
