"""inet(): an IPv4 or IPv6 address in network order."""

from __future__ import annotations

import socket

from perfbpfd.base.errors import mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.decoders.base import Decoder
from perfbpfd.language.access import Types, load, typed
from perfbpfd.language.nodes import LoadBytes
from perfbpfd.language.types import UINT32, Array, Int, pointed_to
from perfbpfd.language.values import Names, Printer, Shown, Value

_IPV4_SIZE = 4
_IPV6_SIZE = 16
_IPV6_TYPE = Array(UINT32, 4, "an IPv6 address")


def _packed(family: int, word: str) -> bytes | None:
    try:
        return socket.inet_pton(family, word)
    except (OSError, ValueError):
        return None


@frozen
class Inet(Printer):
    """Prints a word as an IPv4 address, and bytes by their length."""

    kind = "inet"

    def show(self, raw: int | bytes, names: Names) -> Shown:
        packed = (raw & 0xFFFFFFFF).to_bytes(_IPV4_SIZE, "little") if isinstance(raw, int) else raw
        return socket.inet_ntop(socket.AF_INET if len(packed) == _IPV4_SIZE else socket.AF_INET6, packed)

    def constant(self, word: str) -> int | None:
        packed = _packed(socket.AF_INET, word)
        return int.from_bytes(packed, "little") if packed else None

    def encode(self, word: str) -> bytes | None:
        return _packed(socket.AF_INET6, word)


def _capture(types: Types, value: Value) -> Value:
    if isinstance(value.type, Int) and value.type.size >= _IPV4_SIZE:
        return typed(value.word, UINT32)
    size = pointed_to(value.type).size
    if value.is_bytes or size not in (_IPV4_SIZE, _IPV6_SIZE):
        raise mismatch(
            f"inet() needs 4 or 16 bytes, and this is {value.type.spelling}",
            "for an untyped pointer, use .as(in_addr) or .as(in6_addr)",
        )
    if size == _IPV4_SIZE:
        return load(value.word, UINT32)
    return Value(_IPV6_TYPE, LoadBytes(_IPV6_SIZE, value.word))


DECODERS = [Decoder("inet", Inet(), _capture)]
