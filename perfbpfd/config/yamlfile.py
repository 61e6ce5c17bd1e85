"""A YAML file as nodes that know their lines, read within limits."""

from __future__ import annotations

import codecs
import os
import stat
from dataclasses import replace
from typing import Any

import yaml

from perfbpfd.base.errors import Place, Problem
from perfbpfd.base.shapes import Node

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
# Counted after aliases are expanded.
MAX_NODES = 100_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_QUOTE = "quote a value that starts with * or &, holds ': ' or ' #', or holds [ ] { } inside { } or [ ]"


def read_text(path: str) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, with any line ends."""
    try:
        if stat.S_ISDIR(os.stat(path).st_mode):
            raise Problem("this is a folder, and a file is needed", place=Place(path))
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise Problem(
            f"cannot read it: {error.strerror}", "check the path and its permissions", place=Place(path)
        ) from None
    if len(raw) > MAX_BYTES:
        raise Problem(f"it is larger than {MAX_BYTES >> 20} MiB", "split it into a folder of files", place=Place(path))
    unmarked = "utf-16-be" if raw[:1] == b"\0" else "utf-16-le" if raw[1:2] == b"\0" else "utf-8-sig"
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), unmarked)
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        place = Place(path, raw.count(b"\n", 0, error.start) + 1)
        raise Problem("this line is not valid UTF-8 or UTF-16", "save the file as UTF-8", place=place) from None


class _Composer:
    """Builds from the parser's events, so that a limit stops the work before it is done."""

    def __init__(self, text: str, path: str, problems: list[Problem]) -> None:
        self._events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._path = path
        self._problems = problems
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._count = 0

    def document(self) -> Node:
        roots = [
            self._node(next(self._events), 0) for event in self._events if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise Problem(
                "a second YAML document begins here", "remove the ---, or use two files", place=roots[1].place
            )
        return roots[0] if roots else Node(None, Place(self._path, 1))

    def _node(self, event: Any, depth: int) -> Node:
        place = Place(self._path, event.start_mark.line + 1)
        before = self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise Problem(
                    f"*{event.anchor} reads as a YAML alias, and there is no such anchor", _QUOTE, place=place
                )
            node, size = self._anchors[event.anchor]
            self._grow(size, place)
            return node
        self._grow(1, place)
        if depth > MAX_DEPTH:
            raise Problem(f"nested more than {MAX_DEPTH} deep", "flatten it", place=place)
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            raise Problem(
                f"the YAML tag {event.tag} is not understood", "quote a value that starts with !", place=place
            )
        if isinstance(event, yaml.ScalarEvent):
            empty = not event.style and event.value in ("", "~", "null", "Null", "NULL")
            node = Node(None if empty else event.value, place)
        else:
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                children.append(self._node(child, depth + 1))
            node = Node(children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(children), place)
        if event.anchor:
            self._anchors[event.anchor] = node, self._count - before
        return node

    def _grow(self, size: int, place: Place) -> None:
        self._count += size
        if self._count > MAX_NODES:
            raise Problem(f"more than {MAX_NODES:,} values, with aliases expanded", "split the file", place=place)

    def _mapping(self, children: list[Node]) -> dict[str, Node]:
        found: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key.value, str):
                self._problems.append(Problem("a key must be plain text", "quote it", place=key.place))
            elif key.value == "<<":
                for source in value.value if isinstance(value.value, list) else [value]:
                    if isinstance(source.value, dict):
                        merged = {**source.value, **merged}
                    else:
                        self._problems.append(Problem("<< merges only maps", place=key.place))
            elif key.value in found:
                hint = f"it is also on line {found[key.value].head.line}; remove or rename one"
                self._problems.append(Problem(f'the key "{key.value:.60}" is repeated', hint, place=key.place))
            else:
                found[key.value] = replace(value, key_place=key.place)
        return {**merged, **found}


def parse(text: str, path: str, problems: list[Problem]) -> Node:
    """Raises the problem that stops the reading; adds the others to the list."""
    try:
        return _Composer(text, path, problems).document()
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        mark = error.context_mark if error.context_mark and "simple key" in str(error.context) else error.problem_mark
        line = min(mark.line + 1, len(lines)) if mark else 1
        strays = {"\t": "indent with spaces, not tabs", "\xa0": "a no-break space is near; type a plain one"}
        near = "".join(lines[max(line - 2, 0) : line])
        hint = next((text for char, text in strays.items() if char in near), f"check the indentation, and {_QUOTE}")
        raise Problem(f"not valid YAML: {error.problem}", hint, place=Place(path, line)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        line = text.encode(errors="replace").count(b"\n", 0, getattr(error, "position", 0)) + 1
        raise Problem("not valid YAML: it holds a control character", "remove it", place=Place(path, line)) from None
