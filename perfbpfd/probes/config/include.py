"""`include`: the bundled probes that a configuration names, with the user's changes to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Node
from perfbpfd.probes import catalog
from perfbpfd.probes.config import yamlfile
from perfbpfd.probes.config.metrics import RECORDING_OPTIONS
from perfbpfd.probes.config.probe import KINDS
from perfbpfd.probes.config.top_level import TOP_OPTIONS

_SHARED_WITH_COMPANIONS = ("filter", "labels", "only", "max_series", "expire", "max_rate", "required")


def expand_default(names: Iterable[str]) -> list[str]:
    """The probes that these names stand for, each once."""
    expanded: list[str] = []
    for name in names:
        expanded += catalog.DEFAULT if name == "default" else [name]
    return list(dict.fromkeys(expanded))


def bundled_nodes(name: str, problems: list[Problem]) -> dict[str, Node]:
    """The options of a bundled probe and then of its companions, as its file in the catalog gives them."""
    path = catalog.bundled()[name]
    root = yamlfile.parse(path.read_bytes(), str(path), problems)
    nodes: dict[str, Node] = shapes.read_record(TOP_OPTIONS, root, problems).values["probes"]
    return nodes


def _for_companion(of_leader: Node | None, own: Node | None) -> Node | None:
    """The user's entry for a companion, with those options of its leader's entry that hold for both."""
    if not (of_leader and isinstance(of_leader.value, dict)) or (own and not isinstance(own.value, dict | None)):
        return own
    shared = {name: node for name, node in of_leader.value.items() if name in _SHARED_WITH_COMPANIONS}
    return replace(own or of_leader, value=shared | (own.value if own and isinstance(own.value, dict) else {}))


def with_users_entries(bundled: Mapping[str, Node], own: Mapping[str, Node]) -> dict[str, tuple[Node, Node | None]]:
    """Each probe of one file in the catalog, with the user's entry for it.

    A user who gives the first another source or measure has made another probe of it, which has no companions.
    """
    leader, *companions = bundled
    entries = {leader: own.get(leader)}
    if overridden_options(own.get(leader)).isdisjoint((*KINDS, *RECORDING_OPTIONS)):
        entries |= {name: _for_companion(own.get(leader), own.get(name)) for name in companions}
    return {name: (bundled[name], entry) for name, entry in entries.items()}


def override(bundled: Node, own: Node | None) -> Node:
    """Apply the user's options to a bundled probe's, one by one.

    Any source replaces the bundled source, any measure replaces the bundled measure, and null removes an option.
    """
    if own is None or own.value is None:
        return bundled
    if not isinstance(own.value, dict) or not isinstance(bundled.value, dict):
        return own
    replaced = set(own.value)
    for alternatives in (KINDS, RECORDING_OPTIONS):
        if not own.value.keys().isdisjoint(alternatives):
            replaced.update(alternatives)
    # Where a bundled probe's filter stands in its alternatives, there is no shared one, and null leaves it at that.
    removable = {*bundled.value, "filter"}
    removed = {name for name, node in own.value.items() if node.value is None and name in removable}
    kept = {name: node for name, node in bundled.value.items() if name not in replaced}
    given = {name: node for name, node in own.value.items() if name not in removed}
    return replace(own, value={**kept, **given})


def overridden_options(own: Node | None) -> frozenset[str]:
    """The names of the options that the user's entry replaces or removes."""
    return frozenset(own.value if own and isinstance(own.value, dict) else ())
