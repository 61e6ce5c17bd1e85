"""How version 1 laid out a probe's arena and maps. The fields have that release's names, which went into its hash."""

from __future__ import annotations

from perfbpfd.compiling.compiler.description import (
    ArenaDescription,
    Book,
    CallsDescription,
    FilterDescription,
    MetricDescription,
    Run,
    SlotsDescription,
)
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.running.state.v1.names import tuple_text
from perfbpfd.running.state.v1.records import Records
from perfbpfd.running.state.v1.structs import WORD, Struct

# The maps' placeholders, and the kernel's numbers for their types and flags.
_ARENA, _KEYS, _PENDING, _EVENTS, _CGROUPS = range(5)
_HASH, _ARRAY, _PERF_EVENT_ARRAY = 1, 2, 4
_MMAPABLE = 1 << 10

_BOOKS = (
    "hits", "filtered", "read_fault", "negative", "busy", "missed_return", "expired", "pending_full", "restarted",
    "unmatched", "events_sent", "events_lost",
)  # fmt: skip
_SWEPT = ("missed_return", "expired")
_CELLS = 256
_FILTER_ENTRIES = 64
_COMM_SIZE = 16
_LONGEST_TEXT_WORDS = 128
_FRAME_WORDS_ON_STACK = 32
_CGROUP_WORK_WORDS = 146
_CGROUP_NAMES_SIZE = 1024
_MOST_CGROUPS = 4096
_KEYS_PER_SYMBOL = 8


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def _series_words(spec: ProbeSpec) -> int:
    measure = spec.metrics[0].measure
    return {"count": 1, "sum": 2, "gauge": 3}.get(measure.kind, len(measure.bounds) + 2)


def _compares_long_strings(records: Records) -> bool:
    """If so, the table and the scratch blocks had room for the longest that a filter may have."""
    return records.text_size > _COMM_SIZE


def _table_words(records: Records) -> int:
    if _compares_long_strings(records):
        return (records.table_entries + 1) * (1 + 2 * _LONGEST_TEXT_WORDS)
    has_done = records.table_entries < _FILTER_ENTRIES
    return records.table_words + 1 if has_done else records.table_words


def _scratch_words(records: Records) -> int:
    """The larger frame was that of the hook that records, so that one decided."""
    structs = [records.match, records.call]
    structs += [record.struct for record in (records.key, records.event) if record]
    text_words = _LONGEST_TEXT_WORDS if _compares_long_strings(records) else max(records.text_size // WORD, 1)
    frame_words = text_words + sum(struct.words for struct in structs if struct)
    words = frame_words if frame_words > _FRAME_WORDS_ON_STACK else 0
    return max(words, _CGROUP_WORK_WORDS) if records.names_cgroups else words


def _capacity(spec: ProbeSpec, records: Records) -> int:
    columns = records.key.format.columns if records.key else ()
    has_symbols = any(column.printer.kind == "symbol" for column in columns)
    return 2 * (_KEYS_PER_SYMBOL if has_symbols else 1) * spec.max_series + 64


class Arena:
    """The arena of one probe. With `exclusive`, the kernel never ran two of its programs at once on a CPU."""

    def __init__(self, spec: ProbeSpec, records: Records, cpus: int, exclusive: bool) -> None:
        self._spec = spec
        self._records = records
        self._cpus = cpus
        self._series_words = _series_words(spec)
        self._capacity = _capacity(spec, records)
        self._struct = Struct("arena")
        self._add_header()
        self._add_cpus(scratch_levels=2 if exclusive else 8)
        if records.call and spec.until is None:
            self._add_cells(records.call)
        if records.key:
            self._add_slots(records.key.struct)

    def _add_header(self) -> None:
        arena = self._struct
        arena.add("zero")
        arena.add("bank")
        arena.add("tables", 2 * _table_words(self._records))
        arena.align()
        for name in ("cursor", "free_count", "claims", "cgroups_met", "spilled", "doomed_cell", "doomed_since"):
            arena.add(name)
        arena.add("swept", len(_SWEPT))
        if self._records.match:
            arena.add("doomed", inner=self._records.match)
        arena.align()

    def _add_cpus(self, scratch_levels: int) -> None:
        cpu = Struct("cpu")
        cpu.add("home", self._series_words)
        for book in _BOOKS:
            cpu.add(book)
        cpu.align()
        self._struct.add("cpus", _power_of_two(self._cpus), cpu)
        if scratch_words := _scratch_words(self._records):
            block = Struct("scratch")
            block.add("busy")
            block.add("words", scratch_words)
            block.align()
            self._struct.add("scratch", _power_of_two(self._cpus) * scratch_levels, block)

    def _add_cells(self, call: Struct) -> None:
        cell = Struct("cell")
        cell.add("id")
        cell.add("call", inner=call)
        cell.align()
        self._struct.add("cells", _CELLS, cell)

    def _add_slots(self, key: Struct) -> None:
        slot = Struct("slot")
        slot.add("state")
        slot.add("key", inner=key)
        slot.add("series", self._series_words)
        slot.align()
        self._struct.add("free", self._capacity)
        self._struct.add("recent", _power_of_two(self._capacity))
        self._struct.align()
        self._struct.add("slots", self._capacity, slot)

    @property
    def layouts_text(self) -> str:
        """The text of the arena and of the event's record, for the stored name."""
        event = self._records.event
        return tuple_text((self._struct.text, event.struct.text if event else "None"))

    @property
    def maps(self) -> dict[int, MapSpec]:
        """The probe's maps by placeholder, in the order in which they went into the stored name."""
        records = self._records
        maps = {_ARENA: MapSpec("pb_arena", _ARRAY, 4, self._struct.size, 1, _MMAPABLE)}
        if records.key:
            maps[_KEYS] = MapSpec("pb_keys", _HASH, records.key.struct.size, 8, self._capacity)
        if records.match and records.call:
            maps[_PENDING] = MapSpec("pb_pending", _HASH, records.match.size, records.call.size, self._spec.max_pending)
        if records.event:
            maps[_EVENTS] = MapSpec("pb_events", _PERF_EVENT_ARRAY, 4, 4, self._cpus)
        if records.names_cgroups:
            maps[_CGROUPS] = MapSpec("pb_cgroups", _HASH, 8, _CGROUP_NAMES_SIZE, _MOST_CGROUPS)
        return maps

    def _item(self, array: str) -> Struct:
        inner = self._struct.fields[array].inner
        assert inner
        return inner

    def _on_each_cpu(self, name: str) -> Run:
        cpu = self._item("cpus")
        return Run(self._struct.word("cpus") + cpu.word(name), self._cpus, cpu.words)

    def _describe_slots(self) -> SlotsDescription | None:
        if self._records.key is None:
            return None
        word, slot = self._struct.word, self._item("slots")
        return SlotsDescription(
            slots=Run(word("slots"), self._capacity, slot.words),
            key_offset=slot.word("key"),
            series_offset=slot.word("series"),
            key=self._records.key.format,
            keys_map=_KEYS,
            free=word("free"),
            free_count=word("free_count"),
            cursor=word("cursor"),
            claims=word("claims"),
        )

    def _describe_calls(self) -> CallsDescription | None:
        if self._records.call is None:
            return None
        word = self._struct.word
        return CallsDescription(
            cells=Run(word("cells"), _CELLS, self._item("cells").words) if "cells" in self._struct.fields else None,
            spilled=word("spilled"),
            sweep_cell=word("doomed_cell"),
            sweep_since=word("doomed_since"),
            sweep_key=word("doomed"),
            timeout=None,
            pairs_by_call="cells" in self._struct.fields,
        )

    def describe(self) -> ArenaDescription:
        """The arena in the terms of today's readers."""
        records, word = self._records, self._struct.word
        books: dict[Book, tuple[Run, ...]] = {Book(name): (self._on_each_cpu(name),) for name in _BOOKS}
        for position, name in enumerate(_SWEPT):
            books[Book(name)] += (Run(word("swept") + position),)
        feeds = tuple((column, 0) for column in range(self._series_words))
        return ArenaDescription(
            books,
            (MetricDescription(feeds, self._on_each_cpu("home"), self._describe_slots()),),
            FilterDescription(word("bank"), word("tables"), _table_words(records)),
            calls=self._describe_calls(),
            event=records.event.format if records.event else None,
            cgroups_met=word("cgroups_met") if records.names_cgroups else None,
        )
