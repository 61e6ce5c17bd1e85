"""A probe's profile: the stacks that the kernel has counted, or those that the unwinder has sent."""

from __future__ import annotations

import struct
import threading
import time
from collections.abc import Sequence
from fractions import Fraction

from perfbpfd.base.frozen import frozen
from perfbpfd.compiler.check.profile import weighs_by_value
from perfbpfd.compiler.description import RecordFormat
from perfbpfd.config.spec import ProbeSpec
from perfbpfd.decoders.ksym import ProfileStack
from perfbpfd.export import family
from perfbpfd.export.family import Family
from perfbpfd.export.profile import KERNEL_FILE, LOST, OVERFLOW, TRUNCATED, Frame, Profile, Stack
from perfbpfd.language.columns import LabelSet, label_set
from perfbpfd.readers.ledger import MAKE_ROOM_AFTER
from perfbpfd.readers.names import HostNames
from perfbpfd.stacks.messages import Counted, Frames

# What stands for the stack of a hit that has none of the kind that is wanted.
_IN_USER_CODE, _IN_KERNEL_THREAD = Frame("[user]"), Frame("[kernel]")
_SECONDS_BETWEEN_SEARCHES_FOR_ROOM = 60


def _kernel_frames(texts: Sequence[str]) -> Frames | None:
    """From the two printed columns of a kernel's stack, if there are any. None if it could not be read."""
    if not texts:
        return ()
    function, text = texts
    names = ProfileStack.names_in(text)
    if names is None:
        return None
    if function:
        names.insert(0, function)
    return tuple(TRUNCATED if name == TRUNCATED.name else Frame(name, KERNEL_FILE) for name in reversed(names))


class StackTable:
    """The weights of a profile's stacks, if it has user stacks. They last as long as the daemon runs the probe."""

    def __init__(self) -> None:
        self.max_stacks = 0
        self._lock = threading.Lock()
        # Each stack's weight, and when it last grew.
        self._rows: dict[Stack, tuple[int, float]] = {}
        self._frames: dict[Frame, Frame] = {}
        self._overflow = self._lost = 0
        self._searched_at = 0.0

    def add(self, counted: Counted, key: RecordFormat | None, names: HostNames, now: float) -> None:
        """Take in samples whose keys have this format."""
        columns, row = (key.columns, struct.unpack(key.format, counted.key)) if key else ((), ())
        printer, kernel_texts = columns[-1].printer if columns else None, []
        if isinstance(printer, ProfileStack):
            columns, (function, stack) = columns[:-2], columns[-2:]
            text = printer.text(names.kernel_stack(row[stack.position], counted.time))
            kernel_texts = [str(function.show(row, names)), text]
        user, kernel = counted.frames, _kernel_frames(kernel_texts) or ()
        # If the kernel's part is cut short, the user's does not lead to it.
        frames = kernel if kernel[:1] == (TRUNCATED,) else user + kernel
        self._add((label_set(columns, row, names), frames or (_IN_KERNEL_THREAD,)), counted.weight, now)

    def _add(self, stack: Stack, weight: int, now: float) -> None:
        with self._lock:
            if stack in self._rows:
                self._rows[stack] = self._rows[stack][0] + weight, now
            elif len(self._rows) < self.max_stacks or self._make_room(now):
                labels, frames = stack
                self._rows[labels, tuple(map(self._frames.setdefault, frames, frames))] = weight, now
            else:
                self._overflow += weight

    def _make_room(self, now: float) -> bool:
        """Move the stacks that have long been idle to the overflow. Tells whether there is room now."""
        if now >= self._searched_at + _SECONDS_BETWEEN_SEARCHES_FOR_ROOM:
            self._searched_at = now
            for stack in [stack for stack, (_, grown) in self._rows.items() if now - grown >= MAKE_ROOM_AFTER]:
                self._overflow += self._rows.pop(stack)[0]
            self._frames = {frame: frame for _, frames in self._rows for frame in frames}
        return len(self._rows) < self.max_stacks

    def counted(self, total: int) -> dict[Stack, int]:
        """`total` is what the kernel had counted before the last flush. What has not arrived of that is lost."""
        with self._lock:
            counted = {stack: weight for stack, (weight, _) in self._rows.items()}
            counted[OVERFLOW] = self._overflow
            counted[LOST] = self._lost = max(self._lost, total - sum(counted.values()))
        return counted


def _counted_in_kernel(stacks: Family, label_count: int) -> dict[Stack, int]:
    counted: dict[Stack, int] = {}
    for texts, weight in zip(stacks.series, stacks.columns[0], strict=True):
        if texts[-1] == family.OVERFLOW:
            stack = OVERFLOW
        elif (frames := _kernel_frames(texts[label_count:])) is None:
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
