"""The options `profile` and `sample`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from perfbpfd.base import shapes
from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.probes.config.spec import ProbeSpec, ProfileSpec
from perfbpfd.probes.language import syntax
from perfbpfd.probes.sources import sources

# Each of the kernel's stacks takes its memory from the start, and the others only as they come.
_KERNEL_STACKS, _USER_STACKS = 4096, 16384
_STACKS = shapes.one_or_more(shapes.choice("user", "kernel"), most=2)
_OPTIONS = {
    "stacks": Option(_STACKS, "Which stacks: user, kernel or both", required=True),
    "max_stacks": Option(shapes.whole(1, 1_000_000), "Stacks beyond this many land in [overflow]"),
}


def _profile(place: Place, stacks: Sequence[str], max_stacks: int = 0) -> ProfileSpec:
    has_user = "user" in stacks
    return ProfileSpec(
        has_user, "kernel" in stacks, max_stacks or (_USER_STACKS if has_user else _KERNEL_STACKS), place
    )


PROFILE = Option(
    shapes.either(
        shapes.then(shapes.record(_OPTIONS), lambda settings, place: _profile(place, **settings.values)),
        shapes.then(_STACKS, lambda stacks, place: _profile(place, stacks)),
    ),
    "Keep the stacks of its hits, weighted by its measure: [user, kernel]",
)
SAMPLE = Option(shapes.whole(1, 1_000_000), "An event and a stack for only one hit in so many; metrics stay exact")


def stack_problems(spec: ProbeSpec, settings: Settings) -> Iterator[Problem]:
    """What a probe with a source asks of stacks, and no kernel could give."""
    if "sample" in settings.values and not (spec.profile or spec.event_fields):
        hint = "metrics count every hit; remove it"
        yield Problem(
            "sample is for `events` and `profile`, and there is neither", hint, place=settings.places["sample"]
        )
    at_ends = [column for column in spec.event_fields[len(spec.events) :] if "ustack" in syntax.terms(column.value)]
    has_own = any("ustack" in syntax.terms(column.value) for column in spec.events)
    if spec.may_end_elsewhere and at_ends and (has_own or (spec.profile and spec.profile.has_user)):
        message = "with a `key`, a hit can have the user stack of its start or of its end, but not both"
        yield Problem(message, "remove this one, or make two probes", place=at_ends[0].place)
    in_user_code = all(sources()[targets.source].is_in_user_code for targets in spec.targets)
    if spec.profile and not spec.profile.has_user and in_user_code:
        yield Problem("a hook in a program has no kernel stack", "write profile: [user]", place=spec.profile.place)
