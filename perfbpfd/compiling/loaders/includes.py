"""The files that a user's program includes."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.config.spec import ProgramSpec

_PLAIN_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?P<opening>[<"])(?P<name>.*?)[>"]', re.MULTILINE)
# Every way of depending on another file, such as `#include SOME_MACRO` and `#include_next`.
_ANY_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:include|import|embed)|__has_include", re.MULTILINE)


@frozen
class Include:
    """One `#include "name"` or `#include <name>`."""

    name: str
    is_quoted: bool
    line: int

    @property
    def is_of_bcc(self) -> bool:
        """Whether the header is one of those that are built into bcc."""
        return not self.is_quoted and self.name.startswith("bcc/")

    @property
    def is_of_kernel(self) -> bool:
        return not self.is_quoted and not self.is_of_bcc


def includes_in(text: str) -> Iterator[Include]:
    for found in _PLAIN_INCLUDE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        yield Include(found["name"], is_quoted=found["opening"] == '"', line=line)


def includes_anything(text: str) -> bool:
    return _ANY_INCLUDE.search(text) is not None


def _beside(file: str, name: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(file)), name)


def with_absolute_includes(program: ProgramSpec) -> str:
    """The program's text, with its own headers named in full. bcc gets only the text, and not its folder."""

    def absolute(found: re.Match[str]) -> str:
        path = _beside(program.path, found["name"])
        return f'#include "{path}"' if found["opening"] == '"' and os.path.exists(path) else found[0]

    return _PLAIN_INCLUDE.sub(absolute, program.text)


def is_self_contained(program: ProgramSpec) -> bool:
    """Whether the spec holds the present text of all that the program includes, apart from bcc's own headers.

    Only then does an unchanged spec mean unchanged code.
    """
    to_scan = [(program.path, program.text)]
    seen = set()
    while to_scan:
        file, text = to_scan.pop()
        includes = list(includes_in(text))
        if len(includes) != len(_ANY_INCLUDE.findall(text)) or any(include.is_of_kernel for include in includes):
            return False
        for path in (_beside(file, include.name) for include in includes if include.is_quoted):
            if os.path.realpath(path) in seen:
                continue
            seen.add(os.path.realpath(path))
            header = _text_of(path)
            if header is None or header not in program.headers:
                return False
            to_scan.append((path, header))
    return True


def _text_of(path: str) -> str | None:
    try:
        return Path(path).read_bytes().decode() if os.path.isfile(path) else None
    except (OSError, ValueError):  # Then nothing is known about it, and the compiler tells the user if that matters.
        return None
