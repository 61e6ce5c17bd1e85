"""A build: a plan with all that is needed to put it into the kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.tables import Exports
from perfbpfd.kernel import bpf, cpus

if TYPE_CHECKING:
    from perfbpfd.compiling.loaders.objects.maps import ObjectMaps


@frozen
class Build:
    """A plan, with the code for its hooks."""

    plan: Plan
    # By each hook's body.
    code: Mapping[str, Bytecode]
    # For a user's program: how to read its tables and outputs.
    exports: Exports | None = None
    object_maps: ObjectMaps | None = None

    def create_maps(self, undo: contextlib.ExitStack, shared: Mapping[int, bpf.Map]) -> dict[int, bpf.Map]:
        """Its maps by placeholder: those that it shares with other probes, and new ones, which `undo` closes."""
        if self.object_maps:
            return self.object_maps.create(self.plan.maps, self.plan.spec.name, undo)
        maps = dict(shared)
        for placeholder, spec in self.plan.maps.items():
            if placeholder not in shared:
                maps[placeholder] = bpf.Map.create(spec, len(cpus.possible()))
                undo.enter_context(maps[placeholder].handle)
        return maps

    def numbered_like(self, placeholders: Collection[int]) -> Build:
        """A user's bcc program, with these placeholders for its tables if they are as many.

        bcc numbers them in order, but from a number that differs between its releases.
        """
        if self.exports is None or self.object_maps or len(placeholders) != len(self.plan.maps):
            return self
        new = dict(zip(sorted(self.plan.maps), sorted(placeholders), strict=True))
        return Build(
            replace(self.plan, maps={new[old]: spec for old, spec in self.plan.maps.items()}),
            {name: replace(each, code=bytes(each.patched(new))) for name, each in self.code.items()},
            self.exports.renumbered(new),
        )
