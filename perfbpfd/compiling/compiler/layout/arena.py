"""The arena: the one mmapped array of a probe, with its books, filter table, series and calls in flight.

The daemon reads it with plain loads. A system call on a map would make the kernel skip probes on that CPU for as long
as it ran. The prelude's macros know the fields by the names given here; those of a metric end in its number.
"""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import description
from perfbpfd.compiling.compiler.description import COUNTED_GAPS, REQUEST_LOSSES, SWEPT, Book, Run
from perfbpfd.compiling.compiler.layout.items import KEYS_PER_RUN, SENT_STACKS, ItemsLayout
from perfbpfd.compiling.compiler.layout.records import CallLayout, RecordLayout
from perfbpfd.compiling.compiler.layout.requests import HINTS, RequestsLayout
from perfbpfd.compiling.compiler.layout.stacks import UserStacks
from perfbpfd.compiling.compiler.watches import Watches
from perfbpfd.probes.language.layout import WORD, Layout, power_of_two

# Programs remember so many of the cgroups whose names are written down.
_NAMED_CGROUPS = 256
# For so many slots at a time, programs remember the CPU that was last seen counting there.
_WATCHED_SLOTS = 256


@frozen
class Slots:
    """What a metric with labels needs: its key, room for so many keys, and the placeholder of its map of keys."""

    key: RecordLayout
    capacity: int
    keys_map: int
    # How many further slots each CPU has for itself, for keys that several CPUs count at once. A power of two, or 0.
    lanes: int

    def reserved(self, cpus: int) -> int:
        """How many slots lie before those of `capacity`. There is always one, so that 0 is no key's slot."""
        return max(self.lanes * power_of_two(cpus), 1)


@frozen
class Series:
    """What one metric needs. `feeds` has an item for each word of a series."""

    feeds: tuple[tuple[int, int], ...]
    slots: Slots | None
    # The record of an exemplar, and the number of buckets.
    exemplars: tuple[RecordLayout, int] | None = None

    def add_to(self, struct: Layout, name: str, number: int) -> None:
        """Add the words of one series, and right behind them its exemplars."""
        struct.add(name, len(self.feeds))
        if self.exemplars:
            record, buckets = self.exemplars
            exemplar = Layout(f"exemplar_{number}")
            exemplar.add("version")
            exemplar.add("latest", inner=record.struct)
            struct.add(f"exemplars_{number}", buckets, exemplar)

    def describe_exemplars(self) -> description.ExemplarsDescription | None:
        if self.exemplars is None:
            return None
        record, buckets = self.exemplars
        return description.ExemplarsDescription(Run(len(self.feeds), buckets, 1 + record.struct.words), record.format)


@frozen
class Scratch:
    """Room for what does not fit a program's stack: so many blocks of `words`."""

    words: int
    blocks: int


@frozen
class Contents:
    """Everything that decides an arena's layout."""

    cpus: int
    table_words: int
    metrics: tuple[Series, ...]
    scratch: Scratch | None
    calls: CallLayout | None
    # How many starts can have a cell of their own. The rest go to the PENDING map.
    cells: int
    pairs_by_call: bool
    watches: Watches | None
    names_cgroups: bool
    user_stacks: UserStacks | None = None
    is_sampled: bool = False
    may_have_long_key: bool = False
    may_be_untyped: bool = False
    items: ItemsLayout | None = None
    requests: RequestsLayout | None = None

    @property
    def books(self) -> list[Book]:
        is_needed = {
            Book.LONG_KEY: self.may_have_long_key,
            Book.UNTYPED: self.may_be_untyped,
            Book.REPLACED: self.items is not None,
            **dict.fromkeys((*REQUEST_LOSSES, *COUNTED_GAPS), self.requests is not None),
        }
        return [book for book in Book if is_needed.get(book, True)]


def _per_cpu(contents: Contents) -> Layout:
    struct = Layout("cpu")
    for number, metric in enumerate(contents.metrics):
        metric.add_to(struct, f"series_{number}", number)
    for book in contents.books:
        struct.add(book.value)
    struct.align()
    return struct


def _scratch_block(scratch: Scratch) -> Layout:
    struct = Layout("scratch")
    struct.add("busy")
    struct.add("words", scratch.words)
    struct.align()
    return struct


def lay_out_cell(calls: CallLayout) -> Layout:
    struct = Layout("cell")
    struct.add("id")
    struct.add("call", inner=calls.call)
    struct.add("spilled")
    struct.align()
    return struct


def _watch(watches: Watches) -> Layout:
    counter = Layout("counter")
    for name in ("address", "seen", "noticed"):
        counter.add(name)
    struct = Layout("watch")
    struct.add("looked")
    struct.add("start_period")
    struct.add("noticed", 2)
    struct.align()
    struct.add("counters", watches.counters, counter)
    struct.align()
    return struct


def _add_slots(arena: Layout, number: int, slots: Slots, metric: Series, cpus: int) -> None:
    slot = Layout(f"slot_{number}")
    slot.add("state")
    slot.add("key", inner=slots.key.struct)
    metric.add_to(slot, "series", number)
    slot.align()

    arena.add(f"free_{number}", slots.capacity)
    arena.add(f"shortcuts_{number}", power_of_two(slots.capacity))
    arena.align()
    arena.add(f"last_cpus_{number}", _WATCHED_SLOTS if slots.lanes else 1)
    arena.align()
    arena.add(f"slots_{number}", slots.reserved(cpus) + slots.capacity, slot)


def lay_out_arena(contents: Contents) -> Layout:
    arena = Layout("arena")
    # What programs all but only read has cache lines of its own.
    arena.add("zero")
    arena.add("timeout")
    arena.add("wall_clock_offset")
    arena.add("bank")
    # When a program last found no scratch block, and when the skip detector last found programs held off.
    arena.add("crowded")
    arena.add("held_off")
    arena.add("tables", 2 * contents.table_words)
    if contents.requests:
        arena.add("epoch")
        arena.add("blank", contents.requests.connection_size // WORD)
    arena.align()

    # What they seldom write.
    for number, metric in enumerate(contents.metrics):
        if metric.slots:
            for name in ("cursor", "free_count", "claims"):
                arena.add(f"{name}_{number}")
    arena.add("cgroups_met")
    if contents.calls:
        arena.add("spilled")
        arena.add("swept", len(SWEPT))
        arena.add("sweep_cell")
        arena.add("sweep_since")
        arena.add("sweep_key", inner=contents.calls.match)
    if contents.items:
        arena.add("are_items_moving")
        arena.add("given_keys", KEYS_PER_RUN, contents.items.key)
    arena.align()

    if contents.names_cgroups:
        arena.add("named_cgroups", _NAMED_CGROUPS)
    if contents.items and contents.user_stacks:
        arena.add("sent_stacks", SENT_STACKS)
    if contents.is_sampled:
        arena.add("sample_turn")
        arena.align()
    if contents.user_stacks:
        arena.add("stack_blocks", contents.user_stacks.blocks, contents.user_stacks.block)

    # A power of two, so that programs can mask the CPU's number and need not test it.
    cpus = power_of_two(contents.cpus)
    arena.add("cpus", cpus, _per_cpu(contents))
    if contents.scratch:
        arena.add("scratch", contents.scratch.blocks, _scratch_block(contents.scratch))
    if contents.calls and contents.cells:
        arena.add("cells", contents.cells, lay_out_cell(contents.calls))
    if contents.watches:
        arena.add("watches", contents.watches.count, _watch(contents.watches))
    for number, metric in enumerate(contents.metrics):
        if metric.slots:
            _add_slots(arena, number, metric.slots, metric, cpus)
    if contents.requests:
        arena.add("hints", HINTS)
    return arena


def _array(arena: Layout, name: str) -> tuple[Run, Layout]:
    """Where the items of an array of structs lie, and that struct."""
    field = arena.fields[name]
    assert field.inner and field.count
    return Run(arena.word(name), field.count, field.inner.words), field.inner


def counter_addresses(arena: Layout) -> tuple[Run, ...]:
    """For each watch, the words that the daemon fills with the addresses of the kernel's counters."""
    if "watches" not in arena.fields:
        return ()
    watches, watch = _array(arena, "watches")
    counters, counter = _array(watch, "counters")
    first = counters.first + counter.word("address")
    return tuple(Run(watches.at(number) + first, counters.count, counters.stride) for number in range(watches.count))


def named_cgroups(arena: Layout) -> Run | None:
    """The words in which programs remember cgroups, if they name any."""
    return Run(arena.word("named_cgroups"), _NAMED_CGROUPS) if "named_cgroups" in arena.fields else None


def _on_each_cpu(arena: Layout, name: str, cpus: int) -> Run:
    run, per_cpu = _array(arena, "cpus")
    return Run(run.first + per_cpu.word(name), cpus, run.stride)


def _describe_slots(arena: Layout, number: int, slots: Slots, cpus: int) -> description.SlotsDescription:
    run, slot = _array(arena, f"slots_{number}")
    return description.SlotsDescription(
        slots=run,
        key_offset=slot.word("key"),
        series_offset=slot.word("series"),
        key=slots.key.format,
        keys_map=slots.keys_map,
        free=arena.word(f"free_{number}"),
        free_count=arena.word(f"free_count_{number}"),
        cursor=arena.word(f"cursor_{number}"),
        claims=arena.word(f"claims_{number}"),
        reserved=slots.reserved(cpus),
        shortcuts=Run(arena.word(f"shortcuts_{number}"), power_of_two(slots.capacity)),
    )


def _describe_calls(arena: Layout, contents: Contents) -> description.CallsDescription:
    return description.CallsDescription(
        cells=_array(arena, "cells")[0] if contents.cells else None,
        spilled=arena.word("spilled"),
        sweep_cell=arena.word("sweep_cell"),
        sweep_since=arena.word("sweep_since"),
        sweep_key=arena.word("sweep_key"),
        timeout=arena.word("timeout"),
        pairs_by_call=contents.pairs_by_call,
    )


def describe_arena(arena: Layout, contents: Contents, event: RecordLayout | None) -> description.ArenaDescription:
    """What the readers need to know of an arena that `lay_out_arena` made for these contents."""
    books: dict[Book, tuple[Run, ...]] = {
        book: (_on_each_cpu(arena, book.value, contents.cpus),) for book in contents.books
    }
    if contents.calls:
        for position, book in enumerate(SWEPT):
            books[book] += (Run(arena.word("swept") + position),)
    metrics = tuple(
        description.MetricDescription(
            metric.feeds,
            per_cpu=_on_each_cpu(arena, f"series_{number}", contents.cpus),
            slots=_describe_slots(arena, number, metric.slots, contents.cpus) if metric.slots else None,
            exemplars=metric.describe_exemplars(),
        )
        for number, metric in enumerate(contents.metrics)
    )
    return description.ArenaDescription(
        books,
        metrics,
        description.FilterDescription(arena.word("bank"), arena.word("tables"), contents.table_words),
        calls=_describe_calls(arena, contents) if contents.calls else None,
        event=event.format if event else None,
        cgroups_met=arena.word("cgroups_met") if contents.names_cgroups else None,
    )
