"""The unwinder's process. It replays samples and changes of mappings in the order of their times."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import gc
import itertools
import mmap
import operator
import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import NoReturn

from perfbpfd.base.children.connection import Connection
from perfbpfd.base.threads import start_thread
from perfbpfd.host import maps
from perfbpfd.host.elf import libdw, limits
from perfbpfd.kernel import perf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.stacks import frames, record
from perfbpfd.reading.stacks.addresses import AddressNames
from perfbpfd.reading.stacks.collector import ChannelLayout, Collector, Round
from perfbpfd.reading.stacks.descriptions import Descriptions
from perfbpfd.reading.stacks.files import VDSO, Files
from perfbpfd.reading.stacks.mappings import Change
from perfbpfd.reading.stacks.messages import (
    NOTE_BYTES,
    Batch,
    Counted,
    Flush,
    NameAddresses,
    Order,
    PackedStack,
    ReadFiles,
    Renamed,
    Reply,
    Unwind,
    unpack,
)
from perfbpfd.reading.stacks.sample import HEAD, KEEP_AS, KEPT_AS, PID, SIZE, TICKET, TIME, WEIGHT
from perfbpfd.reading.stacks.spaces import Spaces
from perfbpfd.reading.stacks.walk import walk, walk_copy
from perfbpfd.ringbuf import RAW_PAYLOAD, Records

_SIZE_OF_DESCRIPTION = record.DESCRIPTION.word("size")
_KEY = HEAD.words
# A batch has each of its frames once, so a few samples cost less in a later one. Whoever needs them sooner asks.
_SECONDS_BETWEEN_BATCHES, _SECONDS_BETWEEN_SMALL_BATCHES = 1.0, 5.0
_MOST_IN_SMALL_BATCH = 128
# Above this, all that was read of files is forgotten. If it is still needed it is read again.
_BYTES_KEPT = 384 << 20
_LEAST_SECONDS_KEPT = 30
# In nanoseconds, after a runtime last had code that was new.
_HURRIED_FOR = 500 * 10**6
_MOST_KEPT_STACKS = 1 << 16
# In seconds. The thread that empties the rings must not wait long for the one that unwinds.
_SWITCH_INTERVAL = 0.0005

# Its time, its channel, the position of its stack, and its words.
_Sample = tuple[int, ChannelLayout, int, memoryview]
_time_of = operator.itemgetter(0)


def _samples(layout: ChannelLayout, records: Records, descriptions: Descriptions) -> list[_Sample]:
    """Descriptions are taken in at once. A payload begins in the middle of a word of the ring, as this view does."""
    words, stack_at = memoryview(records.data)[RAW_PAYLOAD : -WORD // 2].cast("Q"), HEAD.words + layout.key_size // WORD
    samples = []
    for start in records.starts.get(perf.RECORD_SAMPLE, ()):
        at = start // WORD
        if when := words[at + TIME]:
            samples.append((when, layout, stack_at, words[at : at + stack_at + words[at + SIZE] // WORD]))
        else:
            size = words[at + _SIZE_OF_DESCRIPTION]
            descriptions.add(records.data[start + RAW_PAYLOAD : start + RAW_PAYLOAD + size], layout.table)
    return samples


class _Unwinder:
    def __init__(self, daemon: Connection, files: Files) -> None:
        self._daemon = daemon
        self.spaces = Spaces(files)
        self._addresses = AddressNames(self.spaces)
        self._descriptions = Descriptions()
        # What was too recent to be put in order.
        self._samples: list[_Sample] = []
        self._changes: list[Change] = []
        # By channel and key.
        self._counted: dict[tuple[int, bytes], Counted] = {}
        self._tickets: dict[int, PackedStack] = {}
        # The stacks of starts by their ids, for ends that may come in other threads.
        self._kept: OrderedDict[int, PackedStack] = OrderedDict()
        self._sent_at = self._forgot_at = time.monotonic()

    def _unwind(self, samples: list[_Sample]) -> None:
        spaces, counted = self.spaces, self._counted
        for pid in {words[PID] for _, _, _, words in samples}:
            spaces.of(pid).refresh_generated_names(_time_of(samples[-1]))
            spaces.note_alive(pid)
        for when, layout, stack_at, words in samples:
            if words[KEPT_AS]:
                stack = self._kept.get(words[KEPT_AS])
            else:
                stack = walk(spaces.by_pid[words[PID]], layout.table, self._descriptions, words, stack_at)
            if stack is None:
                continue
            if words[KEEP_AS]:
                self._keep(words[KEEP_AS], stack)
            if words[TICKET]:
                self._tickets[words[TICKET]] = stack
            if (words[KEEP_AS] or words[TICKET]) and not words[WEIGHT]:
                continue
            key = layout.channel, words[_KEY:stack_at].tobytes()
            if key not in counted:
                counted[key] = Counted(*key, when, {})
            weights = counted[key].weights
            weights[stack] = weights.get(stack, 0) + words[WEIGHT]

    def _keep(self, stack_id: int, stack: PackedStack) -> None:
        """The one that no start has had for the longest makes room."""
        self._kept[stack_id] = stack
        self._kept.move_to_end(stack_id)
        if len(self._kept) > _MOST_KEPT_STACKS:
            self._kept.popitem(last=False)

    def take(self, found: Round) -> None:
        samples = self._samples + [sample for each in found.samples for sample in _samples(*each, self._descriptions)]
        samples.sort(key=_time_of)
        changes, done = sorted(self._changes + found.changes, key=_time_of), 0
        due = bisect.bisect(changes, found.until, key=_time_of)
        for change in (*changes[:due], None):
            end = bisect.bisect(samples, change.time if change else found.until, lo=done, key=_time_of)
            if end > done:
                self._unwind(samples[done:end])
            if change:
                self.spaces.apply(change)
            done = end
        self._samples, self._changes = samples[done:], changes[due:]
        if found.survey is not None:
            self.spaces.take_survey(*found.survey)
        self.spaces.look_at_generated_code()
        self._answer(found, changed={change.pid for change in changes[:due]})

    def _answer(self, found: Round, changed: set[int]) -> None:
        """`changed` are the processes whose mappings have just changed."""
        number, order = found.request or (0, None)
        is_small = len(self._counted) + len(self._tickets) <= _MOST_IN_SMALL_BATCH
        pause = _SECONDS_BETWEEN_SMALL_BATCHES if is_small else _SECONDS_BETWEEN_BATCHES
        is_batch_due = isinstance(order, Flush) or time.monotonic() > self._sent_at + pause
        if is_batch_due:
            changed.update(self._addresses.with_new_generated_code())
        if new_names := self._addresses.changed_names(changed):
            self._daemon.send(Renamed(new_names))
        if is_batch_due:
            self._send_batch()
        if isinstance(order, ReadFiles):
            deadline = time.monotonic() + order.seconds
            for pid in order.pids:
                self.spaces.of(pid).read_files(deadline)
        if found.request:
            self._daemon.send(Reply(number, self._names_for(order)))

    def _names_for(self, order: Order | None) -> tuple[str, ...]:
        if isinstance(order, NameAddresses):
            return tuple(map(self._addresses.name, order.addresses))
        if isinstance(order, Unwind):
            words = memoryview(order.record).cast("Q")
            space = self.spaces.of(words[PID])
            space.refresh_generated_names(words[TIME])
            stack = walk_copy(space, words, HEAD.words)
            return tuple(frame.name for frame in reversed(unpack(stack, frames.frames_of([stack]))))
        return ()

    def _send_batch(self) -> None:
        counted, tickets = self._counted, self._tickets
        self._counted, self._tickets, self._sent_at = {}, {}, time.monotonic()
        self.spaces.drop_ended()
        self._descriptions.make_room()
        if counted or tickets:
            stacks = itertools.chain(tickets.values(), *(each.weights for each in counted.values()))
            self._daemon.send(Batch(list(counted.values()), tickets, frames.frames_of(stacks)))
        if self._sent_at > self._forgot_at + _LEAST_SECONDS_KEPT and limits.bytes_in_use() > _BYTES_KEPT:
            self._forgot_at = self._sent_at
            self.spaces.forget()
            self._descriptions.forget_frames()
            frames.forget(but=self._kept.values())
            gc.collect()


def _own_vdso() -> bytes:
    """Every 64-bit process has the same."""
    [mapping] = [each for each in maps.parse(b"\n".join(maps.code_lines(os.getpid()))) if each.path == VDSO]
    return ctypes.string_at(mapping.start, mapping.end - mapping.start)


def _run_then_exit(run: Callable[[], None]) -> NoReturn:
    """Neither thread is of use without the other, and the daemon replaces the process."""
    try:
        with contextlib.suppress(ConnectionError):  # the daemon has gone
            run()
    except Exception as error:
        print(repr(error), file=sys.stderr)
    finally:
        os._exit(1)


def serve(note: int) -> None:
    """Run until the daemon closes its socket. The file `note` is for the name of the file that is being read."""
    vdso = _own_vdso()
    for load_library in (libdw.library, fence_for):
        load_library()
    limits.confine_this_process()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    daemon = Connection()
    collector = Collector(daemon)
    files = Files(lambda wanted: collector.look_up(wanted).result(), mmap.mmap(note, NOTE_BYTES), vdso)
    unwinder = _Unwinder(daemon, files)

    def unwind() -> None:
        while True:
            found = collector.rounds.get()
            unwinder.take(found)
            collector.bytes_done += found.size
            collector.hurry_until = unwinder.spaces.learned_at + _HURRIED_FOR

    start_thread("rings", lambda: _run_then_exit(collector.run))
    _run_then_exit(unwind)
