"""One generation of a probe's maps, with the open parts that work on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping

from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.kernel import bpf, cpus
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.running.context import Context
from perfbpfd.running.parts.base import Part, Surroundings
from perfbpfd.running.state import names
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.journal import Damaged
from perfbpfd.running.state.names import StoredName


def create_maps(build: Build, context: Context, running: Mapping[int, bpf.Map]) -> dict[int, bpf.Map]:
    """Maps for all the parts of a build, by placeholder. `running` are those that the probe's hooks count into now."""
    maps: dict[int, bpf.Map] = {}
    with contextlib.ExitStack() as undo:
        for part in build.parts:
            maps |= part.take_over_maps(running, undo) or part.create_maps(build.plan.spec.name, context, undo)
        undo.pop_all()
    return maps


def borrow_maps(probe: str, generation: str, description: MapsDescription, context: Context) -> dict[int, bpf.Map]:
    """The maps that the last daemon left. Raises Damaged if one is missing, or is not as described."""
    maps = {}
    with contextlib.ExitStack() as undo:
        for placeholder, spec in description.specs.items():
            handle = context.store.borrow(probe, StoredName(generation, names.map_role(placeholder)))
            if handle is None:
                raise Damaged
            maps[placeholder] = bpf.Map(spec, undo.enter_context(handle), len(cpus.possible()))
            if not maps[placeholder].fits():
                raise Damaged
        undo.pop_all()
    return maps


class Generation:
    """The worker owns it. The loop reads its parts, once they are in a view."""

    def __init__(self, around: Surroundings, description: MapsDescription) -> None:
        """Takes over the descriptors of the maps. It has no parts until `open`."""
        self.around = around
        self.name = around.generation
        self.description = description
        # By name. It is replaced whole.
        self.parts: dict[str, Part] = {}
        # What the kernel says that its own maps take, as of the last sweep. Any thread may read it.
        self.map_bytes = 0
        self._measured_at: list[object] | None = None
        for each in around.maps.values():
            around.resources.enter_context(each.handle)

    def open(self, patterns: Iterable[Part]) -> None:
        """Open those of these parts that it lacks. Its maps must fit them."""
        for pattern in patterns:
            if pattern.name not in self.parts:
                part = pattern.opened(self.around)
                self.around.resources.callback(part.close)
                self.parts = {**self.parts, part.name: part}
        self._measure()

    def fits(self, build: Build) -> bool:
        """Whether the build's programs can count here."""
        return self.description.has_layout_of(build.description)

    def tune(self, build: Build) -> None:
        """Give its parts the build's settings."""
        self.description = build.description
        for pattern in build.parts:
            self.parts[pattern.name].tune(pattern)
        self.around.predecessors, self.around.stored, self.around.running_maps = {}, {}, {}

    def tell_hooks_gone(self) -> None:
        for part in self.parts.values():
            part.hooks_gone()

    def sweep(self) -> None:
        self._measure()
        for part in self.parts.values():
            part.sweep()

    def _measure(self) -> None:
        """Ask the kernel what the maps take, if they may have grown since it was last asked."""
        growth = [part.growth() for part in self.parts.values()]
        if growth != self._measured_at:
            self.map_bytes = sum(bpf.charged_memory(each.handle) for each in self.own_maps)
            self._measured_at = growth

    @property
    def own_maps(self) -> list[bpf.Map]:
        """Those that no other probe has."""
        shared = [placeholder for part in self.parts.values() if part.is_shared for placeholder in part.maps]
        return [each for placeholder, each in self.around.maps.items() if placeholder not in shared]

    @property
    def locked_bytes(self) -> int:
        return sum(part.locked_bytes() for part in self.parts.values())

    def handles(self) -> dict[StoredName, Handle]:
        """The descriptors of its maps, by their names in the store."""
        maps = self.around.maps
        return {StoredName(self.name, names.map_role(placeholder)): each.handle for placeholder, each in maps.items()}

    def stop_reading(self) -> None:
        """On the loop: have its parts read for the last time."""
        with contextlib.ExitStack() as each_of:
            for part in self.parts.values():
                each_of.callback(part.stop_reading)

    def close(self) -> None:
        """The loop must no longer be reading it."""
        self.around.resources.close()
        self.parts = {}
