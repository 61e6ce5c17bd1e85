"""The shapes of configuration values. Each reads a YAML node and describes itself as JSON Schema."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfbpfd.base import quantities
from perfbpfd.base.errors import Place, Problem, suggest

Schema = dict[str, Any]


@dataclass(frozen=True)
class Node:
    """Scalars stay text until a shape reads them, so `"5"` is 5 and a label named `on` is not true."""

    value: str | list[Node] | dict[str, Node] | None
    place: Place
    # The line of the key that leads here, if there is one.
    key_place: Place | None = None

    @property
    def head(self) -> Place:
        return self.key_place or self.place


@dataclass(frozen=True)
class Shape:
    """`convert` raises one Problem, or adds several to the list and returns what it could read."""

    expected: str
    accepts: tuple[type, ...]
    convert: Callable[[Node, list[Problem]], Any]
    schema: Schema

    def read(self, node: Node, problems: list[Problem]) -> Any:
        """The value; None if there were problems."""
        before = len(problems)
        try:
            if not isinstance(node.value, self.accepts):
                kinds: dict[type, str] = {str: f'"{node.value!s:.60}"', list: "a list", dict: "a map"}
                raise Problem(f"expected {self.expected}, found {kinds.get(type(node.value), 'nothing')}")
            value = self.convert(node, problems)
        except Problem as problem:
            problems.append(problem.at(node.place))
            return None
        return value if len(problems) == before else None


def scalar(expected: str, parse: Callable[[str], Any], schema: Schema | None = None) -> Shape:
    """`parse` returns None for text that it does not understand, or raises a better Problem."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        value = parse(str(node.value))
        if value is None:
            raise Problem(f'expected {expected}, found "{node.value!s:.60}"')
        return value

    return Shape(expected, (str,), convert, schema or {"type": "string"})


def pattern(expected: str, regex: str) -> Shape:
    schema = {"type": "string", "pattern": f"^(?:{regex})$"}
    return scalar(expected, lambda text: text if re.fullmatch(regex, text) else None, schema)


def whole(low: int, high: int) -> Shape:
    def parse(text: str) -> int | None:
        number = quantities.integer(text.strip())
        return number if number is not None and low <= number <= high else None

    schema = {"type": ["integer", "string"], "minimum": low, "maximum": high, "pattern": "^[0-9]"}
    return scalar(f"a whole number from {low:,} to {high:,}", parse, schema)


def choice(*words: str) -> Shape:
    def parse(text: str) -> str:
        if text not in words:
            raise Problem(f'unknown value "{text:.60}"', suggest(text, words))
        return text

    return scalar("one of " + ", ".join(words), parse, {"enum": list(words)})


def _seconds(text: str) -> float | None:
    seconds = quantities.duration(text)
    return float(seconds) if seconds and seconds < 10**9 else None


_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
BOOLEAN = scalar("true or false", lambda text: _TRUTHS.get(text.lower()), {"type": ["boolean", "string"]})
TEXT = scalar("text", lambda text: None if "\0" in text else text, {"type": ["string", "number", "boolean"]})
DURATION = scalar("a duration such as 30s or 1h", _seconds, {"type": "string", "pattern": "^[0-9.]+ ?[a-zµ]+$"})
NOTHING = Shape("nothing", (type(None),), lambda node, problems: {}, {"type": "null"})


def list_of(item: Shape, most: int, least: int = 0) -> Shape:
    def convert(node: Node, problems: list[Problem]) -> Any:
        assert isinstance(node.value, list)
        if not least <= len(node.value) <= most:
            raise Problem(f"this list has {len(node.value)} items; it may have from {least} to {most}")
        return tuple(item.read(child, problems) for child in node.value)

    schema = {"type": "array", "items": item.schema, "minItems": least, "maxItems": most}
    return Shape("a list", (list,), convert, schema)


def map_of(key: Shape, item: Shape, most: int) -> Shape:
    """Reads as a tuple of (key, value, place)."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        assert isinstance(node.value, dict)
        if len(node.value) > most:
            raise Problem(f"this map has {len(node.value)} entries; the limit is {most}")
        return tuple(
            (key.read(Node(name, child.head), problems), item.read(child, problems), child.head)
            for name, child in node.value.items()
        )

    return Shape("a map", (dict,), convert, {"type": "object", "additionalProperties": item.schema})


def either(*shapes: Shape) -> Shape:
    """Picks by the kind of node: text, list, map or nothing."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        return next(shape for shape in shapes if isinstance(node.value, shape.accepts)).read(node, problems)

    accepts = tuple(kind for shape in shapes for kind in shape.accepts)
    expected = " or ".join(shape.expected for shape in shapes if shape is not NOTHING)
    return Shape(expected, accepts, convert, {"anyOf": [shape.schema for shape in shapes]})


def then(shape: Shape, finish: Callable[[Any, Place], Any]) -> Shape:
    """The same shape, with one more step for a value that was read without problem."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        value = shape.read(node, problems)
        return None if value is None else finish(value, node.place)

    return Shape(shape.expected, shape.accepts, convert, shape.schema)


def one_or_more(item: Shape, most: int, least: int = 1) -> Shape:
    return either(then(item, lambda value, _: (value,)), list_of(item, most, least))


@dataclass(frozen=True)
class Option:
    shape: Shape
    help: str
    required: bool = False


@dataclass
class Settings:
    """The options of a map that were read without problem, and where all that were given stood."""

    place: Place
    values: dict[str, Any] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.values[name] for name in names if name in self.values}


def read_record(options: Mapping[str, Option], node: Node, problems: list[Problem]) -> Settings:
    result = Settings(node.head)
    if not isinstance(node.value, dict | None):
        problems.append(Problem("expected a map of options", suggest("", options), place=node.place))
        return result
    for name, child in (node.value or {}).items():
        if name not in options:
            cut_off = child.value is None and re.search("[=<>&~]", name)
            hint = "inside { }, a comma ends the value; quote the whole filter" if cut_off else suggest(name, options)
            problems.append(Problem(f'unknown key "{name:.60}"', hint, place=child.head))
            continue
        result.places[name] = child.head
        before = len(problems)
        value = options[name].shape.read(child, problems)
        if value is not None:
            result.values[name] = value
        for problem in problems[before:]:
            if problem.message.startswith("expected "):
                problem.message = f"{name}: {problem.message}"
    for name, option in options.items():
        if option.required and name not in result.places:
            problems.append(Problem(f'"{name}" is missing', option.help, place=node.head))
    return result


def record(options: Mapping[str, Option]) -> Shape:
    schema = {
        "type": "object",
        "properties": {name: {"description": option.help, **option.shape.schema} for name, option in options.items()},
        "required": [name for name, option in options.items() if option.required],
        "additionalProperties": False,
    }
    return Shape("a map", (dict,), lambda node, problems: read_record(options, node, problems), schema)
