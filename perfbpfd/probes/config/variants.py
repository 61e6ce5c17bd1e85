"""The forms that a probe can take, when one alternative is chosen from each of its `any`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.config.spec import HookSpec, ProbeSpec, ProgramSpec, Targets

_MOST_VARIANTS = 256


@frozen
class Choice:
    """One alternative: the number of the hook that it is for, its own number there, and how it is shown."""

    hook: int
    position: int
    text: str


@frozen
class Variant:
    """A probe with no `any` left in it, and the choices that led to it."""

    spec: ProbeSpec
    choices: tuple[Choice, ...]

    def choice_for(self, hook: int) -> Choice | None:
        """The alternative that was chosen for the hook of this number, if it has several."""
        return next((choice for choice in self.choices if choice.hook == hook), None)


def _target_choices(hook: int, targets: Targets) -> list[tuple[Targets, Choice | None]]:
    """The alternatives of `SOURCE: {any: [...]}`, or else the targets as they are."""
    if not targets.first:
        return [(targets, None)]
    return [
        (replace(targets, names=(name,), first=False), Choice(hook, position, name))
        for position, name in enumerate(targets.names)
    ]


def _hook_choices(number: int, hook: HookSpec) -> list[tuple[HookSpec, Choice | None]]:
    """The alternatives of either form of `any`, or else the hook as it is."""
    if not hook.alternatives:
        return [(replace(hook, targets=targets), choice) for targets, choice in _target_choices(number, hook.targets)]
    if len(hook.alternatives) == 1:
        return [(hook.alternatives[0], None)]
    sources_differ = len({each.targets.source for each in hook.alternatives}) > 1
    all_targets = hook.all_targets
    choices: list[tuple[HookSpec, Choice | None]] = []
    for position, each in enumerate(hook.alternatives):
        text = ",".join(each.targets.names)
        if sources_differ:
            text = f"{each.targets.source}:{text}"
        if all_targets.count(each.targets) > 1:
            text += f" (alternative {position + 1})"
        choices.append((each, Choice(number, position, text)))
    return choices


def _generated_variants(spec: ProbeSpec) -> Iterator[Variant]:
    for chosen in itertools.product(*itertools.starmap(_hook_choices, enumerate(spec.hooks))):
        start, *ends = (hook for hook, _ in chosen)
        until = replace(ends[0], key=ends[0].key or start.key) if ends else None
        plain = replace(spec, body=start, release=until) if spec.release else replace(spec, body=start, until=until)
        yield Variant(plain, tuple(choice for _, choice in chosen if choice))


def _program_variants(spec: ProbeSpec, program: ProgramSpec) -> Iterator[Variant]:
    functions = [function for function, _ in program.hooks]
    for chosen in itertools.product(*itertools.starmap(_target_choices, enumerate(spec.targets))):
        body = replace(program, hooks=tuple(zip(functions, (targets for targets, _ in chosen), strict=True)))
        yield Variant(replace(spec, body=body), tuple(choice for _, choice in chosen if choice))


def variants(spec: ProbeSpec) -> Iterator[Variant]:
    """Each form of the probe, in the order in which to try them."""
    every = _program_variants(spec, spec.body) if isinstance(spec.body, ProgramSpec) else _generated_variants(spec)
    return itertools.islice(every, _MOST_VARIANTS)
