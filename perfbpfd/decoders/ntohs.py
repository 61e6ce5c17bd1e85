"""ntohs(): a 16-bit number in network order, such as a port."""

from __future__ import annotations

from dataclasses import dataclass

from perfbpfd.decoders.base import Decoder, need_number
from perfbpfd.decoders.plain import Number
from perfbpfd.language.code import Code
from perfbpfd.language.types import BUILTIN_INTS
from perfbpfd.language.values import Names, Printer, Shown, Value


@dataclass(frozen=True)
class Swapped(Printer):
    kind = "swapped"

    def show(self, raw: int, names: Names) -> Shown:
        return raw >> 8 & 0xFF | (raw & 0xFF) << 8


def _capture(code: Code, value: Value) -> Value:
    # Swapped in the kernel, so that filters and maps see the port as people write it.
    number = need_number(value, "ntohs()").code
    return Value(BUILTIN_INTS["u16"], code.let(f"__builtin_bswap16({number})"), value.fault, Number())


DECODERS = [Decoder("ntohs", Swapped(), _capture)]
