"""The daemon's side of the child process that unwinds and names user stacks."""

from __future__ import annotations

import contextlib
import errno
import itertools
import logging
import mmap
import os
import socket
import subprocess
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from concurrent.futures import TimeoutError as NoAnswer
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection, Pipe

from perfbpfd.base.children.process import python_command
from perfbpfd.base.loop import run_and_report
from perfbpfd.base.threads import start_thread
from perfbpfd.base.worker import Worker
from perfbpfd.host.reading import os_error
from perfbpfd.kernel import bpf, cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks.messages import (
    Batch,
    CloseChannel,
    Counted,
    Flush,
    Follow,
    Frames,
    NameAddress,
    NameAddresses,
    OpenChannel,
    OpenRing,
    Renamed,
    Reply,
    Request,
    unpack,
)

# The child limits its own CPU time for each file. This is for a file on a mount that hangs.
_PATIENCE = 120
_MOST_TICKETS = 1 << 16
_MOST_BATCHES_WAITING = 32
_LONGEST_NOTE = 256
_LEAST_SECONDS_BETWEEN_STARTS = 1.0

log = logging.getLogger(__name__)


class _Child:
    """One run of the child. Its batches go to `consume` on a thread of their own, which may ask for names."""

    def __init__(
        self, refused: list[str], consume: Callable[[Batch | Renamed], None], ended: Callable[[], None]
    ) -> None:
        self._answers: deque[tuple[Request, Future[Reply]]] = deque()
        self._sending = threading.Lock()
        self.has_ended = False
        # Those that it has been told of.
        self.channels: set[int] = set()
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            their_requests, self._requests = Pipe(duplex=False)
            replies, their_replies = Pipe(duplex=False)
            self._descriptors, their_descriptors = socket.socketpair()
            self._note = Handle(os.memfd_create("reading"))
            for each in (self._requests, replies, self._descriptors, self._note):
                ours.callback(each.close)
            passed = (their_requests, their_replies, their_descriptors)
            for other in passed:
                theirs.callback(other.close)
            fds = [*(other.fileno() for other in passed), self._note.fd]
            command = python_command(f"from perfbpfd.reading.stacks.child import serve; serve(*{fds}, {refused})")
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=fds, start_new_session=True
            )
            ours.callback(self._process.kill)
            self._consumer = Worker.started("profiles")
            ours.callback(self._consumer.close, 1)
            self._thread = start_thread("stacks", lambda: self._listen(replies, consume, ended))
            self._resources = ours.pop_all()

    def _listen(
        self, replies: Connection, consume: Callable[[Batch | Renamed], None], ended: Callable[[], None]
    ) -> None:
        waiting: deque[Future[None]] = deque(maxlen=_MOST_BATCHES_WAITING)
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = replies.recv()
                if isinstance(message, Renamed):
                    consume(message)
                    continue
                if isinstance(message, Batch):
                    # One that finds too many before it is dropped, and shows as lost.
                    if len(waiting) < _MOST_BATCHES_WAITING or waiting[0].done():
                        waiting.append(self._consumer.submit(partial(run_and_report, partial(consume, message))))
                    continue
                request, answer = self._answers.popleft()
                if isinstance(request, NameAddresses):
                    answer.set_result(message)
                else:
                    self._consumer.submit(partial(answer.set_result, message))
        with self._sending:
            self.has_ended = True
        while self._answers:
            self._answers.popleft()[1].set_result(Reply(error=os_error(errno.ECHILD)))
        ended()

    def ask(self, request: Request, handle: Handle | None = None) -> tuple[str, ...]:
        """Send a request, and wait for the reply. Raises OSError."""
        answer: Future[Reply] = Future()
        with self._sending:
            if self.has_ended:
                raise os_error(errno.ECHILD)
            self._answers.append((request, answer))
            if handle:
                socket.send_fds(self._descriptors, [b"\0"], [handle.fd])
            self._requests.send(request)
        try:
            reply = answer.result(_PATIENCE)
        except NoAnswer:
            self._process.kill()
            raise os_error(errno.ETIMEDOUT) from None
        if reply.error:
            raise reply.error
        return reply.names

    def close(self) -> str:
        """End it. Returns the identity of the file that it was reading, if any."""
        self._process.kill()
        self._thread.join(1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        with self._resources:
            return os.pread(self._note.fd, _LONGEST_NOTE, 0).decode().partition("\n")[0]


@dataclass(eq=False)
class Channel:
    """One probe's use of the unwinder. Without `events`, it only has addresses named."""

    # The one process that it concerns, if it has no other.
    pid: int | None
    # Its perf event array, its table of steps, the pages of each ring, and the size of the key in each record.
    events: bpf.Map | None = None
    steps: bpf.Map | None = None
    pages: int = 0
    key_size: int = 0
    consume: Callable[[Counted, Mapping[int, Frame]], None] = lambda counted, frames: None
    rings: dict[int, Handle] = field(default_factory=dict)


class Unwinder:
    """Runs the child while there are channels. The worker opens and closes those; any thread may ask for names."""

    def __init__(self, correct: Callable[[Mapping[NameAddress, str]], None], forget: Callable[[], None]) -> None:
        """Before `on_renaming` is called, `correct` gets the names that have changed, or `forget` drops them all."""
        self._correct_names, self._forget_names = correct, forget
        # Is called when the child has died, so that the worker can `revive` it.
        self.on_death: Callable[[], None] = lambda: None
        self.on_renaming: Callable[[], object] = lambda: None
        self._has_named = False
        self._child: _Child | None = None
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._refused: list[str] = []
        self._tickets: OrderedDict[int, Frames] = OrderedDict()
        self._started_at = 0.0

    def _consume(self, batch: Batch | Renamed) -> None:
        if isinstance(batch, Renamed):
            self._correct_names(batch.names)
            self.on_renaming()
            return
        self._tickets.update((ticket, unpack(stack, batch.frames)) for ticket, stack in batch.tickets.items())
        while len(self._tickets) > _MOST_TICKETS:
            self._tickets.popitem(last=False)
        for counted in batch.counted:
            if channel := self._channels.get(counted.channel):
                channel.consume(counted, batch.frames)

    def _running_child(self) -> _Child:
        if self._child and self._child.has_ended:
            fatal, self._child = self._child.close(), None
            if fatal:
                self._refused.append(fatal)
            log.warning("the unwinder of user stacks has died%s; starting another", " of a file" if fatal else "")
            # The next child does not know which names were given, so it could not tell when they change.
            self._forget_names()
            self.on_renaming()
            time.sleep(max(self._started_at + _LEAST_SECONDS_BETWEEN_STARTS - time.monotonic(), 0))
        if self._child is None:
            self._started_at = time.monotonic()
            self._child = _Child(self._refused, self._consume, lambda: self.on_death())
        return self._child

    def revive(self) -> None:
        """Start the child if there is need, and follow the processes and the CPUs of now. Raises OSError."""
        if not self._channels:
            return
        child, pids = self._running_child(), [channel.pid for channel in self._channels.values()]
        child.ask(Follow(None if None in pids else frozenset(filter(None, pids))))
        for number, channel in self._channels.items():
            if channel.steps and number not in child.channels:
                child.ask(OpenChannel(number, channel.key_size), channel.steps.handle)
                for cpu, event in channel.rings.items():
                    child.ask(OpenRing(number, cpu, channel.pages), event)
                child.channels.add(number)
            for cpu in cpus.online() if channel.events else ():
                if cpu not in channel.rings or not perf.is_running(channel.rings[cpu], cpu):
                    self._open_ring(child, number, cpu)

    def _open_ring(self, child: _Child, number: int, cpu: int) -> None:
        channel = self._channels[number]
        assert channel.events
        wakeup = channel.pages * mmap.PAGESIZE // 8
        attr = perf.Attr(
            perf.TYPE_SOFTWARE, perf.SW_BPF_OUTPUT, 1, perf.SAMPLE_RAW, flags=perf.WATERMARK, wakeup=wakeup
        )
        with contextlib.ExitStack() as undo:
            event = undo.enter_context(perf.open_event(attr, cpu))
            child.ask(OpenRing(number, cpu, channel.pages), event)
            channel.events.put_event(cpu, event)
            undo.pop_all()
        if old := channel.rings.get(cpu):
            old.close()
        channel.rings[cpu] = event

    def open(self, channel: Channel) -> None:
        """Start unwinding for a channel. Raises OSError."""
        self._channels = {**self._channels, next(self._numbers): channel}
        with contextlib.ExitStack() as undo:
            undo.callback(self.close, channel)
            self.revive()
            undo.pop_all()

    def close(self, channel: Channel) -> None:
        """Take in the last of its samples, and let go of its rings."""
        [number] = [number for number, each in self._channels.items() if each is channel]
        self._ask(CloseChannel(number))
        self._channels = {other: each for other, each in self._channels.items() if other != number}
        for event in channel.rings.values():
            event.close()
        if self._child and not self._channels:
            child, self._child = self._child, None
            child.close()

    def _ask(self, request: Request) -> tuple[str, ...]:
        """Nothing if there is no child to answer. What it held is lost then, and booked as that."""
        child = self._child
        try:
            return child.ask(request) if child else ()
        except OSError:
            return ()

    def flush(self) -> None:
        """Wait until the channels have been given every sample so far."""
        self._ask(Flush())

    def names(self, addresses: list[NameAddress]) -> tuple[str, ...]:
        """The function at each address, or none at all if there is no child to answer."""
        self._has_named = True
        return self._ask(NameAddresses(addresses))

    def check_names(self) -> None:
        """Wait until `on_renaming` has been called, if a name that was given no longer holds."""
        if self._has_named:
            self.flush()

    def stack(self, ticket: int) -> Frames | None:
        """The stack that was sent for an event."""
        if ticket not in self._tickets:
            self.flush()
        return self._tickets.pop(ticket, None)
