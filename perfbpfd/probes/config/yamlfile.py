"""Reads a YAML file into nodes that know their lines, within limits on its size and depth.

Nobody knows yet, while a file is being parsed, whether it holds passwords. So every problem here is redactable,
and only a repeated key is ever quoted.
"""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from typing import Any

import yaml

from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node, RedactableProblem

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# Counted after aliases are expanded.
MAX_NODES = 100_000

# The loader written in C is much faster, but PyYAML may have been built without it.
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD_TAGS = (":str", ":int", ":float", ":bool", ":map", ":seq")
_NULL_WORDS = ("", "~", "null", "Null", "NULL")
_MERGE_KEY = "<<"
_QUOTING_HINT = "quote a value that starts with * & ! % or @, holds ': ' or ' #', or holds [ ] { } inside { } or [ ]"
# Text that slips in unnoticed, and the hint to give if it is near a syntax error.
_STRAY_TEXT_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "a no-break space is near; type a plain one",
    "```": "remove the lines of ``` that were copied with the text",
}


def path_beside(place: Place, path: str) -> str:
    """Resolve a path that was written at `place`: it is relative to the folder of that file."""
    return os.path.join(os.path.dirname(place.file), path)


def read_text(path: str) -> str:
    """Read a file in UTF-8 or UTF-16, with or without a byte order mark, and with any line ends."""
    place = Place(path)
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except IsADirectoryError:
        raise RedactableProblem("this is a folder, and a file is needed", place=place) from None
    except OSError as error:
        hint = "check the path and its permissions"
        raise RedactableProblem(f"cannot read it: {error.strerror}", hint, place=place) from None
    if len(raw) > MAX_BYTES:
        hint = "split it into a folder of files"
        raise RedactableProblem(f"it is larger than {MAX_BYTES >> 20} MiB", hint, place=place)
    try:
        # YAML and JSON tell a file's encoding by the same rules.
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        place = Place(path, raw.count(b"\n", 0, error.start) + 1)
        hint = "save the file as UTF-8"
        raise RedactableProblem("this line is not valid UTF-8 or UTF-16", hint, place=place) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


class _TreeBuilder:
    """Builds nodes from the parser's events, so that a limit stops the work before all of it is done."""

    def __init__(self, text: str, path: str, problems: list[Problem]) -> None:
        self._events = yaml.parse(text, Loader=_LOADER)
        self._path = path
        self._problems = problems
        # For each anchor, its node and the number of nodes in that.
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._node_count = 0

    def document(self) -> Node:
        """The root of the file's only document. Empty documents, as after a closing ---, are ignored."""
        roots = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                root = self._node(next(self._events), depth=0)
                if root.value is not None:
                    roots.append(root)
        if len(roots) > 1:
            hint = "remove the ---, or use two files"
            raise RedactableProblem("a second YAML document begins here", hint, place=roots[1].place)
        return roots[0] if roots else Node(None, Place(self._path, 1))

    def _node(self, event: Any, depth: int) -> Node:
        """The node that begins with this event."""
        place = Place(self._path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._aliased_node(str(event.anchor), place)
        count_before = self._node_count
        self._count_nodes(1, place)
        if depth > MAX_DEPTH:
            raise RedactableProblem(f"nested more than {MAX_DEPTH} deep", "flatten it", place=place)
        if event.tag and not event.tag.endswith(_STANDARD_TAGS):
            hint = "quote a value that starts with !"
            raise RedactableProblem("this YAML tag is not understood", hint, place=place)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _NULL_WORDS
            node = Node(None if is_null else event.value, place)
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            node = Node(children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children), place)
        if event.anchor:
            self._anchors[event.anchor] = node, self._node_count - count_before
        return node

    def _aliased_node(self, anchor: str, place: Place) -> Node:
        if anchor not in self._anchors:
            message = "a value that starts with * reads as a YAML alias, and there is no such anchor"
            raise RedactableProblem(message, _QUOTING_HINT, place=place)
        node, size = self._anchors[anchor]
        self._count_nodes(size, place)
        return node

    def _count_nodes(self, more: int, place: Place) -> None:
        self._node_count += more
        if self._node_count > MAX_NODES:
            message = f"more than {MAX_NODES:,} values, with aliases expanded"
            raise RedactableProblem(message, "split the file", place=place)

    def _mapping(self, keys_and_values: list[Node]) -> dict[str, Node]:
        """A map's entries. Its own win over those that << merges in, and of those the earlier win."""
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if not isinstance(key.value, str):
                self._problems.append(RedactableProblem("a key must be plain text", "quote it", place=key.place))
            elif key.value == _MERGE_KEY:
                sources = value.value if isinstance(value.value, list) else [value]
                for source in sources:
                    if isinstance(source.value, dict):
                        merged = {**source.value, **merged}
                    else:
                        self._problems.append(RedactableProblem("<< merges only maps", place=key.place))
            elif key.value in own:
                self._problems.append(
                    RedactableProblem(
                        f'the key "{key.value:.60}" is repeated',
                        f"it is also on line {own[key.value].head.line}; remove or rename one",
                        redacted="this key is repeated",
                        place=key.place,
                    )
                )
            else:
                own[key.value] = replace(value, key_place=key.place)
        return {**merged, **own}


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, path: str) -> Problem:
    lines = text.split("\n")
    # A key without its colon is noticed only on a later line. The context says where the key began.
    lacks_colon = error.context_mark and "simple key" in str(error.context)
    mark = error.context_mark if lacks_colon else error.problem_mark
    line = min(mark.line + 1, len(lines)) if mark else 1
    nearby = "".join(lines[max(line - 2, 0) : line])
    hints = [hint for stray, hint in _STRAY_TEXT_HINTS.items() if stray in nearby]
    hint = hints[0] if hints else f"check the indentation, and {_QUOTING_HINT}"
    detail = str(error.problem)
    if _LOADER is yaml.SafeLoader:
        # The loader written in C has fixed messages, but this one quotes the text that it met.
        detail = re.sub(r"""['"].*""", "...", detail, flags=re.DOTALL)
    return RedactableProblem(f"not valid YAML: {detail}", hint, place=Place(path, line))


def parse(text: str, path: str, problems: list[Problem]) -> Node:
    """Parse one document. A problem that stops the parsing is raised, and the others are added to `problems`."""
    try:
        return _TreeBuilder(text, path, problems).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error, text, path) from None
    except (yaml.YAMLError, UnicodeError) as error:
        line = text.encode(errors="replace").count(b"\n", 0, getattr(error, "position", 0)) + 1
        message = "not valid YAML: it holds a control character"
        raise RedactableProblem(message, "remove it", place=Place(path, line)) from None
