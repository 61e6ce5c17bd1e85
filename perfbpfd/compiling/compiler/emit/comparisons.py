"""C for one test of a value against its entry in the table. layout/filter_table.py describes the entries."""

from __future__ import annotations

from typing import NamedTuple

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.writer import Writer, c_type
from perfbpfd.compiling.compiler.layout.filter_table import pattern_words
from perfbpfd.probes.language.nodes import Node


class Outcome(NamedTuple):
    """C that is true if a test holds. If testing can fail, `status` is then negative and the test does not hold."""

    holds: str
    status: str | None = None


def _number_holds(value: str, test: tree.NumberTest, entry: int) -> str:
    constant = f"TABLE({entry + 1})"
    if test.sign is tree.Sign.AS_CONSTANT:
        return f"IN_ORDER_OF({entry}, {value}) {test.operator} IN_ORDER_OF({entry}, {constant})"
    if test.second is not None:
        either = f"({value} == {constant} || {value} == TABLE({entry + 2}))"
        return either if test.operator == "==" else f"!{either}"
    kind = c_type(test.sign is tree.Sign.SIGNED)
    return f"({kind}){value} {test.operator} ({kind}){constant}"


def emit_test(out: Writer, node: Node, value: str, place: str, test: tree.Test, entry: int) -> Outcome:
    """Test a value that has been read. `value` is the word, or else the address of the bytes that are in `place`."""
    out.hoisted("table", "TABLE_IN_USE")
    if isinstance(test, tree.NumberTest):
        return Outcome(_number_holds(value, test, entry))
    size, pattern, is_negated = tree.size_of(node), f"&TABLE({entry + 1})", test.operator in ("!=", "!~")
    if size is None:
        difference = f"(({value} ^ TABLE({entry + 1})) & TABLE({entry + 2}))"
    else:
        difference = f"DIFFERENCE({place}, {size}, {pattern})"
    if not test.can_search and not tree.has_any_length(node):
        return Outcome(f"{difference} {'!=' if is_negated else '=='} 0")

    needle = f"&TABLE({entry + 1 + pattern_words(node)})"
    if tree.has_any_length(node):
        compare, search = f"COMPARE_STRING({place}, {value}, {pattern})", f"SEARCH_STRING({value}, {needle})"
    else:
        compare = f"({difference} ? STRINGS_DIFFER : STRINGS_MATCH)"
        search = f"SEARCH_COPY({place}, {size}, {tree.may_be_cut(node):d}, {needle})"
    outcome = out.variable(f"IS_WANTED({needle}) ? {search} : {compare}" if test.can_search else compare)
    return Outcome(f"{outcome} == {'STRINGS_DIFFER' if is_negated else 'STRINGS_MATCH'}", outcome)
