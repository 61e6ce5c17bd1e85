"""`A if COMPARISON else B`, typed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from perfbpfd.base.errors import ProbeError, mismatch
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.constants import Use
from perfbpfd.compiling.compiler.check.filters import check_condition
from perfbpfd.probes.decoders.plain import Number
from perfbpfd.probes.decoders.string import STRING_TYPE, Text
from perfbpfd.probes.language import nodes, syntax
from perfbpfd.probes.language.types import INT64, UINT64
from perfbpfd.probes.language.values import Value

if TYPE_CHECKING:
    from perfbpfd.compiling.compiler.check.scope import Scope


def _differ(expr: syntax.Conditional) -> ProbeError:
    return mismatch(
        f"the branches {expr.if_true} and {expr.if_false} are of different kinds",
        "give two numbers, two strings, or two values of one decoder; a label's `map` gives names to numbers",
    )


def _of_bytes(expr: syntax.Conditional, condition: nodes.Word, first: Value, second: Value) -> Value:
    if not (isinstance(first.node, nodes.Bytes) and isinstance(second.node, nodes.Bytes)):
        raise _differ(expr)
    node = nodes.ChoiceOfBytes(max(first.node.size, second.node.size), condition, first.node, second.node)
    if first.printer == second.printer and first.type == second.type:
        return Value(first.type, node, first.printer)
    if isinstance(first.printer, Text) and isinstance(second.printer, Text):
        return Value(STRING_TYPE, node, Text())
    raise _differ(expr)


def _of_numbers(expr: syntax.Conditional, condition: nodes.Word, first: Value, second: Value) -> Value:
    node = nodes.Choice(condition, first.word, second.word)
    is_signed = first.signed or second.signed
    type_ = first.type if first.type == second.type else INT64 if is_signed else UINT64
    # A constant prints as the other branch does.
    branches = ((expr.if_true, first), (expr.if_false, second))
    printers = {value.printer for branch, value in branches if not isinstance(branch, syntax.Constant)}
    if all(printer is None or printer.is_plain_number for printer in printers):
        return Value(type_, node, None if None in printers else Number(is_signed))
    if len(printers) > 1:
        raise _differ(expr)
    return Value(type_, node, printers.pop())


def check_conditional(
    scope: Scope, expr: syntax.Conditional, use: Use, string_size: int, constants: Sequence[syntax.Constant]
) -> Value:
    """The conditional's value. The other arguments are those of `Scope.read`."""
    branches, trial = (expr.if_true, expr.if_false), scope.on_trial()
    sizes = [tree.size_of(trial.read(branch, use, string_size, constants).node) for branch in branches]
    if any(sizes):
        # The mark of a string that was cut is in its last byte, so it must fill the room of both.
        use, string_size = Use.TEXT, max(string_size, *filter(None, sizes))
    condition = check_condition(scope, expr.condition)
    first, second = (scope.read(branch, use, string_size, constants) for branch in branches)
    return (_of_bytes if any(sizes) else _of_numbers)(expr, condition, first, second)
