"""`max_memory`: the most kernel memory that each probe can take, and the bound on that of all together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.compiler.description import MapId, SlotsDescription
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.host.facts import Facts
from perfbpfd.host.memory import available_bytes
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.kernel.map_sizes import map_bytes
from perfbpfd.outputs.export.human_text import amount
from perfbpfd.probes.language.layout import WORD
from perfbpfd.running.engine.budget import cost

_DEFAULT_SHARE = 4


def size_text(size: int) -> str:
    return amount(size, "bytes")


def _shared_map(plan: Plan) -> MapSpec | None:
    """The map of cgroups' names, if the probe uses it. All generated probes share that one."""
    return plan.maps.get(MapId.CGROUPS) if plan.arena else None


def own_bytes(plan: Plan, facts: Facts) -> int:
    """The most that its own maps and rings can take, when they are full."""
    maps = [spec for spec in plan.maps.values() if spec is not _shared_map(plan)]
    return cost(plan, facts).locked_bytes + sum(map_bytes(spec, facts.cpu_count) for spec in maps)


def _room_for_series(slots: SlotsDescription) -> int:
    """The bytes of an arena that grow with a metric's limit: its slots, the list of the free ones, and the homes."""
    homes = slots.homes.count if slots.homes else 0
    return (slots.capacity * slots.slots.stride + slots.capacity + homes) * WORD


def _savings(plan: Plan, facts: Facts) -> Counter[str]:
    """For each thing that a user can lower, about how many bytes that can save at most."""

    def beyond_one_entry(spec: MapSpec) -> int:
        return map_bytes(spec, facts.cpu_count) - map_bytes(replace(spec, entries=1), facts.cpu_count)

    with_smallest_rings = replace(plan, spec=replace(plan.spec, ring_pages=1))
    savings = Counter(ring_pages=cost(plan, facts).locked_bytes - cost(with_smallest_rings, facts).locked_bytes)
    if plan.arena is None:
        savings.update({f"the size of the map {spec.name}": beyond_one_entry(spec) for spec in plan.maps.values()})
        return savings
    if pending := plan.maps.get(MapId.PENDING):
        savings["max_pending"] = beyond_one_entry(pending)
    for position, metric in enumerate(plan.arena.metrics):
        if slots := metric.slots:
            option = "max_series" if position < len(plan.spec.metrics) else "max_stacks"
            savings[option] += _room_for_series(slots) + beyond_one_entry(plan.maps[slots.keys_map])
    return savings


def _remedy(plan: Plan, facts: Facts, excess: int) -> str:
    """Name the fewest options that can save `excess` bytes, if any can."""
    options, saved = [], 0
    for option, saving in _savings(plan, facts).most_common():
        options.append(option)
        saved += saving
        if saved >= excess:
            return f"lower {' and '.join(options)}, or raise max_memory"
    return "raise max_memory; lowering this probe's options is not enough"


class MemoryLimit:
    """Admits probes one by one, for as long as they fit `limit`. `running` are those that have their room already."""

    def __init__(self, limit: int | None, facts: Facts, running: Iterable[Plan] = ()) -> None:
        self.limit = limit or available_bytes(facts) // _DEFAULT_SHARE
        self._facts = facts
        self._own = self._shared = 0
        for plan in running:
            self._own, self._shared = self._with(plan)

    @property
    def total(self) -> int:
        """The most that those which were admitted can take together."""
        return self._own + self._shared

    def _with(self, plan: Plan) -> tuple[int, int]:
        """What all would take with this one: in their own maps, and in the one that they share."""
        shared = _shared_map(plan)
        shared_bytes = map_bytes(shared, self._facts.cpu_count) if shared else self._shared
        return self._own + own_bytes(plan, self._facts), shared_bytes

    def admit(self, plan: Plan) -> ProbeError | None:
        """Give a probe its room, or return why there is none."""
        own, shared = self._with(plan)
        if own + shared <= self.limit:
            self._own, self._shared = own, shared
            return None
        left = max(self.limit - self.total, 0)
        shared_part = f" ({size_text(shared)} for the names of cgroups)" if shared > self._shared else ""
        error = ProbeError(
            Reason.LIMIT,
            f"it can take {size_text(own + shared - self.total)} of kernel memory{shared_part}, "
            f"and {size_text(left)} of max_memory ({size_text(self.limit)}) are left",
            _remedy(plan, self._facts, excess=own + shared - self.limit),
        )
        error.at(plan.spec.place, plan.spec.name)
        return error
