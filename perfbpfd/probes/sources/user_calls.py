"""Where a call of a user's function returns to, and the id that joins its entry to its exits."""

from __future__ import annotations

from functools import partial

from perfbpfd.host.elf.answers import ExitKind, Function
from perfbpfd.kernel.registers import Registers
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Operand, Types
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Literal, Load, Operation, Operator, Word
from perfbpfd.probes.language.types import UINT64
from perfbpfd.probes.language.values import Value
from perfbpfd.probes.sources import calls
from perfbpfd.probes.sources.calls import register
from perfbpfd.probes.sources.nesting import StackPlace
from perfbpfd.probes.sources.terms import TERMS

# In the id of a call, the thread has this many bits at the top, above the low bits of the stack's address.
_THREAD_BITS = 24
# Where a goroutine's struct has the upper end of its stack.
_TOP_OF_STACK = 8
# An odd number with well-mixed bits. Multiplying by it loses nothing.
_MIXER = Literal(0xD6E8FEB86659FD93)
# At its entry, a function's stack and return address are as at a return instruction.
ENTRY = ExitKind.RETURN_INSTRUCTION


def _stack_pointer(registers: Registers, at: ExitKind) -> Word:
    """As it was at the entry."""
    has_returned = at is not ExitKind.RETURN_INSTRUCTION
    return nodes.plus(register(registers, "sp"), -registers.return_address if has_returned else 0)


def return_address(registers: Registers, at: ExitKind = ENTRY) -> Word:
    if at is ExitKind.RETURN_PROBE:
        return register(registers, "ip")
    if at is ExitKind.IN_CALLER and registers.return_address:
        # Not the instruction pointer: a jump may have led here, as from the handler of an exception.
        return Load(_stack_pointer(registers, at), WORD)
    return calls.return_address(registers)


def _mixed(first: Word, second: Word) -> Word:
    return Operation(Operator.ADD, Operation(Operator.MULTIPLY, first, _MIXER), second)


def _call_id(function: Function, registers: Registers, at: ExitKind, types: Types) -> Value:
    stack_pointer = _stack_pointer(registers, at)
    if function.is_go:
        # A goroutine changes its thread, and its stack moves. The depth of a call stays.
        depth = Operation(Operator.SUBTRACT, Load(nodes.plus(Bound(), _TOP_OF_STACK), WORD), stack_pointer)
        in_process = _mixed(_mixed(TERMS["pid"](types).word, Bound()), depth)
        call: Word = nodes.Let(register(registers, registers.goroutine), in_process)
    else:
        thread = nodes.shift_left(TERMS["tid"](types).word, 64 - _THREAD_BITS)
        call = Operation(Operator.OR, thread, nodes.masked(stack_pointer, (1 << 64 - _THREAD_BITS) - 1))
    if function.shares_exits:
        # Otherwise a start that was left behind could pair with another caller's call of the function jumped to.
        call = _mixed(call, return_address(registers, at))
    return Value(UINT64, call)


def stack_place(function: Function, registers: Registers, types: Types) -> StackPlace:
    """Where a call lies on the stack of its thread, or of its goroutine."""
    stack_pointer = register(registers, "sp")
    stack, position = TERMS["tid"](types).word, stack_pointer
    if function.is_go:
        goroutine = register(registers, registers.goroutine)
        stack = _mixed(TERMS["pid"](types).word, goroutine)
        position = Operation(Operator.SUBTRACT, stack_pointer, Load(nodes.plus(goroutine, _TOP_OF_STACK), WORD))
    # A return probe replaces the return address.
    returns_to = Literal(0) if function.exit_kind is ExitKind.RETURN_PROBE else return_address(registers)
    return StackPlace(stack, position, returns_to, stack_pointer if registers.return_address else Literal(0))


def call_id(function: Function, registers: Registers, at: ExitKind) -> Operand:
    return partial(_call_id, function, registers, at)
