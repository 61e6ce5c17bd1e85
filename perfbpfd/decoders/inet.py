"""inet(): an IPv4 or IPv6 address in network order."""

from __future__ import annotations

import socket
from dataclasses import dataclass

from perfbpfd.base.errors import mismatch
from perfbpfd.decoders.base import Decoder
from perfbpfd.language.code import Code, narrow
from perfbpfd.language.types import UINT32, Array, Int, Pointer
from perfbpfd.language.values import Names, Printer, Shown, Value, any_fault


def _packed(family: int, word: str) -> bytes | None:
    try:
        return socket.inet_pton(family, word)
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class Inet(Printer):
    kind = "inet"

    def show(self, raw: int | bytes, names: Names) -> Shown:
        packed = (raw & 0xFFFFFFFF).to_bytes(4, "little") if isinstance(raw, int) else raw
        return socket.inet_ntop(socket.AF_INET if len(packed) == 4 else socket.AF_INET6, packed)

    def constant(self, word: str) -> int | None:
        packed = _packed(socket.AF_INET, word)
        return int.from_bytes(packed, "little") if packed else None

    def encode(self, word: str) -> bytes | None:
        return _packed(socket.AF_INET6, word)


def _capture(code: Code, value: Value) -> Value:
    if isinstance(value.type, Int) and value.type.size >= 4:
        return Value(UINT32, code.let(narrow(value.code, UINT32)), value.fault)
    size = (value.type.target if isinstance(value.type, Pointer) else value.type).size
    if value.copy or size not in (4, 16):
        raise mismatch(
            f"inet() needs 4 or 16 bytes, and this is {value.type.spelling}",
            "for an untyped pointer, use .as(in_addr) or .as(in6_addr)",
        )
    if size == 4:
        return code.load(value.code, UINT32, value.fault)

    def copy(destination: str, _: int) -> str:
        return any_fault(value.fault, code.let(f"PEEK({destination}, 16, {value.code})"))

    return Value(Array(UINT32, 4, "an IPv6 address"), "", copy=copy, size=16)


DECODERS = [Decoder("inet", Inet(), _capture)]
