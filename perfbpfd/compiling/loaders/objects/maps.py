"""Creating an object's maps as libbpf would: with their types, their first values and what they point to."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import field

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders.objects.code import ObjectCode
from perfbpfd.compiling.loaders.objects.relocated import RelocatedMap
from perfbpfd.kernel import bpf, cpus
from perfbpfd.probes.sources.base import AttachPoint


@frozen
class ObjectMaps:
    """How to create the maps of one object. A map's placeholder is its position."""

    maps: Sequence[RelocatedMap]
    btf: bytes = field(repr=False)
    # By section, the first values of its global variables.
    contents: Mapping[str, bytes]
    # The programs that tail calls lead to, each with a point of the kind that its callers are at.
    callees: Mapping[str, tuple[ObjectCode, AttachPoint]]

    def _create_one(self, wanted: RelocatedMap, spec: bpf.MapSpec, btf_fd: int) -> bpf.Map:
        further = dict(wanted.further, btf_fd=btf_fd if wanted.further.get("btf_value_type_id") else 0)
        with contextlib.ExitStack() as stack:
            if wanted.spec.companion:
                model = bpf.Map.create(wanted.spec.companion, cpus=1)
                further["inner_map_fd"] = stack.enter_context(model.handle).fd
            return bpf.Map.create(spec, len(cpus.possible()), **further)

    def create(self, specs: Mapping[int, bpf.MapSpec], probe: str, undo: contextlib.ExitStack) -> dict[int, bpf.Map]:
        """The maps by placeholder. `undo` closes them. Raises OSError or ProbeError."""
        made = {}
        with bpf.load_btf(self.btf) as btf:
            for placeholder, wanted in enumerate(self.maps):
                made[placeholder] = new = self._create_one(wanted, specs[placeholder], btf.fd)
                undo.enter_context(new.handle)
                if content := self.contents.get(wanted.section):
                    new.update(bytes(4), content)
                if wanted.section and new.spec.flags & bpf.F_RDONLY_PROG:
                    new.freeze()
        self._fill_slots(made, probe)
        return made

    def _fill_slots(self, made: Mapping[int, bpf.Map], probe: str) -> None:
        descriptors = {placeholder: each.handle.fd for placeholder, each in made.items()}
        maps = {each.spec.name: each.handle for each in made.values()}
        with contextlib.ExitStack() as stack:
            programs = {
                name: stack.enter_context(code.load(point, probe, descriptors))
                for name, (code, point) in self.callees.items()
            }
            for placeholder, wanted in enumerate(self.maps):
                for key, name in wanted.slots.items():
                    handle = programs[name] if wanted.spec.type == bpf.MAP_PROG_ARRAY else maps[name]
                    made[placeholder].update(key, handle.fd.to_bytes(4, "little"))
