"""Cgroups' paths by id: as programs wrote them down, or else from the file system."""

from __future__ import annotations

import contextlib
import os
import time
from collections import OrderedDict

from perfbpfd.base.text import from_c
from perfbpfd.compiler.arena import CGROUP_PATH_SIZE
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf

_REMEMBERED = 16384
_SECONDS_BETWEEN_WALKS = 10.0


class CgroupNames:
    def __init__(self) -> None:
        self._root = os.fsencode(Facts().cgroup_root or "/sys/fs/cgroup")
        self._paths: OrderedDict[int, bytes] = OrderedDict()
        self._next_walk = 0.0
        # The probes' maps of names, each with the ids that were found dead at its last sweep.
        self.maps: dict[bpf.Map, set[int]] = {}

    def _remember(self, cgroup_id: int, raw: bytes) -> None:
        self._paths[cgroup_id] = raw[:CGROUP_PATH_SIZE].partition(b"\0")[0]
        if len(self._paths) > _REMEMBERED:
            self._paths.popitem(last=False)

    def _raw_path(self, cgroup_id: int) -> bytes | None:
        for names in self.maps:
            if cgroup_id not in self._paths and (raw := names.lookup(cgroup_id.to_bytes(8, "little"))):
                self._remember(cgroup_id, raw)
        if cgroup_id and cgroup_id not in self._paths and time.monotonic() >= self._next_walk:
            # A cgroup's id is its folder's inode number.
            for folder, _, _ in os.walk(self._root):
                with contextlib.suppress(OSError):
                    self._remember(os.stat(folder).st_ino, folder[len(self._root) :] or b"/")
            self._next_walk = time.monotonic() + _SECONDS_BETWEEN_WALKS
        return self._paths.get(cgroup_id)

    def path(self, cgroup_id: int) -> str | None:
        raw = self._raw_path(cgroup_id)
        return None if raw is None else from_c(raw)

    def exists(self, cgroup_id: int) -> bool:
        raw = self._raw_path(cgroup_id)
        try:
            return raw is not None and os.stat(self._root + raw).st_ino == cgroup_id
        except OSError:
            return False

    def sweep(self, names: bpf.Map) -> None:
        """Take cgroups that have been dead for a whole sweep out of a probe's map. Their names stay known here."""
        dead = set()
        for key, raw in names.items():
            cgroup_id = int.from_bytes(key, "little")
            self._remember(cgroup_id, raw)
            if cgroup_id in self.maps[names]:
                names.delete(key)
            elif not self.exists(cgroup_id):
                dead.add(cgroup_id)
        self.maps[names] = dead
