"""`cgroup_id_map`: tells a program which cgroups its user has chosen, with a 1 for each in a map."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Mapping

from perfbpfd.base.errors import ProbeError, Reason, mismatch
from perfbpfd.host import quiet_maps
from perfbpfd.host.cgroup_tree import CgroupTree
from perfbpfd.kernel import bpf
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.ebpf_exporter import patterns
from perfbpfd.probes.ebpf_exporter.series import placeholder_of
from perfbpfd.probes.ebpf_exporter.spec import CGROUP_ROOT, CgroupMap
from perfbpfd.probes.language.layout import WORD

_CHOSEN = (1).to_bytes(WORD, "little")


class ChosenCgroups:
    """Keeps the map up to date. Everything raises ProbeError or OSError."""

    def __init__(self, wanted: CgroupMap, maps: Mapping[int, bpf.Map], tree: CgroupTree) -> None:
        try:
            self._map = maps[placeholder_of(wanted.name, {number: each.spec for number, each in maps.items()})]
        except ProbeError as error:
            raise error.at(wanted.place) from None
        spec = self._map.spec
        is_hash = spec.type in (bpf.MAP_HASH, bpf.MAP_LRU_HASH) and spec.key_size == WORD
        if spec.value_size != WORD or not (spec.type == bpf.MAP_CGRP_STORAGE if wanted.is_storage else is_hash):
            kind = "cgroup storage with values" if wanted.is_storage else "hash with keys and values"
            raise mismatch(f"{spec.name} is no {kind} of {WORD} bytes", "check its `type`").at(wanted.place)
        if not tree.is_whole:
            raise ProbeError(Reason.UNSUPPORTED, "cgroup_id_map needs the host's cgroup v2 tree, which is not mounted")
        self._wanted = wanted
        self._tree = tree
        # The last daemon's entries have no path here, so those whose cgroup has gone are the first to be removed.
        stored = quiet_maps.items(self._map) if is_hash else ()
        self._paths = {int.from_bytes(key, "little"): b"" for key, _ in stored}
        self.add(tree.walk())

    def _matches(self, path: bytes) -> bool:
        whole_path = (CGROUP_ROOT + os.fsdecode(path)).removesuffix("/")
        return any(patterns.compiled(pattern).search(whole_path) is not None for pattern in self._wanted.regexps)

    def add(self, cgroups: Mapping[int, bytes]) -> None:
        """Enter those of these cgroups that match. Each is a path by its id."""
        new = {number: path for number, path in cgroups.items() if not self._paths.get(number) and self._matches(path)}
        self._paths |= new
        for number, path in new.items():
            if self._wanted.is_storage:
                with contextlib.suppress(FileNotFoundError), Handle(os.open(self._tree.root + path, os.O_RDONLY)) as it:
                    self._map.update(it.fd.to_bytes(4, "little"), _CHOSEN)
            elif not self._entered(number):
                self.remove_dead()
                if number in self._paths and not self._entered(number):
                    message = f"{self._wanted.name} is full, so some cgroups that match are not in it"
                    raise ProbeError(Reason.LIMIT, message, "raise its max_entries, or narrow the regexps")

    def _entered(self, number: int) -> bool:
        """Try to put a cgroup into a hash, which may be full."""
        try:
            quiet_maps.editor(self._map).update(number.to_bytes(WORD, "little"), _CHOSEN)
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            return False
        return True

    def remove_dead(self) -> None:
        """Forget the cgroups that have gone. The kernel itself frees their storage."""
        for number in [number for number, path in self._paths.items() if self._tree.id_of(path) != number]:
            del self._paths[number]
            if not self._wanted.is_storage:
                quiet_maps.editor(self._map).delete(number.to_bytes(WORD, "little"))
