"""A probe's stacks with their weights, as they were at one moment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from perfbpfd.base.frozen import frozen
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


UNKNOWN, TRUNCATED = Frame("[unknown]"), Frame("[truncated]")
# A hit's labels, and its frames from the root to the leaf.
Stack = tuple[LabelSet, tuple[Frame, ...]]
# These have no labels.
LOST: Stack = ((), (Frame("[lost]"),))
OVERFLOW: Stack = ((), (Frame("[overflow]"),))


@frozen
class Profile:
    """`counted` is in the kernel's unit, and only of the hits that were sampled. `weights` gives what users see."""

    probe: str
    # What a weight is, such as nanoseconds, and how many of those one of the kernel's units is.
    unit: str
    factor: Fraction
    labels: tuple[str, ...]
    counted: Mapping[Stack, int]
    # With `sample`, the weight of all hits.
    total: int | None
    # The Unix times between which it was counted.
    start: float
    end: float

    def since(self, earlier: Profile) -> Profile:
        """What has been added, or all if the probe has begun anew. A stack that made room is in the overflow now."""
        if earlier.start != self.start:
            return self
        grown = {stack: weight - earlier.counted.get(stack, 0) for stack, weight in self.counted.items()}
        counted = {stack: weight for stack, weight in grown.items() if weight > 0 and stack != OVERFLOW}
        counted[OVERFLOW] = max(sum(self.counted.values()) - sum(earlier.counted.values()) - sum(counted.values()), 0)
        total = None if self.total is None else self.total - (earlier.total or 0)
        return replace(self, counted=counted, total=total, start=earlier.end)

    def weights(self) -> dict[Stack, int]:
        """Each stack's weight in `unit`. They are rounded so that their sum stays that of the probe."""
        counted = self.counted if any(self.counted.values()) else {LOST: self.total or 0}
        scale = self.factor * (Fraction(self.total, sum(counted.values())) if self.total else 1)
        weights, so_far, given = {}, 0, 0
        for stack, weight in counted.items():
            so_far += weight
            due = (2 * so_far * scale.numerator + scale.denominator) // (2 * scale.denominator)
            if due > given:
                weights[stack], given = due - given, due
        return weights

    def dump(self) -> dict[str, Any]:
        """As JSON, for the control socket."""
        numbers: dict[Frame, int] = {}
        counted = [
            [labels, [numbers.setdefault(frame, len(numbers)) for frame in frames], weight]
            for (labels, frames), weight in self.counted.items()
        ]
        return {**vars(self), "factor": str(self.factor), "counted": counted, "frames": list(numbers)}

    @classmethod
    def load(cls, dumped: Mapping[str, Any]) -> Profile:
        fields: dict[str, Any] = dict(dumped, factor=Fraction(dumped["factor"]), labels=tuple(dumped["labels"]))
        frames = [Frame(*each) for each in fields.pop("frames")]
        fields["counted"] = {
            (tuple(labels), tuple(frames[number] for number in numbers)): weight
            for labels, numbers, weight in dumped["counted"]
        }
        return cls(**fields)
