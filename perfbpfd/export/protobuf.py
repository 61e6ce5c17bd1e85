"""The fields of a Protocol Buffers message, in its wire format. A message is its fields, one after another."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from perfbpfd.base.quantities import U64

_VARINT, _WITH_LENGTH = 0, 2


@functools.lru_cache(maxsize=1 << 14)
def _varint(value: int) -> bytes:
    encoded, value = bytearray(), value & U64
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def nested(field: int, *parts: bytes) -> bytes:
    """A string, or a message with these fields."""
    content = b"".join(parts)
    return _varint(field << 3 | _WITH_LENGTH) + _varint(len(content)) + content


def numbers(field: int, values: Iterable[int]) -> bytes:
    return nested(field, *map(_varint, values))
