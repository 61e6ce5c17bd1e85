"""Naming the addresses that lie in BPF code."""

from __future__ import annotations

import bisect
import itertools
import threading
from collections import deque

from perfbpfd.reading.inventory.programs import CodeSymbol

_MOST_GONE = 4096


class SymbolTable:
    """The symbols of the BPF code that is loaded now, and of some that has gone. Any thread may ask for a name."""

    def __init__(self) -> None:
        self.by_address: dict[int, CodeSymbol] = {}
        # None after a change, until the next lookup sorts them again.
        self._sorted_addresses: list[int] | None = None
        # Each with the monotonic time at which it went, the latest first.
        self._gone: deque[tuple[int, CodeSymbol]] = deque(maxlen=_MOST_GONE)
        self._lock = threading.Lock()

    def add(self, symbol: CodeSymbol) -> None:
        """Add a symbol, unless the kernel has hidden its address or its name."""
        if symbol.address and symbol.name:
            with self._lock:
                self.by_address[symbol.address] = symbol
                self._sorted_addresses = None

    def remove(self, address: int, when: int) -> None:
        with self._lock:
            if symbol := self.by_address.pop(address, None):
                self._gone.appendleft((when, symbol))
            self._sorted_addresses = None

    def name(self, address: int, when: int | None = None) -> str | None:
        """The name of the symbol whose code holds an address, or held it at a monotonic time."""
        with self._lock:
            if self._sorted_addresses is None:
                self._sorted_addresses = sorted(self.by_address)
            count_at_or_below = bisect.bisect_right(self._sorted_addresses, address)
            candidates = [self.by_address[self._sorted_addresses[count_at_or_below - 1]]] if count_at_or_below else []
            if when is not None:
                candidates += (symbol for _, symbol in itertools.takewhile(lambda gone: gone[0] >= when, self._gone))
        holders = (each.name for each in reversed(candidates) if each.address <= address < each.address + each.size)
        return next(holders, None)
