"""`max_memory`: the most kernel memory that each probe can take, and the bound on that of all together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.host.facts import Facts
from perfbpfd.host.memory import available_bytes
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.kernel.map_sizes import map_bytes
from perfbpfd.outputs.export.human_text import amount
from perfbpfd.running.engine.generation import Generation
from perfbpfd.running.parts.base import Part

_DEFAULT_SHARE = 4


def size_text(size: int) -> str:
    return amount(size, "bytes")


class Footprint(NamedTuple):
    """The most that a probe's maps and rings can take, when they are full."""

    own_bytes: int = 0
    # The maps that it uses together with other probes.
    shared: frozenset[MapSpec] = frozenset()


def _footprint(generations: Iterable[tuple[Mapping[int, MapSpec], Iterable[Part]]], facts: Facts) -> Footprint:
    own_bytes, shared = 0, set[MapSpec]()
    for specs, parts in generations:
        for part in parts:
            own_bytes += part.cost(facts).locked_bytes
            if part.is_shared:
                shared.update(part.maps.values())
        own_bytes += sum(map_bytes(spec, facts.cpu_count) for spec in specs.values() if spec not in shared)
    return Footprint(own_bytes, frozenset(shared))


def footprint_of_build(build: Build, facts: Facts) -> Footprint:
    return _footprint([(build.description.specs, build.parts)], facts)


def footprint_held(generations: Iterable[Generation], facts: Facts) -> Footprint:
    """That of the maps which a probe has now. One that waits or has failed may have some too."""
    return _footprint(((each.description.specs, each.parts.values()) for each in generations), facts)


def _remedy(build: Build, facts: Facts, excess: int) -> str:
    """Name the fewest options that can save `excess` bytes, if any can."""
    options, saved = [], 0
    for option, saving in sum((part.savings(facts) for part in build.parts), Counter[str]()).most_common():
        options.append(option)
        saved += saving
        if saved >= excess:
            return f"lower {' and '.join(options)}, or raise max_memory"
    return "raise max_memory; lowering this probe's options is not enough"


class MemoryLimit:
    """Admits probes for as long as they fit `limit`. `held` has, by name, the room that probes have already."""

    def __init__(self, limit: int | None, facts: Facts, held: Mapping[str, Footprint]) -> None:
        self.limit = limit or available_bytes(facts) // _DEFAULT_SHARE
        self._facts = facts
        self._held = dict(held)
        self._own_bytes = sum(each.own_bytes for each in held.values())
        self._shared = {spec for each in held.values() for spec in each.shared}

    def _bytes_of(self, specs: Iterable[MapSpec]) -> int:
        return sum(map_bytes(spec, self._facts.cpu_count) for spec in specs)

    @property
    def total(self) -> int:
        """The most that those which were admitted can take together."""
        return self._own_bytes + self._bytes_of(self._shared)

    def admit(self, builds: Iterable[Build]) -> dict[str, ProbeError]:
        """Give builds their room in order, each in the place of what its probe holds. Returns why some have none.

        One that needs no more than its probe holds always has room, and what it frees is there for all the others.
        """
        errors = {}
        wanted = [(build, footprint_of_build(build, self._facts)) for build in builds]
        for build, footprint in sorted(wanted, key=lambda each: self._growth(*each) > 0):
            name, growth = build.plan.spec.name, self._growth(build, footprint)
            if growth > 0 and self.total + growth > self.limit:
                errors[name] = self._lack_of_room(build, footprint, growth)
            else:
                self._own_bytes += footprint.own_bytes - self._held.get(name, Footprint()).own_bytes
                self._shared |= footprint.shared
                self._held[name] = footprint
        return errors

    def _growth(self, build: Build, footprint: Footprint) -> int:
        held = self._held.get(build.plan.spec.name, Footprint())
        return footprint.own_bytes - held.own_bytes + self._bytes_of(footprint.shared - self._shared)

    def _lack_of_room(self, build: Build, footprint: Footprint, growth: int) -> ProbeError:
        shared = self._bytes_of(footprint.shared - self._shared)
        needed, excess = footprint.own_bytes + shared, self.total + growth - self.limit
        shared_part = f" ({size_text(shared)} for the names of cgroups)" if shared else ""
        error = ProbeError(
            Reason.LIMIT,
            f"it can take {size_text(needed)} of kernel memory{shared_part}, "
            f"and {size_text(max(needed - excess, 0))} of max_memory ({size_text(self.limit)}) are left",
            _remedy(build, self._facts, excess),
        )
        error.at(build.plan.spec.place, build.plan.spec.name)
        return error
