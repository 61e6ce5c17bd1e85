"""Frames: the working memory of one run of a program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.layout.filter_table import CHUNK_ROOM
from perfbpfd.probes.language.layout import WORD, Layout
from perfbpfd.probes.language.nodes import Node, Spelled

# The most steps up a path, and the most arguments.
MOST_PIECES = 128
# The size of the prelude's struct spelling: the text, an address for each piece, and three more words.
SPELLING_SIZE = 2 * tree.SEARCHED_SIZE + 16 + (MOST_PIECES + 3) * WORD
# Of a program's 512 bytes of stack, the rest is left to the compiler.
LARGEST_FRAME_ON_STACK = 256
# A program that reads few values needs less of that rest, which leaves room for a key with one long string.
_FEW_PARTS, _LARGEST_SIMPLE_FRAME_ON_STACK = 32, 304


@frozen
class Frame:
    """A frame, and its field for each node that needs room to work in."""

    struct: Layout
    rooms: Mapping[Node, str]
    # If it is not, the program takes a scratch block for it.
    is_on_stack: bool


def _room_for(node: Node) -> int:
    """How many bytes a node needs while it is worked out."""
    match node:
        case Spelled():
            return SPELLING_SIZE
        case tree.Holds(subject):
            return tree.size_of(subject) or 0
        case tree.SameBytes(left, right):
            return 2 * max(left.size, right.size)
    return 0


def lay_out_frame(structs: Iterable[Layout], clauses: Sequence[tree.Clause], values: Iterable[Node]) -> Frame:
    """A frame with a field for each struct, under the struct's name, and room to read and to compare the values."""
    frame = Layout("frame")
    for struct in structs:
        frame.add(struct.name, inner=struct)
    compared = [subject.node for clause in clauses for subject in clause]
    if longest := max((tree.size_of(node) or 0 for node in compared), default=0):
        frame.add("text", longest // WORD)
    parts = dict.fromkeys(part for value in values for part in value.walk())
    compared += [part.subject for part in parts if isinstance(part, tree.Holds)]
    if any(tree.has_any_length(node) for node in compared):
        frame.add("chunk", CHUNK_ROOM // WORD)
    rooms: dict[Node, str] = {}
    for part in parts:
        if size := _room_for(part):
            rooms[part] = frame.add(f"room_{len(rooms)}", size // WORD)
    largest = _LARGEST_SIMPLE_FRAME_ON_STACK if len(parts) <= _FEW_PARTS else LARGEST_FRAME_ON_STACK
    return Frame(frame, rooms, is_on_stack=frame.size <= largest)
