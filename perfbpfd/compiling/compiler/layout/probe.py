"""All the memory of a probe: the frames of its programs, its arena and its other maps."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.description import ArenaDescription, MapId
from perfbpfd.compiling.compiler.layout.arena import (
    Contents,
    Scratch,
    Series,
    Slots,
    describe_arena,
    lay_out_arena,
    lay_out_cell,
)
from perfbpfd.compiling.compiler.layout.filter_table import FilterTable, lay_out_filter
from perfbpfd.compiling.compiler.layout.frames import LARGEST_FRAME_ON_STACK, Frame, lay_out_frame
from perfbpfd.compiling.compiler.layout.items import ItemsLayout, lay_out_items
from perfbpfd.compiling.compiler.layout.records import (
    CallLayout,
    RecordLayout,
    lay_out_call,
    lay_out_event,
    lay_out_exemplar,
    lay_out_key,
)
from perfbpfd.compiling.compiler.layout.requests import WORK_SIZE, RequestsLayout, lay_out_requests
from perfbpfd.compiling.compiler.layout.stacks import UserStacks, lay_out_user_stacks
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.spec import DEFAULT_MAX_PENDING, ProbeSpec
from perfbpfd.probes.language import cgroups, pods
from perfbpfd.probes.language.layout import WORD, Layout, power_of_two
from perfbpfd.probes.language.nodes import UserStack
from perfbpfd.probes.language.syntax import Term
from perfbpfd.probes.language.updates import KeepLatest
from perfbpfd.reading.stacks import rule_table

# The size of the prelude's struct cgroup_work: the names, an address for each level, and two more words.
CGROUP_WORK_SIZE = cgroups.NAMES_SIZE + (cgroups.DEEPEST + 2) * WORD

# The verifier follows each search byte by byte, and gives up after a million instructions.
_MOST_SEARCHES = 16
_LARGEST_ARENA = 1 << 28
_MOST_CGROUPS = 4096
_MOST_SOCKETS = 1 << 18
_SPARE_SLOTS = 64
_LARGEST_SMALL_METRIC = 1024
# With the CPU as its key, a map holds one start per CPU. The further room keeps CPUs out of each other's buckets.
_ENTRIES_PER_CPU = 128
# A probe that makes room for more starts gets more cells, since those that wait for long keep theirs.
_STARTS_PER_CELL, _FEWEST_CELLS, _BYTES_FOR_CELLS = 16, 256, 256 << 10
# How many of a metric's busy series each CPU can count for itself. Large series get fewer, and long keys none.
_LANES, _FEWEST_LANES = 8, 2
_MOST_WORDS_FOR_ALL_LANES = 72
_LARGEST_KEY_WITH_LANES = 256
# A program takes up to two scratch blocks: one for its frame, and one to name a cgroup or to search a string.
_BLOCKS_PER_PROGRAM = 2
# Programs that are not exclusive can interrupt each other: in a task, a soft and a hard interrupt, and an NMI.
_NESTED_PROGRAMS = 4
# They can also be preempted, any number of them. So they may take any of this many blocks, from their CPU's first on.
SHARED_BLOCKS = 64


@frozen
class SharedLayout:
    """The memory that all programs of a probe share with each other and the daemon. Its sites must agree on this."""

    arena: Layout
    description: ArenaDescription
    maps: Mapping[int, bpf.MapSpec]
    table: FilterTable
    metrics: tuple[Series, ...]
    calls: CallLayout | None
    # As in Contents.
    cells: int
    event: RecordLayout | None
    user_stacks: UserStacks | None
    items: ItemsLayout | None
    requests: RequestsLayout | None


@frozen
class ProbeLayout:
    """What the lay-out pass makes of a checked probe."""

    shared: SharedLayout
    start_frame: Frame | None
    recording_frame: Frame
    release_frame: Frame | None

    @property
    def has_frame_in_scratch(self) -> bool:
        return any(not frame.is_on_stack for frame in (self.start_frame, self.recording_frame) if frame)

    @property
    def fits_one_program(self) -> bool:
        """Whether the frames of a start and an end leave the compiler room enough on one stack."""
        frames = (self.start_frame, self.recording_frame)
        return sum(frame.struct.size for frame in frames if frame) <= LARGEST_FRAME_ON_STACK


def _series(hook: tree.RecordingHook, spec: ProbeSpec) -> tuple[Series, ...]:
    taken = set(MapId)
    placeholders = (number for number in itertools.count() if number not in taken)
    series: list[Series] = []

    def slots_for(labels: tuple[tree.Column, ...], live_keys: int, words: int = 0) -> Slots:
        """`words` is the size of a series that may be split among CPUs."""
        key = lay_out_key(len(series), labels)
        can_be_split = words and key.usual_size <= _LARGEST_KEY_WITH_LANES
        lanes = (_LANES if words <= _MOST_WORDS_FOR_ALL_LANES else _FEWEST_LANES) if can_be_split else 0
        # As many keys again may be dead and waiting for a sweep.
        return Slots(key, 2 * live_keys + _SPARE_SLOTS, next(placeholders), lanes)

    for number, metric in enumerate(hook.metrics):
        slots = exemplars = None
        if (labels := hook.labels + metric.own_labels) and not metric.counts_items:
            # Several raw keys may print alike.
            live_keys = spec.max_series * max(label.printer.keys_per_label for label in labels)
            is_gauge = any(isinstance(update, KeepLatest) for update in metric.updates)
            slots = slots_for(labels, live_keys, 0 if is_gauge else len(metric.feeds))
        if metric.exemplar:
            exemplars = lay_out_exemplar(number, metric.exemplar), len(spec.metrics[number].measure.bounds) + 1
        series.append(Series(metric.feeds, slots, exemplars))
    if hook.profile and spec.profile:
        key = hook.profile_labels + hook.profile.kernel
        series.append(
            Series(hook.profile.feeds, None if hook.profile.user else slots_for(key, spec.profile.max_stacks))
        )
        if hook.sample > 1:
            series.append(Series(hook.profile.feeds, None))
    return tuple(series)


def _user_stacks(probe: tree.CheckedProbe, machine: str, cpus: int) -> UserStacks | None:
    if not any(isinstance(part, UserStack) for part in probe.parts()):
        return None
    hook = probe.recording
    columns = hook.profile_labels + hook.profile.kernel if hook.profile and hook.profile.user else ()
    key = lay_out_key(len(hook.metrics), columns) if columns else None
    # The key of an item's stack is its id.
    key_words = 1 if hook.items else key.struct.words if key else 0
    return lay_out_user_stacks(key, key_words, machine, cpus)


def _scratch(probe: tree.CheckedProbe, frames: Iterable[Frame], cpus: int) -> Scratch | None:
    if probe.requests:
        sizes = [WORK_SIZE + frame.struct.size for frame in frames]
    else:
        sizes = [frame.struct.size for frame in frames if not frame.is_on_stack]
    if any(tree.is_search(test) and tree.has_any_length(node) for node, test in probe.tests()):
        sizes.append(tree.SEARCHED_SIZE + 2 * WORD)
    blocks = power_of_two(cpus) * _BLOCKS_PER_PROGRAM
    if not probe.exclusive:
        blocks = max(blocks * _NESTED_PROGRAMS, SHARED_BLOCKS)
    if not sizes:
        # A cgroup is named only once, so a few blocks serve any number of CPUs for that.
        blocks = min(blocks, SHARED_BLOCKS)
    if probe.names_cgroups:
        sizes.append(CGROUP_WORK_SIZE)
    return Scratch(words=max(sizes) // WORD, blocks=blocks) if sizes else None


def _key_entries(slots: Slots) -> int:
    """The size of a metric's map of keys.

    The kernel rounds a map's buckets up to a power of two, so the spare slots would often double them.
    In a large metric those need no entries: far more keys than that have a shortcut, and are not in the map.
    """
    return slots.capacity - _SPARE_SLOTS if slots.capacity > _LARGEST_SMALL_METRIC else slots.capacity


def _pending_entries(spec: ProbeSpec, cpus: int) -> int:
    """The size of the map of starts that wait for their end."""
    is_keyed_by_cpu = spec.until and spec.hooks[0].key == (Term("cpu"),)
    return min(spec.max_pending, cpus * _ENTRIES_PER_CPU) if is_keyed_by_cpu else spec.max_pending


def _cells(start: tree.StartHook, calls: CallLayout, spec: ProbeSpec, cpus: int) -> int:
    """How many cells a probe has for its starts.

    With `until`, two CPUs may save one key at once, in a cell and in the map. Only a start that replaces earlier ones
    mends that. And a small `max_pending` is meant as a limit, which cells would loosen.
    """
    has_one_word = len(start.key) == 1 and tree.size_of(start.key[0]) is None
    if not (start.pairs_by_call or (has_one_word and start.replaces and spec.max_pending >= DEFAULT_MAX_PENDING)):
        return 0
    that_fit = _BYTES_FOR_CELLS // power_of_two(lay_out_cell(calls).size)
    return max(min(power_of_two(_pending_entries(spec, cpus) // _STARTS_PER_CELL), that_fit), _FEWEST_CELLS)


def _maps(
    probe: tree.CheckedProbe, contents: Contents, arena_size: int, spec: ProbeSpec, as_needed: int
) -> dict[int, bpf.MapSpec]:
    """`as_needed` is the flag for a hash map that takes memory only as keys come, or 0 if this kernel cannot do that.

    Such a map can fail a burst of new keys that come while interrupts are off. So it is not for the starts of
    `until`, as when one interrupt wakes a hundred tasks.
    """
    maps: dict[int, bpf.MapSpec] = {
        MapId.ARENA.value: bpf.MapSpec("pb_arena", bpf.MAP_ARRAY, 4, arena_size, 1, bpf.F_MMAPABLE)
    }
    for metric in contents.metrics:
        if slots := metric.slots:
            sizes = slots.key.struct.size, WORD
            maps[slots.keys_map] = bpf.MapSpec("pb_keys", bpf.MAP_HASH, *sizes, _key_entries(slots), as_needed)
    if calls := contents.calls:
        sizes, flags = (
            (calls.match.size, calls.call.size),
            as_needed if contents.pairs_by_call or contents.requests else 0,
        )
        entries = _pending_entries(spec, contents.cpus)
        maps[MapId.PENDING.value] = bpf.MapSpec("pb_pending", bpf.MAP_HASH, *sizes, entries, flags)
        if nesting := calls.nesting:
            sizes = nesting.nest.size, nesting.outer.size
            maps[MapId.OUTER.value] = bpf.MapSpec("pb_outer", bpf.MAP_HASH, *sizes, entries, flags)
    if contents.items:
        maps |= contents.items.maps(spec.max_outstanding, as_needed)
    if contents.requests:
        maps |= contents.requests.maps(spec.max_pending, as_needed)
    if spec.event_fields:
        maps[MapId.EVENTS.value] = bpf.MapSpec("pb_events", bpf.MAP_PERF_EVENT_ARRAY, 4, 4, contents.cpus)
    if contents.user_stacks:
        maps[MapId.STACKS.value] = bpf.MapSpec("pb_stacks", bpf.MAP_PERF_EVENT_ARRAY, 4, 4, contents.cpus)
        maps[MapId.RULES.value] = bpf.MapSpec("pb_steps", bpf.MAP_ARRAY, 4, rule_table.MAP_SIZE, 1, bpf.F_MMAPABLE)
    if contents.names_cgroups:
        sizes = WORD, cgroups.NAMES_SIZE
        maps[MapId.CGROUPS.value] = bpf.MapSpec("pb_cgroups", bpf.MAP_HASH, *sizes, _MOST_CGROUPS, as_needed)
    if probe.knows_peers:
        for placeholder, name in ((MapId.PEERS, "pb_peers"), (MapId.PEER_ENDS, "pb_peer_ends")):
            maps[placeholder.value] = bpf.MapSpec(name, bpf.MAP_HASH, WORD, WORD, _MOST_SOCKETS, as_needed)
    if probe.compares_pods:
        maps[MapId.PODS.value] = bpf.MapSpec("pb_pods", bpf.MAP_HASH, pods.KEY_SIZE, pods.VALUE_SIZE, pods.MAP_ENTRIES)
    return maps


def lay_out_probe(probe: tree.CheckedProbe, spec: ProbeSpec, facts: Facts) -> ProbeLayout:
    """Lay out a probe for a host. The spec gives its limits. Raises ProbeError if it is too large."""
    cpus, machine = facts.cpu_count, facts.machine
    start, recording = probe.start, probe.recording
    if sum(tree.is_search(test) for _, test in probe.tests()) > _MOST_SEARCHES:
        raise ProbeError(
            Reason.LIMIT, f"it has more than {_MOST_SEARCHES} patterns with a leading *", "make two probes"
        )
    table = lay_out_filter(probe)
    metrics, user_stacks = _series(recording, spec), _user_stacks(probe, machine, cpus)
    calls = lay_out_call(start) if start else None
    event = lay_out_event(recording.event) if recording.event else None

    call_structs = [calls.match, calls.call] if calls else []
    record_structs = [metric.slots.key.struct for metric in metrics if metric.slots]
    record_structs += [metric.exemplars[0].struct for metric in metrics if metric.exemplars]
    if user_stacks and user_stacks.key:
        record_structs.append(user_stacks.key.struct)
    if event:
        record_structs.append(event.struct)
    items = lay_out_items(recording.items) if recording.items else None
    release_frame = None
    if items and probe.release:
        record_structs += items.structs
        release_frame = lay_out_frame([items.key], probe.release.when, probe.release.nodes())
    nesting_structs = [calls.nesting.nest, calls.nesting.outer] if calls and calls.nesting else []
    start_frame = lay_out_frame(call_structs + nesting_structs, start.filter, start.nodes()) if start else None
    recording_frame = lay_out_frame(call_structs + record_structs, recording.when + recording.filter, recording.nodes())

    contents = Contents(
        cpus=cpus,
        table_words=len(table.words),
        metrics=metrics,
        scratch=_scratch(probe, filter(None, (start_frame, recording_frame, release_frame)), cpus),
        calls=calls,
        cells=_cells(start, calls, spec, cpus) if start and calls else 0,
        pairs_by_call=start is not None and start.pairs_by_call,
        watches=probe.skip_check.watches if probe.skip_check else None,
        names_cgroups=probe.names_cgroups,
        user_stacks=user_stacks,
        is_sampled=recording.sample > 1,
        may_have_long_key=any(each.may_have_long_key for each in (start, recording.items) if each),
        may_be_untyped=probe.may_be_untyped,
        items=items,
        requests=lay_out_requests(probe, probe.requests, facts) if probe.requests else None,
    )
    struct = lay_out_arena(contents)
    if struct.size > _LARGEST_ARENA:
        raise ProbeError(
            Reason.LIMIT,
            f"its series would take {struct.size >> 20} MiB; the limit is {_LARGEST_ARENA >> 20}",
            "lower max_series or max_stacks, or use fewer buckets",
        )
    description = describe_arena(struct, contents, event)
    maps = _maps(probe, contents, struct.size, spec, bpf.F_NO_PREALLOC if facts.allocates_in_programs else 0)
    shared = SharedLayout(
        struct, description, maps, table, metrics, calls, contents.cells, event, user_stacks, items, contents.requests
    )
    return ProbeLayout(shared, start_frame, recording_frame, release_frame)
