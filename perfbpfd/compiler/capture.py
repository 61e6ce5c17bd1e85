"""Labels and event fields, stored into a key or a record."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.errors import Problem, mismatch
from perfbpfd.compiler import matching
from perfbpfd.compiler.scope import Scope, Want
from perfbpfd.config.spec import Column, Rule
from perfbpfd.language.code import literal
from perfbpfd.language.columns import Captured, CapturedColumn
from perfbpfd.language.layout import WORD, Layout, round_up
from perfbpfd.language.values import Value


def store(scope: Scope, layout: Layout, value: Value) -> tuple[str, str]:
    """Put a value into a new field of the frame's struct of that layout. Returns the place and its fault."""
    name = layout.add(f"f{len(layout.fields)}", value.size // WORD if value.copy else None)
    place = f"F->{layout.name}.{name}"
    if value.copy:
        return place, value.copy(place, value.size)
    scope.code.emit(f"{place} = {value.code};")
    return place, value.fault


def _condition(scope: Scope, value: Value, place: str, rule: Rule) -> str:
    if value.copy:
        if rule.high:
            raise mismatch(f"the range {rule.low}..{rule.high} needs a number, and this label is not one")
        words = matching.pattern(value, rule.low.text.removesuffix("*"), rule.low.text.endswith("*"))
        return "!" + matching.differs(place, [(literal(bits), literal(mask)) for bits, mask in words if mask])
    low, type_ = matching.number(scope, value, rule.low, "==")
    if rule.high is None:
        return f"{place} == {literal(low)}"
    high, high_type = matching.number(scope, value, rule.high, "==")
    type_ = min(type_, high_type)
    return f"({type_}){place} >= ({type_}){literal(low)} && ({type_}){place} <= ({type_}){literal(high)}"


def _fold(scope: Scope, layout: Layout, column: Column, value: Value, place: str) -> tuple[str, ...]:
    """Replace the value by the number of its text, so that all values with one text share one key."""
    code = scope.code
    fallback = () if column.default is None else (column.default,)
    texts = tuple(dict.fromkeys((*(rule.text for rule in column.rules), *fallback)))
    choices = "".join(
        f"{_condition(scope, value, place, rule)} ? {texts.index(rule.text) + 1} : " for rule in column.rules
    )
    chosen = code.let(f"SETTLE({choices}{texts.index(fallback[0]) + 1 if fallback else 0})")
    code.emit(f"F->{layout.name}.{layout.add(f'f{len(layout.fields)}')} = {chosen};")
    keep = code.let("0" if fallback else f"(s64)({chosen} - 1) >> 63")
    code.emit(
        f"volatile u64 *raw = WORDS(&{place}, sizeof({place}));", f"EACH_WORD(i, sizeof({place})) raw[i] &= {keep};"
    )
    return texts


def _column(scope: Scope, layout: Layout, column: Column, size: int, bit: int) -> CapturedColumn:
    size = round_up(column.size + 1, WORD) if column.size else size
    constants = [rule.low for rule in column.rules]
    if constants and matching.want(constants) is Want.WORD:
        value = scope.read(column.value, Want.WORD, matching.room(constants, size))
    else:
        value = scope.read(column.value, Want.PRINTED, size)
    assert value.printer
    position = len(layout.fields)
    place, fault = store(scope, layout, value)
    texts = _fold(scope, layout, column, value, place) if column.rules else ()
    fault_at = None
    if fault:
        if "faults" not in layout.fields:
            scope.code.emit(f"F->{layout.name}.{layout.add('faults')} = 0;")
        scope.code.emit(f"F->{layout.name}.faults |= SETTLE((u64){fault} >> 63 << {bit});")
        fault_at = list(layout.fields).index("faults"), bit
    return CapturedColumn(column.name, value.printer, position, position + 1 if texts else None, texts, fault_at)


def capture(layout: Layout, columns: Sequence[tuple[Scope, Column]], string_size: int) -> Captured:
    captured = []
    for bit, (scope, column) in enumerate(columns):
        try:
            with scope.code.block():
                captured.append(_column(scope, layout, column, string_size, bit))
        except Problem as problem:
            raise problem.at(column.place) from None
    return Captured(layout, tuple(captured))
