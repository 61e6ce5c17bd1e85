"""Comparisons, typed: those of a filter's clauses, and the conditions of conditionals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from perfbpfd.base.errors import mismatch
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.arithmetic import compared, negated
from perfbpfd.compiling.compiler.check.constants import (
    STRING_SIZE,
    Use,
    comparable_number,
    depends_on_width,
    network_of,
    pattern_of,
    sign_of,
)
from perfbpfd.probes.decoders.string import Text
from perfbpfd.probes.language import nodes, syntax
from perfbpfd.probes.language.nodes import Node
from perfbpfd.probes.language.values import Pattern, Value

if TYPE_CHECKING:
    from perfbpfd.compiling.compiler.check.scope import Scope

_ORDERINGS = (">", ">=", "<", "<=")
_MATCHES = ("~", "!~")
# How much is compared of two strings that are both read, with the NUL.
_COMPARED_STRING_SIZE = 256
_IS_TRUE = tree.NumberTest("!=", 0, tree.Sign.UNSIGNED)


def needle_of(comparison: syntax.Comparison) -> bytes | None:
    """What a pattern with a leading `*` looks for. A suffix ends in the string's NUL."""
    text = str(comparison.right)
    if comparison.operator not in _MATCHES or not text.startswith("*") or not text.strip("*"):
        return None
    return text.strip("*").encode(errors="replace") + (b"" if text.endswith("*") else b"\0")


def _left_side(scope: Scope, comparison: syntax.Comparison, constant: syntax.Constant, clause: syntax.Clause) -> Value:
    left = comparison.left
    use = Use.TEXT if constant.number is None else Use.NUMBER
    if not tree.may_be_cut(node := scope.on_trial().read(left, use, STRING_SIZE).node) or tree.has_any_length(node):
        return scope.read(left, use, STRING_SIZE)
    # It is a copy of a string, which must have as much of it as any constant needs.
    others = [other for other in clause if other.left == left]
    size = tree.SEARCHED_SIZE if any(map(needle_of, others)) else STRING_SIZE
    return scope.read(left, use, size, [other.constant for other in others if other.constant])


def _by_magnitude(comparison: syntax.Comparison) -> syntax.Comparison:
    if comparison.operator not in _ORDERINGS:
        return comparison
    return replace(comparison, left=syntax.by_magnitude(comparison.left), right=syntax.by_magnitude(comparison.right))


def _asks_for_sign(comparison: syntax.Comparison, constant: syntax.Constant) -> bool:
    """Whether it is meant for negative numbers. In any other ordering, a value that may be one is lost as untyped."""
    if constant.number is None or comparison.operator == "&":
        return False
    if "retval" in syntax.terms(comparison.left) and comparison.operator in ("<", "<=", ">="):
        return comparison.operator != ">=" or constant.number <= 0
    return constant.number < 0 or (constant.number == 0 and comparison.operator in ("<", "<="))


def _number_test(scope: Scope, value: Value, comparison: syntax.Comparison, constant: syntax.Constant) -> tree.Test:
    operator = comparison.operator
    if operator in _MATCHES:
        raise mismatch(f"{operator} compares strings, and {comparison.left} is a number")
    if value.is_untyped and _asks_for_sign(comparison, constant):
        raise depends_on_width(f"whether {comparison}", str(comparison.left))
    number = comparable_number(constant, value, scope.types, is_mask=operator == "&")
    if operator in _ORDERINGS:
        return tree.NumberTest(operator, number, sign_of(value))
    second = None
    if value.printer and value.printer.has_two_numberings and operator != "&":
        second = value.printer.second_constant(constant.text)
        second = number if second is None else second
    return tree.NumberTest(operator, number, tree.Sign.UNSIGNED, second)


def _bytes_test(scope: Scope, value: Value, comparison: syntax.Comparison, constant: syntax.Constant) -> tree.Test:
    operator = comparison.operator
    if operator not in ("==", "!=", *_MATCHES):
        raise mismatch(f"{comparison.left} is not a number, so only ==, !=, ~ and !~ apply")
    is_text, any_length = isinstance(value.printer, Text), tree.has_any_length(value.node)
    if is_text and (needle := needle_of(comparison)):
        pattern_of(needle.rstrip(b"\0").decode(), replace(value, printer=Text()), False, any_length)
        return tree.BytesTest(operator, Pattern.exactly(b""), can_search=True, needle=needle)
    text = "*" if operator in _MATCHES and constant.text == "**" else constant.text
    pattern = pattern_of(text, value, operator in _MATCHES, any_length)
    return tree.BytesTest(operator, pattern, can_search=is_text and operator in _MATCHES and scope.context.all_search)


def _with_constant(scope: Scope, comparison: syntax.Comparison, clause: syntax.Clause) -> tuple[Node, tree.Test]:
    constant = comparison.constant
    assert constant
    value = _left_side(scope, comparison, constant, clause)
    if comparison.operator in ("==", "!=") and (network := network_of(constant, value)):
        return value.node, tree.BytesTest(comparison.operator, network)
    test = _bytes_test if value.is_bytes else _number_test
    return value.node, test(scope, value, comparison, constant)


def _has_constant(scope: Scope, comparison: syntax.Comparison) -> bool:
    """Whether the right side is a constant. A word that could also be a term is one beside text, or if it is a name."""
    if comparison.word is None:
        return comparison.constant is not None
    left = scope.on_trial().read(comparison.left, Use.TEXT, STRING_SIZE)
    return left.is_bytes or (left.printer is not None and left.printer.constant(comparison.word.text) is not None)


def _two_values(scope: Scope, comparison: syntax.Comparison) -> nodes.Word:
    trial, sides = scope.on_trial(), (comparison.left, comparison.right)
    # A `char *` is a string, unless the other side is a number. Two cgroups are compared by their names.
    are_text = [trial.read(side, Use.TEXT, STRING_SIZE).is_bytes for side in sides]
    left, right = (scope.read(side, Use.TEXT if all(are_text) else Use.NUMBER, _COMPARED_STRING_SIZE) for side in sides)
    if left.is_number and right.is_number:
        return compared(left, comparison.operator, right)
    if not (isinstance(left.node, nodes.Bytes) and isinstance(right.node, nodes.Bytes)):
        raise mismatch(f"{comparison} compares a number with what is not one")
    if not (isinstance(left.printer, Text) and isinstance(right.printer, Text)) and left.type != right.type:
        raise mismatch(f"{comparison} compares {left.type.spelling} with {right.type.spelling}")
    if comparison.operator in _ORDERINGS:
        raise mismatch(f"{comparison.left} is not a number, so only ==, !=, ~ and !~ apply")
    same = tree.SameBytes(left.node, right.node)
    return same if comparison.operator == "==" else negated(same)


def check_condition(scope: Scope, comparison: syntax.Comparison) -> nodes.Word:
    """A word that is 1 if the comparison holds, and otherwise 0."""
    comparison = _by_magnitude(comparison)
    if _has_constant(scope, comparison):
        return tree.Holds(*_with_constant(scope, comparison, (comparison,)))
    return _two_values(scope, comparison)


def check_clause(scope: Scope, clause: Sequence[syntax.Comparison]) -> tree.Clause:
    """The clause, with its comparisons grouped by the value that they read."""
    tests: dict[Node, list[tree.Test]] = {}
    negated_nodes: set[Node] = set()
    for comparison in map(_by_magnitude, clause):
        if _has_constant(scope, comparison):
            node, test = _with_constant(scope, comparison, tuple(clause))
        else:
            node, test = _two_values(scope, comparison), _IS_TRUE
        tests.setdefault(node, []).append(test)
        if comparison.operator in ("!=", "!~"):
            negated_nodes.add(node)
    return tuple(tree.Subject(node, tuple(each), node in negated_nodes) for node, each in tests.items())
