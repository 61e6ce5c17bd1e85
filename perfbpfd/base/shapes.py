"""Shapes: the forms that configuration values may take.

A shape reads a YAML node into a Python value, and describes itself as JSON Schema. Both come from one
definition, so the validator and the schema for editors cannot drift apart.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from perfbpfd.base import quantities
from perfbpfd.base.errors import Place, Problem, suggest
from perfbpfd.base.frozen import frozen

Schema = dict[str, Any]

_LONGEST_DURATION_SECONDS = 10**9
# So many are reported for one map. Looking for the option that was meant takes time.
_MOST_UNKNOWN_KEYS = 20
_FILTER_OPERATOR = re.compile("[=<>&~]")


class RedactableProblem(Problem):
    """A problem that can be reported without repeating any text of the file, which may hold passwords.

    `redacted` is the message for that case; leave it out if `message` quotes nothing. The hints never quote.
    """

    def __init__(self, message: str, *hints: str, redacted: str = "", place: Place | None = None) -> None:
        super().__init__(message, *hints, place=place)
        self.redacted = redacted or message


class UnknownKey(RedactableProblem):
    """A map of options has a key that is none of its options."""


class NotAMap(RedactableProblem):
    """Text or a list stands where a map of options belongs."""


class UnexpectedValue(RedactableProblem):
    """A value has the wrong form. The message begins with the nearest option's name, once that is known."""

    _names_option = False

    def name_option(self, option: str) -> None:
        if not self._names_option:
            self._names_option = True
            self.message = f"{option}: {self.message}"
            self.redacted = f"{option}: {self.redacted}"


@frozen
class Node:
    """A YAML value and its place in the file.

    Scalars stay text until a shape reads them, so `"5"` is 5 and a label named `on` is not true.
    """

    value: str | list[Node] | dict[str, Node] | None
    place: Place
    # The line of the key that leads here, if there is one.
    key_place: Place | None = None

    @property
    def head(self) -> Place:
        """Where the entry begins: at its key if it has one, and otherwise at the value."""
        return self.key_place or self.place


def _unexpected(expected: str, node: Node) -> UnexpectedValue:
    if isinstance(node.value, str):
        message = f'expected {expected}, found "{node.value:.60}"'
        return UnexpectedValue(message, redacted=f"expected {expected}, found other text")
    if node.value is None:
        return UnexpectedValue(f"expected {expected}, found nothing")
    return UnexpectedValue(f"expected {expected}, found {'a list' if isinstance(node.value, list) else 'a map'}")


@frozen
class Shape:
    """One form of value, and how to read it."""

    # The form in words, for messages: "a list", "true or false".
    expected: str
    # The types of `Node.value` that `convert` can take.
    accepts: tuple[type, ...]
    # It raises one Problem, or adds several to the list and returns what it could read.
    convert: Callable[[Node, list[Problem]], Any]
    schema: Schema

    def read(self, node: Node, problems: list[Problem]) -> Any:
        """Return the node's value, or add to `problems` and return None."""
        problems_before = len(problems)
        try:
            if not isinstance(node.value, self.accepts):
                raise _unexpected(self.expected, node)
            value = self.convert(node, problems)
        except Problem as problem:
            problems.append(problem.at(node.place))
            return None
        return value if len(problems) == problems_before else None


def scalar(expected: str, parse: Callable[[str], Any], schema: Schema | None = None) -> Shape:
    """A single value. `parse` returns None for text that it does not understand, or raises a better Problem."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        value = parse(str(node.value))
        if value is None:
            raise _unexpected(expected, node)
        return value

    return Shape(expected, (str,), convert, schema or {"type": "string"})


def pattern(expected: str, regex: str) -> Shape:
    """Text that matches a regular expression from end to end."""
    schema = {"type": "string", "pattern": f"^(?:{regex})$"}
    return scalar(expected, lambda text: text if re.fullmatch(regex, text) else None, schema)


def whole(low: int, high: int) -> Shape:
    """A whole number from `low` to `high`, both included."""

    def parse(text: str) -> int | None:
        number = quantities.integer(text.strip())
        return number if number is not None and low <= number <= high else None

    schema = {"type": ["integer", "string"], "minimum": low, "maximum": high, "pattern": "^[0-9]"}
    return scalar(f"a whole number from {low:,} to {high:,}", parse, schema)


def choice(*words: str) -> Shape:
    """One of a few fixed words."""

    def parse(text: str) -> str:
        if text not in words:
            raise RedactableProblem(f'unknown value "{text:.60}"', suggest(text, words), redacted="unknown value")
        return text

    return scalar("one of " + ", ".join(words), parse, {"enum": list(words)})


def _positive_seconds(text: str) -> float | None:
    seconds = quantities.duration(text)
    return float(seconds) if seconds and seconds < _LONGEST_DURATION_SECONDS else None


_BOOLEAN_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
BOOLEAN = scalar("true or false", lambda text: _BOOLEAN_WORDS.get(text.lower()), {"type": ["boolean", "string"]})
TEXT = scalar("text", lambda text: None if "\0" in text else text, {"type": ["string", "number", "boolean"]})
DURATION = scalar(
    "a duration such as 30s or 1h", _positive_seconds, {"type": "string", "pattern": "^[0-9.]+ ?[a-zµ]+$"}
)
# A key with no value. It reads as {}, because None means that reading failed.
NOTHING = Shape("nothing", (type(None),), lambda node, problems: {}, {"type": "null"})


def list_of(item: Shape, most: int, least: int = 0) -> Shape:
    """A list, read as a tuple."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        assert isinstance(node.value, list)
        if not least <= len(node.value) <= most:
            raise RedactableProblem(f"this list has {len(node.value)} items; it may have from {least} to {most}")
        return tuple(item.read(child, problems) for child in node.value)

    schema = {"type": "array", "items": item.schema, "minItems": least, "maxItems": most}
    return Shape("a list", (list,), convert, schema)


def map_of(key: Shape, item: Shape, most: int) -> Shape:
    """A map whose keys the user chooses, read as a tuple of (key, value, place)."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        assert isinstance(node.value, dict)
        if len(node.value) > most:
            raise RedactableProblem(f"this map has {len(node.value)} entries; the limit is {most}")
        return tuple(
            (key.read(Node(name, child.head), problems), item.read(child, problems), child.head)
            for name, child in node.value.items()
        )

    return Shape("a map", (dict,), convert, {"type": "object", "additionalProperties": item.schema})


def either(*shapes: Shape) -> Shape:
    """One of several shapes, chosen by the kind of node: text, a list, a map or nothing."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        fitting = next(shape for shape in shapes if isinstance(node.value, shape.accepts))
        return fitting.read(node, problems)

    accepts = tuple(kind for shape in shapes for kind in shape.accepts)
    expected = " or ".join(shape.expected for shape in shapes if shape is not NOTHING)
    return Shape(expected, accepts, convert, {"anyOf": [shape.schema for shape in shapes]})


def then(shape: Shape, finish: Callable[[Any, Place], Any]) -> Shape:
    """The same shape, with `finish` applied to each value that was read without a problem."""

    def convert(node: Node, problems: list[Problem]) -> Any:
        value = shape.read(node, problems)
        return None if value is None else finish(value, node.place)

    return Shape(shape.expected, shape.accepts, convert, shape.schema)


def one_or_more(item: Shape, most: int, least: int = 1) -> Shape:
    """A list, or a single item without brackets. Both read as a tuple."""
    return either(then(item, lambda value, _: (value,)), list_of(item, most, least))


@frozen
class Option:
    """One key that a map of options may have."""

    shape: Shape
    help: str
    required: bool = False


@dataclass
class Settings:
    """What the user wrote in a map of options."""

    place: Place
    # The options that were read without a problem.
    values: dict[str, Any] = field(default_factory=dict)
    # The line of every option that was given, whether or not it could be read.
    places: dict[str, Place] = field(default_factory=dict)

    def pick(self, *names: str) -> dict[str, Any]:
        """The values of those of `names` that were given, to pass on as keyword arguments."""
        return {name: self.values[name] for name in names if name in self.values}


def _unknown_key(name: str, node: Node, options: Mapping[str, Option]) -> UnknownKey:
    # In `{filter: a > 1, b == 2}`, YAML takes the second comparison for a key with no value.
    is_rest_of_filter = node.value is None and _FILTER_OPERATOR.search(name)
    hint = "inside { }, a comma ends the value; quote the whole filter" if is_rest_of_filter else suggest(name, options)
    return UnknownKey(f'unknown key "{name:.60}"', hint, redacted="unknown key", place=node.head)


def read_record(options: Mapping[str, Option], node: Node, problems: list[Problem]) -> Settings:
    """Read a map of options. Unlike `Shape.read`, this returns the good options even if others have problems."""
    settings = Settings(node.head)
    if not isinstance(node.value, dict | None):
        problems.append(NotAMap("expected a map of options", suggest("", options), place=node.place))
        return settings
    unknown_keys = 0
    for name, child in (node.value or {}).items():
        if name not in options:
            if (unknown_keys := unknown_keys + 1) <= _MOST_UNKNOWN_KEYS:
                problems.append(_unknown_key(name, child, options))
            continue
        settings.places[name] = child.head
        problems_before = len(problems)
        value = options[name].shape.read(child, problems)
        if value is not None:
            settings.values[name] = value
        for problem in problems[problems_before:]:
            if isinstance(problem, UnexpectedValue):
                problem.name_option(name)
    for name, option in options.items():
        if option.required and name not in settings.places:
            problems.append(RedactableProblem(f'"{name}" is missing', option.help, place=node.head))
    return settings


def record(options: Mapping[str, Option]) -> Shape:
    """A map with a fixed set of keys, read as Settings."""
    schema = {
        "type": "object",
        "properties": {name: {"description": option.help, **option.shape.schema} for name, option in options.items()},
        "required": [name for name, option in options.items() if option.required],
        "additionalProperties": False,
    }
    return Shape("a map", (dict,), lambda node, problems: read_record(options, node, problems), schema)
