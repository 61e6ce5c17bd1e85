"""What has to be done to get from one configuration to another. Nothing here touches the kernel."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.running.state.identity import identity


class Action(enum.Enum):
    """What happens to one probe at a reload."""

    # Nothing in its configuration has changed.
    KEEP = enum.auto()
    # Only values have changed, such as those of its filter. Its hooks stay.
    RETUNE = enum.auto()
    # It means the same, but needs other maps or hooks. Its totals move to them.
    REHOOK = enum.auto()
    # It means something else. It takes over from the old probe, and counts from 0.
    REPLACE = enum.auto()
    ADD = enum.auto()
    REMOVE = enum.auto()

    @property
    def keeps_totals(self) -> bool:
        return self in (Action.KEEP, Action.RETUNE, Action.REHOOK)


class Step(NamedTuple):
    """An action and the probe that it is for: as it is to be or, for REMOVE, as it was."""

    action: Action
    spec: ProbeSpec


def _layout_options(spec: ProbeSpec) -> tuple[object, ...]:
    exemplars = [metric.exemplar for metric in spec.metrics]
    return spec.max_series, spec.max_pending, spec.pages_per_ring, spec.after_skip, spec.profile, spec.sample, exemplars


def _action(old: ProbeSpec | None, new: ProbeSpec) -> Action:
    if old is None:
        return Action.ADD
    if old == new:
        return Action.KEEP
    was, becomes = identity(old), identity(new)
    if not becomes.continues(was):
        return Action.REPLACE
    fits_its_hooks = becomes.meaning == was.meaning and _layout_options(old) == _layout_options(new)
    return Action.RETUNE if fits_its_hooks else Action.REHOOK


def diff(old: Iterable[ProbeSpec], new: Iterable[ProbeSpec]) -> list[Step]:
    """One step per probe: those of the new configuration in its order, and then the removals."""
    leftover = {spec.name: spec for spec in old}
    steps = [Step(_action(leftover.pop(spec.name, None), spec), spec) for spec in new]
    return steps + [Step(Action.REMOVE, spec) for spec in leftover.values()]
