"""A source with its targets, and what is read at that hook."""

from __future__ import annotations

from typing import Any

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, Option, Settings, Shape
from perfbpfd.config.columns import EXPRESSION, LABELS
from perfbpfd.config.expressions import parse_filter
from perfbpfd.config.spec import HookSpec, Targets
from perfbpfd.sources import sources
from perfbpfd.sources.base import MAX_SITES, Source

MAX_KEY_PARTS = 4


def _targets(source: Source) -> Shape:
    one = source.target()
    listed = shapes.one_or_more(one, MAX_SITES)
    first = shapes.record({"any": Option(shapes.list_of(one, 16, least=1), "The first of these that works", True)})

    def convert(node: Node, problems: list[Problem]) -> Any:
        if isinstance(node.value, dict) and ("any" in node.value or dict not in one.accepts):
            record = first.read(node, problems)
            return record and Targets(source.name, record.values["any"], True, node.head)
        names = listed.read(node, problems)
        return names and Targets(source.name, tuple(dict.fromkeys(names)), False, node.head)

    return Shape(listed.expected, (str, list, dict), convert, {"anyOf": [listed.schema, first.schema]})


SOURCE_OPTIONS = {name: Option(_targets(source), source.help) for name, source in sorted(sources().items())}
KEY = Option(shapes.one_or_more(EXPRESSION, MAX_KEY_PARTS), "What joins a start to its end; by default the thread")
END_OPTIONS = {
    **SOURCE_OPTIONS,
    "filter": Option(shapes.scalar("a filter", parse_filter), "Which hits to record: `,` is AND, `||` is OR"),
    "labels": Option(LABELS, "A list of terms, or a map of names to expressions"),
}


def only_one(record: Settings, names: Any, what: str, needed: bool) -> str | None:
    """Which of these keys the record has."""
    given = [name for name in record.places if name in names]
    if len(given) > 1:
        raise Problem(
            f"{given[0]} and {given[1]} are both {what}s",
            "keep one, or make two probes",
            place=record.places[given[1]],
        )
    if needed and not given:
        raise Problem(f"it has no {what}", "add one of: " + ", ".join(names), place=record.place)
    return given[0] if given else None


def end_of(record: Settings, key: Any = ()) -> HookSpec:
    """From a record whose source was read without problem."""
    return HookSpec(
        record.values[str(only_one(record, SOURCE_OPTIONS, "source", needed=True))],
        key=record.values.get("key", key),
        filter_place=record.places.get("filter", record.place),
        **record.pick("filter", "labels"),
    )


def _until(record: Settings, _: Place) -> HookSpec:
    return end_of(record)


UNTIL = shapes.then(shapes.record({**END_OPTIONS, "key": KEY}), _until)
