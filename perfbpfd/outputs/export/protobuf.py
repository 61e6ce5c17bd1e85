"""The fields of a Protocol Buffers message, in its wire format. A message is its fields, one after another."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable

from perfbpfd.base.quantities import U64

_VARINT, _EIGHT_BYTES, _WITH_LENGTH = 0, 1, 2


@functools.lru_cache(maxsize=1 << 14)
def _varint(value: int) -> bytes:
    encoded, value = bytearray(), value & U64
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))


def number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def zigzag(value: int) -> int:
    """The number that stands for a value in a field of type sint32 or sint64."""
    return value << 1 ^ value >> 63


def double(field: int, value: float) -> bytes:
    return _varint(field << 3 | _EIGHT_BYTES) + struct.pack("<d", value)


def delimited(content: bytes) -> bytes:
    """The bytes, after their length."""
    return _varint(len(content)) + content


def nested(field: int, *parts: bytes) -> bytes:
    """A message with these fields."""
    return _varint(field << 3 | _WITH_LENGTH) + delimited(b"".join(parts))


def text(field: int, value: str) -> bytes:
    return nested(field, value.encode(errors="replace"))


def numbers(field: int, values: Iterable[int]) -> bytes:
    return nested(field, *map(_varint, values))
