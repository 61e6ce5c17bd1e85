"""The slots of a metric with labels: reading their series, and freeing the keys that are no longer needed."""

from __future__ import annotations

import array
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from perfbpfd.compiling.compiler.description import MetricDescription, Run, SlotsDescription, SlotState
from perfbpfd.host import quiet_maps
from perfbpfd.kernel import bpf
from perfbpfd.kernel.ordering import fence_for
from perfbpfd.probes.language.columns import LabelSet, label_set
from perfbpfd.probes.language.layout import WORD, is_power_of_two, round_up
from perfbpfd.probes.language.values import Names, Topic
from perfbpfd.reading.readers.base import NameNotReady
from perfbpfd.reading.readers.exemplars import ExemplarReader
from perfbpfd.reading.readers.ledger import NO_ROW
from perfbpfd.reading.readers.metrics import MetricTotals
from perfbpfd.reading.readers.series import SeriesReader

# A sweep looks at this many slots, and then lets the loop do other work.
_SLOTS_PER_STEP = 1024
# A lane that takes fewer hits than this between two sweeps is freed for a busier key.
_LEAST_HITS_OF_A_LANE = 1000
# While no new key comes, nobody needs room, and all keys are looked at ever more rarely: at last, once in so many.
_MOST_QUIET_SWEEPS = 32
_IN_USE = (SlotState.LIVE.value, SlotState.SPLIT.value)


class SlotReader:
    """A key is freed over two sweeps. The first makes it unreachable. The second, when no program can still
    be adding to its slot, offers the slot again.
    """

    def __init__(
        self, words: memoryview, metric: MetricDescription, keys: bpf.Map, totals: MetricTotals, table: str
    ) -> None:
        assert metric.slots
        self.description: SlotsDescription = metric.slots
        self._words = words
        self._keys = keys
        self._totals = totals
        self._key_format = struct.Struct(metric.slots.key.format)
        slots = metric.slots.slots
        series = Run(slots.first + metric.slots.series_offset, slots.count, slots.stride)
        self.series = SeriesReader(series, metric.feeds, totals, table)
        self.exemplars = ExemplarReader(series, metric.exemplars, self.series, totals) if metric.exemplars else None
        self._capacity = metric.slots.capacity
        self._claims = self._used = 0
        self._hits_at_last_sweep: list[int] = []
        self._hits_of_lanes: list[int] = []
        # For each idle slot, for how many sweeps it has been so.
        self._idle_sweeps = array.array("I")
        # The sweeps since a key came or went, and the claims of slots that had been made by then.
        self._quiet_sweeps = self._claims_at_last_sweep = 0

    @property
    def _states(self) -> memoryview:
        return self._words[self.description.slots.words()]

    def _slots_in_use(self) -> int:
        """How many slots, from the first on, may have taken a hit."""
        # A program counts its claim of a slot after taking it, and before any hit can go there.
        claims = self._words[self.description.claims]
        if claims != self._claims:
            fence_for()()
            last_taken = len(self._states.tobytes().rstrip(b"\0"))
            self._claims, self._used = claims, max(self._used, round_up(last_taken, WORD) // WORD)
        return max(self._used, len(self.series.rows))

    def _raw_key(self, slot: int) -> bytes:
        fence_for()()
        first = self.description.slots.at(slot) + self.description.key_offset
        return self._words[first : first + self._key_format.size // WORD].tobytes()

    def _key(self, slot: int) -> tuple[Any, ...]:
        return self._key_format.unpack(self._raw_key(slot))

    def _labels(self, slot: int, names: Names) -> LabelSet:
        return label_set(self.description.key.columns, self._key(slot), names)

    def read(self, names: Names, now: float) -> None:
        self.series.read(self._words, self._slots_in_use(), lambda slot: self._labels(slot, names), now)
        if self.exemplars:
            self.exemplars.read(self._words, names)

    def offer_free(self, just_freed: Sequence[int] = ()) -> None:
        """Tell the programs which slots to try. They check each, so a list that is a little stale does no harm."""
        where, words = self.description, self._words
        free_state = SlotState.FREE.value
        free = [slot for slot, state in enumerate(self._states.tolist()) if state == free_state]
        freed = (slot for slot in (*just_freed, *free) if slot >= where.reserved)
        # What was free before may be taken meanwhile, so what has just been freed goes first.
        ordered = array.array("Q", dict.fromkeys(freed))
        words[where.free : where.free + len(ordered)] = memoryview(ordered)
        words[where.free_count] = len(ordered)
        words[where.cursor] = 0

    def keys_with_series(self) -> list[bytes]:
        """The keys that feed a series of their own, those of the series that grew last first."""
        ledger, states = self._totals.ledger, self._states.tolist()
        rows, without_series = self.series.rows, (NO_ROW, ledger.overflow_row)
        slots = [slot for slot, row in enumerate(rows) if row not in without_series and states[slot] in _IN_USE]
        slots.sort(key=lambda slot: ledger.last_grown[rows[slot]], reverse=True)
        return list(dict.fromkeys(self._raw_key(slot) for slot in slots))

    def give_slots(self, keys: Sequence[bytes]) -> None:
        """Give as many of these keys a slot as fit. No program may have counted in this arena yet."""
        where, words = self.description, self._words
        assert where.shortcuts
        for slot, key in enumerate(keys[: self._keys.spec.entries], start=where.reserved):
            quiet_maps.editor(self._keys).update(key, struct.pack("Q", slot))
            first = where.slots.at(slot) + where.key_offset
            words[first : first + len(key) // WORD] = memoryview(key).cast("Q")
            self._states[slot] = SlotState.LIVE
            words[where.claims] += 1
        if keys:
            # With no shortcut left at 0, programs ask the map of keys, and set each key's shortcut at its first hit.
            words[where.shortcuts.words()] = memoryview(array.array("Q", [where.reserved]) * where.shortcuts.count)

    def sweep_lanes(self, write_journal: Callable[[], bool]) -> None:
        """Free the lanes that have become quiet, starting just after a `read`."""
        states = self._states[: min(self.description.reserved, len(self.series.rows))].tolist()
        if any(states):
            self._free_retired(states, write_journal)
            hits, hits_before = self.series.hits_of_each(0, len(states)), self._hits_of_lanes
            for lane, (state, count, before) in enumerate(zip(states, hits, hits_before, strict=False)):
                if state == SlotState.LIVE and count - before < _LEAST_HITS_OF_A_LANE:
                    self._states[lane] = SlotState.RETIRED
            self._hits_of_lanes = hits

    def is_sweep_due(self) -> bool:
        """Count a sweep, and tell whether it must look at all keys."""
        claims = self._words[self.description.claims]
        self._quiet_sweeps = self._quiet_sweeps + 1 if claims == self._claims_at_last_sweep else 0
        self._claims_at_last_sweep, quiet = claims, self._quiet_sweeps
        return is_power_of_two(quiet) or quiet % _MOST_QUIET_SWEEPS == 0

    def sweep(self, names: Names, write_journal: Callable[[], bool], fed: set[int]) -> Iterator[None]:
        """Sweep in short steps, starting just after a `read`. The ledger rows that keep a key are added to `fed`."""
        lanes, states = self.description.reserved, self._states[: len(self.series.rows)].tolist()
        fed.update(row for row, state in zip(self.series.rows[:lanes], states, strict=False) if state in _IN_USE)
        states[:lanes] = [SlotState.FREE.value] * min(lanes, len(states))
        self._free_retired(states, write_journal)
        is_crowded = sum(map(states.count, _IN_USE)) > self._capacity // 2
        has_pods = any(column.printer.topic is Topic.PODS for column in self.description.key.columns)
        needs_room = is_crowded or (has_pods and self._totals.ledger.is_nearly_full)
        if needs_room or SlotState.ORPHAN in states:
            self._quiet_sweeps = 0

        idle: list[int] = []
        self._idle_sweeps.extend([0] * (len(states) - len(self._idle_sweeps)))
        for first in range(0, len(states), _SLOTS_PER_STEP):
            if first:
                yield
            self._find_idle(first, states[first : first + _SLOTS_PER_STEP], idle, fed)
        has_owners = any(column.printer.can_be_gone for column in self.description.key.columns)
        fed_by_others = fed if is_crowded else set()
        for looked_at, slot in enumerate(idle, start=1):
            if looked_at % _SLOTS_PER_STEP == 0:
                yield
            # Looking for a key's owner takes system calls, so that is done ever more rarely while the key is idle.
            looks_for_owner = has_owners and (
                needs_room or self._quiet_sweeps > 2 or is_power_of_two(self._idle_sweeps[slot])
            )
            if self._is_spare(slot, names, fed_by_others, looks_for_owner):
                quiet_maps.editor(self._keys).delete(self._raw_key(slot))
                self._states[slot] = SlotState.RETIRED
                self._quiet_sweeps = 0
            else:
                fed.add(self.series.rows[slot])

    def _free_retired(self, states: list[int], write_journal: Callable[[], bool]) -> None:
        retired_state = SlotState.RETIRED.value
        retired = [
            slot for slot, state in enumerate(states) if state == retired_state and slot not in self.series.unread
        ]
        self.series.release(retired)
        # Their last growth must be in the journal before another key can add to their words.
        freed = retired if retired and write_journal() else []
        if self.exemplars:
            self.exemplars.clear(self._words, freed)
        for slot in freed:
            self._states[slot] = SlotState.FREE
        has_more_to_offer = any(slot >= self.description.reserved for slot in freed)
        if has_more_to_offer or self._words[self.description.cursor] > self._capacity // 2:
            self.offer_free(freed)

    def _find_idle(self, first: int, states: list[int], idle: list[int], fed: set[int]) -> None:
        """Sort the live slots from `first` on into the idle and the busy, and retire the orphans among them."""
        end, orphan_state = first + len(states), SlotState.ORPHAN.value
        hits, hits_before = self.series.hits_of_each(first, end), self._hits_at_last_sweep
        for slot, state, count in zip(range(first, end), states, hits, strict=True):
            is_idle = state in _IN_USE and slot < len(hits_before) and count == hits_before[slot]
            self._idle_sweeps[slot] = self._idle_sweeps[slot] + 1 if is_idle else 0
            if state == orphan_state:
                self._states[slot] = SlotState.RETIRED
            elif is_idle:
                idle.append(slot)
            elif state in _IN_USE:
                fed.add(self.series.rows[slot])
        hits_before[first:end] = hits

    def _is_spare(self, slot: int, names: Names, fed_by_others: set[int], looks_for_owner: bool) -> bool:
        """Whether an idle key can go: it has no series of its own, another key feeds that, or its owner is gone."""
        ledger = self._totals.ledger
        try:
            row = self.series.rows[slot]
            if row == NO_ROW and (row := ledger.find(self._labels(slot, names))) != NO_ROW:
                self.series.bind(slot, row)
            if row in (NO_ROW, ledger.overflow_row) or row in fed_by_others:
                return True
            columns = self.description.key.columns
            return looks_for_owner and any(column.is_gone(self._key(slot), names) for column in columns)
        except NameNotReady:
            return False
