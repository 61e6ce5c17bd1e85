"""Routes: the templates, such as /users/{id}, to which a label folds paths."""

from __future__ import annotations

import re

from perfbpfd.base.errors import Problem
from perfbpfd.base.quantities import U64

# A route's segments, from the empty one before its first slash. None is any one that is not empty.
Segments = tuple[str | None, ...]
# As a route's last segment, this stands for all the rest of a path.
ALL_THE_REST = "*"
MOST_SEGMENTS = 32
# Programs compare the segments of paths by their hashes. This is the prime of the 64-bit FNV hash.
HASH_FACTOR = 0x100000001B3
_PLACEHOLDER = re.compile(r"\{[^{}]*\}")


def segments_of(route: str) -> Segments:
    """Raises Problem if it is no route."""
    if not route.startswith("/") or re.search(r"[?\s\x00-\x1f]", route):
        raise Problem(f'"{route:.80}" is no route', "write a path without a query, as in /users/{id} or /static/*")
    segments = tuple(None if _PLACEHOLDER.fullmatch(each) else each for each in route.split("/"))
    literal = segments[:-1] if segments[-1] == ALL_THE_REST else segments
    if any(re.search(r"[{}*]", each) or each.startswith(":") for each in literal if each):
        hint = "write {name} for one whole segment, and * as the last for all the rest"
        raise Problem(f'the route "{route:.80}" has a placeholder that cannot be matched', hint)
    if len(segments) > MOST_SEGMENTS:
        raise Problem(f"a route may have {MOST_SEGMENTS - 1} segments", "end it with /*")
    return segments


def hash_of(segment: str) -> int:
    """What HASH_WITH_BYTE in the prelude's folding.h makes of a segment."""
    hashed = 0
    for byte in segment.encode(errors="replace"):
        hashed = ((hashed ^ byte) * HASH_FACTOR | 1) & U64
    return hashed
