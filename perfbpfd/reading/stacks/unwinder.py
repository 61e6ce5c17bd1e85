"""The daemon's side of the child process that unwinds and names user stacks."""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
import logging
import mmap
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from perfbpfd.base.children.codec import Descriptor
from perfbpfd.base.text import printable
from perfbpfd.host.elf.fatal_files import FatalFiles
from perfbpfd.kernel import bpf, cpus, perf
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.reading.stacks import mappings
from perfbpfd.reading.stacks.lookups import Lookups
from perfbpfd.reading.stacks.messages import (
    Batch,
    CloseChannel,
    CloseRing,
    Counted,
    Flush,
    Frames,
    NameAddress,
    NameAddresses,
    OpenChannel,
    Order,
    ReadFiles,
    Renamed,
    RingKey,
    Survey,
    Unwind,
    unpack,
)
from perfbpfd.reading.stacks.run import Run
from perfbpfd.ringbuf import PerfRing

_NAME = "the unwinder of user stacks"
_MOST_TICKETS = 1 << 16
_RECENT_TICKETS = 16
_PAGES_FOR_MAPPINGS = 64
_LEAST_SECONDS_BETWEEN_STARTS = 1.0
# How long a scrape or a reload waits for samples to be unwound, in seconds.
_BRIEF_PATIENCE = 3.0
# And for a stack whose files it may have to read first.
_PATIENCE_FOR_A_STACK = 20.0
_SECONDS_TO_READ_AHEAD = 2.0

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Channel:
    """One probe's use of the unwinder. Without `events`, it only has addresses named."""

    # The one process that it concerns, if it has no other.
    pid: int | None
    # Its perf event array, its table of rules, the pages of each ring, and the size of the key in each record.
    events: bpf.Map | None = None
    steps: bpf.Map | None = None
    pages: int = 0
    key_size: int = 0
    consume: Callable[[Counted, Mapping[int, Frame]], None] = lambda counted, frames: None
    rings: dict[int, PerfRing] = field(default_factory=dict)


class Unwinder:
    """Runs the child while there are channels. The worker opens and closes those; any thread may ask for names.

    The daemon maps each ring before the child does, and unmaps it last. The kernel charges a ring to the process that
    maps it first, and the child may lock no memory.
    """

    def __init__(self, correct: Callable[[Mapping[NameAddress, str]], None], forget: Callable[[], None]) -> None:
        """Before `on_renaming` is called, `correct` gets the names that have changed, or `forget` drops them all."""
        self._correct_names, self._forget_names = correct, forget
        # Is called when the child has died, so that the worker can `revive` it.
        self.on_death: Callable[[], None] = lambda: None
        self.on_renaming: Callable[[], object] = lambda: None
        self._has_named = False
        self._run: Run | None = None
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count()
        self._mapping_rings: dict[RingKey, PerfRing] = {}
        self._fatal = FatalFiles(_NAME)
        self._lookups = Lookups(self._fatal)
        self._tickets: OrderedDict[int, Frames] = OrderedDict()
        # The stack for an event's ticket. Several fields may ask for it, but it can be taken only once.
        self.stack = functools.lru_cache(_RECENT_TICKETS)(self._take_stack)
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

    def _doubt_names(self) -> None:
        """Have all names looked up again, since no child tells which have changed."""
        self._forget_names()
        self.on_renaming()

    def _living_run(self) -> Run:
        if self._run and (ended := self._run.ended):
            run, self._run = self._run, None
            identity, path = run.file_being_read()
            run.close()
            where = f" while reading {printable(path)}" if identity else ""
            log.warning("%s has died: it %s%s; starting another", _NAME, ended, where)
            if identity:
                self._fatal.blame(identity, path, ended)
            self._doubt_names()
            time.sleep(max(self._started_at + _LEAST_SECONDS_BETWEEN_STARTS - time.monotonic(), 0))
        if self._run is None:
            self._started_at = time.monotonic()
            self._run = Run(self._lookups, self._consume, lambda: self.on_death())
        return self._run

    def revive(self) -> None:
        """Start the child if there is need, and follow the processes and the CPUs of now. Raises OSError."""
        if not self._channels:
            return
        try:
            self._equip(self._living_run())
        except ChildProcessError:
            self._equip(self._living_run())

    def _equip(self, run: Run) -> None:
        """Give the child all the rings that it lacks."""
        self._follow_processes(run)
        run.knows_processes = True
        for number, channel in self._channels.items():
            if channel.steps and number not in run.channels:
                run.ask(OpenChannel(number, channel.key_size, Descriptor(channel.steps.handle.fd)))
                for cpu, ring in channel.rings.items():
                    run.give_ring(RingKey(cpu, number), ring, channel.pages)
                run.channels.add(number)
            for cpu in cpus.online() if channel.events else ():
                if cpu not in channel.rings or not perf.is_running(channel.rings[cpu].event, cpu):
                    self._open_ring(run, number, cpu)

    def _follow_processes(self, run: Run) -> None:
        """Open and close the rings that tell of mappings, for the processes and the CPUs of now."""
        pids = {channel.pid for channel in self._channels.values()}
        pids = {None} if None in pids else pids
        self._lookups.pids = None if None in pids else frozenset(filter(None, pids))
        wanted, rings = {RingKey(cpu, pid=pid) for cpu in cpus.online() for pid in pids}, self._mapping_rings
        for key in list(rings):
            if key not in wanted or (key.pid is None and not perf.is_running(rings[key].event, key.cpu)):
                run.followed.discard(key)
                with contextlib.closing(rings.pop(key)):
                    run.ask(CloseRing(key))
        of_one_process = replace(mappings.ATTR, flags=mappings.ATTR.flags | perf.INHERIT)
        for key in wanted - rings.keys():
            try:
                event = None if key.pid is None else perf.open_event(of_one_process, key.cpu, key.pid)
                rings[key] = PerfRing(mappings.ATTR, key.cpu, _PAGES_FOR_MAPPINGS, event)
            except OSError as error:
                if error.errno not in (errno.ESRCH, errno.ENODEV):  # the process has ended, or the CPU has gone offline
                    raise
        if new := rings.keys() - run.followed:
            for key in new:
                run.give_ring(key, rings[key], _PAGES_FOR_MAPPINGS)
            run.ask(Survey())
            run.followed |= new
            # A runtime's hits have sure names only from the first look at its tables on.
            if not run.knows_processes:
                with contextlib.suppress(TimeoutError):
                    run.ask(Flush(), _BRIEF_PATIENCE)

    def _open_ring(self, run: Run, number: int, cpu: int) -> None:
        channel = self._channels[number]
        assert channel.events
        wakeup = channel.pages * mmap.PAGESIZE // 8
        attr = perf.Attr(
            perf.TYPE_SOFTWARE, perf.SW_BPF_OUTPUT, 1, perf.SAMPLE_RAW, flags=perf.WATERMARK, wakeup=wakeup
        )
        with contextlib.ExitStack() as undo:
            ring = undo.enter_context(contextlib.closing(PerfRing(attr, cpu, channel.pages)))
            run.give_ring(RingKey(cpu, number), ring, channel.pages)
            channel.events.put_event(cpu, ring.event)
            undo.pop_all()
        if old := channel.rings.get(cpu):
            old.close()
        channel.rings[cpu] = ring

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
        self._ask(Flush(), _BRIEF_PATIENCE)
        self._channels = {other: each for other, each in self._channels.items() if other != number}
        rings = list(channel.rings.values())
        if self._channels:
            self._ask(CloseChannel(number))
        else:
            run, self._run = self._run, None
            if run:
                run.close()
            self._lookups.close()
            rings += self._mapping_rings.values()
            self._mapping_rings = {}
        for ring in rings:
            ring.close()

    def _ask(self, order: Order, patience: float | None = None) -> tuple[str, ...] | None:
        """None if there is no child to answer. What it held is lost then, and booked as that."""
        run = self._run
        try:
            return run.ask(order, patience) if run and run.knows_processes else None
        except OSError:
            return None

    def flush(self) -> None:
        """Wait until the channels have been given every sample so far."""
        self._ask(Flush())

    def read_files(self, pids: set[int]) -> None:
        """Have the code of these processes read now, so that their first stacks need not wait for that."""
        self._ask(ReadFiles(sorted(pids), _SECONDS_TO_READ_AHEAD), _BRIEF_PATIENCE)

    def names(self, addresses: list[NameAddress]) -> tuple[str, ...]:
        """The function at each address, or none at all if there is no child to answer."""
        self._has_named = True
        return self._ask(NameAddresses(addresses)) or ()

    def unwind(self, record: bytes) -> tuple[str, ...]:
        """The frames of a record from the leaf, or none if there is no child to answer."""
        return self._ask(Unwind(record), _PATIENCE_FOR_A_STACK) or ()

    def check_names(self) -> None:
        """Wait until `on_renaming` has been called, if a name that was given no longer holds or cannot be checked."""
        if self._has_named and self._channels and self._ask(Flush(), _BRIEF_PATIENCE) is None:
            self._doubt_names()

    def _take_stack(self, ticket: int) -> Frames | None:
        """The stack that was sent for an event."""
        if ticket not in self._tickets:
            self.flush()
        return self._tickets.pop(ticket, None)
