"""/proc/kallsyms. Searched as bytes: making an object of each of its 150,000 lines is slow."""

from __future__ import annotations

import bisect
import fnmatch
import re
from collections.abc import Iterator
from dataclasses import dataclass

# Pseudo-modules: their symbols come and go with BPF programs, kprobes and ftrace.
_TRANSIENT = ("bpf", "__builtin__")


@dataclass(frozen=True)
class Symbol:
    """The address is 0 where the kernel hides addresses."""

    address: int
    kind: str
    name: str
    module: str

    @classmethod
    def parse(cls, line: bytes) -> Symbol:
        address, kind, name, *module = line.decode(errors="replace").split()
        return cls(int(address, 16), kind, name, "".join(module).strip("[]"))

    @property
    def is_function(self) -> bool:
        return self.kind in "tTwW" and not self.module.startswith(_TRANSIENT)


def is_glob(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


class Kallsyms:
    def __init__(self, text: bytes) -> None:
        self._text = text

    def containing(self, part: str) -> Iterator[Symbol]:
        text, needle, position = self._text, part.encode(), 0
        while position < len(text) and (found := text.find(needle, position)) >= 0:
            position = text.find(b"\n", found) + 1 or len(text)
            yield Symbol.parse(text[text.rfind(b"\n", 0, found) + 1 : position])

    def functions(self, pattern: str) -> Iterator[Symbol]:
        """Functions whose name, without any compiler's suffix, matches a name or a glob."""
        matches = re.compile(fnmatch.translate(pattern)).match
        literal = max(re.split(r"[*?]|\[[^]]*\]?", " " + pattern), key=len)
        for symbol in self.containing(literal):
            if symbol.is_function and (matches(symbol.name.partition(".")[0]) or symbol.name == pattern):
                yield symbol

    def aliases(self, symbol: Symbol) -> list[str]:
        """All the names of one address, this one first."""
        others = self.containing(f"{symbol.address:016x} ") if symbol.address else ()
        return list(dict.fromkeys([symbol.name, *(other.name for other in others)]))


class AddressTable:
    """Finds the kernel or module function that holds an address, by bisecting the sorted text."""

    def __init__(self, text: bytes) -> None:
        # The kernel's own symbols come first and in order; those of modules do not.
        split = text.rfind(b"\n", 0, text.find(b"\t")) + 1 if b"\t" in text else len(text)
        self._parts = (text[:split], b"".join(sorted(text[split:].splitlines(keepends=True))))

    def function(self, address: int) -> Symbol | None:
        below = filter(None, (self._at_or_below(part, b"%016x" % address) for part in self._parts))
        symbol = max(below, key=lambda symbol: symbol.address, default=None)
        # kallsyms has no sizes. No function is this long, so beyond it lies something else.
        near = symbol and symbol.address and address - symbol.address < 1 << 17
        return symbol if symbol and near and symbol.is_function else None

    @staticmethod
    def _at_or_below(text: bytes, address: bytes) -> Symbol | None:
        def line_address(position: int) -> bytes:
            start = text.rfind(b"\n", 0, position) + 1
            return text[start : start + 16]

        end = bisect.bisect_right(range(len(text)), address, key=line_address)
        if not end:
            return None
        # Of several names for one address, the kernel prints the first.
        start = bisect.bisect_left(range(end), line_address(end - 1), key=line_address)
        return Symbol.parse(text[start : text.find(b"\n", start)])
