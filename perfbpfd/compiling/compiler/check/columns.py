"""Labels and event fields, typed."""

from __future__ import annotations

from perfbpfd.base.errors import mismatch
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.constants import (
    STRING_SIZE,
    Use,
    comparable_number,
    network_of,
    pattern_of,
)
from perfbpfd.compiling.compiler.check.scope import Scope
from perfbpfd.probes.config.spec import Column, Rule
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.syntax import Decode, walk
from perfbpfd.probes.language.values import Value


def _rule(scope: Scope, value: Value, rule: Rule, text: int) -> tree.NumberRule | tree.BytesRule:
    if not rule.high and not rule.low.text.endswith("*") and (network := network_of(rule.low, value)):
        return tree.BytesRule(network, text)
    if value.is_bytes:
        if rule.high:
            raise mismatch(f"the range {rule.low}..{rule.high} needs a number, and this label is not one")
        return tree.BytesRule(pattern_of(rule.low.text, value, allows_prefix=True), text)
    low = comparable_number(rule.low, value, scope.types)
    high = comparable_number(rule.high or rule.low, value, scope.types)
    return tree.NumberRule(low, high, value.signed, text)


def _fold(scope: Scope, value: Value, column: Column) -> tree.Fold:
    texts = [rule.text for rule in column.rules]
    if column.default is not None:
        texts.append(column.default)
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts), start=1)}
    rules = tuple(_rule(scope, value, rule, numbers[rule.text]) for rule in column.rules)
    for rule in column.rules:
        assert value.printer
        if not rule.high and (second := value.printer.second_constant(rule.low.text)) is not None:
            rules += (tree.NumberRule(second, second, False, numbers[rule.text]),)
    return tree.Fold(tuple(numbers), rules, default=0 if column.default is None else numbers[column.default])


def check_column(scope: Scope, column: Column, string_size: int) -> tree.Column:
    """`string_size` is the room for a string, unless the column asks for another size or its `map` needs more."""
    if column.size:
        string_size = round_up(column.size + 1, WORD)
    elif column.default is not None:
        # The value is only compared with the keys of the `map`, and never printed.
        string_size = STRING_SIZE
    else:
        used = (scope.context.decoders[part.name] for part in walk(column.value) if isinstance(part, Decode))
        string_size = max([string_size, *(decoder.least_room for decoder in used)])
    constants = [rule.low for rule in column.rules]
    if any(constant.number is None for constant in constants):
        value = scope.read(column.value, Use.TEXT, string_size, constants)
    else:
        value = scope.read(column.value, Use.PRINT, string_size)
    assert value.printer
    return tree.Column(column.name, value.node, value.printer, _fold(scope, value, column) if column.rules else None)
