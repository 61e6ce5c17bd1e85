"""One run of the unwinder's process, as the daemon sees it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial

from perfbpfd.base.children.codec import Descriptor
from perfbpfd.base.children.process import Child, ChildEnded, Ending, python_command
from perfbpfd.base.loop import run_and_report
from perfbpfd.base.memfd import create_memfd
from perfbpfd.base.text import printable
from perfbpfd.base.threads import start_thread
from perfbpfd.base.worker import Worker
from perfbpfd.host.reading import os_error
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks.lookups import Lookups
from perfbpfd.reading.stacks.messages import (
    NOTE_BYTES,
    Batch,
    Flush,
    OpenRing,
    Order,
    Renamed,
    Reply,
    Request,
    RingKey,
    Wanted,
)
from perfbpfd.ringbuf import PerfRing

_PATIENCE = 120
# The child looks at its rings every second, whatever else it does.
_MOST_IDLE_SECONDS = 5
_MOST_MESSAGE_BYTES = 256 << 20
_MOST_BATCHES_WAITING = 32
_LONGEST_LOG_LINE = 1024

log = logging.getLogger(__name__)


def _log_last_line(text: bytes) -> None:
    for line in text.strip().splitlines()[-1:]:
        log.warning("the unwinder: %s", printable(line[:_LONGEST_LOG_LINE].decode(errors="replace")))


class Run:
    """Making one starts the child. Its batches go to `consume` on a thread of their own, which may ask for names."""

    def __init__(
        self, lookups: Lookups, consume: Callable[[Batch | Renamed], None], on_end: Callable[[], None]
    ) -> None:
        self.ended: ChildEnded | None = None
        # Until it does, it could name nothing.
        self.knows_processes = False
        # The channels, and the rings of mappings, that the child has been given.
        self.channels: set[int] = set()
        self.followed: set[RingKey] = set()
        self._lookups, self._consume, self._on_end = lookups, consume, on_end
        self._numbers = itertools.count()
        self._awaited: dict[int, tuple[Order, Future[Reply | None]]] = {}
        self._overdue = -1
        self._ending = threading.Lock()
        self._batches: deque[Future[None]] = deque(maxlen=_MOST_BATCHES_WAITING)
        with contextlib.ExitStack() as undo:
            self._note = undo.enter_context(Handle(create_memfd("reading")))
            os.ftruncate(self._note.fd, NOTE_BYTES)
            self._consumer = Worker.started("profiles")
            undo.callback(self._consumer.close, 1)
            self._child = Child(
                python_command(f"from perfbpfd.reading.stacks.child import serve; serve({self._note.fd})"),
                patience=_PATIENCE,
                most_idle_seconds=_MOST_IDLE_SECONDS,
                most_bytes=_MOST_MESSAGE_BYTES,
                on_stderr=_log_last_line,
                pass_fds=[self._note.fd],
            )
            undo.callback(self._child.close)
            self._thread = start_thread("stacks", self._listen)
            self._resources = undo.pop_all()

    def _listen(self) -> None:
        try:
            while True:
                self._take(self._child.listen(Batch | Renamed | Reply | Wanted))
        except ChildEnded as error:
            ended = error
        except Exception as error:
            ended = self._child.give_up(Ending.CRASHED, f"could not be served ({error})")
        with self._ending:
            self.ended = ended
        for _, reply in self._awaited.values():
            reply.set_result(None)
        self._on_end()

    def _take(self, message: Batch | Renamed | Reply | Wanted) -> None:
        if isinstance(message, Renamed):
            self._consume(message)
        elif isinstance(message, Batch):
            # One that finds too many before it is dropped, and shows as lost.
            if len(self._batches) < _MOST_BATCHES_WAITING or self._batches[0].done():
                self._batches.append(self._consumer.submit(partial(run_and_report, partial(self._consume, message))))
        elif isinstance(message, Reply):
            order, reply = self._awaited.pop(message.number)
            if isinstance(order, Flush):
                # It waits its turn behind the batches.
                self._consumer.submit(lambda: None).add_done_callback(lambda _: reply.set_result(message))
            else:
                reply.set_result(message)
        else:
            with self._lookups.answer(message) as found:
                self._child.send(found)

    def ask(self, order: Order, patience: float | None = None) -> tuple[str, ...]:
        """Send an order, and wait for the reply. Raises OSError, which is ChildProcessError if the child has ended.

        Without `patience`, a child that takes too long is ended. With it, the child is left to go on, but is not
        waited for again until it has caught up.
        """
        if patience and self._overdue in self._awaited:
            raise os_error(errno.ETIMEDOUT)
        number, future = next(self._numbers), Future[Reply | None]()
        with self._ending:
            if self.ended:
                future.set_result(None)
            else:
                self._awaited[number] = order, future
        with contextlib.suppress(ChildEnded):  # the thread that listens finds that out too
            self._child.send(Request(number, order))
        if wait([future], patience or _PATIENCE).not_done:
            self._overdue = number
            if patience is None:
                self._child.give_up(Ending.STALLED, f"did not answer within {_PATIENCE} s")
            raise os_error(errno.ETIMEDOUT)
        reply = future.result()
        if reply is None:
            raise ChildProcessError(errno.ECHILD, f"the unwinder {self.ended}")
        if reply.errno:
            raise os_error(reply.errno if reply.errno in errno.errorcode else errno.EPROTO)
        return reply.names

    def give_ring(self, key: RingKey, ring: PerfRing, pages: int) -> None:
        self.ask(OpenRing(key, pages, Descriptor(ring.event.fd)))

    def file_being_read(self) -> tuple[str, str]:
        """The identity and the path of the file that the child is reading, or was when it ended. They may be empty."""
        identity, path, *_ = (os.fsdecode(os.pread(self._note.fd, NOTE_BYTES, 0)) + "\0").split("\0")
        return identity, path

    def close(self) -> None:
        self._child.kill()
        self._thread.join(1)
        self._resources.close()
