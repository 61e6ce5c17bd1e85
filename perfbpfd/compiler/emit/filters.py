"""C for filters. It is unrolled for the shape of the filter, and reads the constants from the table in the arena."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.compiler import tree
from perfbpfd.compiler.emit.expressions import Expressions, Result, c_type
from perfbpfd.compiler.emit.writer import Writer
from perfbpfd.language import nodes


def _number_holds(value: str, test: tree.NumberTest, entry: int) -> str:
    constant = f"TABLE({entry + 1})"
    if test.sign is tree.Sign.AS_CONSTANT:
        return f"IN_ORDER_OF({entry}, {value}) {test.operator} IN_ORDER_OF({entry}, {constant})"
    kind = c_type(test.sign is tree.Sign.SIGNED)
    return f"({kind}){value} {test.operator} ({kind}){constant}"


def _bytes_hold(size: int, test: tree.BytesTest, entry: int) -> str:
    difference = f"DIFFERENCE(F->text, {size}, &TABLE({entry + 1}))"
    return f"{difference} != 0" if test.operator == "!=" else f"{difference} == 0"


def _add_fault(out: Writer, faults: str, fault: str) -> None:
    out.add(f"{faults} = SETTLE({faults} | {fault});", f"OPAQUE({faults});")


def _test_long_string(out: Writer, string: Result, test: tree.BytesTest, entry: int, passed: str, faults: str) -> None:
    """Test a string of any length. Reading more of it than the first chunk can fail too."""
    outcome = out.variable(f"COMPARE_STRING({string.code}, &TABLE({entry + 1}))")
    wanted = "STRINGS_DIFFER" if test.operator == "!=" else "STRINGS_MATCH"
    out.add(f"if ({outcome} == {wanted}) goto {passed};")
    _add_fault(out, faults, outcome)


def _subject(reader: Expressions, subject: tree.Subject, entries: Iterator[int], passed: str, faults: str) -> None:
    """Go to the label `passed` if a test on the subject holds. Make the variable `faults` negative if a read fails."""
    out, node = reader.out, subject.node
    value = reader.word(node) if isinstance(node, nodes.Word) else reader.store(node, "F->text")
    with out.block(f"if (!FAILED({value.fault}))"):
        for test in subject.tests:
            entry = next(entries)
            if isinstance(test, tree.NumberTest):
                out.add(f"if ({_number_holds(value.code, test, entry)}) goto {passed};")
            elif tree.has_any_length(node):
                _test_long_string(out, value, test, entry, passed, faults)
            else:
                out.add(f"if ({_bytes_hold(tree.size_of(node) or 0, test, entry)}) goto {passed};")
    if value.statuses:
        _add_fault(out, faults, value.fault)


def emit_filter(reader: Expressions, clauses: Sequence[tree.Clause], entries: Sequence[int]) -> None:
    """Leave the program unless every clause holds. `entries` has the place of each test in the table.

    A comparison whose left side could not be read does not hold. If no other of its clause does, the verdict is
    unknown, and the hit is lost rather than filtered.
    """
    out = reader.out
    remaining_entries = iter(entries)
    for clause in clauses:
        out.hoisted("table", "TABLE_IN_USE")
        passed, faults = out.new_name("passed"), out.variable("0")
        for subject in clause:
            with out.block():
                _subject(reader, subject, remaining_entries, passed, faults)
        out.add(f"if (FAILED({faults})) LEAVE(read_fault);", "LEAVE(filtered);", f"{passed}:;")
