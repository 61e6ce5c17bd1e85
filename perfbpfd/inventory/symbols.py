"""Addresses in BPF code."""

from __future__ import annotations

import bisect

from perfbpfd.inventory.programs import CodeSymbol


class SymbolTable:
    def __init__(self) -> None:
        self.by_address: dict[int, CodeSymbol] = {}
        self._sorted: list[int] | None = None

    def add(self, symbol: CodeSymbol) -> None:
        if symbol.address and symbol.name:
            self.by_address[symbol.address] = symbol
            self._sorted = None

    def remove(self, address: int) -> None:
        self.by_address.pop(address, None)
        self._sorted = None

    def name(self, address: int) -> str | None:
        if self._sorted is None:
            self._sorted = sorted(self.by_address)
        position = bisect.bisect_right(self._sorted, address)
        symbol = self.by_address[self._sorted[position - 1]] if position else None
        return symbol.name if symbol and address < symbol.address + symbol.size else None
