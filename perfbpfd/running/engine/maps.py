"""One set of a probe's maps, with the rings and the sweeper that work on them."""

from __future__ import annotations

import array
import contextlib
import functools
import mmap
import struct
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.base.quantities import U64
from perfbpfd.compiling.compiler.description import ArenaDescription, MapId, RecordFormat
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.loaders.built import Build
from perfbpfd.kernel import bpf, cpus
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.values import Topic
from perfbpfd.probes.measures import measures
from perfbpfd.probes.sources.base import ON_REQUEST
from perfbpfd.reading.readers.events import BufferStream, CountedStream, EventStream, PerfStream, Stream
from perfbpfd.reading.readers.pending import Sweeper
from perfbpfd.reading.readers.profile import StackTable
from perfbpfd.reading.readers.records import ProgramFormat, event_formats
from perfbpfd.reading.readers.rings import RingReader
from perfbpfd.reading.stacks.unwinder import Channel
from perfbpfd.running.engine.context import Context
from perfbpfd.running.engine.stack_rings import only_process, stack_ring_pages
from perfbpfd.running.state import names
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.journal import Damaged, Journal
from perfbpfd.running.state.names import StoredName

if TYPE_CHECKING:
    from perfbpfd.probes.ebpf_exporter.cgroup_map import ChosenCgroups

DEFAULT_TIMEOUT = 600.0
_NO_TIMEOUT_NS = (1 << 63) - 1
# While no new cgroup comes, dead ones are in nobody's way, and this many seconds between looks will do.
_QUIET_CGROUPS = 180.0


def description_of(build: Build) -> MapsDescription:
    return MapsDescription(build.plan.maps, build.plan.spec.ring_pages, build.plan.arena)


def _timeout(spec: ProbeSpec, loses_returns: bool) -> float | None:
    """How long a start may wait. A call that is only counted, by hooks that miss no return, may take any time."""
    is_timed = any(measures()[metric.measure.kind].times_calls for metric in spec.metrics)
    return spec.timeout or (DEFAULT_TIMEOUT if is_timed or loses_returns else None)


class ProbeMaps:
    """Maps that are stored under `content`. The worker owns them; the loop reads the arena and the rings."""

    def __init__(
        self, probe: str, content: str, description: MapsDescription, maps: Mapping[int, bpf.Map], context: Context
    ) -> None:
        """Takes over the maps' descriptors, unless it raises."""
        self.content = content
        self.description = description
        self.maps = maps
        self.streams: dict[int, Stream] = {}
        # By placeholder, the records that are counted and not printed, until a reader takes them.
        self.unread: dict[int, Counter[bytes]] = defaultdict(Counter)
        self.chosen_cgroups: ChosenCgroups | None = None
        # By names.ring_key, the role of the event that the map holds there.
        self.ring_roles: dict[str, str] = {}
        self._probe = probe
        self._context = context
        self._sweeper: Sweeper | None = None
        self._channel: Channel | None = None
        self._stack_key: RecordFormat | None = None
        self._timeout: float | None = None
        self._follows_pods = False
        self._wall_clock_word: int | None = None
        self._last_look_at_cgroups = (0, 0.0)
        self._resources = contextlib.ExitStack()
        self.words = memoryview(b"")
        if description.arena:
            memory = self._resources.enter_context(maps[MapId.ARENA].mmap())
            self.words = self._resources.enter_context(memoryview(memory).cast("Q"))
        # What the kernel says that its own maps take, as of the last sweep. Any thread may read it.
        self.map_bytes = 0
        self._measured_at: list[int] | None = None
        for each in maps.values():
            self._resources.enter_context(each.handle)
        if description.arena and description.arena.cgroups_met is not None:
            context.names.cgroups.add_map(maps[MapId.CGROUPS])
            self._resources.callback(context.names.cgroups.remove_map, maps[MapId.CGROUPS])

    @classmethod
    def create(cls, build: Build, context: Context) -> ProbeMaps:
        with contextlib.ExitStack() as undo:
            description, shared = description_of(build), {}
            for placeholder in description.shared:
                if found := context.names.cgroups.shared_map(description.specs[placeholder]):
                    shared[placeholder] = found
                    undo.enter_context(found.handle)
            maps = build.create_maps(undo, shared)
            made = cls(build.plan.spec.name, names.new_content(), description, maps, context)
            undo.pop_all()
        return made

    @classmethod
    def borrow(cls, probe: str, content: str, description: MapsDescription, context: Context) -> ProbeMaps:
        """The maps that the last daemon left. Raises Damaged if one is missing, or is not as described."""
        maps = {}
        with contextlib.ExitStack() as undo:
            for placeholder, spec in description.specs.items():
                handle = context.store.borrow(probe, StoredName(content, names.map_role(placeholder)))
                if handle is None:
                    raise Damaged
                maps[placeholder] = bpf.Map(spec, undo.enter_context(handle), len(cpus.possible()))
                if not maps[placeholder].fits():
                    raise Damaged
            made = cls(probe, content, description, maps, context)
            undo.pop_all()
        return made

    def fit(self, build: Build) -> bool:
        """Whether the build's programs can count here. None can share an arena with those of version 1."""
        is_old_arena = self.description.arena is not None and not names.is_current(self.content)
        return not is_old_arena and self.description.has_layout_of(description_of(build))

    def have_tables_of(self, build: Build) -> bool:
        """Whether these are the tables of a user's program, so that they can be read even if its rings do not fit."""
        return self.description.specs == build.plan.maps

    @property
    def descriptors(self) -> dict[int, int]:
        return {placeholder: each.handle.fd for placeholder, each in self.maps.items()}

    def handles(self) -> dict[StoredName, Handle]:
        return {StoredName(self.content, names.map_role(each)): self.maps[each].handle for each in self.maps}

    @property
    def _ring_readers(self) -> dict[int, RingReader]:
        """Those of its perf event arrays, by placeholder."""
        return {placeholder: each.reader for placeholder, each in self.streams.items() if isinstance(each, PerfStream)}

    def ring_handles(self) -> dict[StoredName, Handle]:
        return {
            StoredName(self.content, self.ring_roles[names.ring_key(placeholder, cpu)]): ring.event
            for placeholder, reader in self._ring_readers.items()
            for cpu, ring in reader.rings.rings.items()
        }

    @property
    def locked_bytes(self) -> int:
        """The memory of its rings."""
        rings = sum(len(reader.rings.rings) for reader in self._ring_readers.values())
        of_stacks = len(self._channel.rings) * (self._channel.pages + 1) if self._channel else 0
        return (rings * (self.description.ring_pages + 1) + of_stacks) * mmap.PAGESIZE

    @property
    def own_maps(self) -> list[bpf.Map]:
        """Those that no other probe has."""
        return [each for placeholder, each in self.maps.items() if placeholder not in self.description.shared]

    def _counters_of_growth(self) -> list[int] | None:
        """The arena's words that change as keys and starts go into its maps. A user's program has none."""
        arena = self.description.arena
        if arena is None:
            return None
        places = [each.slots.claims for each in arena.metrics if each.slots]
        if arena.calls:
            places.append(arena.calls.spilled)
        return [self.words[place] for place in places]

    def _measure(self) -> None:
        """Ask the kernel what the maps take, if a key or a start may have come since it was last asked."""
        counters = self._counters_of_growth()
        if counters is None or counters != self._measured_at:
            self._measured_at = counters
            self.map_bytes = sum(bpf.charged_memory(each.handle) for each in self.own_maps)

    def open(self, build: Build, journal: Journal, stacks: StackTable) -> None:
        """Load the sweeper, tell of the pods and map the rings, unless that is done. The maps must fit the build."""
        arena = build.plan.arena
        self._measure()
        if arena and arena.calls and build.plan.sweeper and not self._sweeper:
            program = build.code[build.plan.sweeper].load(ON_REQUEST, "pb_sweeper", self.descriptors)
            self._resources.enter_context(program)
            self._sweeper = Sweeper(self.words, arena.calls, self.maps[MapId.PENDING], program)
        context = self._context
        if MapId.PODS in self.maps and not self._follows_pods:
            self._resources.callback(context.names.pods.remove_map, self.maps[MapId.PODS])
            context.names.pods.add_map(self.maps[MapId.PODS])
            self._follows_pods = True
        self._open_streams(build, journal)
        if (exporter := build.plan.spec.exporter) and exporter.cgroup_map and not self.chosen_cgroups:
            # Imported here, so that a daemon without such a probe does without its memory.
            from perfbpfd.probes.ebpf_exporter.cgroup_map import ChosenCgroups

            self.chosen_cgroups = ChosenCgroups(exporter.cgroup_map, self.maps, context.names.cgroups.tree)
        self.follow_cpus(journal)
        if Topic.USER_CODE in build.plan.topics and not self._channel:
            self._open_channel(build.plan, stacks)

    def _open_streams(self, build: Build, journal: Journal) -> None:
        bus, host, pages = self._context.bus, self._context.names, self.description.ring_pages
        for placeholder, format_ in event_formats(build).items():
            if placeholder in self.streams:
                continue
            if isinstance(format_, ProgramFormat) and self.maps[placeholder].spec.type == bpf.MAP_RINGBUF:
                buffer = self.maps[placeholder]
                self._add_stream(placeholder, BufferStream(self._probe, format_, buffer, journal, bus, host))
            else:
                self._add_stream(placeholder, EventStream(self._probe, format_, pages, journal, bus, host))
        for each in build.exports.mirrored if build.exports else ():
            if each.series.counts_records and each.placeholder not in self.streams:
                unread = self.unread[each.placeholder]
                self._add_stream(each.placeholder, CountedStream(each.series.key_size, unread, pages, journal))

    def _add_stream(self, placeholder: int, stream: Stream) -> None:
        self.streams[placeholder] = stream
        self._resources.callback(stream.reader.close)
        if isinstance(stream, PerfStream):
            self._adopt_rings(placeholder, stream.reader)

    def _open_channel(self, plan: Plan, stacks: StackTable) -> None:
        context, self._stack_key = self._context, plan.stack_key
        channel = Channel(
            only_process(plan),
            self.maps.get(MapId.STACKS),
            self.maps.get(MapId.STEPS),
            stack_ring_pages(plan.spec, len(cpus.online())),
            struct.calcsize(plan.stack_key.format) if plan.stack_key else 0,
            lambda counted, frames: stacks.add(counted, frames, self._stack_key, context.names, context.now()),
        )
        context.names.unwinder.open(channel)
        self._channel = channel
        self._resources.callback(context.names.unwinder.close, channel)

    def _adopt_rings(self, placeholder: int, reader: RingReader) -> None:
        """Map the rings of the last daemon's events, which are in the map already.

        Putting a new event there may sleep while the kernel holds off every kprobe and tracepoint program on
        this CPU, so that other tasks' hits are skipped.
        """
        for cpu in cpus.online():
            role = self.ring_roles.get(names.ring_key(placeholder, cpu))
            if role and (event := self._context.store.borrow(self._probe, StoredName(self.content, role))):
                reader.adopt(cpu, event)

    def follow_cpus(self, journal: Journal) -> None:
        """Give a ring to each CPU that has none, or whose ring died when the CPU went offline."""
        for placeholder, reader in self._ring_readers.items():
            rings = reader.open_missing()
            if not rings:
                continue
            roles = {names.ring_key(placeholder, cpu): names.new_ring_role() for cpu in rings}
            # The journal is told first, so that an event which has left the map is never adopted.
            changes = journal.new_changes()
            for key, role in roles.items():
                changes.set(names.rings_table(self.content), key, role)
            journal.write(changes)
            with contextlib.ExitStack() as undo:
                for ring in rings.values():
                    undo.callback(ring.close)
                for cpu, ring in rings.items():
                    self.maps[placeholder].put_event(cpu, ring.event)
                undo.pop_all()
            self.ring_roles |= roles
            self._context.loop.call(functools.partial(reader.install, rings))

    def tune(self, build: Build) -> None:
        """Give the programs the build's filter values and timeout."""
        self.description = description_of(build)
        self._timeout = _timeout(build.plan.spec, build.plan.loses_returns)
        self._wall_clock_word = build.plan.wall_clock_offset
        self._set_wall_clock()
        self._stack_key = build.plan.stack_key
        if self._channel and self._channel.pid != only_process(build.plan):
            self._channel.pid = only_process(build.plan)
            self._context.names.unwinder.revive()
        if arena := build.plan.arena:
            self._write_filter(arena, build.plan.filter_table)
            if arena.calls and arena.calls.timeout is not None:
                limit = _NO_TIMEOUT_NS if self._timeout is None else round(self._timeout * 1e9)
                self.words[arena.calls.timeout] = limit

    def _set_wall_clock(self) -> None:
        if self._wall_clock_word is not None:
            self.words[self._wall_clock_word] = wall_clock_offset() & U64

    def _write_filter(self, arena: ArenaDescription, table: tuple[int, ...]) -> None:
        """The values go into the bank that is not in use, and one store then switches banks."""
        where = arena.filter
        spare_bank = 1 - self.words[where.bank] % 2
        first = where.tables + spare_bank * where.bank_words
        self.words[first : first + len(table)] = memoryview(array.array("Q", table))
        fence_for()()
        self.words[where.bank] = spare_bank

    def close_all_starts(self) -> None:
        """Book every waiting start as lost. This is for when no hook is attached."""
        if self._sweeper:
            self._sweeper.close_all(self._context.names)

    def sweep(self) -> None:
        """Close abandoned starts, follow the wall clock, and take dead cgroups out of the map of their paths."""
        self._set_wall_clock()
        self._measure()
        if self._sweeper:
            self._sweeper.sweep(self._timeout, self._context.names)
        if self.chosen_cgroups:
            self.chosen_cgroups.remove_dead()
        arena, cgroups = self.description.arena, self._context.names.cgroups
        if arena and arena.cgroups_met is not None:
            look = self.words[arena.cgroups_met], self._context.now() // _QUIET_CGROUPS
            cgroups.sweep(self.maps[MapId.CGROUPS], look != self._last_look_at_cgroups, self._context.now)
            self._last_look_at_cgroups = look

    def stop_streams(self) -> None:
        """On the loop: read the rings for the last time."""
        with contextlib.ExitStack() as each_of:
            for stream in self.streams.values():
                each_of.callback(stream.stop)

    def close(self) -> None:
        """The loop must no longer be reading them."""
        self._resources.close()
