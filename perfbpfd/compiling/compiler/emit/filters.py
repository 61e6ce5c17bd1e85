"""C for filters. It is unrolled for the shape of the filter, and reads the constants from the table in the arena."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.comparisons import emit_test
from perfbpfd.compiling.compiler.emit.expressions import Expressions
from perfbpfd.compiling.compiler.emit.writer import Writer
from perfbpfd.probes.language import nodes

_PLACE = "F->text"


def _add_fault(out: Writer, faults: str, fault: str) -> None:
    out.add(f"{faults} = SETTLE({faults} | {fault});", f"OPAQUE({faults});")


def _subject(reader: Expressions, subject: tree.Subject, entries: Iterator[int], passed: str, faults: str) -> None:
    """Go to the label `passed` if a test on the subject holds. Make the variable `faults` negative if a read fails."""
    out, node = reader.out, subject.node
    value = reader.word(node) if isinstance(node, nodes.Word) else reader.store_for_tests(node, _PLACE)
    with out.block(f"if (!FAILED({value.fault}))"):
        for test in subject.tests:
            outcome = emit_test(out, node, value.code, _PLACE, test, next(entries))
            out.add(f"if ({outcome.holds}) goto {passed};")
            if outcome.status:
                _add_fault(out, faults, outcome.status)
    if reader.may_be_absent(node):
        if subject.passes_if_absent:
            out.add(f"if (IS_ABSENT({value.fault})) goto {passed};")
        _add_fault(out, faults, f"(IS_ABSENT({value.fault}) ? 0 : {value.fault})")
    elif value.statuses:
        _add_fault(out, faults, value.fault)


def _clauses(
    reader: Expressions, clauses: Sequence[tree.Clause], entries: Sequence[int], unknown: str, no: str
) -> None:
    """`no` is the statement for a clause that does not hold, and `unknown` the macro for one that cannot be judged.

    A comparison whose sides could not be read does not hold. If no other of its clause does, the verdict is unknown.
    """
    out = reader.out
    remaining_entries = iter(entries)
    for clause in clauses:
        passed, faults = out.new_label("passed"), out.variable("0")
        # Only the first subject is sure to be read, so only its variables may be used again later.
        _subject(reader, clause[0], remaining_entries, passed, faults)
        for subject in clause[1:]:
            with out.block():
                _subject(reader, subject, remaining_entries, passed, faults)
        out.add(f"{unknown}({faults});", no, f"{passed}:;")


def emit_filter(reader: Expressions, clauses: Sequence[tree.Clause], entries: Sequence[int]) -> None:
    """Leave the program unless every clause holds. `entries` has the place of each test in the table."""
    _clauses(reader, clauses, entries, "LOSE_IF_FAILED", "LEAVE(filtered);")


def emit_when(reader: Expressions, clauses: Sequence[tree.Clause], entries: Sequence[int]) -> None:
    """The same for `when`. A hit that is no end is in no book."""
    _clauses(reader, clauses, entries, "UNMATCHED_IF_FAILED", "goto out;")


def emit_test_of_connection(reader: Expressions, clause: tree.Clause, entries: Sequence[int]) -> None:
    """Leave, and book nothing, if a clause is sure not to hold."""
    passed, faults = reader.out.new_label("passed"), reader.out.variable("0")
    remaining_entries = iter(entries)
    for subject in clause:
        with reader.out.block():
            _subject(reader, subject, remaining_entries, passed, faults)
    reader.out.add(f"if (!FAILED({faults})) goto out;", f"{passed}:;")
