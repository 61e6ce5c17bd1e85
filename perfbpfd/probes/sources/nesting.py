"""Where a call lies on its stack, from which `outermost` tells whether it is inside another."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, offset_of
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Builtin, Fact, Literal, Load, Operation, Operator, Word

# No task's stack in the kernel reaches further than this from its lowest address, unless pages have 64 KiB.
_KERNEL_STACK_SIZE = 32 << 10


@frozen
class StackPlace:
    """The place of a call on a stack, as its entry reads it."""

    # Only calls with the same number here can be inside each other.
    stack: Word
    # It is lower in an inner call, or equal if the outer one has jumped there.
    position: Word
    # Where the call returns to, or 0 if that is not known.
    return_address: Word
    # Where in memory the return address stays until the call ends, or 0 if that is not known.
    return_slot: Word


def place_in_kernel(position: Word, types: Types) -> StackPlace:
    """The place of a kernel function's call. An interrupt has its own stack, so its calls are inside no task's."""
    task = Builtin(Fact.TASK_ADDRESS)
    lowest = Load(nodes.plus(task, offset_of(types, "task_struct", "stack")), WORD)
    is_tasks_own = Operation(Operator.LESS, Operation(Operator.SUBTRACT, position, lowest), Literal(_KERNEL_STACK_SIZE))
    return StackPlace(Operation(Operator.OR, task, is_tasks_own), position, Literal(0), Literal(0))
