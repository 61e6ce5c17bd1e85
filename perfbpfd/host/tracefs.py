"""Tracepoints' format files. tracefs is only ever read."""

from __future__ import annotations

import re
from dataclasses import dataclass

_FIELD = re.compile(r"field:(.*?)\s*(\w+)(?:\[([^]]*)\])?;\s*offset:(\d+);\s*size:(\d+);\s*signed:(\d)")


@dataclass(frozen=True)
class FormatField:
    """`length` is the text between an array's brackets."""

    declared: str
    name: str
    length: str | None
    offset: int
    size: int
    signed: bool


@dataclass(frozen=True)
class Format:
    id: int
    fields: tuple[FormatField, ...]


def parse_format(text: str) -> Format:
    """Leaves out the common header, which BPF programs may not read."""
    fields = (
        FormatField(match[1], match[2], match[3], int(match[4]), int(match[5]), match[6] == "1")
        for match in _FIELD.finditer(text)
    )
    found = re.search(r"^ID: (\d+)", text, re.MULTILINE)
    return Format(int(found[1]) if found else 0, tuple(field for field in fields if field.offset >= 8))
