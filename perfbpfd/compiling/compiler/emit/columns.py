"""C that fills a key or an event's record."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.emit.expressions import Expressions, Result
from perfbpfd.compiling.compiler.emit.writer import Writer, c_type, literal
from perfbpfd.compiling.compiler.layout.filter_table import masked_words
from perfbpfd.compiling.compiler.layout.records import EVENT, FAULTS, RecordLayout
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.nodes import CgroupId, SavedWord
from perfbpfd.probes.language.values import Pattern


def _begins_with(place: str, pattern: Pattern) -> str:
    size = round_up(len(pattern.content), WORD)
    steps = [f"u64 d = 0, *w = (u64 *)WORDS(&{place}, {size});"]
    for word, (content, mask) in enumerate(masked_words(pattern, size)):
        if word and word % 2 == 0:
            # Two words at a time, or the compiler would load them all first and run out of stack.
            steps.append("FINISH(d);")
        steps.append(f"d |= (w[{word}] ^ {literal(content)}) & {literal(mask)};")
    return f"({{ {' '.join(steps)} d == 0; }})"


def _fits(place: str, rule: tree.NumberRule | tree.BytesRule) -> str:
    if isinstance(rule, tree.BytesRule):
        return _begins_with(place, rule.pattern)
    if rule.low == rule.high:
        return f"{place} == {literal(rule.low)}"
    kind = c_type(rule.signed)
    return f"({kind}){place} >= ({kind}){literal(rule.low)} && ({kind}){place} <= ({kind}){literal(rule.high)}"


def _fold(out: Writer, fold: tree.Fold, place: str, text_place: str, is_long_string: bool) -> None:
    """Store the number of the value's text. If it has one, clear the value, so that one text has one key."""
    choices = "".join(f"{_fits(place, rule)} ? {rule.text} : " for rule in fold.rules)
    text = out.variable(f"SETTLE({choices}{fold.default})")
    out.add(f"{text_place} = {text};")
    if is_long_string:
        out.add(f"if ({text}) ZERO({place}, sizeof({place}));")
    else:
        kept_bits = out.variable("0" if fold.default else f"ALL_ONES_IF_ZERO({text})")
        out.add(f"KEEP_BITS(&{place}, sizeof({place}), {kept_bits});")


def _shared_read(column: tree.Column) -> object:
    """Neighbours for which this is equal read their value once. A pod's three labels are all one cgroup's id."""
    return column.node if isinstance(column.node, CgroupId | SavedWord) else object()


def emit_columns(reader: Expressions, record: RecordLayout, columns: Sequence[tree.Column], first: int = 0) -> None:
    """Read values into the frame's record. They are its columns from number `first` on; any before are there."""
    out, struct = reader.out, f"F->{record.struct.name}"
    are_faults_cleared = any(fields.fault_bit is not None for fields in record.columns[:first])
    pairs = zip(columns, record.columns[first:], strict=False)
    for _, alike in itertools.groupby(pairs, lambda pair: _shared_read(pair[0])):
        with out.block():
            value: Result | None = None
            for column, fields in alike:
                place = f"{struct}.{fields.value}"
                if value:
                    out.add(f"{place} = {value.code};")
                else:
                    value = reader.store(column.node, place)
                if reader.may_be_absent(column.node):
                    # Otherwise each bystander would take a key of its own.
                    out.add(f"KEEP_BITS(&{place}, sizeof({place}), ~SIGN_OF({value.fault}));")
                if column.fold:
                    _fold(out, column.fold, place, f"{struct}.{fields.text}", fields.is_long_string)
                if tree.may_be_cut(column.node) and record.struct.name != EVENT:
                    out.add(f"COUNT_IF_CUT({place});")
                if fields.fault_bit is not None:
                    assignment = "|=" if are_faults_cleared else "="
                    out.add(f"{struct}.{FAULTS} {assignment} FAULT_BIT({value.fault}, {fields.fault_bit});")
                    are_faults_cleared = True
