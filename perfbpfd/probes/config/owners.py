"""`owner_labels`: other labels of the same owner in place of the bundled probes' `unit`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from perfbpfd.base.shapes import Node

_UNIT = "unit"
_WORD_UNIT = re.compile(rf"\b{_UNIT}\b")


def _labels_with(labels: Node, owners: Sequence[str]) -> Node:
    """The label is `unit`, or one such as `by_unit`. Its expression has the term or the decoder of that name."""
    if isinstance(labels.value, list):
        labels = replace(labels, value={str(term.value): term for term in labels.value})
    assert isinstance(labels.value, dict)
    changed: dict[str, Node] = {}
    for name, node in labels.value.items():
        if name.rpartition("_")[2] != _UNIT or not _WORD_UNIT.search(str(node.value)):
            changed[name] = node
            continue
        for owner in owners:
            changed[name.removesuffix(_UNIT) + owner] = replace(node, value=_WORD_UNIT.sub(owner, str(node.value)))
    return replace(labels, value=changed)


def with_owner_labels(node: Node, owners: Sequence[str]) -> Node:
    """A bundled probe's options, or a part of them, with these labels wherever it has `unit`."""
    if isinstance(node.value, list):
        return replace(node, value=[with_owner_labels(item, owners) for item in node.value])
    if not isinstance(node.value, dict):
        return node
    options = {}
    for name, child in node.value.items():
        if name == "labels":
            options[name] = _labels_with(child, owners)
        elif name == "help":
            options[name] = replace(child, value=_WORD_UNIT.sub("owner", str(child.value)))
        else:
            options[name] = with_owner_labels(child, owners)
    return replace(node, value=options)
