"""Where events go: to the event log, and to each `perfbpfd tail`."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable
from typing import Protocol

from perfbpfd.base.errors import HostError
from perfbpfd.base.frozen import frozen
from perfbpfd.base.worker import Worker
from perfbpfd.outputs.export.event_log import is_rotatable, open_event_log
from perfbpfd.outputs.export.line_writer import MAX_QUEUED_BYTES, Account, LineWriter

# How long a log that is being closed may take to write what is queued.
_PATIENCE = 2.0

log = logging.getLogger(__name__)


@frozen
class EventBatch:
    """Events of one probe that have been read from the rings, and are printed only if somebody wants them."""

    probe: str
    count: int
    # The memory that they hold until they are printed.
    size: int
    print_lines: Callable[[], bytes]
    # Printing them may have to wait for the host.
    may_wait: bool = False
    account: Account | None = None


class Listener(Protocol):
    """Is handed every probe's events, on any thread. It must not block."""

    def receive(self, probe: str, lines: bytes) -> None: ...

    def missed(self, probe: str, count: int) -> None:
        """So many events could not be printed."""


class EventBus:
    """Prints events and hands the lines on. `publish`, `log_to` and `has_log` belong to the loop.

    `log_is_torn` says that the last daemon may have left the log in the middle of a line.
    """

    def __init__(self, log_is_torn: bool = False) -> None:
        self.log_is_torn = log_is_torn
        self._target = ""
        self._log: LineWriter | None = None
        self._listeners: tuple[Listener, ...] = ()
        self._lock = threading.Lock()
        self._printer = Worker("printer")
        self._unprinted_bytes = 0
        self._closer = Worker("closer")

    @property
    def has_log(self) -> bool:
        return self._log is not None

    def log_to(self, target: str) -> None:
        """Send events to this log from now on, or to none. If it is the same file as before, reopen it."""
        if target == self._target:
            # Two writers on one output would cut into each other's lines.
            self.reopen_log()
            return
        old, self._log, self._target = self._log, open_event_log(target) if target else None, target
        if self._log and self.log_is_torn:
            self._log.note_torn_line()
            self.log_is_torn = False
        if old:
            self._closer.submit(functools.partial(self._close_log, old))

    def reopen_log(self) -> None:
        """If the log is a file, write to the one that has its name now."""
        if self._log and is_rotatable(self._target):
            self._log.reopen()

    def _close_log(self, writer: LineWriter) -> None:
        self.wait_until_printed()
        writer.close(_PATIENCE)

    def listen(self, listener: Listener) -> None:
        with self._lock:
            self._listeners += (listener,)

    def unlisten(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = tuple(each for each in self._listeners if each is not listener)

    def publish(self, batch: EventBatch) -> None:
        if not (self._log or self._listeners):
            return
        if not batch.may_wait:
            self._print(batch, self._log)
        elif self._unprinted_bytes < MAX_QUEUED_BYTES:
            self._queue(batch)
        else:
            self._drop(batch, self._log)

    def _queue(self, batch: EventBatch) -> None:
        try:
            with self._lock:
                self._printer.submit(functools.partial(self._print_queued, batch, self._log))
                self._unprinted_bytes += batch.size
        except HostError:
            self._drop(batch, self._log)
            raise

    def _print_queued(self, batch: EventBatch, writer: LineWriter | None) -> None:
        self._print(batch, writer)
        with self._lock:
            self._unprinted_bytes -= batch.size

    def _print(self, batch: EventBatch, writer: LineWriter | None) -> None:
        try:
            lines = batch.print_lines()
        except Exception:
            log.exception('probe "%s": its events cannot be printed; please report it', batch.probe)
            self._drop(batch, writer)
            return
        if writer:
            writer.write(lines, batch.account)
        for listener in self._listeners:
            listener.receive(batch.probe, lines)

    def _drop(self, batch: EventBatch, writer: LineWriter | None) -> None:
        if writer and batch.account:
            batch.account.dropped(batch.count)
        for listener in self._listeners:
            listener.missed(batch.probe, batch.count)

    def wait_until_printed(self) -> None:
        """Wait a while for the events that were published so far to become lines. This is not for the loop."""
        if self._unprinted_bytes:
            printed = threading.Event()
            self._printer.submit(printed.set)
            printed.wait(_PATIENCE)

    def close(self) -> None:
        """Write what is queued, within a few seconds. Nothing may be published any more."""
        self._closer.close()
        self._printer.close(_PATIENCE)
        writer, self._log = self._log, None
        if writer:
            writer.close(_PATIENCE)
            self.log_is_torn = writer.is_torn
