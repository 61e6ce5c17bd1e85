"""hex(): a number, or the bytes of an array, in hexadecimal."""

from __future__ import annotations

from dataclasses import replace

from perfbpfd.base.errors import mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.plain import Address
from perfbpfd.probes.language import nodes
from perfbpfd.probes.language.access import Types, need_number, typed
from perfbpfd.probes.language.layout import WORD, round_up
from perfbpfd.probes.language.types import UINT64, Array, Int
from perfbpfd.probes.language.values import Names, Printer, Shown, Value

_LONGEST_ARRAY = 256


@frozen
class HexBytes(Printer):
    """Prints the first `length` bytes, with two digits for each."""

    kind = "hex_bytes"
    length: int

    def show(self, raw: bytes, names: Names) -> Shown:
        return raw[: self.length].hex()

    def encode(self, word: str) -> bytes | None:
        try:
            return bytes.fromhex(word) if len(word) == 2 * self.length else None
        except ValueError:
            return None


def _capture(types: Types, value: Value) -> Value:
    """A negative number prints with as many digits as its type has."""
    type_ = value.type
    if isinstance(type_, Array) and not value.is_bytes:
        if not 0 < type_.size <= _LONGEST_ARRAY:
            raise mismatch(f"hex() takes an array of 1 to {_LONGEST_ARRAY} bytes, and this is {type_.spelling}")
        return Value(type_, nodes.LoadBytes(round_up(type_.size, WORD), value.word, type_.size), HexBytes(type_.size))
    word = need_number(value, "hex()").word
    return typed(word, replace(type_, signed=False, enumerators=()) if isinstance(type_, Int) else UINT64)


DECODERS = [Decoder("hex", Address(), _capture, prints_names=False)]
