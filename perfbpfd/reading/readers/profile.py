"""A probe's profile: the stacks that the kernel has counted, or those that the unwinder has sent."""

from __future__ import annotations

import functools
import itertools
import re
import struct
import threading
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Protocol

from perfbpfd.base.errors import NotOutstanding
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.compiling.compiler.check.profile import weighs_by_value
from perfbpfd.compiling.compiler.description import RecordFormat
from perfbpfd.outputs.export import family
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.profile import (
    KERNEL_FILE,
    LOST,
    OVERFLOW,
    TRUNCATED,
    Counts,
    Frame,
    HeldStack,
    Profile,
    is_note,
    without_line,
)
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.decoders.ksym import ProfileStack
from perfbpfd.probes.language.columns import CapturedColumn, LabelSet, label_set
from perfbpfd.probes.language.layout import WORD
from perfbpfd.reading.readers.ledger import MAKE_ROOM_AFTER
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.reading.stacks.messages import Counted, Frames, PackedStack, frame_ids, unpack

# What stands for the stack of a hit that has none of the kind that is wanted.
IN_USER_CODE, _IN_KERNEL_THREAD = Frame("[user]"), Frame("[kernel]")
_SECONDS_BETWEEN_SEARCHES_FOR_ROOM = 60
_MOST_SHARED_FRAMES, _MOST_REMEMBERED_IDS = 1 << 14, 1 << 16
_NOTE_WITH_REASON = re.compile(r"\[(\w+: .+)\]", re.DOTALL)
# A probed program can name its generated code as it likes, so `status` shows only so many notes, of such a length.
_MOST_NOTES, _LONGEST_NOTE = 16, 300
# A target of perf_event, with its samples per second or its nanoseconds per sample.
_CPU_CLOCK = re.compile(r"(?:cpu|task)-clock/(freq|period)=(\d+)/")
# The kernel's timer for these clocks fires no more often, whatever the period.
_SHORTEST_CLOCK_PERIOD = 10_000


@functools.lru_cache(_MOST_SHARED_FRAMES)
def _kernel_frame(name: str) -> Frame:
    return TRUNCATED if name == TRUNCATED.name else Frame(name, KERNEL_FILE)


def _kernel_frames(function: str, text: str) -> Frames | None:
    """From the two printed columns of a kernel's stack. None if it could not be read."""
    names = ProfileStack.names_in(text)
    if names is None:
        return None
    if function and names[:1] != [function]:
        names.insert(0, function)
    return tuple(map(_kernel_frame, reversed(names)))


def _notes_in(frames: Iterable[Frame]) -> set[str]:
    """The text between the brackets of each frame of the form "[word: reason]"."""
    matches = (_NOTE_WITH_REASON.fullmatch(frame.name) for frame in frames if is_note(frame))
    return {match[1][:_LONGEST_NOTE] for match in matches if match}


@dataclass(eq=False)
class _Group:
    """The user stacks that have the same labels and the same kernel stack."""

    labels: LabelSet
    kernel: Frames
    # Each one's weight, and when it last grew.
    weights: dict[PackedStack, int] = field(default_factory=dict)
    grown: dict[PackedStack, float] = field(default_factory=dict)


def kernel_stack_in(
    columns: Sequence[CapturedColumn], row: Sequence[Any], when: int, names: HostNames
) -> Frames | None:
    """From a profile's two columns for the kernel's stack, if it has those, with the names of a monotonic time."""
    if not columns:
        return ()
    function, stack = columns
    assert isinstance(stack.printer, ProfileStack)
    text = stack.printer.text(names.kernel_stack(row[stack.position], when))
    return _kernel_frames(str(function.show(row, names)), text)


def _labels_and_kernel_stack(counted: Counted, key: RecordFormat | None, names: HostNames) -> tuple[LabelSet, Frames]:
    columns, row = (key.columns, struct.unpack(key.format, counted.key)) if key else ((), ())
    if not (columns and isinstance(columns[-1].printer, ProfileStack)):
        return label_set(columns, row, names), ()
    return label_set(columns[:-2], row, names), kernel_stack_in(columns[-2:], row, counted.time, names) or ()


@dataclass(slots=True, unsafe_hash=True)
class PackedFrames:
    """A stack of packed frames, which is unpacked only as far as it is read."""

    user: PackedStack
    kernel: Frames
    frames: Mapping[int, Frame] = field(compare=False)

    def _parts(self) -> tuple[PackedStack, Frames]:
        # If the kernel's part is cut short, the user's does not lead to it.
        if self.kernel[:1] == (TRUNCATED,):
            return b"", self.kernel
        return self.user, self.kernel if self.user or self.kernel else (_IN_KERNEL_THREAD,)

    def __len__(self) -> int:
        user, kernel = self._parts()
        return len(user) // WORD + len(kernel)

    def __getitem__(self, span: slice, /) -> Frames:
        user, kernel = self._parts()
        user_count = len(user) // WORD
        start, stop, _ = span.indices(user_count + len(kernel))
        # A packed stack begins with its leaf.
        packed = user[WORD * max(user_count - stop, 0) : WORD * max(user_count - start, 0)]
        return unpack(packed, self.frames) + kernel[max(start - user_count, 0) : max(stop - user_count, 0)]


@frozen
class _TableCounts:
    """A StackTable at one moment. It shares the stacks with the table, and so takes only a word for each."""

    # The table goes on adding to this, beyond the stacks that have a weight here.
    rows: list[tuple[_Group, PackedStack]]
    weights: list[int]
    frames: Mapping[int, Frame]
    overflow: int
    lost: int

    def items(self) -> Iterator[tuple[HeldStack, int]]:
        for (group, stack), weight in zip(self.rows, self.weights, strict=False):
            yield (group.labels, PackedFrames(stack, group.kernel, self.frames)), weight
        yield OVERFLOW, self.overflow
        yield LOST, self.lost


def _id_without_line(frame_id: int, frame: Frame) -> int:
    """An id that a frame shares with those of the other lines of its function."""
    return hash(without_line(frame)) & U64 if frame.source or frame.line else frame_id


class StackTable:
    """The weights of a profile's stacks, if it has user stacks. They last as long as the daemon runs the probe.

    Lines multiply stacks. So a new stack keeps its lines only while the table holds under half of `max_stacks`,
    and stacks that differ only in their lines count as one against that limit.
    """

    def __init__(self) -> None:
        self.max_stacks = 0
        # What its frames of the form "[word: reason]" say, without the brackets. Any thread may read it at once.
        self.notes: tuple[str, ...] = ()
        self._lock = threading.Lock()
        self._groups: dict[tuple[LabelSet, Frames], _Group] = {}
        # Profiles that are being served share these two, so nothing is ever taken out of them. They are replaced.
        self._rows: list[tuple[_Group, PackedStack]] = []
        self._frames: dict[int, Frame] = {}
        self._ids_without_lines: dict[int, int] = {}
        # What counts against `max_stacks`: a hash of each stack's group and of the stack without its lines.
        self._distinct: set[int] = set()
        self._overflow = self._lost = 0
        self._searched_at = 0.0

    def add(
        self, counted: Counted, frames: Mapping[int, Frame], key: RecordFormat | None, names: HostNames, now: float
    ) -> None:
        """Take in samples whose keys have this format, and whose user stacks have these frames."""
        shared = _labels_and_kernel_stack(counted, key, names)
        with self._lock:
            if len(self._distinct) >= self.max_stacks:
                self._make_room(now)
            group = self._groups.get(shared) or _Group(*shared)
            for arrived, weight in counted.weights.items():
                stack = arrived if arrived in group.weights else self._admit(arrived, frames, group)
                if stack is None:
                    self._overflow += weight
                else:
                    group.weights[stack], group.grown[stack] = group.weights.get(stack, 0) + weight, now
            if group.weights:
                self._groups[shared] = group

    def _admit(self, stack: PackedStack, frames: Mapping[int, Frame], group: _Group) -> PackedStack | None:
        """The stack under which to count one that a group lacks: itself, or itself without lines. None if full."""
        merged = self._strip_lines(stack, frames)
        identity = hash((group, merged))
        if identity not in self._distinct and len(self._distinct) >= self.max_stacks:
            return None
        self._distinct.add(identity)
        if merged != stack and 2 * len(self._rows) < self.max_stacks:
            self._rows.append((group, stack))
            self._keep_frames({each: frames[each] for each in frame_ids(stack) if each not in self._frames})
            return stack
        if merged not in group.weights:
            self._rows.append((group, merged))
            pairs = zip(frame_ids(merged), frame_ids(stack), strict=True)
            self._keep_frames({new: without_line(frames[old]) for new, old in pairs if new not in self._frames})
        return merged

    def _strip_lines(self, stack: PackedStack, frames: Mapping[int, Frame]) -> PackedStack:
        known = self._ids_without_lines
        if len(known) > _MOST_REMEMBERED_IDS:
            known.clear()
        for each in set(frame_ids(stack)).difference(known):
            known[each] = _id_without_line(each, frames[each])
        return array("Q", map(known.__getitem__, frame_ids(stack))).tobytes()

    def _keep_frames(self, frames: dict[int, Frame]) -> None:
        self._frames.update(frames)
        if found := _notes_in(frames.values()):
            self.notes = tuple(sorted({*self.notes, *found})[:_MOST_NOTES])

    def _make_room(self, now: float) -> None:
        """Move the stacks that have long been idle to the overflow."""
        if now < self._searched_at + _SECONDS_BETWEEN_SEARCHES_FOR_ROOM:
            return
        self._searched_at = now
        for group in self._groups.values():
            for stack in [stack for stack, grown in group.grown.items() if now - grown >= MAKE_ROOM_AFTER]:
                del group.grown[stack]
                self._overflow += group.weights.pop(stack)
        kept = [(group, stack) for group, stack in self._rows if stack in group.weights]
        if len(kept) == len(self._rows):
            return
        self._rows = kept
        self._distinct = {hash((group, self._strip_lines(stack, self._frames))) for group, stack in kept}
        in_use = set(itertools.chain.from_iterable(frame_ids(stack) for _, stack in self._rows))
        self._groups = {shared: group for shared, group in self._groups.items() if group.weights}
        self._frames = {each: self._frames[each] for each in in_use}
        self.notes = tuple(sorted(_notes_in(self._frames.values()))[:_MOST_NOTES])

    def counted(self, total: int) -> Counts:
        """`total` is what the kernel had counted before the last flush. What has not arrived of that is lost."""
        with self._lock:
            weights = [group.weights[stack] for group, stack in self._rows]
            self._lost = max(self._lost, total - sum(weights) - self._overflow)
            return _TableCounts(self._rows, weights, self._frames, self._overflow, self._lost)


@dataclass(slots=True, unsafe_hash=True)
class _PrintedFrames:
    """A kernel's stack as the two columns of its series, which are split only when it is read."""

    function: str
    text: str

    def __len__(self) -> int:
        return len(self[:])

    def __getitem__(self, span: slice, /) -> Frames:
        return (_kernel_frames(self.function, self.text) or (IN_USER_CODE,))[span]


@frozen
class _KernelCounts:
    """The stacks that the kernel has counted. Each is a series, whose first labels are the probe's."""

    stacks: Family
    label_count: int

    def items(self) -> Iterator[tuple[HeldStack, int]]:
        overflow = lost = 0
        for texts, weight in zip(self.stacks.series, self.stacks.columns[0], strict=True):
            if texts[-1] == family.OVERFLOW:
                overflow += weight
            elif ProfileStack.names_in(texts[-1]) is None:
                lost += weight
            else:
                yield (texts[: self.label_count], _PrintedFrames(*texts[self.label_count :])), weight
        yield OVERFLOW, overflow
        yield LOST, lost


def _clock_period(source: str, target: str) -> int:
    """The nanoseconds between the samples of a hook, or 0 unless it is a CPU clock."""
    clock = _CPU_CLOCK.fullmatch(target) if source == "perf_event" else None
    if clock is None:
        return 0
    setting, number = clock[1], int(clock[2])
    return max(10**9 // number if setting == "freq" else number, _SHORTEST_CLOCK_PERIOD)


def cpu_period(spec: ProbeSpec) -> int:
    """The nanoseconds of CPU time that a weight of 1 stands for, or 0 unless the probe counts one clock's samples."""
    has_several_hooks = any(len(targets.names) > 1 and not targets.first for targets in spec.targets)
    if spec.needs_end or spec.release or has_several_hooks or weighs_by_value(spec):
        return 0
    periods = {_clock_period(targets.source, name) for targets in spec.targets for name in targets.names}
    return periods.pop() if len(periods) == 1 else 0


def _label_names(spec: ProbeSpec) -> LabelSet:
    return tuple(column.name for column in (*spec.labels, *spec.profiled.labels))


def profile_of(spec: ProbeSpec, counted: Counts, total: int | None, began: float) -> Profile:
    """A probe's profile as of now. The arguments are as in Profile."""
    measure, unit, factor = spec.profiled.measure, "count", Fraction(1)
    if weighs_by_value(spec):
        unit, factor = measure.unit or unit, measure.factor
    if unit == "seconds":
        unit, factor = "nanoseconds", factor * 10**9
    return Profile(spec.name, unit, factor, _label_names(spec), counted, total, began, time.time(), cpu_period(spec))


class Reading(Protocol):
    """What the loop has read of a profile. Another thread makes the rest of it."""

    def profile(self, names: HostNames, older: float = 0.0) -> Profile:
        """With `older`, only of what has been outstanding for so many seconds. Raises NoProfile or HostError."""


@frozen
class ProfileReading:
    """The Reading of a profile that adds up hits."""

    spec: ProbeSpec
    # The weights of the sampled hits and, with `sample`, of all.
    families: tuple[Family, ...]
    table: StackTable
    # When the probe began to count, in Unix time.
    began: float

    @classmethod
    def of(cls, spec: ProbeSpec, totals: ProbeTotals) -> ProfileReading:
        """On the loop: the profile of a probe that has just been read."""
        families = tuple(metric.family() for metric in totals.metrics[len(totals.exported) :])
        return cls(spec, families, totals.kept(StackTable), totals.began or totals.opened)

    def profile(self, names: HostNames, older: float = 0.0) -> Profile:
        spec, (sampled, *all_hits) = self.spec, self.families
        assert spec.profile
        if older:
            raise NotOutstanding(f'older is for a probe with the measure `outstanding`, and "{spec.name}" has another')
        names.unwinder.flush()
        if spec.profile.has_user:
            counted = self.table.counted(sum(sampled.columns[0]))
        else:
            counted = _KernelCounts(sampled, len(_label_names(spec)))
        return profile_of(spec, counted, sum(all_hits[0].columns[0]) if all_hits else None, self.began)
