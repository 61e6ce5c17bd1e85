"""Warnings that need no kernel, about probes that run but may not say what their author thinks."""

from __future__ import annotations

from collections.abc import Iterator

from perfbpfd.probes.config.spec import HookSpec, ProbeSpec
from perfbpfd.probes.config.variants import variants
from perfbpfd.probes.language import syntax


def _about_part(part: syntax.Expr) -> Iterator[str]:
    match part:
        case syntax.Binary(operator="/" | "%", right=syntax.Constant(number=0)):
            yield f"{part} divides by zero, so it never has a value"


def _share_a_hook(start: HookSpec, end: HookSpec) -> bool:
    return start.targets.source == end.targets.source and not set(start.targets.names).isdisjoint(end.targets.names)


def _about_variant(spec: ProbeSpec) -> Iterator[str]:
    for expr in spec.expressions():
        for part in syntax.walk(expr):
            yield from _about_part(part)
    if spec.until and spec.until.filter and not spec.until.when and _share_a_hook(spec.hooks[0], spec.until):
        yield (
            "`until` is on the start's own hook, so its filter discards the start at the first hit that fails it; "
            "to wait for a hit that passes, write `when` in place of `filter`"
        )


def spec_cautions(spec: ProbeSpec) -> list[str]:
    """The warnings about any form of a probe."""
    return list(dict.fromkeys(warning for variant in variants(spec) for warning in _about_variant(variant.spec)))
