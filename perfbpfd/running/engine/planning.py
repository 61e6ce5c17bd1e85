"""Turning several probes' specs into builds for this host, together."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence

from perfbpfd.base.errors import ProbeError
from perfbpfd.compiling.compiler.plan import Plan, Refusals, plan_all
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.front_ends.builder import Builder
from perfbpfd.host.facts import Facts
from perfbpfd.host.survey import Files
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.config.variants import Choice
from perfbpfd.probes.sources import sources
from perfbpfd.running.engine.memory_limit import MemoryLimit

log = logging.getLogger(__name__)


def locations_of(spec: ProbeSpec) -> set[str]:
    """The paths, globs and short names of the binaries that a probe names."""
    targets = ((sources()[each.source], name) for each in spec.targets for name in each.names)
    return {location for source, name in targets for location in source.locations(name)}


class Batch:
    """Probes that are planned against one reading of the host's facts, and compiled in one run.

    `refused` has, by probe, the targets under `any` that the kernel would not attach to.
    """

    def __init__(
        self,
        specs: Sequence[ProbeSpec],
        refused: Mapping[str, Refusals],
        builder: Builder,
        progress: Callable[[str], None],
        facts: Facts,
    ) -> None:
        self.facts = facts
        # Read before the symbols, so that a module which loads in between counts as new.
        self.modules = self.facts.loaded_modules
        self.files: dict[str, Files] = {
            spec.name: {path: self.facts.files(path) for path in locations_of(spec)} for spec in specs
        }
        self.refused = {spec.name: dict(refused.get(spec.name, {})) for spec in specs}
        self.results: dict[str, Build | ProbeError] = {}
        self._builder = builder
        self._progress = progress
        self._others: Sequence[Plan] = ()
        # All else that a plan depends on and that can change without a boot.
        self.settings = self.facts.changeable_settings

    def build(self, specs: Sequence[ProbeSpec], others: Sequence[Plan], memory: MemoryLimit) -> None:
        """Fill in `results`. `others` are the plans of the probes that stay as they are.

        Sites and memory have a limit for all together, and the room that is left goes to `specs` in their order.
        """
        self._others, self._memory = others, memory
        self._build(specs)

    def _build(self, specs: Sequence[ProbeSpec]) -> None:
        self._progress("resolving")
        others = [*self._others, *(each.plan for each in self.results.values() if isinstance(each, Build))]
        sites = sum(plan.sites_in_limit for plan in others)
        plans = plan_all([(spec, self.refused[spec.name]) for spec in specs], self.facts, sites)
        self._progress("compiling")
        builds = iter(self._builder.build([each for each in plans if isinstance(each, Plan)]))
        results = [next(builds) if isinstance(each, Plan) else each for each in plans]
        self.results.update(zip((spec.name for spec in specs), results, strict=True))
        self.results.update(self._memory.admit(each for each in results if isinstance(each, Build)))

    def build_without(self, spec: ProbeSpec, choice: Choice, error: ProbeError) -> None:
        """Plan one probe again, without an alternative that the kernel has refused with this error."""
        log.info('probe "%s": trying the next target: %s', spec.name, error.message)
        # A copy, since the error's traceback would keep the facts alive.
        self.refused[spec.name][choice] = ProbeError(error.reason, error.message, *error.hints)
        del self.results[spec.name]
        self._build([spec])
