"""The kernel's symbols, from the text of /proc/kallsyms.

The text is searched as bytes, because making an object of each of its 150,000 lines is slow.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator

from perfbpfd.base.frozen import frozen

# Pseudo-modules: their symbols come and go with BPF programs, kprobes and ftrace.
_PSEUDO_MODULES = ("bpf", "__builtin__")
# The letters that mark code: text and weak symbols, local or global.
CODE_KINDS = "tTwW"


@frozen
class KernelSymbol:
    """One line of kallsyms. The address is 0 where the kernel hides addresses."""

    address: int
    kind: str
    name: str
    module: str

    @classmethod
    def parse(cls, line: bytes) -> KernelSymbol:
        address, kind, name, *module = line.decode(errors="replace").split()
        return cls(int(address, 16), kind, name, "".join(module).strip("[]"))

    @property
    def is_weak(self) -> bool:
        return self.kind in "wW"

    @property
    def is_function(self) -> bool:
        return self.kind in CODE_KINDS and not self.module.startswith(_PSEUDO_MODULES)


def _longest_literal(pattern: str) -> str:
    """The longest text that every line which matches a glob must contain. In a line, a space precedes the name."""
    return max(re.split(r"[*?]|\[[^]]*\]?", " " + pattern), key=len)


def line_start(text: bytes, position: int) -> int:
    """Where the line that holds this position begins."""
    return text.rfind(b"\n", 0, position) + 1


class Kallsyms:
    """Finds symbols by name."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def containing(self, part: str) -> Iterator[KernelSymbol]:
        """The symbols whose line contains this text."""
        text, needle = self._text, part.encode()
        line_end = 0
        while line_end < len(text) and (found := text.find(needle, line_end)) >= 0:
            newline = text.find(b"\n", found)
            line_end = newline + 1 if newline >= 0 else len(text)
            yield KernelSymbol.parse(text[line_start(text, found) : line_end])

    def functions(self, pattern: str) -> Iterator[KernelSymbol]:
        """The functions whose name, without any compiler's suffix such as `.isra.0`, matches a name or a glob."""
        matches = re.compile(fnmatch.translate(pattern)).match
        for symbol in self.containing(_longest_literal(pattern)):
            plain_name = symbol.name.partition(".")[0]
            if symbol.is_function and (matches(plain_name) or symbol.name == pattern):
                yield symbol

    def first_named(self, name: str) -> KernelSymbol | None:
        """The symbol that the kernel's own search by name finds: it goes through them in the order of this text."""
        return next((symbol for symbol in self.containing(" " + name) if symbol.name == name), None)

    def aliases(self, symbol: KernelSymbol) -> list[str]:
        """All the names of one address, this one first."""
        others = self.containing(f"{symbol.address:016x} ") if symbol.address else ()
        return list(dict.fromkeys([symbol.name, *(other.name for other in others)]))
