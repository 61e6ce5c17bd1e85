"""A probe's profile: the stacks that the kernel has counted, or those that the unwinder has sent."""

from __future__ import annotations

import functools
import struct
import threading
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler.check.profile import weighs_by_value
from perfbpfd.compiling.compiler.description import RecordFormat
from perfbpfd.outputs.export import family
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.profile import KERNEL_FILE, LOST, OVERFLOW, TRUNCATED, Frame, Profile, Stack
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.decoders.ksym import ProfileStack
from perfbpfd.probes.language.columns import LabelSet, label_set
from perfbpfd.reading.readers.ledger import MAKE_ROOM_AFTER
from perfbpfd.reading.readers.names import HostNames
from perfbpfd.reading.readers.totals import ProbeTotals
from perfbpfd.reading.stacks.messages import Counted, Frames, PackedStack, frame_ids, unpack

# What stands for the stack of a hit that has none of the kind that is wanted.
_IN_USER_CODE, _IN_KERNEL_THREAD = Frame("[user]"), Frame("[kernel]")
_SECONDS_BETWEEN_SEARCHES_FOR_ROOM = 60
_MOST_SHARED_FRAMES = 4096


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


@dataclass(eq=False)
class _Group:
    """The user stacks that have the same labels and the same kernel stack."""

    labels: LabelSet
    kernel: Frames
    # Each one's weight, and when it last grew.
    weights: dict[PackedStack, int] = field(default_factory=dict)
    grown: dict[PackedStack, float] = field(default_factory=dict)


def _labels_and_kernel_stack(counted: Counted, key: RecordFormat | None, names: HostNames) -> tuple[LabelSet, Frames]:
    columns, row = (key.columns, struct.unpack(key.format, counted.key)) if key else ((), ())
    printer = columns[-1].printer if columns else None
    if not isinstance(printer, ProfileStack):
        return label_set(columns, row, names), ()
    function, stack = columns[-2:]
    text = printer.text(names.kernel_stack(row[stack.position], counted.time))
    return label_set(columns[:-2], row, names), _kernel_frames(str(function.show(row, names)), text) or ()


class StackTable:
    """The weights of a profile's stacks, if it has user stacks. They last as long as the daemon runs the probe."""

    def __init__(self) -> None:
        self.max_stacks = 0
        self._lock = threading.Lock()
        self._groups: dict[tuple[LabelSet, Frames], _Group] = {}
        self._frames: dict[int, Frame] = {}
        self._size = self._overflow = self._lost = 0
        self._searched_at = 0.0

    def add(
        self, counted: Counted, frames: Mapping[int, Frame], key: RecordFormat | None, names: HostNames, now: float
    ) -> None:
        """Take in samples whose keys have this format, and whose user stacks have these frames."""
        shared = _labels_and_kernel_stack(counted, key, names)
        with self._lock:
            if self._size >= self.max_stacks:
                self._make_room(now)
            group = self._groups.get(shared) or _Group(*shared)
            for stack, weight in counted.weights.items():
                if stack not in group.weights:
                    if self._size >= self.max_stacks:
                        self._overflow += weight
                        continue
                    self._size, self._groups[shared] = self._size + 1, group
                    self._frames.update({each: frames[each] for each in frame_ids(stack) if each not in self._frames})
                group.weights[stack], group.grown[stack] = group.weights.get(stack, 0) + weight, now

    def _make_room(self, now: float) -> None:
        """Move the stacks that have long been idle to the overflow."""
        if now < self._searched_at + _SECONDS_BETWEEN_SEARCHES_FOR_ROOM:
            return
        self._searched_at = now
        for group in self._groups.values():
            for stack in [stack for stack, grown in group.grown.items() if now - grown >= MAKE_ROOM_AFTER]:
                del group.grown[stack]
                self._size, self._overflow = self._size - 1, self._overflow + group.weights.pop(stack)
        self._groups = {shared: group for shared, group in self._groups.items() if group.weights}
        in_use = frame_ids(b"".join(stack for group in self._groups.values() for stack in group.weights))
        self._frames = {each: self._frames[each] for each in in_use}

    def counted(self, total: int) -> dict[Stack, int]:
        """`total` is what the kernel had counted before the last flush. What has not arrived of that is lost."""
        counted: Counter[Stack] = Counter()
        with self._lock:
            for group in self._groups.values():
                # If the kernel's part is cut short, the user's does not lead to it.
                is_joined = group.kernel[:1] != (TRUNCATED,)
                for stack, weight in group.weights.items():
                    frames = unpack(stack, self._frames) + group.kernel if is_joined else group.kernel
                    counted[group.labels, frames or (_IN_KERNEL_THREAD,)] += weight
            counted[OVERFLOW] = self._overflow
            counted[LOST] = self._lost = max(self._lost, total - counted.total())
        return counted


def _counted_in_kernel(stacks: Family, label_count: int) -> dict[Stack, int]:
    counted: dict[Stack, int] = {}
    for texts, weight in zip(stacks.series, stacks.columns[0], strict=True):
        if texts[-1] == family.OVERFLOW:
            stack = OVERFLOW
        elif (frames := _kernel_frames(*texts[label_count:])) is None:
            stack = LOST
        else:
            stack = texts[:label_count], frames or (_IN_USER_CODE,)
        counted[stack] = counted.get(stack, 0) + weight
    return counted


@frozen
class ProfileReading:
    """What the loop has read of a profile. Another thread makes the rest of it."""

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

    def profile(self) -> Profile:
        """The unwinder must have been flushed since the reading."""
        spec, (sampled, *all_hits) = self.spec, self.families
        assert spec.profile
        labels: LabelSet = tuple(column.name for column in (*spec.labels, *spec.metrics[0].labels))
        if spec.profile.has_user:
            counted = self.table.counted(sum(sampled.columns[0]))
        else:
            counted = _counted_in_kernel(sampled, len(labels))
        measure, unit, factor = spec.metrics[0].measure, "count", Fraction(1)
        if weighs_by_value(spec):
            unit, factor = measure.unit or unit, measure.factor
        if unit == "seconds":
            unit, factor = "nanoseconds", factor * 10**9
        total = sum(all_hits[0].columns[0]) if all_hits else None
        return Profile(spec.name, unit, factor, labels, counted, total, self.began, time.time())
