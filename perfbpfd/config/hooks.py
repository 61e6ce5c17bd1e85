"""The options of one hook: its source and targets, its filter, its labels and its key."""

from __future__ import annotations

from collections.abc import Collection

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Node, Option, Settings, Shape
from perfbpfd.config.columns import EXPRESSION, LABELS
from perfbpfd.config.expressions import parse_filter
from perfbpfd.config.spec import HookSpec, Targets
from perfbpfd.language.syntax import Expr
from perfbpfd.sources import sources
from perfbpfd.sources.base import MAX_SITES, Source

MAX_KEY_PARTS = 4
MAX_ALTERNATIVES = 16


def _targets_shape(source: Source) -> Shape:
    """What may follow a source's name: one target, a list of them, or `{any: [...]}`."""
    one = source.target()
    all_of = shapes.one_or_more(one, MAX_SITES)
    alternatives = shapes.list_of(one, MAX_ALTERNATIVES, least=1)
    any_of = shapes.record({"any": Option(alternatives, "The first of these that works", required=True)})
    target_may_be_a_map = dict in one.accepts

    def convert(node: Node, problems: list[Problem]) -> Targets | None:
        if isinstance(node.value, dict) and ("any" in node.value or not target_may_be_a_map):
            settings = any_of.read(node, problems)
            return Targets(source.name, settings.values["any"], first=True, place=node.head) if settings else None
        names = all_of.read(node, problems)
        return Targets(source.name, tuple(dict.fromkeys(names)), place=node.head) if names else None

    return Shape(all_of.expected, (str, list, dict), convert, {"anyOf": [all_of.schema, any_of.schema]})


SOURCE_OPTIONS = {name: Option(_targets_shape(source), source.help) for name, source in sorted(sources().items())}
KEY = Option(shapes.one_or_more(EXPRESSION, MAX_KEY_PARTS), "What joins a start to its end; by default the thread")
HOOK_OPTIONS = {
    **SOURCE_OPTIONS,
    "filter": Option(shapes.scalar("a filter", parse_filter), "Which hits to record: `,` is AND, `||` is OR"),
    "labels": Option(LABELS, "A list of terms, or a map of names to expressions"),
}


def only_one(settings: Settings, names: Collection[str], what: str, needed: bool) -> str | None:
    """Which of these options was given. Two of them are a problem, and so is none if one is `needed`."""
    given = [name for name in settings.places if name in names]
    if len(given) > 1:
        message = f"{given[0]} and {given[1]} are both {what}s"
        raise Problem(message, "keep one, or make two probes", place=settings.places[given[1]])
    if needed and not given:
        raise Problem(f"it has no {what}", "add one of: " + ", ".join(names), place=settings.place)
    return given[0] if given else None


def targets_of(settings: Settings) -> Targets:
    """The targets of the only source in these settings, which must have been read without a problem."""
    source = only_one(settings, SOURCE_OPTIONS, "source", needed=True)
    targets: Targets = settings.values[str(source)]
    return targets


def hook_spec(settings: Settings, default_key: tuple[Expr, ...] = ()) -> HookSpec:
    """The hook that these settings describe."""
    return HookSpec(
        targets_of(settings),
        key=settings.values.get("key", default_key),
        filter_place=settings.places.get("filter", settings.place),
        **settings.pick("filter", "labels"),
    )


UNTIL = shapes.then(shapes.record({**HOOK_OPTIONS, "key": KEY}), lambda settings, _: hook_spec(settings))
