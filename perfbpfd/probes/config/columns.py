"""The options `labels` and `events`. Each is a set of columns: named expressions to read at a hit."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, Option, Settings, Shape
from perfbpfd.outputs.export.family import MOST_EXEMPLAR_CHARACTERS
from perfbpfd.probes.config.expressions import constant, parse_expression
from perfbpfd.probes.config.names import NAME, NAME_HINT
from perfbpfd.probes.config.spec import Column, Rule
from perfbpfd.probes.language import syntax as ast
from perfbpfd.probes.language.routes import segments_of

MAX_LABELS = 16
MAX_EVENT_FIELDS = 32
MAX_EXEMPLAR_FIELDS = 8
MAX_RULES = 64
_NO_ROUTE = "other"

EXPRESSION = shapes.scalar("an expression", parse_expression, {"type": ["string", "integer"]})


def _parse_rule_key(key: str) -> tuple[ast.Constant, ast.Constant | None]:
    """A key of `map`: the two ends of a range such as 1..9, or else one constant and None."""
    ends = re.fullmatch(r"(-?\w+) *\.\. *(-?\w+)", key)
    if not ends:
        return constant(key), None
    low, high = constant(ends[1]), constant(ends[2])
    if low.number is not None and high.number is not None and low.number > high.number:
        raise Problem(f"the range {key} is empty", "put the lower bound first")
    return low, high


_RULES = shapes.map_of(shapes.scalar("a value, a range or a prefix", _parse_rule_key), shapes.TEXT, MAX_RULES)


def _checked_route(route: str) -> str:
    segments_of(route)
    return route


_ROUTES = shapes.one_or_more(shapes.scalar("a route", _checked_route), MAX_RULES)
_OPTIONS = {
    "value": Option(EXPRESSION, "The expression to read", required=True),
    "map": Option(
        _RULES, "Texts for values, for ranges (1..9), prefixes (nginx*) and networks (10.0.0.0/8); the first match wins"
    ),
    "routes": Option(
        _ROUTES, "For a path: templates such as /users/{id} and /static/*; the first that fits is its text"
    ),
    "default": Option(shapes.TEXT, "The text for values that `map` or `routes` lacks"),
    "size": Option(shapes.whole(1, 1023), "How many bytes of a string to keep, at least"),
}


def _column_with_options(settings: Settings, _: Place) -> Column:
    """A column written as a map of options. Its name is filled in later, from its key."""
    rules = tuple(Rule(low, high, text) for (low, high), text, _ in settings.values.get("map", ()))
    if routes := settings.values.get("routes"):
        for option in settings.pick("map", "size"):
            raise Problem(f"{option} does not go with `routes`", "remove it", place=settings.places[option])
        return Column(
            "", ast.Routed(settings.values["value"], tuple(routes), settings.values.get("default", _NO_ROUTE))
        )
    if "default" in settings.values and not rules:
        raise Problem("default is for values that `map` lacks, and there is no map")
    return Column("", settings.values["value"], rules, **settings.pick("default", "size"))


def _column_named_after(expr: ast.Expr, place: Place) -> Column:
    """An item of a list, which takes the name of its outermost term, field or decoder."""
    named = expr.base if isinstance(expr, ast.Timed) else expr
    if not isinstance(named, ast.Term | ast.Argument | ast.Member | ast.Decode):
        raise Problem(f"{expr} has no name of its own", "write a map: {name: expression}")
    # Only the field of a user's own program has dots in its name.
    return Column(named.name.replace(".", "_"), expr, place=place)


def _columns_named_by_key(entries: Iterable[tuple[str, Column, Place]], _: Place) -> tuple[Column, ...]:
    return tuple(replace(column, name=name, place=place) for name, column, place in entries)


def _columns_shape(expression: Shape, with_options: bool, most: int, reserved: tuple[str, ...], what: str) -> Shape:
    """A list of expressions, or a map of names to columns. `what` is the word for one column in messages."""
    column = shapes.then(expression, lambda expr, _: Column("", expr))
    if with_options:
        column = shapes.either(column, shapes.then(shapes.record(_OPTIONS), _column_with_options))
    list_or_map = shapes.either(
        shapes.one_or_more(shapes.then(expression, _column_named_after), most, least=0),
        shapes.then(shapes.map_of(shapes.TEXT, column, most), _columns_named_by_key),
    )

    def read_and_check_names(node: Node, problems: list[Problem]) -> tuple[Column, ...]:
        columns: tuple[Column, ...] = list_or_map.read(node, problems) or ()
        for each in columns:
            if not re.fullmatch(NAME, each.name):
                problems.append(Problem(f'"{each.name:.60}" is no name for {what}', NAME_HINT, place=each.place))
            elif each.name in reserved or each.name.startswith("__"):
                message = f'"{each.name}" is reserved as {what}'
                problems.append(Problem(message, "choose another name", place=each.place))
        return columns

    return replace(list_or_map, convert=read_and_check_names)


def labels_of(expression: Shape, with_options: bool = True) -> Shape:
    """The shape of `labels`, given that of one expression. `with_options` allows `{value: ..., map: ...}`."""
    return _columns_shape(expression, with_options, MAX_LABELS, reserved=("le", "quantile"), what="a label")


def _leaving_room_for_values(columns: tuple[Column, ...], _: Place) -> tuple[Column, ...]:
    if sum(len(column.name) for column in columns) > MOST_EXEMPLAR_CHARACTERS // 2:
        message = f"OpenMetrics gives an exemplar {MOST_EXEMPLAR_CHARACTERS} characters, and its names take over half"
        raise Problem(message, "shorten them")
    return columns


LABELS = labels_of(EXPRESSION)
EXEMPLAR = shapes.then(
    _columns_shape(EXPRESSION, with_options=True, most=MAX_EXEMPLAR_FIELDS, reserved=(), what="an exemplar's label"),
    _leaving_room_for_values,
)
EVENTS = _columns_shape(
    EXPRESSION, with_options=True, most=MAX_EVENT_FIELDS, reserved=("probe", "timestamp"), what="an event's field"
)
