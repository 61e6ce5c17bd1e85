"""Recognising the arena that version 1 stored for a probe. That version stored no description of it.

It did store a hash of the probe and its layout. So the arena is laid out again by that version's rules, for each site
that the probe may have used, until one gives the same hash. Today's lay-out and emit passes have no part in this.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError
from perfbpfd.compiling.compiler.sites import Placement, Resolved, function_printer, pairs_by_call, resolve_hooks
from perfbpfd.host.facts import Facts
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.config.variants import variants
from perfbpfd.running.state.descriptions import MapsDescription
from perfbpfd.running.state.v1.arena import Arena
from perfbpfd.running.state.v1.catalog import as_released
from perfbpfd.running.state.v1.names import generation_name, needs_a_later_release
from perfbpfd.running.state.v1.records import Records


def _meaning_of_totals(spec: ProbeSpec) -> object:
    """What must be the same for two probes' totals to be added up: the names of the labels, and the columns."""
    labels = [column.name for column in spec.labels]
    return labels, [(replace(metric.measure, value=None), metric.labels) for metric in spec.metrics], spec.profile


def _resolved_alternatives(spec: ProbeSpec, facts: Facts) -> Iterator[tuple[Resolved, ...]]:
    for variant in variants(spec):
        with contextlib.suppress(ProbeError):
            yield resolve_hooks(variant.spec, facts, takes_any_hook=False)


def _one_per_file(placements: Sequence[Placement]) -> list[Placement]:
    """All sites had one layout then, so one site is enough. But a binary may have been replaced or copied since."""
    first: dict[str, Placement] = {}
    for placement in placements:
        # The running task's terms could not fail then, not even in an interrupt.
        first.setdefault(
            placement.site.other_copy, replace(placement, site=replace(placement.site, may_interrupt=False))
        )
    return list(first.values())


def _was_exclusive(placement: Placement) -> bool:
    """Whether version 1 held that the kernel never runs two such programs at once on a CPU."""
    return placement.source in ("kprobe", "kretprobe", "tracepoint", "syscall", "perf_event")


def _possible_arenas(spec: ProbeSpec, facts: Facts) -> Iterator[Arena]:
    resolved = list(_resolved_alternatives(spec, facts))
    # Two alternatives may give one layout, so a stored key may name a function of either.
    functions = function_printer(placement for hooks in resolved for hook in hooks for placement in hook.placements)
    for hooks in resolved:
        for first, *until in itertools.product(*(_one_per_file(hook.placements) for hook in hooks)):
            second = until[0] if until else None
            if pairs_by_call(spec):
                second = replace(first, at_return=True)
            try:
                records = Records(spec, facts, functions, first, second)
            except ProbeError:
                continue
            exclusive = _was_exclusive(first) and (second is None or _was_exclusive(second))
            yield Arena(spec, records, facts.cpu_count, exclusive)


def recognise(
    spec: ProbeSpec, maps: Mapping[int, MapSpec], facts: Facts | None, generations: Collection[str]
) -> tuple[str, MapsDescription] | None:
    """The one of the stored `generations` that version 1 made for this probe, if there is one, and what its maps are.

    A user's program had the `maps` that it has now. A bundled probe may have other hooks than it had then, as long
    as its totals mean the same.
    """
    released = as_released(spec)
    if needs_a_later_release(released) or _meaning_of_totals(released) != _meaning_of_totals(spec):
        return None
    if not spec.hooks:
        name = generation_name(spec, maps)
        return (name, MapsDescription(maps, spec.pages_per_ring)) if name in generations else None
    for arena in _possible_arenas(released, facts) if facts else ():
        name = generation_name(released, arena.maps, arena.layouts_text)
        if name in generations:
            return name, MapsDescription(arena.maps, spec.pages_per_ring, arena.describe())
    return None
