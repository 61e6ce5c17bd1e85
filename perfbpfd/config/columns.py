"""`labels` and `events`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, Option, Shape
from perfbpfd.config.expressions import constant, parse_expression
from perfbpfd.config.spec import Column, Rule
from perfbpfd.language import syntax as ast

MAX_LABELS = 16
MAX_EVENT_FIELDS = 32
MAX_RULES = 64

EXPRESSION = shapes.scalar("an expression", parse_expression, {"type": ["string", "integer"]})


def _rule(key: str) -> tuple[ast.Constant, ast.Constant | None]:
    found = re.fullmatch(r"(-?\w+) *\.\. *(-?\w+)", key)
    if not found:
        return constant(key), None
    low, high = constant(found[1]), constant(found[2])
    if low.number is not None and high.number is not None and low.number > high.number:
        raise Problem(f"the range {key} is empty", "put the lower bound first")
    return low, high


_RULES = shapes.map_of(shapes.scalar("a value, a range or a prefix", _rule), shapes.TEXT, MAX_RULES)
_OPTIONS = {
    "value": Option(EXPRESSION, "The expression to read", required=True),
    "map": Option(_RULES, "Texts for values, for ranges (1..9) and for prefixes (nginx*); the first match wins"),
    "default": Option(shapes.TEXT, "The text for values that the map lacks; without it they print as they are"),
    "size": Option(shapes.whole(1, 1023), "How many bytes of a string to keep, at least"),
}


def _from_record(record: shapes.Settings, place: Place) -> Column:
    rules = tuple(Rule(low, high, text) for (low, high), text, _ in record.values.get("map", ()))
    if "default" in record.values and not rules:
        raise Problem("default is for values that `map` lacks, and there is no map")
    return Column("", record.values["value"], rules, **record.pick("default", "size"))


def _self_named(expr: ast.Expr, place: Place) -> Column:
    if not isinstance(expr, ast.Term | ast.Argument | ast.Member | ast.Decode):
        raise Problem(f"{expr} has no name of its own", "write a map: {name: expression}")
    return Column(expr.name, expr, place=place)


def _columns(value: Shape, listed: Shape, most: int, reserved: tuple[str, ...], what: str) -> Shape:
    def named(entries: Any, _: Place) -> tuple[Column, ...]:
        return tuple(replace(column, name=name, place=place) for name, column, place in entries)

    either = shapes.either(
        shapes.one_or_more(listed, most, least=0), shapes.then(shapes.map_of(shapes.TEXT, value, most), named)
    )

    def convert(node: Node, problems: list[Problem]) -> Any:
        found = either.read(node, problems) or ()
        for column in found:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", column.name):
                hint = "use up to 64 letters, digits and _, and no digit first"
                problems.append(Problem(f'"{column.name:.60}" is no name for {what}', hint, place=column.place))
            elif column.name in reserved or column.name.startswith("__"):
                problems.append(
                    Problem(f'"{column.name}" is reserved as {what}', "choose another name", place=column.place)
                )
        return found

    return replace(either, convert=convert)


def labels_of(expression: Shape, maps: bool = True) -> Shape:
    return _columns(
        _column(expression, maps),
        shapes.then(expression, _self_named),
        MAX_LABELS,
        ("le", "quantile"),
        "a label",
    )


def _column(expression: Shape, maps: bool) -> Shape:
    plain = shapes.then(expression, lambda expr, _: Column("", expr))
    return shapes.either(plain, shapes.then(shapes.record(_OPTIONS), _from_record)) if maps else plain


LABELS = labels_of(EXPRESSION)
EVENTS = _columns(
    _column(EXPRESSION, True),
    shapes.then(EXPRESSION, _self_named),
    MAX_EVENT_FIELDS,
    ("probe", "timestamp"),
    "an event's field",
)
