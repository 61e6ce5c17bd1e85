"""From an address to its place in the source, and to the calls that the compiler has inlined there."""

from __future__ import annotations

import array
import bisect
import ctypes
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_uint64
from functools import cached_property
from typing import NamedTuple

from perfbpfd.host.elf.dwarf.entries import At, Die, Entry, Tag, library
from perfbpfd.host.elf.dwarf.sections import DebugSections
from perfbpfd.host.elf.spellings import MANGLED

# All that is needed. The locations of variables, which are often the larger part, are not.
SECTIONS = ("info", "abbrev", "str", "str_offsets", "addr", "line", "line_str", "ranges", "rnglists")
_MOST_DEPTH = 128
_MOST_FOLDED = 8
# libdw unpacks a unit's whole table of lines at once, which then takes about so many times its bytes.
_LARGEST_LINE_TABLE, _GROWTH_OF_LINES = 2 << 20, 16


class Place(NamedTuple):
    """A line in a function. Only a function that was inlined has its name here."""

    function: str
    source: str
    line: int


class _EntriesByAddress:
    """The offsets of entries by the addresses of their code, with no object for each."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        spans = sorted((span.start, span.stop, each.offset) for each in entries for span in each.ranges())
        # Code that the linker has dropped is left at address 0.
        self.end_of_dropped = max((end for start, end, _ in spans if not start), default=0)
        spans = [span for span in spans if span[0]]
        self._starts, self._ends, self._offsets = (array.array("Q", (span[n] for span in spans)) for n in range(3))

    def at(self, address: int) -> list[int]:
        """There are several if the linker has kept one copy of code that several entries describe."""
        last = bisect.bisect(self._starts, address)
        return [self._offsets[n] for n in range(max(last - _MOST_FOLDED, 0), last) if address < self._ends[n]]


def _name(function: Entry) -> str:
    """A mangled name has the namespaces. Any other name for the linker is only an alias."""
    linkage_name = function.linkage_name
    return linkage_name if MANGLED.fullmatch(linkage_name) else function.name


def _inlined_at(function: Entry, address: int) -> list[Entry]:
    """The inlined copies that have an address, from the outermost."""
    copies, scope = [], function
    for _ in range(_MOST_DEPTH):
        inner = next((each for each in scope.children(Tag.INLINED_COPY, Tag.BLOCK) if each.has_address(address)), None)
        if inner is None:
            break
        scope = inner
        if scope.tag == Tag.INLINED_COPY:
            copies.append(scope)
    return copies


class Sources:
    """The places of one binary. It reads a compilation unit when an address in that is first asked for."""

    def __init__(self, own: DebugSections, shared: DebugSections | None, reserve: Callable[[int], bool]) -> None:
        """`shared` is the file of dwz's that `own` refers to. `reserve` tells whether more bytes may be kept."""
        self._own, self._shared = own, shared
        self._reserve = reserve
        if shared:
            library().dwarf_setalt(own.handle, shared.handle)
        self._functions: dict[int, _EntriesByAddress] = {}

    def _entry(self, offset: int) -> Entry:
        die = Die()
        if not library().dwarf_offdie(self._own.handle, offset, byref(die)):
            raise ValueError("its debug information is damaged")
        return Entry(die)

    def _all_units(self) -> Iterator[Entry]:
        offset, following, header = 0, c_uint64(), c_uint64()
        while library().dwarf_nextcu(self._own.handle, offset, byref(following), byref(header), None, None, None) == 0:
            yield self._entry(offset + header.value)
            offset = following.value

    @cached_property
    def _units(self) -> _EntriesByAddress:
        """The file's own table of these is often missing."""
        return _EntriesByAddress(self._all_units())

    def _has_room_for(self, unit: Entry) -> bool:
        offset = unit.number(At.LINE_TABLE)
        table = self._own.memory.get("line", range(0))[offset:]
        if offset is None or len(table) < 4:
            return False
        size = int.from_bytes(ctypes.string_at(table.start, 4), "little")
        return size <= _LARGEST_LINE_TABLE and self._reserve(size * _GROWTH_OF_LINES)

    def _functions_at(self, address: int) -> Iterator[Entry]:
        for offset in self._units.at(address):
            if offset not in self._functions:
                unit = self._entry(offset)
                self._functions[offset] = _EntriesByAddress(unit.functions() if self._has_room_for(unit) else ())
            # The lines of dropped code cannot be told from those of the code that is at their addresses.
            if address >= self._functions[offset].end_of_dropped:
                yield from map(self._entry, self._functions[offset].at(address))

    def places_at(self, address: int) -> list[Place]:
        """From the innermost inlined call to the function that has the code. There are none if that is in doubt.

        Raises ValueError if the debug information is damaged.
        """
        functions = list(self._functions_at(address))
        if len(set(map(_name, functions))) != 1:
            return []
        unit, places = functions[0].unit, []
        source, line = unit.line_at(address)
        for copy in reversed(_inlined_at(functions[0], address)):
            if not (name := _name(copy)):
                return []
            places.append(Place(name, source.decode(errors="replace"), line))
            file = copy.number(At.CALL_FILE)
            source, line = b"" if file is None else unit.file_numbered(file), copy.number(At.CALL_LINE) or 0
        return [*places, Place("", source.decode(errors="replace"), line)]
