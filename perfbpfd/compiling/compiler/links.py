"""Joins the many sites of a wide glob into a few hooks, each of which one multi-link attaches.

The kernel waits for several grace periods whenever a perf event of a probe is closed, but only once for a whole link.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from perfbpfd.compiling.compiler.plan import Hook, SiteHooks
from perfbpfd.probes.sources.base import WIDE_GLOB


def _joined_hook(hooks: Sequence[Hook], number: int) -> Hook:
    """One hook for several with the same code. Its program learns each site's id from the link, as its cookie."""
    first = hooks[0]
    kind = first.point.multi_link
    assert kind
    places = tuple(
        {(hook.point.identity, hook.site_id): (hook.point.multi_place, hook.site_id) for hook in hooks}.values()
    )
    point = replace(
        first.point,
        identity=f"{kind.name}:{kind.scope}:{number}",
        open_event=None,
        open_link=partial(kind.open, places),
        attach_type=kind.attach_type,
        linked_places=places,
    )
    return replace(first, point=point, site_id=0)


def _joined(members: Sequence[SiteHooks]) -> SiteHooks:
    alike: dict[tuple[bool, object, str], list[Hook]] = defaultdict(list)
    for hook in (hook for member in members for hook in member.hooks):
        alike[not hook.is_end, hook.point.multi_link, hook.body].append(hook)
    # As for one site, the ends are attached before the starts.
    ordered = sorted(alike.items(), key=lambda item: item[0][0])
    hooks = tuple(_joined_hook(hooks, number) for number, (_, hooks) in enumerate(ordered))
    return replace(members[0], function=f"{len(members)} functions", hooks=hooks, members=tuple(members))


def with_links(groups: Iterable[SiteHooks]) -> list[SiteHooks]:
    """The same groups, but with one for all those in the kernel or in one file that can share links."""
    result, by_scope = [], defaultdict(list)
    for group in groups:
        kinds = [hook.point.multi_link for hook in group.hooks]
        if kinds[0] and all(kinds):
            by_scope[kinds[0].scope].append(group)
        else:
            result.append(group)
    for members in by_scope.values():
        result += [_joined(members)] if sum(len(member.hooks) for member in members) >= WIDE_GLOB else members
    return result
