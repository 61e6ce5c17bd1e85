"""The unwinder's thread that empties the rings. It goes on while the other reads a large file."""

from __future__ import annotations

import contextlib
import errno
import operator
import queue
import select
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

from perfbpfd.host.reading import names_in
from perfbpfd.kernel import cpus, perf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks import mappings
from perfbpfd.reading.stacks.mappings import Change, Mapping
from perfbpfd.reading.stacks.messages import CloseChannel, Follow, OpenChannel, OpenRing, Reply, Request
from perfbpfd.reading.stacks.step_table import StepTable
from perfbpfd.ringbuf import PerfRing, Records

_PAGES_FOR_MAPPINGS = 64
# Copies of stacks wait here up to this size. Then the rings fill, and the kernel drops what comes.
_MOST_BYTES_WAITING = 64 << 20
# In seconds: between looks at the rings while anything happens, and while nothing does.
_SHORT_PAUSE, _LONG_PAUSE = 0.1, 1.0
_QUIET_LOOKS = 10


@dataclass(eq=False)
class Source:
    """What the samples of one channel have in common."""

    channel: int
    key_size: int
    table: StepTable


@dataclass
class Round:
    """What one look at the rings has found."""

    # All that happened before this time is in this round or an earlier one.
    until: int
    samples: list[tuple[Source, Records]] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    # The mappings of all followed processes, if they had to be read anew.
    survey: dict[int, list[Mapping]] | None = None
    request: Request | None = None
    reply: Reply = field(default_factory=Reply)

    @property
    def size(self) -> int:
        return sum(len(records.data) for _, records in self.samples)


class Collector:
    """Puts rounds into `rounds`, and None when the daemon has gone. Whoever takes one adds its size to `bytes_done`."""

    def __init__(self, requests: Connection, descriptors: socket.socket) -> None:
        self.rounds: queue.SimpleQueue[Round | None] = queue.SimpleQueue()
        self.bytes_done = 0
        self._bytes_taken = 0
        self._requests = requests
        self._descriptors = descriptors
        self._sources: dict[int, Source] = {}
        # By channel and CPU.
        self._stack_rings: dict[tuple[int, int], PerfRing] = {}
        # By process, or None for all, and CPU.
        self._mapping_rings: dict[tuple[int | None, int], PerfRing] = {}
        self._pids: frozenset[int] | None = frozenset()

    def run(self) -> None:
        quiet_looks = 0
        try:
            while True:
                is_quiet = quiet_looks >= _QUIET_LOOKS
                has_request = self._wait(is_quiet)
                request = self._requests.recv() if has_request else None
                found = self._look(takes_all=has_request)
                if request is not None:
                    self._serve(request, found)
                quiet_looks = 0 if found.samples or found.changes else quiet_looks + 1
                self.rounds.put(found)
        except (EOFError, ConnectionError):  # the daemon has gone
            return
        finally:
            self.rounds.put(None)

    @property
    def _has_room(self) -> bool:
        return self._bytes_taken - self.bytes_done < _MOST_BYTES_WAITING

    def _wait(self, is_quiet: bool) -> bool:
        """Tells whether a request has come. After a quiet time, a new process ends the wait too."""
        poller = select.poll()
        poller.register(self._requests, select.POLLIN)
        watched = list(self._stack_rings.values()) if self._has_room else []
        if is_quiet and self._pids is None:
            watched += self._mapping_rings.values()
        for ring in watched:
            poller.register(ring.event, select.POLLIN)
        ready = poller.poll(1000 * (_LONG_PAUSE if is_quiet else _SHORT_PAUSE))
        return any(fd == self._requests.fileno() for fd, _ in ready)

    def _look(self, takes_all: bool) -> Round:
        found, has_gap = Round(time.monotonic_ns()), False
        if takes_all or self._has_room:
            for (channel, _), ring in self._stack_rings.items():
                if (records := ring.read()).data:
                    found.samples.append((self._sources[channel], records))
            self._bytes_taken += found.size
        for ring in self._mapping_rings.values():
            records = ring.read()
            found.changes += mappings.changes(records)
            has_gap |= bool(records.lost) or records.damaged
        found.changes.sort(key=operator.attrgetter("time"))
        if has_gap:
            found.survey = self._survey()
        return found

    def _survey(self) -> dict[int, list[Mapping]]:
        running: Iterable[int] = (int(name) for name in names_in("/proc") if name.isdigit())
        pids = running if self._pids is None else self._pids
        return {pid: found for pid in pids if (found := mappings.present_mappings(pid))}

    def _serve(self, request: Request, found: Round) -> None:
        found.request = request
        try:
            match request:
                case Follow(pids):
                    self._pids = pids
                    if self._follow():
                        found.survey = self._survey()
                case OpenChannel(channel, key_size):
                    self._sources[channel] = Source(channel, key_size, StepTable(self._next_descriptor()))
                case OpenRing(channel, cpu, pages):
                    self._close_stack_rings([(channel, cpu)])
                    self._stack_rings[channel, cpu] = PerfRing(mappings.ATTR, cpu, pages, self._next_descriptor())
                case CloseChannel(channel):
                    self._close_stack_rings([key for key in self._stack_rings if key[0] == channel])
                    self._sources.pop(channel, None)
        except OSError as error:
            found.reply = Reply(error=error)

    def _next_descriptor(self) -> Handle:
        _, [fd], _, _ = socket.recv_fds(self._descriptors, 1, 1)
        return Handle(fd)

    def _close_stack_rings(self, keys: Iterable[tuple[int, int]]) -> None:
        for key in keys:
            if key in self._stack_rings:
                self._stack_rings.pop(key).close()

    def _follow(self) -> bool:
        """Open and close rings of records, for the processes and the CPUs of now. Tells whether any is new."""
        wanted = {(pid, cpu) for pid in ([None] if self._pids is None else self._pids) for cpu in cpus.online()}
        for (pid, cpu), ring in list(self._mapping_rings.items()):
            if (pid, cpu) not in wanted or (pid is None and not perf.is_running(ring.event, cpu)):
                self._mapping_rings.pop((pid, cpu)).close()
        missing = wanted - self._mapping_rings.keys()
        of_one_process = replace(mappings.ATTR, flags=mappings.ATTR.flags | perf.INHERIT)
        for pid, cpu in missing:
            try:
                with contextlib.suppress(ProcessLookupError):
                    event = None if pid is None else perf.open_event(of_one_process, cpu, pid)
                    self._mapping_rings[pid, cpu] = PerfRing(mappings.ATTR, cpu, _PAGES_FOR_MAPPINGS, event)
            except OSError as error:
                if error.errno != errno.ENODEV:  # ENODEV: the CPU has gone offline again
                    raise
        return bool(missing)
