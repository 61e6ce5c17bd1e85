"""An instruction of any machine, reduced to what it does to the flow of control and to the frame."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Flow(enum.Enum):
    """A branch is a jump that may not be taken. Nothing follows a trap."""

    PLAIN = enum.auto()
    PADDING = enum.auto()
    CALL = enum.auto()
    JUMP = enum.auto()
    BRANCH = enum.auto()
    RETURN = enum.auto()
    TRAP = enum.auto()


class Effect(enum.Enum):
    """What happens to the stack pointer (SP), the frame pointer (FP) or the link register. Each comes with a number."""

    # The number is added.
    MOVE_SP = enum.auto()
    SP_FROM_FP = enum.auto()
    FP_FROM_SP = enum.auto()
    # The number is the distance of a word from the stack pointer.
    SAVE_FP = enum.auto()
    LOAD_FP = enum.auto()
    SAVE_LINK = enum.auto()
    LOAD_LINK = enum.auto()
    # The register gets a value that is not followed.
    CHANGE_SP = enum.auto()
    CHANGE_FP = enum.auto()
    CHANGE_LINK = enum.auto()
    # The frame pointer becomes 0, which marks the outermost frame unless the caller's was saved first.
    CLEAR_FP = enum.auto()


Effects = tuple[tuple[Effect, int], ...]


class Step(NamedTuple):
    """One instruction. A call, jump or branch has a `distance` from its own start to its target, if that is fixed."""

    size: int
    flow: Flow = Flow.PLAIN
    distance: int | None = None
    effects: Effects = ()
