"""Making a profile fit a size, by merging the lightest branches of its call tree.

Each node that stays keeps its exact weight. Those of its children that do not stay become one leaf, [merged].
"""

from __future__ import annotations

import heapq
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from perfbpfd.outputs.export.call_tree import CallTree, Node
from perfbpfd.outputs.export.profile import MERGED, Frame, Profile, Stack

# About what it takes to describe one distinct frame, beside its texts.
_BYTES_PER_FRAME = 256
# Measuring a branch's text means unpacking it. So the room for text counts as full once so many have not fitted.
_MOST_REFUSED_FOR_TEXT = 100


class Size(NamedTuple):
    """What a profile takes, or may take."""

    stacks: int
    # Of all stacks together.
    frames: int
    # Those of its flame graph.
    boxes: int
    # Of its labels and its distinct frames.
    text_bytes: int

    def plus(self, other: Size) -> Size:
        return Size(*map(operator.add, self, other))

    def fits(self, limit: Size) -> bool:
        return all(map(operator.le, self, limit))


@dataclass(slots=True)
class _Kept:
    """A node that stays, with the weight that ends there, and that of its children which are merged."""

    node: Node
    own_weight: int
    merged_weight: int


def _text_bytes(frame: Frame) -> int:
    return _BYTES_PER_FRAME + len(frame.name) + len(frame.source)


class Trimmed:
    """The heaviest part of a call tree that fits `limit`, with no stack of more than `most_frames` frames."""

    def __init__(self, tree: CallTree, limit: Size, most_frames: int) -> None:
        self._tree = tree
        self._limit = limit
        self._most_frames = most_frames
        self._kept: list[_Kept] = []
        # It begins as one stack, in which all is merged.
        self.size = Size(stacks=1, frames=1, boxes=1, text_bytes=0)
        self._grow()
        self._kept.sort(key=lambda kept: (kept.node.first, kept.node.depth))

    def _grow(self) -> None:
        """Take children out of their parents' [merged], the heaviest first, as far as they fit."""
        tree, described = self._tree, set[Frame]()
        waiting: list[tuple[int, Node, _Kept]] = []

        def keep(kept: _Kept, children: list[Node]) -> None:
            self._kept.append(kept)
            for child in children:
                heapq.heappush(waiting, (-tree.weight(child), child, kept))

        keep(_Kept(tree.root, 0, tree.weight(tree.root)), list(tree.children(tree.root)))
        refused_for_text = 0
        while waiting and refused_for_text < _MOST_REFUSED_FOR_TEXT:
            _, node, parent = heapq.heappop(waiting)
            kept, children = self._within_depth(node)
            if kept.node.depth <= parent.node.depth:
                continue
            size = self.size.plus(self._cost(kept, parent))
            if not size.fits(self._limit):
                continue
            new_frames = set(tree.frames(kept.node, below=parent.node.depth)) - described
            new_labels = () if parent.node.depth else tree.labels(node)
            size = size.plus(Size(0, 0, 0, sum(map(_text_bytes, new_frames)) + sum(map(len, new_labels))))
            if size.fits(self._limit):
                self.size = size
                described |= new_frames
                parent.merged_weight -= tree.weight(node)
                keep(kept, children)
            else:
                refused_for_text += 1

    def _within_depth(self, node: Node) -> tuple[_Kept, list[Node]]:
        """A node as it would stay, and its children. One that is too deep is cut so that [merged] fits below it."""
        weight, children = self._tree.weight(node), list(self._tree.children(node))
        frame_count = node.depth - 1
        if frame_count + bool(children) > self._most_frames:
            return _Kept(node._replace(depth=self._most_frames), 0, weight), []
        below = sum(map(self._tree.weight, children))
        return _Kept(node, weight - below, below), children

    def _cost(self, kept: _Kept, parent: _Kept) -> Size:
        """What keeping a node adds, apart from text. Its parent's [merged] goes if nothing else is left in it."""
        depth, parent_depth = kept.node.depth, parent.node.depth
        has_own, has_merged = bool(kept.own_weight), bool(kept.merged_weight)
        is_last = parent.merged_weight == kept.own_weight + kept.merged_weight
        path_boxes = depth - parent_depth if parent_depth else len(self._tree.labels(kept.node)) + depth - 1
        return Size(
            stacks=has_own + has_merged - is_last,
            frames=has_own * (depth - 1) + has_merged * depth - is_last * max(parent_depth, 1),
            boxes=path_boxes + has_merged - is_last,
            text_bytes=0,
        )

    def items(self) -> Iterator[tuple[Stack, int]]:
        """Its stacks with their weights, in the order of the tree."""
        for kept in self._kept:
            if kept.own_weight:
                yield self._tree.stack(kept.node), kept.own_weight
            if kept.merged_weight:
                labels, frames = self._tree.stack(kept.node)
                yield (labels, (*frames, MERGED)), kept.merged_weight

    def profile(self) -> Profile:
        return replace(self._tree.heading, counted=self, is_trimmed=True)
