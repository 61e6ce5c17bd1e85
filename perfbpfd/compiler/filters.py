"""Filters: code unrolled for the shape of perf's table, which reads its values from the arena."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from perfbpfd.base.errors import mismatch
from perfbpfd.compiler import matching
from perfbpfd.compiler.scope import Scope
from perfbpfd.language.syntax import MAX_FILTER_ENTRIES, Clause, Comparison, Expr
from perfbpfd.language.values import Value

# perf's numbers for its operations, and ours for a prefix.
OPERATIONS = {"==": 0, "!=": 1, ">": 2, ">=": 3, "<": 4, "<=": 5, "&": 6, "~": 10}
GROUP_BEGIN, GROUP_END, DONE = 7, 8, 9


@dataclass
class Table:
    """An entry is its operation, then its value: one word, or the words and masks of a string."""

    words: list[int] = field(default_factory=list)
    entries: int = 0

    def add(self, operation: int, *values: int) -> list[str]:
        """Returns C for each of the values."""
        first = len(self.words) + 1
        self.words += (operation, *values)
        self.entries += 1
        return [f"TABLE({n})" for n in range(first, len(self.words))]

    def finished(self) -> tuple[int, ...]:
        return tuple(self.words) if self.entries == MAX_FILTER_ENTRIES else (*self.words, DONE)


def _test(scope: Scope, table: Table, value: Value, comparison: Comparison) -> str:
    operator, constant = comparison.operator, comparison.right
    if not value.copy:
        if operator == "~":
            raise mismatch(f"~ compares strings, and {comparison.left} is a number")
        number, type_ = matching.number(scope, value, constant, operator)
        return f"(({type_}){value.code} {operator} ({type_}){table.add(OPERATIONS[operator], number)[0]})"
    if operator not in ("==", "!=", "~"):
        raise mismatch(f"{comparison.left} is not a number, so only ==, != and ~ apply")
    prefix = operator == "~" and constant.text.endswith("*")
    pattern = matching.pattern(value, constant.text[:-1] if prefix else constant.text, prefix)
    words = table.add(OPERATIONS[operator], *itertools.chain(*pattern))
    difference = matching.differs("F->text", list(zip(words[::2], words[1::2], strict=True)))
    return f"({difference} {'!=' if operator == '!=' else '=='} 0)"


def emit_clause(scope: Scope, table: Table, clause: Clause) -> int:
    """Leave unless the clause holds. Returns the room that its strings need in `F->text`.

    A comparison whose left side could not be read does not hold. If no other does, the verdict
    is unknown, and the hit is lost rather than filtered.
    """
    code = scope.code
    by_left: dict[tuple[Expr, bool], list[Comparison]] = {}
    for comparison in clause:
        by_left.setdefault((comparison.left, comparison.right.number is None), []).append(comparison)
    if len(clause) > 1:
        table.add(GROUP_BEGIN)
    passed, faults, text_size = code.name("passed"), code.let("0"), 0
    for (left, _), comparisons in by_left.items():
        constants = [comparison.right for comparison in comparisons]
        with code.block():
            value = scope.read(left, matching.want(constants), matching.room(constants))
            fault = value.copy("F->text", value.size) if value.copy else value.fault
            text_size = max(text_size, value.size)
            tests = " || ".join(_test(scope, table, value, comparison) for comparison in comparisons)
            code.emit(f"if (!FAILED({fault or 0}) && ({tests})) goto {passed};")
            if fault:
                code.emit(f"{faults} = SETTLE({faults} | {fault});", f"OPAQUE({faults});")
    if len(clause) > 1:
        table.add(GROUP_END)
    code.emit(f"if (FAILED({faults})) LEAVE(read_fault);", "LEAVE(filtered);", f"{passed}:;")
    return text_size
