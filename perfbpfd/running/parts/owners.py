"""The maps through which programs and the daemon name the owner of a hit: its cgroup and its pod."""

from __future__ import annotations

import contextlib

from perfbpfd.compiling.compiler.description import MapId, Run
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.values import Topic
from perfbpfd.running.context import Context
from perfbpfd.running.parts.base import Part

# While no new cgroup comes, dead ones are in nobody's way, and this many seconds between looks will do.
_QUIET_CGROUPS = 180.0


class CgroupPaths(Part):
    """The map in which programs write down cgroups' paths. The arena's word `cgroups_met` grows as they do."""

    is_shared = True

    def __init__(self, paths: bpf.MapSpec, cgroups_met: int) -> None:
        self.maps = {MapId.CGROUPS: paths}
        self._cgroups_met = cgroups_met

    def create_maps(self, probe: str, context: Context, undo: contextlib.ExitStack) -> dict[int, bpf.Map]:
        if found := context.names.cgroups.shared_map(self.maps[MapId.CGROUPS]):
            undo.enter_context(found.handle)
            return {MapId.CGROUPS: found}
        return super().create_maps(probe, context, undo)

    def open(self) -> None:
        cgroups, paths = self.around.context.names.cgroups, self.around.maps[MapId.CGROUPS]
        cgroups.add_map(paths)
        self.resources.callback(cgroups.remove_map, paths)
        self._last_look = (0, 0.0)

    def sweep(self) -> None:
        """Take dead cgroups out of the map."""
        around, now = self.around, self.around.context.now
        look = around.words(MapId.ARENA)[self._cgroups_met], now() // _QUIET_CGROUPS
        around.context.names.cgroups.sweep(around.maps[MapId.CGROUPS], look != self._last_look, now)
        self._last_look = look


class NamedCgroups(Part):
    """The words of the arena in which programs remember the cgroups whose paths they have found in that map.

    Each sweep clears them, so that a path is written down again if it is hit after it was taken out.
    """

    def __init__(self, place: Run) -> None:
        self._place = place

    def sweep(self) -> None:
        self.around.words(MapId.ARENA)[self._place.words()] = memoryview(bytes(WORD * self._place.count)).cast("Q")


class PodNames(Part):
    """The map in which filters look up the names of pods."""

    topics = (Topic.PODS,)

    def __init__(self, names: bpf.MapSpec) -> None:
        self.maps = {MapId.PODS: names}

    def open(self) -> None:
        pods, names = self.around.context.names.pods, self.around.maps[MapId.PODS]
        self.resources.callback(pods.remove_map, names)
        pods.add_map(names)
