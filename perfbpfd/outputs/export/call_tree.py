"""A profile's stacks as a call tree, in memory that does not grow with their depth.

The tree is the sorted list of its stacks: those below any node stand side by side. A stack's path through the tree
has one step for all its labels, and then one for each frame.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from perfbpfd.outputs.export.profile import OVERFLOW, Frame, FrameSequence, Profile, Stack, without_line
from perfbpfd.probes.language.columns import LabelSet

# A tree takes this many stacks, the heaviest. The weight of the others goes to the overflow.
MOST_STACKS = 1 << 16
# Sorting unpacks only a slice of each stack at a time: at most so many frames of one, and of all together.
_WIDEST_SLICE, _FRAMES_AT_ONCE = 64, 1 << 19
_MOST_SHARED_FRAMES = 1 << 14
_without_line = functools.lru_cache(_MOST_SHARED_FRAMES)(without_line)


class Detail(NamedTuple):
    """What a format tells apart. Stacks that differ in nothing else are one."""

    has_labels: bool
    has_lines: bool
    # Gives a key for each of some frames. Frames with equal keys are one, and the keys give the order.
    keys: Callable[[tuple[Frame, ...]], tuple[Any, ...]]


class Node(NamedTuple):
    """The rows from `first` to before `end`, which have their first `depth` steps in common, and no more."""

    first: int
    end: int
    depth: int


class _Row(NamedTuple):
    labels: LabelSet
    frames: FrameSequence
    weight: int


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    differences = itertools.compress(itertools.count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))


def _heaviest_rows(profile: Profile, has_labels: bool) -> list[_Row]:
    """Up to MOST_STACKS rows, and one more for the weight of the rest."""
    total = 0

    def all_rows() -> Iterator[_Row]:
        nonlocal total
        for (labels, frames), weight in profile.weighted():
            total += weight
            yield _Row(labels if has_labels else (), frames, weight)

    rows = heapq.nlargest(MOST_STACKS, all_rows(), key=operator.attrgetter("weight"))
    if rest := total - sum(row.weight for row in rows):
        rows.append(_Row(*OVERFLOW, rest))
    return rows


class CallTree:
    """Its weights are those that users see. `heading` is the profile without its stacks."""

    def __init__(self, profile: Profile, detail: Detail) -> None:
        self.heading = replace(profile, counted={}, factor=Fraction(1), total=None)
        self._detail = detail
        self._rows = _heaviest_rows(profile, detail.has_labels)
        # For each row, the number of steps that it shares with the row before.
        self._shared = [0] * len(self._rows)
        self._sort()
        self._weight_before = list(itertools.accumulate((row.weight for row in self._rows), initial=0))
        self.root = Node(0, len(self._rows), 0)

    def _sort(self) -> None:
        labels_of = operator.attrgetter("labels")
        self._rows.sort(key=labels_of)
        sizes = (len(list(rows)) for _, rows in itertools.groupby(self._rows, labels_of))
        unsorted = [(first, end, 0) for first, end in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        while unsorted:
            unsorted += self._sort_by_slice(*unsorted.pop())

    def _sort_by_slice(self, first: int, end: int, start: int) -> Iterator[tuple[int, int, int]]:
        """Sort rows that are alike before frame `start` by their next frames. Yields the runs that are still alike."""
        if end - first == 1:
            return
        width = min(_WIDEST_SLICE, _FRAMES_AT_ONCE // (end - first))
        keyed = [(self._detail.keys(row.frames[start : start + width]), row) for row in self._rows[first:end]]
        keyed.sort(key=operator.itemgetter(0))
        self._rows[first:end] = (row for _, row in keyed)
        run_start = first
        for row, ((before, _), (keys, _)) in enumerate(itertools.pairwise(keyed), first + 1):
            alike = len(keys) if keys == before else common_length(before, keys)
            self._shared[row] = 1 + start + alike
            if alike < width:
                if row - run_start > 1:
                    yield run_start, row, start + width
                run_start = row
        yield run_start, end, start + width

    def _depth_of(self, row: int) -> int:
        return 1 + len(self._rows[row].frames)

    def children(self, node: Node) -> Iterator[Node]:
        """The next nodes below this one at which stacks end or part."""
        first = node.first
        while first < node.end and self._depth_of(first) == node.depth:
            first += 1
        while first < node.end:
            try:
                end = self._shared.index(node.depth, first + 1, node.end)
            except ValueError:  # it is the last child
                end = node.end
            yield Node(first, end, min(self._shared[first + 1 : end], default=self._depth_of(first)))
            first = end

    def weight(self, node: Node) -> int:
        """The weight of a node with all that is below it."""
        return self._weight_before[node.end] - self._weight_before[node.first]

    def labels(self, node: Node) -> LabelSet:
        return self._rows[node.first].labels if node.depth else ()

    def frames(self, node: Node, below: int = 0) -> tuple[Frame, ...]:
        """The frames on the path to a node, without the first `below` steps."""
        frames = self._rows[node.first].frames[max(below - 1, 0) : max(node.depth - 1, 0)]
        return frames if self._detail.has_lines else tuple(map(_without_line, frames))

    def stack(self, node: Node) -> Stack:
        return self.labels(node), self.frames(node)
