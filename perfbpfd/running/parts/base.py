"""What a part of a probe is. The engine knows parts by this class alone."""

from __future__ import annotations

import contextlib
import copy
import mmap
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from perfbpfd.compiling.compiler.plan import Hook
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf, cpus
from perfbpfd.kernel.map_sizes import map_bytes
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.waiting_call import WaitingCall
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.base import MetricReader
from perfbpfd.reading.readers.profile import Reading
from perfbpfd.reading.readers.records import Rows
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.running.context import Context
from perfbpfd.running.state.changes import Tables
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.names import StoredName

P = TypeVar("P", bound="Part")


class Cost(NamedTuple):
    """What something takes of the process's limits."""

    descriptors: int = 0
    locked_bytes: int = 0


def bytes_of_rings(count: int, pages: int) -> int:
    """The locked memory of so many perf rings. Each has one page more, for its header."""
    return count * (pages + 1) * mmap.PAGESIZE


def bytes_beyond_one_entry(spec: bpf.MapSpec, facts: Facts) -> int:
    """How much a smaller map could save at most."""
    return map_bytes(spec, facts.cpu_count) - map_bytes(replace(spec, entries=1), facts.cpu_count)


@dataclass(eq=False)
class Surroundings:
    """What the parts of one generation of a probe's maps have in common."""

    probe: str
    generation: str
    # By placeholder.
    maps: Mapping[int, bpf.Map]
    totals: ProbeTotals
    # Runs a job on the thread that owns the totals, and waits for it.
    with_totals: Callable[[Callable[[], Any]], Any]
    context: Context
    # If the last daemon left these maps: the tables of its journal.
    stored: Tables = field(default_factory=dict)
    # The parts of the generation that this one is to take over from, by name.
    predecessors: Mapping[str, Part] = field(default_factory=dict)
    # Until it takes over: the maps that hooks count into now, if any do.
    running_maps: Mapping[int, bpf.Map] = field(default_factory=dict)
    # Further maps that its programs name, and that are not stored with it. Parts put them here.
    other_maps: dict[int, bpf.Map] = field(default_factory=dict)
    # Parts add to these as they open: the readers of their metrics and, by a stream's placeholder, its sinks.
    readers: list[MetricReader] = field(default_factory=list)
    sinks: dict[int, list[Callable[[Rows], None]]] = field(default_factory=lambda: defaultdict(list))
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    _words: dict[int, memoryview] = field(default_factory=dict)

    @property
    def descriptors(self) -> dict[int, int]:
        """Those of the maps, by placeholder, for loading a program."""
        return {placeholder: each.handle.fd for placeholder, each in {**self.maps, **self.other_maps}.items()}

    def words(self, placeholder: int) -> memoryview:
        """An array as 64-bit words. It is mapped once for all parts."""
        if placeholder not in self._words:
            self._words[placeholder] = self.resources.enter_context(self.maps[placeholder].words())
        return self._words[placeholder]


class Part:
    """One kind of state that a probe keeps, with the maps that hold it.

    Its life cycle is `open`, `tune`, `read`, `sweep`, `describe` and `close`, and it overrides what it needs. The
    parts of a build are patterns, and each generation of maps opens copies of them. So `__init__` only notes what the
    part is to be, and whatever changes later is made in `open`. The worker calls all methods but those for the loop.
    """

    # The maps that it owns, by placeholder.
    maps: Mapping[int, bpf.MapSpec] = {}
    # Its metrics, and the kinds of name that it depends on.
    shapes: Sequence[MetricShape] = ()
    topics: Collection[Topic | None] = ()
    # Its maps are the same ones for all probes.
    is_shared = False
    # Two sets of hooks must never count into its maps at once.
    serves_one_set_of_hooks = False
    # It books the returns that a kretprobe had no room for, so the kernel's count of them is not needed.
    books_lost_returns = False
    # What is sent to it while no daemon runs is lost, and in no book.
    has_gap_at_restart = False
    sends_events = False
    # Only an open part has these.
    around: Surroundings
    resources: contextlib.ExitStack

    @property
    def name(self) -> str:
        """What tells it from the probe's other parts, and finds its counterpart in another build."""
        return type(self).__name__

    def cost(self, facts: Facts) -> Cost:
        """What it needs beside one descriptor for each map."""
        return Cost()

    def savings(self, facts: Facts) -> Counter[str]:
        """For each thing that a user can lower, about how many bytes of kernel memory that can save at most."""
        return Counter()

    def learn(self, facts: Facts, context: Context) -> None:
        """Take from the host's facts what it will need, since those are let go when the planning is over."""

    def create_maps(self, probe: str, context: Context, undo: contextlib.ExitStack) -> dict[int, bpf.Map]:
        """Its maps by placeholder. `undo` closes them."""
        made = {}
        for placeholder, spec in self.maps.items():
            made[placeholder] = bpf.Map.create(spec, len(cpus.possible()))
            undo.enter_context(made[placeholder].handle)
        return made

    def take_over_maps(self, running: Mapping[int, bpf.Map], undo: contextlib.ExitStack) -> dict[int, bpf.Map] | None:
        """Its maps, if some are to be those that hooks count into now. Otherwise `create_maps` makes them all."""
        return None

    # The life cycle.

    def open(self) -> None:
        """Take up the maps in `around`. What is to be undone at the close goes into `resources`."""

    def tune(self: P, newer: P) -> None:
        """Take up the settings of its counterpart in the build that runs now, which may be its own pattern."""

    def read(self) -> None:
        """On the loop, just before the readers of metrics run: take in what has arrived."""

    def sweep(self) -> None:
        """Do the housekeeping that is too slow for the loop."""

    def describe(self, description: MapsDescription) -> MapsDescription:
        """Add what the next daemon must know to read its maps, whatever that would make of the probe."""
        return description

    def close(self) -> None:
        """Give back what it holds. The loop must no longer be reading it."""
        self.resources.close()

    def opened(self: P, around: Surroundings) -> P:
        """An open copy of this pattern."""
        part = copy.copy(self)
        part.around, part.resources = around, contextlib.ExitStack()
        with contextlib.ExitStack() as undo:
            undo.callback(part.close)
            part.open()
            undo.pop_all()
        return part

    # What it shows. Any thread may ask for its memory, and the rest is for the loop.

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        """Its entries in the probe's status, by the keys of export.books.BOOKS. `counted` are the kernel's books."""
        return {}

    def families(self) -> Iterable[Family]:
        """Its series in metrics that several probes share, while the probe is attached."""
        return ()

    def profile_reading(self) -> Reading | None:
        """What the probe's profile is made from, if this part has that and the totals do not."""
        return None

    def waiting_calls(self) -> Iterable[WaitingCall]:
        """Its calls that have begun and not ended. Any thread may ask."""
        return ()

    def growth(self) -> object:
        """Something that changes whenever its maps may have come to take more memory."""
        return None

    def rings(self) -> Mapping[StoredName, Handle]:
        """The perf events that systemd should keep for it, by their names in the store."""
        return {}

    def locked_bytes(self) -> int:
        """The memory of its rings."""
        return 0

    # What it is told of.

    def start_reading(self) -> None:
        """On the loop: the probe is published. This comes again at each change."""

    def stop_reading(self) -> None:
        """On the loop: read for the last time."""

    def follow_hooks(self, attached: Iterable[Sequence[tuple[Hook, Attachment]]]) -> None:
        """Hooks have been attached. These are all that the probe has now, site by site."""

    def hooks_turned_on(self) -> None:
        """A new set of hooks has begun to count into its maps."""

    def hooks_turned_off(self) -> None:
        """Its hooks are switched off, and will be detached when this returns."""

    def hooks_gone(self) -> None:
        """No hook counts into its maps just now."""

    def follow_processes(self, hooked: Collection[int]) -> None:
        """Some processes may have lost their hooks. These are all that have hooks of their own now."""

    def follow_cpus(self) -> None:
        """CPUs have come or gone."""

    def follow_cgroups(self, cgroups: Mapping[int, bytes]) -> None:
        """These cgroups have been created. Each is a path by its id. A ProbeError becomes the probe's warning."""
