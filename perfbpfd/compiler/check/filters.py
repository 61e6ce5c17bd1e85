"""A filter's clauses, typed."""

from __future__ import annotations

from perfbpfd.base.errors import mismatch
from perfbpfd.compiler import tree
from perfbpfd.compiler.check.constants import STRING_SIZE, comparable_number, pattern_of, sign_of
from perfbpfd.compiler.check.scope import Scope, Use
from perfbpfd.language import syntax
from perfbpfd.language.nodes import Node
from perfbpfd.language.values import Value

_ORDERINGS = (">", ">=", "<", "<=")


def _left_side(scope: Scope, comparison: syntax.Comparison, clause: syntax.Clause) -> Value:
    left = comparison.left
    use = Use.TEXT if comparison.right.number is None else Use.NUMBER
    if scope.is_read_at_start(left):
        # The string may have changed by the end, so the start must save as much as any constant needs.
        return scope.read(left, use, STRING_SIZE, [other.right for other in clause if other.left == left])
    return scope.read(left, use, STRING_SIZE)


def _number_test(scope: Scope, value: Value, comparison: syntax.Comparison) -> tree.NumberTest:
    operator = comparison.operator
    if operator == "~":
        raise mismatch(f"~ compares strings, and {comparison.left} is a number")
    constant = comparable_number(comparison.right, value, scope.types, is_mask=operator == "&")
    return tree.NumberTest(operator, constant, sign_of(value) if operator in _ORDERINGS else tree.Sign.UNSIGNED)


def _bytes_test(value: Value, comparison: syntax.Comparison) -> tree.BytesTest:
    operator = comparison.operator
    if operator not in ("==", "!=", "~"):
        raise mismatch(f"{comparison.left} is not a number, so only ==, != and ~ apply")
    pattern = pattern_of(comparison.right.text, value, operator == "~", any_length=tree.has_any_length(value.node))
    return tree.BytesTest(operator, pattern)


def check_clause(scope: Scope, clause: syntax.Clause) -> tree.Clause:
    """The clause, with its comparisons grouped by the value that they read."""
    tests: dict[Node, list[tree.NumberTest | tree.BytesTest]] = {}
    for comparison in clause:
        value = _left_side(scope, comparison, clause)
        test = _bytes_test(value, comparison) if value.is_bytes else _number_test(scope, value, comparison)
        tests.setdefault(value.node, []).append(test)
    return tuple(tree.Subject(node, tuple(each)) for node, each in tests.items())
