"""A thread that follows one kind of change, and starts again whenever that fails."""

from __future__ import annotations

import logging
import os
import select
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from perfbpfd.base.threads import start_thread

T = TypeVar("T")
FIRST_PAUSE, LONGEST_PAUSE = 1.0, 60.0

log = logging.getLogger(__name__)


class StopSignal:
    """Like a threading.Event, but a thread can wait for it and for a descriptor at once."""

    def __init__(self) -> None:
        self._fd = os.eventfd(0, os.EFD_CLOEXEC)
        self.is_set = False

    def set(self) -> None:
        self.is_set = True
        os.eventfd_write(self._fd, 1)

    def sleep(self, seconds: float) -> bool:
        """Returns False, at once, if the signal is set."""
        return self._wait(select.poll(), seconds * 1000)

    def wait_for(self, fd: int, events: int = select.POLLIN) -> bool:
        """Wait until the descriptor is ready, or has failed. Returns False, at once, if the signal is set."""
        poller = select.poll()
        poller.register(fd, events)
        return self._wait(poller, None)

    def wait_for_any(self, fds: Iterable[int], seconds: float) -> bool:
        """The same for several descriptors to be read, and for no longer than this."""
        poller = select.poll()
        for fd in fds:
            poller.register(fd, select.POLLIN)
        return self._wait(poller, seconds * 1000)

    def _wait(self, poller: select.poll, milliseconds: float | None) -> bool:
        poller.register(self._fd, select.POLLIN)
        poller.poll(milliseconds)
        return not self.is_set

    def close(self) -> None:
        os.close(self._fd)


class Watcher(Generic[T]):
    """Hands each item of `changes` to `on_change`, on a thread of its own.

    `changes` blocks between items, and ends when its signal is set. If it fails it is called again, so its
    first item must make up for whatever was missed.
    """

    def __init__(
        self, subject: str, changes: Callable[[StopSignal], Iterable[T]], on_change: Callable[[T], object]
    ) -> None:
        self._subject = subject
        self._changes = changes
        self._on_change = on_change
        self._stop = StopSignal()
        self._thread = start_thread(subject, self._run)

    def _run(self) -> None:
        pause, reported = FIRST_PAUSE, ""
        while not self._stop.is_set:
            try:
                for change in self._changes(self._stop):
                    self._on_change(change)
                    pause, reported = FIRST_PAUSE, ""
            except Exception as error:
                if repr(error) != reported:
                    reported = repr(error)
                    log.warning("cannot follow the host's %s: %s; trying again", self._subject, error)
            self._stop.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    def close(self, patience: float) -> None:
        self._stop.set()
        self._thread.join(patience)
        if not self._thread.is_alive():
            self._stop.close()
