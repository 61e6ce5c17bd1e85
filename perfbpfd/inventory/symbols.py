"""Naming the addresses that lie in BPF code."""

from __future__ import annotations

import bisect

from perfbpfd.inventory.programs import CodeSymbol


class SymbolTable:
    """The symbols of the BPF code that is loaded now."""

    def __init__(self) -> None:
        self.by_address: dict[int, CodeSymbol] = {}
        # None after a change, until the next lookup sorts them again.
        self._sorted_addresses: list[int] | None = None

    def add(self, symbol: CodeSymbol) -> None:
        """Add a symbol, unless the kernel has hidden its address or its name."""
        if symbol.address and symbol.name:
            self.by_address[symbol.address] = symbol
            self._sorted_addresses = None

    def remove(self, address: int) -> None:
        self.by_address.pop(address, None)
        self._sorted_addresses = None

    def name(self, address: int) -> str | None:
        """The name of the symbol whose code holds an address."""
        if self._sorted_addresses is None:
            self._sorted_addresses = sorted(self.by_address)
        count_at_or_below = bisect.bisect_right(self._sorted_addresses, address)
        if not count_at_or_below:
            return None
        symbol = self.by_address[self._sorted_addresses[count_at_or_below - 1]]
        return symbol.name if address < symbol.address + symbol.size else None
