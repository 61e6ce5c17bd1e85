"""`max_memory`: the most kernel memory that each probe can take, and the bound on that of all together."""

from __future__ import annotations

from collections.abc import Iterable

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiler.description import MapId
from perfbpfd.compiler.plan import Plan
from perfbpfd.engine.budget import cost
from perfbpfd.export.human_text import amount
from perfbpfd.host.facts import Facts
from perfbpfd.host.memory import available_bytes
from perfbpfd.kernel.map_sizes import map_bytes

_DEFAULT_SHARE = 4


def size_text(size: int) -> str:
    return amount(size, "bytes")


def _parts(plan: Plan, facts: Facts) -> dict[str, int]:
    """The bytes of a probe's own maps and rings, by what a user would lower to make them fewer."""
    parts = {"ring_pages": cost(plan, facts).locked_bytes}
    for placeholder, spec in plan.maps.items():
        if plan.arena is None:
            option = f"the size of the map {spec.name}"
        elif placeholder == MapId.CGROUPS:
            continue
        elif placeholder == MapId.PENDING:
            option = "max_pending"
        else:
            option = "max_series, max_stacks" if plan.spec.profile else "max_series"
        parts[option] = parts.get(option, 0) + map_bytes(spec, facts.cpu_count)
    return parts


def own_bytes(plan: Plan, facts: Facts) -> int:
    """The most that its own maps and rings can take, when they are full."""
    return sum(_parts(plan, facts).values())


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
        shared = plan.maps.get(MapId.CGROUPS) if plan.arena else None
        shared_bytes = map_bytes(shared, self._facts.cpu_count) if shared else self._shared
        return self._own + own_bytes(plan, self._facts), shared_bytes

    def admit(self, plan: Plan) -> ProbeError | None:
        """Give a probe its room, or return why there is none."""
        own, shared = self._with(plan)
        if own + shared <= self.limit:
            self._own, self._shared = own, shared
            return None
        parts, left = _parts(plan, self._facts), max(self.limit - self.total, 0)
        error = ProbeError(
            Reason.LIMIT,
            f"it can take {size_text(own + shared - self.total)} of kernel memory, "
            f"and {size_text(left)} of max_memory ({size_text(self.limit)}) are left",
            f"lower {max(parts, key=parts.__getitem__)}, or raise max_memory",
        )
        error.at(plan.spec.place, plan.spec.name)
        return error
