"""The format files in tracefs, which describe each tracepoint's record. perfbpfd never writes to tracefs."""

from __future__ import annotations

import re

from perfbpfd.base.frozen import frozen

_FIELD = re.compile(
    r"field:(?P<declared>.*?)\s*(?P<name>\w+)(?:\[(?P<length>[^]]*)\])?;"
    r"\s*offset:(?P<offset>\d+);\s*size:(?P<size>\d+);\s*signed:(?P<signed>\d)"
)
# Every record begins with the same header, which BPF programs may not read.
_COMMON_HEADER_SIZE = 8


@frozen
class FormatField:
    """A field of a tracepoint's record. `declared` is its C type; `length` is the text in an array's brackets."""

    declared: str
    name: str
    length: str | None
    offset: int
    size: int
    signed: bool


@frozen
class Format:
    """A tracepoint's id for perf, and the fields of its record that a program may read."""

    id: int
    fields: tuple[FormatField, ...]


def _field(found: re.Match[str]) -> FormatField:
    return FormatField(
        declared=found["declared"],
        name=found["name"],
        length=found["length"],
        offset=int(found["offset"]),
        size=int(found["size"]),
        signed=found["signed"] == "1",
    )


def parse_format(text: str) -> Format:
    fields = (_field(found) for found in _FIELD.finditer(text))
    readable = tuple(field for field in fields if field.offset >= _COMMON_HEADER_SIZE)
    id_line = re.search(r"^ID: (\d+)", text, re.MULTILINE)
    return Format(int(id_line[1]) if id_line else 0, readable)
