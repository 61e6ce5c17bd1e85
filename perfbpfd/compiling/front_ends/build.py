"""A build: a plan with all that is needed to put it into the kernel."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.parts.base import Part
from perfbpfd.running.state.descriptions import MapsDescription


@frozen
class Build:
    """The hooks of `plan`, with their code, and the probe's parts in the order in which they are opened."""

    plan: Plan
    # By each hook's body.
    code: Mapping[str, Bytecode]
    parts: tuple[Part, ...]
    # Building again could give other code: after a module has loaded; after a file that it includes has changed.
    depends_on_modules: bool = False
    depends_on_files: bool = False

    @functools.cached_property
    def description(self) -> MapsDescription:
        """Its maps, as the journal is told of them."""
        specs = {placeholder: spec for part in self.parts for placeholder, spec in part.maps.items()}
        description = MapsDescription(specs, self.plan.spec.pages_per_ring)
        for part in self.parts:
            description = part.describe(description)
        return description

    @property
    def shapes(self) -> list[MetricShape]:
        return [shape for part in self.parts for shape in part.shapes]

    @property
    def topics(self) -> set[Topic | None]:
        return {topic for part in self.parts for topic in part.topics}

    def numbered_like(self, placeholders: Collection[int]) -> Build:
        """The same build, with the placeholders of maps that exist already if its own are arbitrary."""
        return self
