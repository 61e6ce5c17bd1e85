"""Reads a YAML file into nodes that know their lines, within limits on its size and depth.

Nobody knows yet, while a file is being parsed, whether it holds passwords. So every problem here is redactable,
and only a repeated key is ever quoted.
"""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import yaml

from perfbpfd.base.errors import ConfigError, Place, Problem
from perfbpfd.base.shapes import Node, RedactableProblem
from perfbpfd.probes.config import files

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# Of one file, and of all the files of a configuration. They are counted after aliases are expanded.
MAX_NODES = 100_000
MAX_NODES_IN_ALL = 500_000

# A long text counts as several values, so that aliases cannot make gigabytes of it.
_CHARACTERS_PER_NODE = 100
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


def read(path: str) -> bytes:
    """The content of a file that is written by hand. Raises Problem."""
    place = Place(path)
    try:
        raw = files.read(path, MAX_BYTES)
    except IsADirectoryError:
        raise RedactableProblem("this is a folder, and a file is needed", place=place) from None
    except OSError as error:
        hint = "check the path and its permissions"
        raise RedactableProblem(f"cannot read it: {error.strerror}", hint, place=place) from None
    if len(raw) > MAX_BYTES:
        hint = "split it into a folder of files"
        raise RedactableProblem(f"it is larger than {MAX_BYTES >> 20} MiB", hint, place=place)
    return raw


def rough_text(raw: bytes) -> str:
    """A file's text, good enough to search. Without its NULs, what is ASCII reads the same in UTF-16 as in UTF-8."""
    return raw.replace(b"\0", b"").decode("utf-8-sig", errors="replace")


class _TreeBuilder:
    """Builds nodes from the parser's events, so that a limit stops the work before all of it is done."""

    def __init__(self, raw: bytes, path: str, problems: list[Problem]) -> None:
        # Unlike the loader written in Python, this one never quotes the file in its messages.
        self._events = yaml.parse(raw, Loader=yaml.CSafeLoader)
        self._reading = files.current()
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
        self._count_nodes(1 + len(getattr(event, "value", "")) // _CHARACTERS_PER_NODE, place)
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
        self._reading.values += more
        if self._reading.values > MAX_NODES_IN_ALL:
            message = f"the configuration's files have more than {MAX_NODES_IN_ALL:,} values together"
            raise ConfigError([Problem(message, "remove some probes", place=place)])

    def _mapping(self, keys_and_values: list[Node]) -> dict[str, Node]:
        """A map's entries. Its own win over those that << merges in, and of those the earlier win."""
        own: dict[str, Node] = {}
        merged: list[dict[str, Node]] = []
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if not isinstance(key.value, str):
                self._problems.append(RedactableProblem("a key must be plain text", "quote it", place=key.place))
            elif key.value == _MERGE_KEY:
                sources = value.value if isinstance(value.value, list) else [value]
                for source in sources:
                    if isinstance(source.value, dict):
                        merged.append(source.value)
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
        return {key: value for entries in (*reversed(merged), own) for key, value in entries.items()}


def _syntax_problem(error: yaml.MarkedYAMLError, text: str, path: str) -> Problem:
    lines = text.splitlines() or [""]
    # A key without its colon is noticed only on a later line. The context says where the key began.
    lacks_colon = error.context_mark and "simple key" in str(error.context)
    mark = error.context_mark if lacks_colon else error.problem_mark
    line = min(mark.line + 1, len(lines)) if mark else 1
    nearby = "".join(lines[max(line - 2, 0) : line])
    hints = [hint for stray, hint in _STRAY_TEXT_HINTS.items() if stray in nearby]
    hint = hints[0] if hints else f"check the indentation, and {_QUOTING_HINT}"
    return RedactableProblem(f"not valid YAML: {error.problem}", hint, place=Place(path, line))


def parse(raw: bytes, path: str, problems: list[Problem]) -> Node:
    """Parse one document, in UTF-8 or in UTF-16 with a byte order mark.

    A problem that stops the parsing is raised, and the others are added to `problems`.
    """
    try:
        return _TreeBuilder(raw, path, problems).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error, rough_text(raw), path) from None
    except yaml.reader.ReaderError as error:
        place = Place(path, raw.count(b"\n", 0, error.position) + 1)
        hint = "save the file as UTF-8, with no control characters"
        raise RedactableProblem(f"not valid YAML: {error.reason}", hint, place=place) from None
