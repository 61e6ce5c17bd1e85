"""The unwinder's process. It replays samples and changes of mappings in the order of their times."""

from __future__ import annotations

import bisect
import contextlib
import gc
import operator
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection

from perfbpfd.base.errors import ProbeError
from perfbpfd.base.threads import start_thread
from perfbpfd.export.profile import UNKNOWN
from perfbpfd.host.elf import server
from perfbpfd.host.elf.spellings import MANGLED, spellings
from perfbpfd.kernel import perf
from perfbpfd.language.layout import WORD
from perfbpfd.ringbuf import RAW_PAYLOAD, Records
from perfbpfd.stacks.collector import Collector, Round
from perfbpfd.stacks.files import Files
from perfbpfd.stacks.mappings import Change
from perfbpfd.stacks.messages import Batch, Counted, Frames, NameAddress, Reply
from perfbpfd.stacks.spaces import NOWHERE, Spaces
from perfbpfd.stacks.steps import Place
from perfbpfd.stacks.walk import HEAD, walk

_TIME, _PID, _TICKET, _WEIGHT, _SIZE = map(HEAD.word, ("time", "pid", "ticket", "weight", "size"))
_SECONDS_BETWEEN_BATCHES = 1.0
# Above this, all that was read of files is forgotten. If it is still needed it is read again.
_BYTES_KEPT = 384 << 20
_LEAST_SECONDS_KEPT = 30
# In seconds. The thread that empties the rings must not wait long for the one that unwinds.
_SWITCH_INTERVAL = 0.0005

# Its time, its channel, the position of its stack, and its words.
_Sample = tuple[int, int, int, memoryview]
_time_of = operator.itemgetter(0)


def _samples(channel: int, key_size: int, records: Records) -> list[_Sample]:
    """A payload begins in the middle of a word of the ring, and so does this view."""
    words, stack_at = memoryview(records.data)[RAW_PAYLOAD : -WORD // 2].cast("Q"), HEAD.words + key_size // WORD
    firsts = (at // WORD for at in records.starts.get(perf.RECORD_SAMPLE, ()))
    return [
        (words[at + _TIME], channel, stack_at, words[at : at + stack_at + words[at + _SIZE] // WORD]) for at in firsts
    ]


def _demangle(places: Iterable[Place]) -> None:
    """Without c++filt, the names stay as they are."""
    mangled = [place for place in places if not place.is_demangled and MANGLED.fullmatch(place.frame.name)]
    shown = {}
    with contextlib.suppress(ProbeError, OSError, subprocess.SubprocessError):
        shown = spellings({place.frame.name for place in mangled})
    for place in mangled:
        place.is_demangled = True
        if spelling := shown.get(place.frame.name):
            place.frame = place.frame._replace(name=spelling.shown)


def _frames(places: tuple[Place, ...]) -> Frames:
    return tuple([place.frame for place in reversed(places)])


class _Unwinder:
    def __init__(self, replies: Connection, note_fd: int, refused: list[str]) -> None:
        self._replies = replies
        self._note_fd = note_fd
        self._refused = refused
        self._spaces = Spaces(self._new_files())
        # What was too recent to be put in order.
        self._samples: list[_Sample] = []
        self._changes: list[Change] = []
        # By channel, key and stack: the weight, and the time of the first sample.
        self._counted: dict[tuple[int, bytes, tuple[Place, ...]], list[int]] = {}
        self._tickets: dict[int, tuple[Place, ...]] = {}
        self._sent_at = self._forgot_at = time.monotonic()

    def _new_files(self) -> Files:
        return Files(self._refused, self._note)

    def _note(self, identity: str) -> None:
        os.pwrite(self._note_fd, identity.encode() + b"\n", 0)

    def _unwind(self, samples: list[_Sample]) -> None:
        spaces, counted = self._spaces, self._counted
        for pid in {words[_PID] for _, _, _, words in samples}:
            spaces.of(pid).refresh_generated_names()
            spaces.note_alive(pid)
        for when, channel, stack_at, words in samples:
            places = walk(spaces.by_pid[words[_PID]], words, stack_at)
            if words[_TICKET]:
                self._tickets[words[_TICKET]] = places
            else:
                key = channel, words[HEAD.words : stack_at].tobytes(), places
                counted.setdefault(key, [0, when])[0] += words[_WEIGHT]

    def take(self, found: Round) -> None:
        samples = self._samples + [sample for each in found.samples for sample in _samples(*each)]
        samples.sort(key=_time_of)
        changes, done = sorted(self._changes + found.changes, key=_time_of), 0
        due = bisect.bisect(changes, found.until, key=_time_of)
        for change in (*changes[:due], None):
            end = bisect.bisect(samples, change.time if change else found.until, lo=done, key=_time_of)
            if end > done:
                self._unwind(samples[done:end])
            if change:
                self._spaces.apply(change)
            done = end
        self._samples, self._changes = samples[done:], changes[due:]
        if found.survey is not None:
            self._spaces.take_survey(found.survey)
        if isinstance(found.request, NameAddress):
            self._replies.send(Reply(self._name(*found.request)))
        elif found.request is not None:
            self._send_batch()
            self._replies.send(found.reply)
        elif time.monotonic() > self._sent_at + _SECONDS_BETWEEN_BATCHES:
            self._send_batch()

    def _name(self, pid: int, address: int) -> str:
        """If the process has run several programs with code at that address, there is no telling which is meant."""
        self._spaces.of(pid).refresh_generated_names()
        self._spaces.of(pid).look_for(address)
        places = {space.learn(address)[0] for space in self._spaces.with_earlier(pid)} - {NOWHERE}
        _demangle(places)
        names = {place.frame.name for place in places}
        return names.pop() if len(names) == 1 else UNKNOWN.name

    def _send_batch(self) -> None:
        counted, tickets = self._counted, self._tickets
        self._counted, self._tickets, self._sent_at = {}, {}, time.monotonic()
        self._spaces.drop_ended()
        if counted or tickets:
            _demangle(set().union(*(places for _, _, places in counted), *tickets.values()))
            rows = [Counted(channel, key, _frames(places), *sums) for (channel, key, places), sums in counted.items()]
            self._replies.send(Batch(rows, {ticket: _frames(places) for ticket, places in tickets.items()}))
        if self._sent_at > self._forgot_at + _LEAST_SECONDS_KEPT and server.bytes_in_use() > _BYTES_KEPT:
            self._forgot_at = self._sent_at
            self._spaces.forget(self._new_files())
            gc.collect()


def serve(requests: int, replies: int, descriptors: int, note: int, refused: list[str]) -> None:
    """Run until the daemon closes its end of `requests`. The file `note` says which file is being read."""
    server.limit_this_process()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    collector = Collector(Connection(requests), socket.socket(fileno=descriptors))
    unwinder = _Unwinder(Connection(replies), note, refused)
    start_thread("rings", collector.run)
    with contextlib.suppress(ConnectionError):  # the daemon has gone
        while found := collector.rounds.get():
            unwinder.take(found)
            collector.bytes_done += found.size
