"""The kernel's symbols, from the text of /proc/kallsyms.

The text is searched as bytes, because making an object of each of its 150,000 lines is slow.
"""

from __future__ import annotations

import bisect
import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from perfbpfd.base.frozen import frozen

# Pseudo-modules: their symbols come and go with BPF programs, kprobes and ftrace.
_PSEUDO_MODULES = ("bpf", "__builtin__")
# The letters that mark code: text and weak symbols, local or global.
_CODE_KINDS = "tTwW"
_ADDRESS_DIGITS = 16
# kallsyms has no sizes. No function is this long, so an address further from a symbol belongs to something else.
_LONGEST_FUNCTION = 1 << 17
_MOST_REMEMBERED = 1 << 14
_MOST_GONE_MODULES = 32
# More than the longest line.
_BLOCK_BYTES = 2048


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
        return self.kind in _CODE_KINDS and not self.module.startswith(_PSEUDO_MODULES)


def _longest_literal(pattern: str) -> str:
    """The longest text that every line which matches a glob must contain. In a line, a space precedes the name."""
    return max(re.split(r"[*?]|\[[^]]*\]?", " " + pattern), key=len)


def _line_start(text: bytes, position: int) -> int:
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
            yield KernelSymbol.parse(text[_line_start(text, found) : line_end])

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


class _SortedLines:
    """Lines of kallsyms in the order of their addresses. An index leads to the block in which to look for one."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self._starts = [_line_start(text, position) for position in range(0, len(text), _BLOCK_BYTES)]
        self._first_addresses = [text[start : start + _ADDRESS_DIGITS] for start in self._starts]
        self._starts.append(len(text))
        self._last_address = text[_line_start(text, len(text) - 1) :][:_ADDRESS_DIGITS]

    def at_or_below(self, wanted: bytes) -> bytes:
        """The last address that is not above one, or nothing. Both are in the digits of the text."""
        if wanted >= self._last_address:
            return self._last_address
        block = bisect.bisect_right(self._first_addresses, wanted) - 1
        if block < 0:
            return b""
        lines = self.text[self._starts[block] : self._starts[block + 1] - 1].split(b"\n")
        # In a line, a space follows the address.
        return lines[bisect.bisect(lines, wanted + b"!") - 1][:_ADDRESS_DIGITS]

    def first_at(self, address: bytes) -> KernelSymbol:
        """Of several names for an address that is in the text, the kernel prints the first."""
        earlier_block = max(bisect.bisect_left(self._first_addresses, address) - 1, 0)
        start = self.text.find(address + b" ", self._starts[earlier_block])
        return KernelSymbol.parse(self.text[start : self.text.find(b"\n", start)])


class AddressTable:
    """Finds the kernel or module function that holds an address, by bisecting the sorted text."""

    def __init__(self, text: bytes, earlier: AddressTable | None = None) -> None:
        """Modules that only the `earlier` table has keep their names, until another module is where they were."""
        # The kernel's own symbols come first and in order. Those of modules, which have a tab, are not in order.
        first_tab = text.find(b"\t")
        modules_start = _line_start(text, first_tab) if first_tab >= 0 else len(text)
        module_lines, init_lines = _split_off_init_functions(text[modules_start:].splitlines(keepends=True))
        if earlier:
            module_lines += _lines_of_gone_modules(
                earlier._sorted_parts[1].text.splitlines(keepends=True), module_lines
            )
        init_lines = _outside_modules(init_lines, module_lines)
        parts = (text[:modules_start], b"".join(sorted(module_lines)), b"".join(sorted(init_lines)))
        self._sorted_parts: tuple[_SortedLines, ...] = tuple(map(_SortedLines, parts))
        self.function = functools.lru_cache(_MOST_REMEMBERED)(functools.partial(_function, self._sorted_parts))

    def nearest(self, address: int) -> KernelSymbol | None:
        """The last symbol of any kind that is not above an address."""
        return _nearest(self._sorted_parts, address)


def _module_of(line: bytes) -> bytes:
    return line.rpartition(b"\t")[2]


def _split_off_init_functions(lines: Iterable[bytes]) -> tuple[list[bytes], list[bytes]]:
    """The modules' own lines, and those of their init functions, whose memory is free for the next module.

    If a module is loaded while anything is traced, ftrace goes on listing its init functions. They come after all
    modules, so they are the second run of lines with that module's name.
    """
    own: dict[bytes, list[bytes]] = {}
    of_init_functions: list[bytes] = []
    for module, run in itertools.groupby(lines, _module_of):
        if module in own:
            of_init_functions += run
        else:
            own[module] = list(run)
    return list(itertools.chain.from_iterable(own.values())), of_init_functions


def _spans(lines: Iterable[bytes]) -> dict[bytes, tuple[bytes, bytes]]:
    """The lines of each module's lowest and highest function."""
    spans: dict[bytes, tuple[bytes, bytes]] = {}
    for line in lines:
        if line[_ADDRESS_DIGITS + 1] in b"tT":
            module = _module_of(line)
            low, high = spans.get(module, (line, line))
            spans[module] = min(low, line), max(high, line)
    return {module: span for module, span in spans.items() if not module[1:].decode().startswith(_PSEUDO_MODULES)}


def _lines_of_gone_modules(earlier: list[bytes], present: list[bytes]) -> list[bytes]:
    taken = _spans(present)
    gone = [
        module
        for module, (low, high) in _spans(earlier).items()
        if module not in taken and not any(low <= end and start <= high for start, end in taken.values())
    ]
    kept = set(gone[-_MOST_GONE_MODULES:])
    return [line for line in earlier if line[_ADDRESS_DIGITS + 1] in b"tT" and _module_of(line) in kept]


def _outside_modules(lines: list[bytes], module_lines: list[bytes]) -> list[bytes]:
    """The lines whose address is not among the functions of any module."""
    if not lines:
        return []
    taken = [(low[:_ADDRESS_DIGITS], high[:_ADDRESS_DIGITS]) for low, high in _spans(module_lines).values()]
    return [line for line in lines if not any(low <= line[:_ADDRESS_DIGITS] <= high for low, high in taken)]


def _nearest(sorted_parts: Sequence[_SortedLines], address: int) -> KernelSymbol | None:
    wanted = b"%016x" % address
    candidates = [part.at_or_below(wanted) for part in sorted_parts]
    nearest = max(candidates)
    return sorted_parts[candidates.index(nearest)].first_at(nearest) if nearest.strip(b"0") else None


def _function(sorted_parts: Sequence[_SortedLines], address: int) -> KernelSymbol | None:
    nearest = _nearest(sorted_parts, address)
    if nearest is None or not nearest.is_function:
        return None
    return nearest if address - nearest.address < _LONGEST_FUNCTION else None
