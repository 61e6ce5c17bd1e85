"""The arena of a generated probe: its metrics, its books, and the settings that its programs read there."""

from __future__ import annotations

import array
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.clock import wall_clock_offset
from perfbpfd.base.quantities import U64
from perfbpfd.compiling.compiler.description import ArenaDescription, Book, FilterDescription, MapId
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.readers.arena import ArenaReader
from perfbpfd.reading.readers.books import RECORDED, event_books, pending_calls
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.parts.base import Cost, Part, bytes_beyond_one_entry
from perfbpfd.running.state.descriptions import MapsDescription

# How long the calls that began under old hooks are given to end, and how often to look whether they have.
_GRACE, _PAUSE = 0.25, 0.001


class ArenaMetrics(Part):
    """The metrics and books in an arena. It owns the arena, and those of `specs` that lead from keys to slots."""

    # End hooks have no switch, so those of two sets would take each other's starts out of one arena.
    serves_one_set_of_hooks = True

    def __init__(
        self, arena: ArenaDescription, specs: Mapping[int, bpf.MapSpec], shapes: Sequence[MetricShape]
    ) -> None:
        self._arena = arena
        self._slots = [metric.slots for metric in arena.metrics if metric.slots]
        self.maps = {each: specs[each] for each in (MapId.ARENA, *(slots.keys_map for slots in self._slots))}
        self.shapes = shapes[: len(arena.metrics)]
        self.books_lost_returns = arena.calls is not None and arena.calls.pairs_by_call
        records = [slots.key for slots in self._slots]
        records += (metric.exemplars.record for metric in arena.metrics if metric.exemplars)
        self.topics = {column.printer.topic for record in records for column in record.columns}

    def cost(self, facts: Facts) -> Cost:
        """A mapping holds a descriptor of its own."""
        return Cost(descriptors=1)

    def savings(self, facts: Facts) -> Counter[str]:
        savings: Counter[str] = Counter()
        for metric, shape in zip(self._arena.metrics, self.shapes, strict=True):
            if slots := metric.slots:
                # Its slots, the list of the free ones, and the shortcuts that lead to them.
                shortcuts = slots.shortcuts.count if slots.shortcuts else 0
                words = slots.capacity * slots.slots.stride + slots.capacity + shortcuts
                option = "max_series" if shape.max_stacks is None else "max_stacks"
                savings[option] += words * WORD + bytes_beyond_one_entry(self.maps[slots.keys_map], facts)
        return savings

    def open(self) -> None:
        around = self.around
        self._words = around.words(MapId.ARENA)
        metrics = map(around.totals.metric, self.shapes)
        self._readers = [ArenaReader(around.generation, self._words, self._arena, around.maps, it) for it in metrics]
        for reader in self._readers:
            reader.restore(around.stored, around.context.now())
        around.readers += self._readers
        self._has_offered_slots = False

    def tune(self, newer: ArenaMetrics) -> None:
        self._arena, self.topics = newer._arena, newer.topics

        def take_up_printers() -> None:
            for reader in self._readers:
                reader.describe_anew(self._arena)

        self.around.with_totals(take_up_printers)
        if not self._has_offered_slots:
            self._offer_slots()

    def _offer_slots(self) -> None:
        """Give the series that exist their slots, since new keys could take all of them first. Then offer the rest."""
        predecessor = self.around.predecessors.get(self.name)
        for position, reader in enumerate(self._readers):
            if slots := reader.slots:
                old = predecessor._readers[position].slots if isinstance(predecessor, ArenaMetrics) else None
                if old and old.description.key == slots.description.key:
                    slots.give_slots(self.around.with_totals(old.keys_with_series))
                self.around.with_totals(slots.offer_free)
        self._has_offered_slots = True

    def describe(self, description: MapsDescription) -> MapsDescription:
        return replace(description, arena=self._arena)

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        totals = self.around.totals
        books = {
            "hits": counted[Book.HITS],
            "recorded": counted[RECORDED],
            "filtered": counted[Book.FILTERED],
            "pending": pending_calls(counted),
        }
        if self._slots and (labelled := [metric for metric in totals.exported if metric.shape.labels]):
            books["overflow"] = max(metric.overflowed_hits() for metric in labelled)
            books["labels_cut"] = counted.get(Book.LABELS_CUT, 0)
        if Book.UNMATCHED in counted:
            books["unmatched_ends"] = counted[Book.UNMATCHED]
        return books | event_books(totals.journal, counted) if self._arena.event else books

    def growth(self) -> object:
        return [self._words[slots.claims] for slots in self._slots]

    def hooks_turned_off(self) -> None:
        """Give the calls that the hooks saw begin a moment to end."""
        around, reader = self.around, self._readers[0]

        def has_pending_calls() -> bool:
            around.totals.read(around.context.names.without_waiting, around.context.now(), only=reader.totals)
            return pending_calls(reader.books()) > 0

        deadline = time.monotonic() + _GRACE
        while self._arena.calls and around.with_totals(has_pending_calls) and time.monotonic() < deadline:
            time.sleep(_PAUSE)


class FilterTable(Part):
    """The values that a probe's filter compares with. They are in the arena, so that new ones need no new hooks."""

    def __init__(self, where: FilterDescription, table: Sequence[int]) -> None:
        self._where = where
        self._table = table

    def tune(self, newer: FilterTable) -> None:
        """The values go into the bank that is not in use, and one store then switches banks."""
        where, words = self._where, self.around.words(MapId.ARENA)
        spare_bank = 1 - words[where.bank] % 2
        first = where.tables + spare_bank * where.bank_words
        words[first : first + len(newer._table)] = memoryview(array.array("Q", newer._table))
        fence_for()()
        words[where.bank] = spare_bank


class WallClock(Part):
    """The word of the arena from which programs know how far Unix time is ahead of theirs."""

    def __init__(self, word: int) -> None:
        self._word = word

    def tune(self, newer: WallClock) -> None:
        self._word = newer._word
        self.sweep()

    def sweep(self) -> None:
        self.around.words(MapId.ARENA)[self._word] = wall_clock_offset() & U64
