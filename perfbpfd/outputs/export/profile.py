"""A probe's stacks with their weights, as they were at one moment."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple, Protocol

from perfbpfd.base.frozen import frozen
from perfbpfd.outputs.export.weight_index import WeightIndex
from perfbpfd.probes.language.columns import LabelSet

KERNEL_FILE = "[kernel]"


class Frame(NamedTuple):
    """A function. In a binary, it has the file's path and build id, and its own offset there."""

    name: str
    file: str = ""
    offset: int = 0
    build_id: str = ""
    has_symbol: bool = True
    # Where the function is in its source at this moment, if that is known.
    source: str = ""
    line: int = 0


def is_note(frame: Frame) -> bool:
    """Whether a frame is a remark, such as [truncated], and no function."""
    return not frame.file and frame.name.startswith("[")


def without_line(frame: Frame) -> Frame:
    """The frame for any line of this one's function."""
    return frame._replace(line=0) if frame.line else frame


class FrameSequence(Protocol):
    """Frames from the root to the leaf: a tuple, or an object that unpacks only the slice that is read."""

    def __hash__(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> tuple[Frame, ...]: ...


UNKNOWN, TRUNCATED = Frame("[unknown]"), Frame("[truncated]")
# The leaf that stands for those callees of a frame which a trimmed profile has no room for.
MERGED = Frame("[merged]")
# A hit's labels, and its frames from the root to the leaf.
Stack = tuple[LabelSet, tuple[Frame, ...]]
# The same, with frames that may still be packed.
HeldStack = tuple[LabelSet, FrameSequence]
# These have no labels.
LOST: Stack = ((), (Frame("[lost]"),))
OVERFLOW: Stack = ((), (Frame("[overflow]"),))


class Counts(Protocol):
    """Stacks with their weights: a dict, or a view that makes each stack only when it is read."""

    def items(self) -> Iterable[tuple[HeldStack, int]]: ...


@frozen
class Baseline:
    """What a later profile needs of an earlier one, to tell what has been added. It keeps no stack in memory."""

    counted: WeightIndex
    total: int
    start: float
    end: float


@frozen
class _Growth:
    """What each stack has gained over a baseline. What a stack gained before it made room is in the overflow."""

    later: Counts
    earlier: WeightIndex

    def items(self) -> Iterator[tuple[HeldStack, int]]:
        unplaced = -self.earlier.total
        for stack, weight in self.later.items():
            gain = 0 if stack == OVERFLOW else max(weight - self.earlier.weight_of(stack), 0)
            unplaced += weight - gain
            if gain:
                yield stack, gain
        yield OVERFLOW, max(unplaced, 0)


def scaled(counted: Counts, total: int | None, scale: Fraction = Fraction(1)) -> Iterator[tuple[HeldStack, int]]:
    """Each weight times `scale`, rounded so as to keep the sum. With `total`, they are a sample of that much."""
    if total:
        if sampled := sum(weight for _, weight in counted.items()):
            scale *= Fraction(total, sampled)
        else:
            counted = {LOST: total}
    numerator, denominator = scale.as_integer_ratio()
    so_far = given = 0
    for stack, weight in counted.items():
        so_far += weight
        due = (2 * so_far * numerator + denominator) // (2 * denominator)
        if due > given:
            yield stack, due - given
            given = due


@frozen
class Profile:
    """`counted` is in the kernel's unit, and only of the hits that were sampled. `weights` gives what users see."""

    probe: str
    # What a weight is, such as nanoseconds, and how many of those one of the kernel's units is.
    unit: str
    factor: Fraction
    labels: tuple[str, ...]
    counted: Counts
    # With `sample`, the weight of all hits.
    total: int | None
    # The Unix times between which it was counted.
    start: float
    end: float
    # If each unit of weight is a sample of a CPU clock, the nanoseconds between two samples. Otherwise 0.
    cpu_period: int = 0
    # It has been made to fit a format, and its stacks are in the order of their call tree.
    is_trimmed: bool = False

    def baseline(self) -> Baseline:
        if self.is_trimmed:
            raise ValueError("a trimmed profile cannot be subtracted, since another may have merged other stacks")
        return Baseline(WeightIndex(self.counted.items()), self.total or 0, self.start, self.end)

    def after(self, earlier: Baseline) -> Profile:
        """What has been added, or all if the probe has begun anew. A stack that made room is in the overflow now."""
        if earlier.start != self.start:
            return self
        total = None if self.total is None else self.total - earlier.total
        return replace(self, counted=_Growth(self.counted, earlier.counted), total=total, start=earlier.end)

    def since(self, earlier: Profile) -> Profile:
        """What has been added since an earlier profile of the same probe."""
        return self.after(earlier.baseline())

    def weighted(self) -> Iterator[tuple[HeldStack, int]]:
        """The stacks that weigh anything, in `unit`. They are rounded so that their sum stays that of the probe."""
        return scaled(self.counted, self.total, self.factor)

    def weights(self) -> dict[Stack, int]:
        """Each stack's weight in `unit`. This unpacks all the stacks at once, which `weighted` does not."""
        weights: Counter[Stack] = Counter()
        for (labels, frames), weight in self.weighted():
            weights[labels, frames[:]] += weight
        return dict(weights)
