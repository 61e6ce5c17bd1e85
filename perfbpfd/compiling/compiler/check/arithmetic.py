"""The operators of the language, on values that have their types."""

from __future__ import annotations

from collections.abc import Callable

from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.nodes import Bound, Let, Literal, Operation, Operator
from perfbpfd.probes.language.types import INT64, REGISTER, UINT64
from perfbpfd.probes.language.values import Value


def _either(left: bool, right: bool) -> bool:
    return left or right


# For each operator: its operation, and whether the result is signed, given whether each side is.
_OPERATORS: dict[str, tuple[Operator, Callable[[bool, bool], bool]]] = {
    "*": (Operator.MULTIPLY, _either),
    "/": (Operator.DIVIDE, _either),
    "%": (Operator.REMAINDER, _either),
    "+": (Operator.ADD, _either),
    # Always signed, so that a difference below 0 never passes for a huge number.
    "-": (Operator.SUBTRACT, lambda left, right: True),
    "&": (Operator.AND, lambda left, right: left and right),
    "|": (Operator.OR, _either),
    "^": (Operator.XOR, _either),
    "<<": (Operator.SHIFT_LEFT, lambda left, right: left),
    ">>": (Operator.SHIFT_RIGHT, lambda left, right: left),
}
_DEPEND_ON_SIGN = (Operator.DIVIDE, Operator.REMAINDER, Operator.SHIFT_RIGHT)


def calculated(left: Value, operator: str, right: Value) -> Value:
    """The result of an operator on two numbers."""
    operation, is_result_signed = _OPERATORS[operator]
    signed = is_result_signed(left.signed, right.signed)
    node = Operation(operation, left.word, right.word, signed and operation in _DEPEND_ON_SIGN)
    return Value(INT64 if signed else UINT64, node)


def negated(condition: nodes.Word) -> nodes.Word:
    """The opposite of a word that is 0 or 1."""
    return Operation(Operator.XOR, condition, Literal(1))


def _has_sign_bit_as_a_digit(value: Value) -> bool:
    """Whether it may be 2**63 or more. A register of unknown type takes the sign of what it is compared with."""
    return not value.signed and value.type.size == WORD and value.type != REGISTER


def _holds(left: Value, operator: Operator, right: Value) -> nodes.Word:
    """LESS or EQUAL of the two numbers themselves. Unlike in C, a negative one is below any unsigned one."""
    if not (left.signed and _has_sign_bit_as_a_digit(right)) and not (right.signed and _has_sign_bit_as_a_digit(left)):
        return Operation(operator, left.word, right.word, left.signed or right.signed)
    # The signed side is read once, and the other in any case, so that its failure is never hidden.
    is_negative = nodes.shift_right(Bound(), 63)
    if left.signed and operator is Operator.LESS:
        return Let(left.word, Operation(Operator.OR, is_negative, Operation(operator, Bound(), right.word)))
    as_unsigned = Operation(operator, Bound(), right.word) if left.signed else Operation(operator, left.word, Bound())
    return Let(left.word if left.signed else right.word, Operation(Operator.AND, negated(is_negative), as_unsigned))


def compared(left: Value, operator: str, right: Value) -> nodes.Word:
    """1 if a comparison of two numbers holds, and otherwise 0."""
    if operator in ("==", "!="):
        holds = _holds(left, Operator.EQUAL, right)
    elif operator in ("<", ">="):
        holds = _holds(left, Operator.LESS, right)
    else:
        holds = _holds(right, Operator.LESS, left)
    return holds if operator in ("==", "<", ">") else negated(holds)
