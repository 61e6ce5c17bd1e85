"""The front end for probes that are written in YAML alone, whose C the compiler generates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from perfbpfd.compiling.compiler.description import DEFAULT_TIMEOUT, ArenaDescription, MapId
from perfbpfd.compiling.compiler.plan import Plan
from perfbpfd.compiling.front_ends.build import Build
from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.reading.readers.shapes import MetricShape, gauges_of_items, generated_shapes
from perfbpfd.running.parts.arena import ArenaMetrics, FilterTable, WallClock
from perfbpfd.running.parts.base import Part
from perfbpfd.running.parts.connections import Connections, Peers
from perfbpfd.running.parts.event_lines import EventLines
from perfbpfd.running.parts.items import Items
from perfbpfd.running.parts.owners import CgroupPaths, NamedCgroups, PodNames
from perfbpfd.running.parts.pending_calls import PendingCalls
from perfbpfd.running.parts.skip_watches import SkipWatches
from perfbpfd.running.parts.streams import GeneratedEvents
from perfbpfd.running.parts.user_stacks import UserStacks
from perfbpfd.running.parts.walks import Walks


def _timeout(plan: Plan) -> float | None:
    """How long a start may wait. A call from entry to return may take any time: its thread tells when it is over."""
    if plan.requests:
        return plan.spec.timeout or plan.requests.timeout
    return plan.spec.timeout or (DEFAULT_TIMEOUT if plan.spec.until else None)


def parts_that_read(arena: ArenaDescription, specs: Mapping[int, MapSpec], shapes: Sequence[MetricShape]) -> list[Part]:
    """The parts that are enough to read an arena. They need no plan, so the arena may be an earlier release's."""
    parts: list[Part] = [ArenaMetrics(arena, specs, shapes)]
    if arena.cgroups_met is not None:
        parts.append(CgroupPaths(specs[MapId.CGROUPS], arena.cgroups_met))
    return parts


def _parts(plan: Plan, code: Mapping[str, Bytecode]) -> Iterator[Part]:
    spec, arena, maps = plan.spec, plan.arena, plan.maps
    assert arena
    yield from parts_that_read(arena, maps, generated_shapes(spec))
    yield FilterTable(arena.filter, plan.filter_table)
    if plan.wall_clock_offset is not None:
        yield WallClock(plan.wall_clock_offset)
    if plan.named_cgroups:
        yield NamedCgroups(plan.named_cgroups)
    if arena.calls and plan.sweeper:
        are_keyed = bool(spec.until) and all(each.key for each in spec.hooks[0].alternatives or spec.hooks[:1])
        yield PendingCalls(arena.calls, maps, code.get(plan.sweeper), _timeout(plan), are_keyed, plan.waiting_labels)
    if plan.requests:
        yield Connections(maps, plan.requests.epoch)
    if MapId.PEERS in maps:
        yield Peers(maps)
    if plan.items:
        yield Items(plan, code, gauges_of_items(spec))
    if plan.watches:
        yield SkipWatches(plan.watches, plan.counter_addresses)
    if MapId.PODS in maps:
        yield PodNames(maps[MapId.PODS])
    if arena.event:
        yield EventLines(MapId.EVENTS, {"probe": spec.name}, arena.event.columns)
        yield GeneratedEvents(maps[MapId.EVENTS], spec.pages_per_ring, arena.event)
    if plan.names_user_code:
        yield UserStacks(plan)
    if any(hook.point.is_iterator for group in plan.groups for hook in group.hooks):
        yield Walks()


def build_generated(plan: Plan, code: Mapping[str, Bytecode]) -> Build:
    """Without `code`, the build cannot run, but tells what it would take."""
    return Build(plan, code, tuple(_parts(plan, code)))
