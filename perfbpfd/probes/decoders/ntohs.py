"""ntohs(): a 16-bit number in network order, such as a port."""

from __future__ import annotations

from perfbpfd.base.frozen import frozen
from perfbpfd.probes.decoders.base import Decoder
from perfbpfd.probes.decoders.plain import Number
from perfbpfd.probes.language.access import Types, need_number
from perfbpfd.probes.language.nodes import SwapBytes16
from perfbpfd.probes.language.types import BUILTIN_INTS
from perfbpfd.probes.language.values import Names, Printer, Shown, Value


@frozen
class Swapped(Printer):
    """Prints a field of a user's program, which is still in network order."""

    kind = "swapped"

    def show(self, raw: int, names: Names) -> Shown:
        return int.from_bytes((raw & 0xFFFF).to_bytes(2, "little"), "big")


def _capture(types: Types, value: Value) -> Value:
    """Swap in the kernel, so that filters and maps see the port as people write it."""
    return Value(BUILTIN_INTS["u16"], SwapBytes16(need_number(value, "ntohs()").word), Number())


DECODERS = [Decoder("ntohs", Swapped(), _capture, prints_names=False, takes_any_number=True)]
