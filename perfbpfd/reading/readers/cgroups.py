"""The paths of cgroups by id: as programs wrote them down, or else from the file system."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from perfbpfd.base.text import from_c
from perfbpfd.host import quiet_maps
from perfbpfd.host.cgroup_tree import CgroupTree
from perfbpfd.kernel import bpf
from perfbpfd.probes.language.cgroups import PATH_SIZE
from perfbpfd.reading.readers.base import remember
from perfbpfd.reading.readers.lookup import Lookup

# After a walk of the tree, rest this many times as long as it took.
_REST_FACTOR = 10
# Probes are swept in rounds, a second or more apart. A map that they share is swept once per round.
_SECONDS_BETWEEN_SWEEPS = 0.9


@dataclass
class _Sweeps:
    """What all probes that share a map of paths know of its sweeps."""

    map_id: int
    # The ids that the last one found dead, and when it ended.
    dead: set[int] = field(default_factory=set)
    ended_at: float = -math.inf
    is_wanted: bool = False


class CgroupNames:
    """The path of each cgroup, also after it has gone. Any thread may use this.

    A program cannot write down a path if its map is full or the path is too long. Such an id takes a walk of the tree.
    """

    def __init__(self) -> None:
        self.tree = CgroupTree()
        self._lock = threading.Lock()
        # None for an id that a walk has not found.
        self._paths: OrderedDict[int, bytes | None] = OrderedDict()
        # By each probe's descriptor for a map of paths, which is usually the same map for all.
        self._maps: dict[bpf.Map, _Sweeps] = {}
        self.lookup = Lookup("cgroups", self._walk)
        self._next_walk_allowed = 0.0
        self._closing = threading.Event()

    def add_map(self, paths: bpf.Map) -> None:
        new = _Sweeps(paths.id)
        with self._lock:
            self._maps[paths] = next((each for each in self._maps.values() if each.map_id == new.map_id), new)

    def shared_map(self, spec: bpf.MapSpec) -> bpf.Map | None:
        """A new descriptor for a map of names that some probe has, if one has this shape.

        It is opened anew and not copied, since systemd would take a copy for one that it has stored already.
        """
        with self._lock:
            for paths in self._maps:
                if paths.spec == spec:
                    # Without CAP_SYS_ADMIN, each probe has its own.
                    with contextlib.suppress(PermissionError):
                        return bpf.Map(spec, bpf.by_id("map", paths.id), cpus=1)
        return None

    def remove_map(self, paths: bpf.Map) -> None:
        with self._lock:
            self._maps.pop(paths, None)

    def _remember(self, cgroup_id: int, raw: bytes | None) -> None:
        remember(self._paths, cgroup_id, raw and raw[:PATH_SIZE].partition(b"\0")[0])

    def _raw_path(self, cgroup_id: int, may_wait: bool) -> bytes | None:
        key = cgroup_id.to_bytes(8, "little")
        with self._lock:
            for paths in self._maps:
                if not self._paths.get(cgroup_id) and (raw := quiet_maps.editor(paths).lookup(key)):
                    self._remember(cgroup_id, raw)
            if cgroup_id in self._paths or not cgroup_id:
                return self._paths.get(cgroup_id)
        return self.lookup.get(cgroup_id, patience=None if may_wait else 0)

    def _walk(self, ids: Collection[int]) -> list[tuple[int, bytes | None]]:
        self._closing.wait(self._next_walk_allowed - time.monotonic())
        began = time.monotonic()
        found = self.tree.walk()
        self._next_walk_allowed = time.monotonic() + _REST_FACTOR * (time.monotonic() - began)
        with self._lock:
            sought = {cgroup_id: found.get(cgroup_id) or self._paths.get(cgroup_id) for cgroup_id in ids}
            for cgroup_id, path in (*found.items(), *sought.items()):
                self._remember(cgroup_id, path)
        return list(sought.items())

    def learn(self, cgroups: Mapping[int, bytes]) -> None:
        """Take up paths by id, so that these cgroups have names even after they have gone."""
        with self._lock:
            for cgroup_id, path in cgroups.items():
                self._remember(cgroup_id, path)

    def path(self, cgroup_id: int, may_wait: bool) -> str | None:
        """None for a cgroup that went before anybody wrote its path down. Raises NameNotReady unless it may wait."""
        raw = self._raw_path(cgroup_id, may_wait)
        return None if raw is None else from_c(raw)

    def exists(self, cgroup_id: int, may_wait: bool) -> bool:
        raw = self._raw_path(cgroup_id, may_wait)
        return raw is not None and self.tree.id_of(raw) == cgroup_id

    def sweep(self, paths: bpf.Map, may_have_changed: bool, now: Callable[[], float]) -> None:
        """Take cgroups that have been dead for a whole sweep out of a probe's map. Their paths stay known here."""
        sweeps = self._maps[paths]
        sweeps.is_wanted |= may_have_changed
        if not sweeps.is_wanted or now() < sweeps.ended_at + _SECONDS_BETWEEN_SWEEPS:
            return
        dead = set()
        for key, raw in quiet_maps.most_items(paths):
            cgroup_id = int.from_bytes(key, "little")
            with self._lock:
                self._remember(cgroup_id, raw)
            if cgroup_id in sweeps.dead:
                quiet_maps.editor(paths).delete(key)
            elif not self.exists(cgroup_id, may_wait=True):
                dead.add(cgroup_id)
        sweeps.dead, sweeps.ended_at, sweeps.is_wanted = dead, now(), bool(dead)

    def close(self, patience: float) -> None:
        self._closing.set()
        self.lookup.close(patience)
