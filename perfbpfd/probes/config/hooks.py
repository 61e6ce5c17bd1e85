"""The options of one hook: its source and targets, its filter, its labels and its key, or several such under `any`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, Option, Settings, Shape
from perfbpfd.probes.config.columns import EVENTS, EXPRESSION, LABELS
from perfbpfd.probes.config.expressions import parse_filter, within_limit
from perfbpfd.probes.config.spec import HookSpec, Targets
from perfbpfd.probes.language.syntax import Expr, Filter
from perfbpfd.probes.sources import sources
from perfbpfd.probes.sources.base import MAX_SITES, Source

MAX_KEY_PARTS = 4
MAX_ALTERNATIVES = 16


def _listed_targets_shape(source: Source) -> Shape:
    """One target or a list of them, all of which are hooked."""
    all_of = shapes.one_or_more(source.target(), MAX_SITES)
    return shapes.then(all_of, lambda names, place: Targets(source.name, tuple(dict.fromkeys(names)), place=place))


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


# The hooks that a user's own program may have, and those that any probe may.
_ALL_SOURCES = {name: Option(_targets_shape(source), source.help) for name, source in sorted(sources().items())}
PROGRAM_SOURCE_OPTIONS = {name: option for name, option in _ALL_SOURCES.items() if not sources()[name].is_generated}
SOURCE_OPTIONS = {name: option for name, option in _ALL_SOURCES.items() if not sources()[name].changes_traffic}
KEY = Option(shapes.one_or_more(EXPRESSION, MAX_KEY_PARTS), "What joins a start to its end; by default the thread")
_FILTER = shapes.scalar("a filter", parse_filter)
_READING_OPTIONS = {
    "filter": Option(_FILTER, "Which hits to record: `,` is AND, `||` is OR"),
    "labels": Option(LABELS, "A list of terms, or a map of names to expressions"),
}
_WHEN = Option(_FILTER, "Which hits are ends; the others leave the start waiting")
_OTHER_KERNELS = Option(
    shapes.one_or_more(shapes.pattern("the name of a field or a constant", r"\w{1,200}"), MAX_ALTERNATIVES),
    "Names that this alternative uses and that only some kernels have, so that they are not taken for misspelt",
)
ANY = "any"
# A hook has exactly one of these keys.
HOOK_KINDS = (*SOURCE_OPTIONS, ANY)


def _any_option(**further: Option) -> Option:
    """The option `any`, whose alternatives may have these further options."""
    targets = {
        name: Option(_listed_targets_shape(sources()[name]), option.help) for name, option in SOURCE_OPTIONS.items()
    }
    alternative = shapes.record({**targets, **_READING_OPTIONS, "key": KEY, "other_kernels": _OTHER_KERNELS, **further})
    help_ = "In place of a source: the first of these that works, each a source with its own filter, labels and key"
    return Option(shapes.list_of(alternative, MAX_ALTERNATIVES, least=1), help_)


HOOK_OPTIONS = {**SOURCE_OPTIONS, ANY: _any_option(), **_READING_OPTIONS}
_UNTIL_OPTIONS = {
    **HOOK_OPTIONS,
    ANY: _any_option(when=_WHEN),
    "key": KEY,
    "when": _WHEN,
    "events": Option(EVENTS, "Fields that are read at the end, and added to the probe's events"),
}


def only_one(settings: Settings, names: Collection[str], what: str, needed: bool) -> str | None:
    """Which of these options was given. Two of them are a problem, and so is none if one is `needed`."""
    given = [name for name in settings.places if name in names]
    if len(given) > 1:
        message = f"{given[0]} and {given[1]} are both {what}s"
        hint = "keep one, or put them under `metrics`" if what == "measure" else "keep one, or make two probes"
        raise Problem(message, hint, place=settings.places[given[1]])
    if needed and not given:
        raise Problem(f"it has no {what}", "add one of: " + ", ".join(names), place=settings.place)
    return given[0] if given else None


def targets_of(settings: Settings) -> Targets:
    """The targets of the only source in these settings, which must have been read without a problem."""
    source = only_one(settings, _ALL_SOURCES, "source", needed=True)
    targets: Targets = settings.values[str(source)]
    return targets


def _place_of(option: str, *settings: Settings) -> Place:
    """Where the first of these settings that has the option gives it."""
    return next((each.places[option] for each in settings if option in each.places), settings[-1].place)


def _joined_filter(option: str, settings: Settings, shared: Settings) -> Filter:
    try:
        return within_limit((*settings.values.get(option, ()), *shared.values.get(option, ())))
    except Problem as problem:
        raise problem.at(_place_of(option, settings, shared)) from None


def _alternative(settings: Settings, shared: Settings, shared_key: tuple[Expr, ...]) -> HookSpec:
    """One item of `any`. Its filters are added to the shared ones, and its labels and key go before the shared ones."""
    own_labels, shared_labels = settings.values.get("labels", ()), shared.values.get("labels", ())
    replacing = {column.name: column for column in own_labels}
    labels = [replacing.get(column.name, column) for column in shared_labels]
    labels += [column for column in own_labels if column not in labels]
    return HookSpec(
        targets_of(settings),
        filter=_joined_filter("filter", settings, shared),
        labels=tuple(labels),
        key=settings.values.get("key", shared_key),
        filter_place=_place_of("filter", settings, shared),
        when=_joined_filter("when", settings, shared),
        when_place=_place_of("when", settings, shared),
        **settings.pick("other_kernels"),
    )


def _with_labels_like(first: HookSpec, other: HookSpec) -> HookSpec:
    """The other alternative with its labels in the order of the first's. A metric has the same on every host."""
    names, other_names = ([column.name for column in hook.labels] for hook in (first, other))
    if missing := sorted(set(names) ^ set(other_names)):
        raise Problem(
            f'only some alternatives of `any` have the label "{missing[0]}"',
            "give each alternative the same labels, so that the metric is the same on every host",
            place=other.targets.place,
        )
    return replace(other, labels=tuple(sorted(other.labels, key=lambda column: names.index(column.name))))


def hook_spec(settings: Settings, default_key: tuple[Expr, ...] = ()) -> HookSpec:
    """The hook that these settings describe, without any `events`."""
    key = settings.values.get("key", default_key)
    alternatives: tuple[HookSpec, ...] = ()
    if only_one(settings, HOOK_KINDS, "source", needed=True) == ANY:
        first, *others = (_alternative(each, settings, key) for each in settings.values[ANY])
        alternatives = (first, *(_with_labels_like(first, other) for other in others))
    return HookSpec(
        alternatives[0].targets if alternatives else targets_of(settings),
        labels=alternatives[0].labels if alternatives else settings.values.get("labels", ()),
        key=key,
        filter_place=_place_of("filter", settings),
        when_place=_place_of("when", settings),
        alternatives=alternatives,
        **settings.pick("filter", "when"),
    )


def _until_spec(settings: Settings, _: Place) -> HookSpec:
    hook, events = hook_spec(settings), settings.values.get("events", ())
    return replace(hook, events=events, alternatives=tuple(replace(each, events=events) for each in hook.alternatives))


UNTIL = shapes.then(shapes.record(_UNTIL_OPTIONS), _until_spec)
