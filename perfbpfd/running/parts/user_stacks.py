"""A probe's use of the unwinder: the rings that its user stacks go through, and the table that they end in."""

from __future__ import annotations

import mmap
import struct
from collections import Counter
from collections.abc import Mapping

from perfbpfd.compiling.compiler.description import MapId
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.host.facts import Facts
from perfbpfd.host.processes import Scope, members
from perfbpfd.kernel import cpus
from perfbpfd.outputs.export.profile import Frame
from perfbpfd.probes.language.layout import WORD, power_of_two
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.item_profile import StackNames
from perfbpfd.reading.readers.profile import StackTable
from perfbpfd.reading.stacks import record
from perfbpfd.reading.stacks.messages import Counted
from perfbpfd.reading.stacks.unwinder import Channel
from perfbpfd.running.parts.base import Cost, Part, bytes_of_rings

# A burst of hits on one CPU can fill a megabyte in a few milliseconds. So a small host gets larger rings.
_BYTES_FOR_ALL_CPUS, _LEAST_BYTES, _MOST_BYTES = 16 << 20, 512 << 10, 8 << 20
# An item whose stack finds no room has none for as long as it lasts, so theirs are so many times larger.
_TIMES_FOR_ITEMS = 4


def _most_bytes(plan: Plan) -> int:
    """Samples at a steady rate have no bursts, so their rings need room only for a second of whole stacks."""
    rates = [hook.point.samples_per_second for group in plan.groups for hook in group.hooks]
    return min(power_of_two(max(rates) * record.MOST_BYTES), _MOST_BYTES) if all(rates) else _MOST_BYTES


class UserStacks(Part):
    """For a probe that names user code. One that only has addresses named has no maps."""

    def __init__(self, plan: Plan) -> None:
        spec = plan.spec
        self.maps = {each: plan.maps[each] for each in (MapId.RULES, MapId.STACKS) if each in plan.maps}
        self._key = plan.stack_key
        self._names_stacks_of_items = plan.items is not None
        self.topics = {Topic.USER_CODE, *(column.printer.topic for column in (self._key.columns if self._key else ()))}
        self._ring_pages = spec.pages_per_ring
        self._most_bytes = _most_bytes(plan)
        self._max_stacks = spec.profile.max_stacks if spec.profile else 0
        self._only = spec.only
        # The process whose hits are the probe's only ones, if there is such a one.
        self._pid = int(spec.only.value) if spec.only and spec.only.kind == "pid" else None

    def _least_pages(self, cpu_count: int) -> int:
        """The pages of each CPU's ring, unless `ring_pages` asks for more."""
        share = min(_BYTES_FOR_ALL_CPUS // power_of_two(cpu_count), self._most_bytes)
        share *= _TIMES_FOR_ITEMS if self._names_stacks_of_items else 1
        return max(share, _LEAST_BYTES) // mmap.PAGESIZE

    def _pages(self, cpu_count: int) -> int:
        return max(self._least_pages(cpu_count), self._ring_pages)

    def cost(self, facts: Facts) -> Cost:
        rings = len(facts.online_cpus) if self.maps else 0
        return Cost(2 * rings, bytes_of_rings(rings, self._pages(len(facts.online_cpus))))

    def savings(self, facts: Facts) -> Counter[str]:
        rings = len(facts.online_cpus)
        smallest = bytes_of_rings(rings, self._least_pages(rings))
        return Counter(ring_pages=max(self.cost(facts).locked_bytes - smallest, 0))

    def open(self) -> None:
        maps, unwinder = self.around.maps, self.around.context.names.unwinder
        self._table = self.around.totals.kept(StackTable)
        key_size = struct.calcsize(self._key.format) if self._key else 0
        pages = self._pages(len(cpus.online()))
        add = self._add
        if self._names_stacks_of_items:
            key_size, add = WORD, self.around.totals.kept(StackNames).add
        self._channel = Channel(self._pid, maps.get(MapId.STACKS), maps.get(MapId.RULES), pages, key_size, add)
        unwinder.open(self._channel)
        self.resources.callback(unwinder.close, self._channel)
        # Until files are read, each hit sends a copy of its stack, and those soon fill a ring.
        if self._names_stacks_of_items and self._only:
            unwinder.read_files(members(Scope(self._only.kind, self._only.value)))

    def _add(self, counted: Counted, frames: Mapping[int, Frame]) -> None:
        context = self.around.context
        self._table.add(counted, frames, self._key, context.names, context.now())

    def tune(self, newer: UserStacks) -> None:
        self._key, self._table.max_stacks = newer._key, newer._max_stacks
        if self._channel.pid != newer._pid:
            self._channel.pid = newer._pid
            self.around.context.names.unwinder.revive()

    def locked_bytes(self) -> int:
        return bytes_of_rings(len(self._channel.rings), self._channel.pages)
