"""The unwinder's thread that listens to the daemon and empties the rings. It goes on while the other reads a file."""

from __future__ import annotations

import operator
import queue
import select
import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from perfbpfd.base.children.connection import Connection
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks import mappings
from perfbpfd.reading.stacks.mappings import Change
from perfbpfd.reading.stacks.messages import (
    CloseChannel,
    CloseRing,
    Flush,
    Found,
    Maps,
    NameAddresses,
    OpenChannel,
    OpenRing,
    ReadFiles,
    Reply,
    Request,
    RingKey,
    Survey,
    Unwind,
    Wanted,
    WantsMaps,
)
from perfbpfd.reading.stacks.rule_table import RuleTable
from perfbpfd.reading.stacks.runtimes import in_kernel
from perfbpfd.ringbuf import PerfRing, Records

# Copies of stacks wait here up to this size. Then the rings fill, and the kernel drops what comes.
_MOST_BYTES_WAITING = 64 << 20
# In seconds, between looks at the rings: while much happens, while only a few samples come, and while nothing does.
_SHORT_PAUSE, _MEDIUM_PAUSE, _LONG_PAUSE = 0.1, 0.4, 1.0
# The same, while a runtime generates code that must be read before its process ends.
_HURRIED_PAUSE = 0.025
_QUIET_LOOKS = 10
_BYTES_OF_A_FEW_SAMPLES = 64 << 10


@dataclass(eq=False)
class ChannelLayout:
    """What the samples of one channel have in common."""

    channel: int
    key_size: int
    table: RuleTable


@dataclass
class Round:
    """What one look at the rings has found."""

    # All that happened before this time is in this round or an earlier one.
    until: int
    samples: list[tuple[ChannelLayout, Records]] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    # The mappings of all followed processes, if they had to be read anew, and when that was done.
    survey: tuple[Maps, int] | None = None
    # One that is answered once this round has been unwound.
    request: Request | None = None

    @property
    def size(self) -> int:
        return sum(len(records.data) for _, records in self.samples)


class Collector:
    """Puts rounds into `rounds`. Whoever takes one adds its size to `bytes_done`."""

    def __init__(self, daemon: Connection) -> None:
        self.rounds: queue.SimpleQueue[Round] = queue.SimpleQueue()
        self.bytes_done = 0
        # In monotonic nanoseconds. The thread that takes the rounds sets it.
        self.hurry_until = 0
        self._bytes_taken = 0
        self._daemon = daemon
        self._requests: deque[Request] = deque()
        # The daemon answers lookups in the order in which they were sent.
        self._lookups: deque[Future[Any]] = deque()
        self._asking = threading.Lock()
        self._channels: dict[int, ChannelLayout] = {}
        self._rings: dict[RingKey, PerfRing] = {}

    def look_up(self, wanted: Wanted) -> Future[Any]:
        """Have the daemon find something, from any thread."""
        lookup: Future[Any] = Future()
        with self._asking:
            self._lookups.append(lookup)
            self._daemon.send(wanted)
        return lookup

    def _receive(self) -> None:
        message = self._daemon.receive(Request | Found)
        if isinstance(message, Found):
            self._lookups.popleft().set_result(message.what)
        else:
            self._requests.append(message)

    def run(self) -> None:
        """Raises ConnectionError when the daemon has gone."""
        calm_looks = quiet_looks = 0
        while True:
            is_calm, is_quiet = calm_looks >= _QUIET_LOOKS, quiet_looks >= _QUIET_LOOKS
            pause = _LONG_PAUSE if is_quiet else _MEDIUM_PAUSE if is_calm else _SHORT_PAUSE
            self._wait(_HURRIED_PAUSE if time.monotonic_ns() < self.hurry_until else pause)
            request = self._requests.popleft() if self._requests else None
            found = self._look(takes_all=request is not None)
            if request is not None:
                self._serve(request, found)
            calm_looks = 0 if found.changes or found.size > _BYTES_OF_A_FEW_SAMPLES else calm_looks + 1
            quiet_looks = 0 if found.samples or found.changes else quiet_looks + 1
            self.rounds.put(found)

    @property
    def _has_room(self) -> bool:
        return self._bytes_taken - self.bytes_done < _MOST_BYTES_WAITING

    def _wait(self, pause: float) -> None:
        """Wait for a request, a ring that is filling or the end of a pause; in a longer one, for a new process too.

        The answer to a lookup does not end the wait. One lookup serves all earlier mappings of a file, so small rounds
        would take many more.
        """
        poller = select.poll()
        poller.register(self._daemon.socket, select.POLLIN)
        for key, ring in self._rings.items():
            if (pause > _SHORT_PAUSE and key.pid is None) if key.channel is None else self._has_room:
                poller.register(ring.event, select.POLLIN)
        until = time.monotonic() + pause
        while not self._requests and (left := until - time.monotonic()) > 0:
            ready = [fd for fd, _ in poller.poll(1000 * left)]
            if self._daemon.socket.fileno() in ready:
                self._receive()
            if ready != [self._daemon.socket.fileno()]:
                return

    def _look(self, takes_all: bool) -> Round:
        found, has_gap = Round(time.monotonic_ns()), False
        takes_stacks = takes_all or self._has_room
        for key, ring in self._rings.items():
            if key.channel is None:
                records = ring.read()
                found.changes += mappings.changes(records)
                has_gap |= bool(records.lost) or records.damaged
            elif takes_stacks and (records := ring.read()).data:
                found.samples.append((self._channels[key.channel], records))
        self._bytes_taken += found.size
        found.changes.sort(key=operator.attrgetter("time"))
        if has_gap:
            self._survey(found)
        return found

    def _survey(self, found: Round) -> None:
        """The rings wait meanwhile, so that every change which the survey may have missed is applied after it."""
        lookup = self.look_up(WantsMaps(None))
        while not lookup.done():
            self._receive()
        if lookup.result():
            found.survey = lookup.result(), time.monotonic_ns()

    def _serve(self, request: Request, found: Round) -> None:
        """What needs no unwinding is answered here, so that no large file holds up a reload."""
        reply = Reply(request.number)
        try:
            match request.order:
                case Flush() | NameAddresses() | Unwind() | ReadFiles():
                    found.request = request
                    return
                case Survey():
                    self._survey(found)
                case OpenChannel(channel, key_size, table):
                    rules = RuleTable(Handle(table), in_kernel.constants())
                    self._channels[channel] = ChannelLayout(channel, key_size, rules)
                case OpenRing(key, pages, event):
                    self._close_ring(key)
                    self._rings[key] = PerfRing(mappings.ATTR, key.cpu, pages, Handle(event))
                    # What an earlier unwinder has left there may be of code that has gone since.
                    self._rings[key].read()
                    if key.channel is not None:
                        self._channels[key.channel].table.forget_all_described()
                case CloseRing(key):
                    self._close_ring(key)
                case CloseChannel(channel):
                    for key in [key for key in self._rings if key.channel == channel]:
                        self._close_ring(key)
                    self._channels.pop(channel, None)
        except OSError as error:
            reply = Reply(request.number, errno=error.errno or 0)
        self._daemon.send(reply)

    def _close_ring(self, key: RingKey) -> None:
        if key in self._rings:
            self._rings.pop(key).close()
