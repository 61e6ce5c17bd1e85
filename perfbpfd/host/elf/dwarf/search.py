"""Finding entries without reading all the others: by name, by address, or by what they refer to.

A name or a reference is a few known bytes, and a search for bytes runs at the speed of memory. An entry that has them
begins shortly before. Only a walk from its unit on proves that it does, so that is left for those that are used.
"""

from __future__ import annotations

import bisect
import ctypes
import re
import weakref
from collections.abc import Iterator
from ctypes import byref, c_uint64
from functools import cached_property

from perfbpfd.host.elf import limits
from perfbpfd.host.elf.dwarf.entries import At, Die, Entry, Tag, library
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.libelf import section_in_memory

_READ = 0
# So much of a question's time is kept for all that is no search.
_SPARE_SECONDS = 5
_MOST_DEPTH = 256
# In the table of abbreviations: DW_AT_abstract_origin or DW_AT_specification, with a form that reaches another unit.
_REFERS_ACROSS_UNITS = re.compile(rb"[\x31\x47](\x10|\xa0\x3e|\x1c)")
_SCOPES = (Tag.NAMESPACE, Tag.STRUCT, Tag.CLASS, Tag.UNION, Tag.ENUM)
_NAMES, _ORIGINS = (At.NAME, At.LINKAGE_NAME, At.OLD_LINKAGE_NAME), (At.ABSTRACT_ORIGIN, At.SPECIFICATION)
_SHORT_NAME, _LONGEST_PREFIX = 8, 256
# The sections that an entry's number can lead to.
_OWN, _SHARED, _TYPE_UNITS, _SECTIONS = range(4)


class OutOfTime(Exception):
    """The search was given up, so that the question can still be answered."""


def has_dwarf(image: Image) -> bool:
    return ".debug_info" in image.sections or ".zdebug_info" in image.sections


def _positions(needle: bytes, memory: range) -> Iterator[int]:
    start = memory.start
    while start < memory.stop and (found := library().memmem(start, memory.stop - start, needle, len(needle))):
        if limits.seconds_left() < _SPARE_SECONDS:
            raise OutOfTime
        yield found
        start = found + 1
    if limits.seconds_left() < _SPARE_SECONDS:
        raise OutOfTime


def _leb128(number: int) -> bytes:
    groups = [(number >> shift) & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


class _File:
    """The debug information in one file. A section is the range of this process's memory in which libdw has it."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self.handle = library().dwarf_begin(image.file.fd, _READ)
        if not self.handle:
            raise ValueError("its debug information cannot be read")
        weakref.finalize(self, library().dwarf_end, self.handle)
        self.entries, self.strings = self.section("info"), self.section("str")
        self._children: dict[int, list[int]] = {}

    def section(self, name: str) -> range:
        found = self._image.sections.get(f".debug_{name}") or self._image.sections.get(f".zdebug_{name}")
        return section_in_memory(library().dwarf_getelf(self.handle), found.number) if found else range(0)

    @cached_property
    def units(self) -> list[tuple[range, int]]:
        """The bytes of each unit, and the position of its own entry."""
        found, offset, following, header = [], 0, c_uint64(), c_uint64()
        while library().dwarf_nextcu(self.handle, offset, byref(following), byref(header), None, None, None) == 0:
            if content := self.entries[offset : following.value]:
                found.append((content, content.start + header.value))
            offset = following.value
        return found

    def unit_around(self, position: int) -> tuple[range, int]:
        return self.units[max(bisect.bisect(self.units, position, key=lambda unit: unit[0].start) - 1, 0)]

    def at(self, position: int) -> Entry:
        die = Die()
        if not library().dwarf_offdie(self.handle, position - self.entries.start, byref(die)):
            raise ValueError("its debug information is damaged")
        return Entry(die)

    def path_to(self, position: int) -> list[int]:
        """The positions of the entry that holds a byte and of all that it lies in, from its unit on."""
        path = [self.unit_around(position)[1]]
        while len(path) < _MOST_DEPTH:
            if path[-1] not in self._children:
                self._children[path[-1]] = self.at(path[-1]).child_positions()
            children = self._children[path[-1]]
            if not (earlier := bisect.bisect(children, position)):
                break
            path.append(children[earlier - 1])
        return path

    def text_before(self, position: int) -> bytes:
        """What comes before a position in its string, backwards."""
        start = max(position - _LONGEST_PREFIX, self.strings.start)
        return ctypes.string_at(start, position - start).rpartition(b"\0")[2][::-1]

    def holding(self, needle: bytes, memory: range, attributes: tuple[At, ...]) -> Iterator[Entry]:
        """What seem to be the entries in which one of these attributes begins with these bytes."""
        for position in _positions(needle, memory):
            yield from self.at(self.unit_around(position)[1]).having_attribute_at(position, attributes)


class DebugInfo:
    """The entries of a debug file, and of the file that dwz has made of what it shares with others."""

    def __init__(self, image: Image, shared: Image | None) -> None:
        self._own = _File(image)
        self._files = [self._own]
        if shared:
            self._files.append(_File(shared))
            library().dwarf_setalt(self._own.handle, self._files[_SHARED].handle)
        self._functions: dict[Entry, dict[int, list[Entry]]] = {}

    def _file_of(self, entry: Entry) -> _File | None:
        """None for an entry in the old section of types, which is not searched."""
        return next((file for file in self._files if entry.position in file.entries), None)

    def number_of(self, entry: Entry) -> int:
        """A number by which another process can ask for an entry."""
        file = self._file_of(entry)
        return entry.offset * _SECTIONS + (self._files.index(file) if file else _TYPE_UNITS)

    def numbered(self, number: int) -> Entry:
        offset, section = divmod(number, _SECTIONS)
        if section != _TYPE_UNITS:
            return self._files[section].at(self._files[section].entries.start + offset)
        die = Die()
        library().dwarf_offdie_types(self._own.handle, offset, byref(die))
        return Entry(die)

    def around(self, entry: Entry) -> list[Entry]:
        """The entries that one lies in, from the innermost to its unit."""
        file = self._file_of(entry)
        return [file.at(position) for position in reversed(file.path_to(entry.position)[:-1])] if file else []

    def is_real(self, entry: Entry) -> bool:
        """Whether what a search has found is an entry, and not only looks like one."""
        file = self._file_of(entry)
        return file is None or file.path_to(entry.position)[-1] == entry.position

    def qualified_name(self, entry: Entry) -> str:
        """Its name after those of its namespaces and classes."""
        scopes = [each for each in self.around(entry.with_origins()[-1]) if each.tag in _SCOPES]
        return "::".join([*(each.name or "(anonymous namespace)" for each in reversed(scopes)), entry.name])

    @cached_property
    def _units_by_address(self) -> list[tuple[int, int, int]]:
        """Each range of code, with the position of its unit. The file's own table of these is often missing."""
        units = (self._own.at(position) for _, position in self._own.units)
        return sorted((span.start, span.stop, unit.position) for unit in units for span in unit.ranges() if span.start)

    def functions_at(self, address: int) -> list[Entry]:
        """The functions that have a range of code which begins at an address. If they are folded, there are several."""
        spans, found = self._units_by_address, list[Entry]()
        last = bisect.bisect(spans, address, key=lambda span: span[0])
        # Of the units that have one function of C++, the linker has kept one copy, and all may describe it.
        for unit in (self._own.at(position) for _, end, position in spans[max(last - 2, 0) : last] if address < end):
            if unit not in self._functions:
                self._functions[unit] = {}
                for function in unit.functions():
                    for span in function.ranges():
                        self._functions[unit].setdefault(span.start, []).append(function)
            found += self._functions[unit].get(address, ())
        return found

    def source_function_at(self, address: int) -> Entry | None:
        """One of them, unless it is written in assembly, for which the assembler makes up an entry with no types."""
        functions = self.functions_at(address)
        return functions[0] if functions and not functions[0].unit.text(At.PRODUCER).startswith("GNU AS") else None

    @cached_property
    def _units_by_strings(self) -> list[tuple[int, range]]:
        """For the units that give strings by their numbers: where the table of each begins, and the unit's bytes."""
        bases = ((self._own.at(at).number(At.STRING_OFFSETS_BASE), content) for content, at in self._own.units)
        return sorted(((base, content) for base, content in bases if base is not None), key=lambda each: each[0])

    def _using_string(self, owner: _File, position: int) -> Iterator[Entry]:
        """The entries that may refer to a string: by its offset, or by its number in their unit's table."""
        offset = (position - owner.strings.start).to_bytes(4, "little")
        for file in dict.fromkeys((self._own, owner)):
            yield from file.holding(offset, file.entries, _NAMES)
        tables = owner.section("str_offsets") if owner is self._own else range(0)
        for at in (found - tables.start for found in _positions(offset, tables)):
            last = bisect.bisect(self._units_by_strings, at, key=lambda each: each[0]) - 1
            base = self._units_by_strings[last][0] if last >= 0 else None
            # After optimising at link time, many units have one table.
            while last >= 0 and self._units_by_strings[last][0] == base and not at % 4:
                number = (at - self._units_by_strings[last][0]) // 4
                needle = number.to_bytes(max((number.bit_length() + 7) // 8, 1), "little")
                yield from owner.holding(needle, self._units_by_strings[last][1], _NAMES)
                last -= 1

    def named(self, name: str, ending: str = "\0") -> Iterator[Entry]:
        """What seem to be the entries with this name or linkage name. The `ending` "<" finds a template's instances."""
        text, seen = (name + ending).encode(errors="replace"), set[Entry]()

        def those_with_it(entries: Iterator[Entry]) -> Iterator[Entry]:
            for entry in entries:
                names = (f"{each}\0" for each in (entry.name, entry.linkage_name))
                if entry not in seen and any(each.startswith(name + ending) for each in names):
                    seen.add(entry)
                    yield entry

        for owner in self._files:
            # A linker keeps a string once, and that may be as the end of a longer one: the first, if read backwards.
            for position in sorted(_positions(text, owner.strings), key=owner.text_before):
                yield from those_with_it(self._using_string(owner, position))
                if ending == "\0" and any(self.is_real(each) for each in seen if self._file_of(each) is owner):
                    break
            # A short name, and any of Go's, may stand in the entry itself.
            if len(text) <= _SHORT_NAME or not any(map(self.is_real, seen)):
                yield from those_with_it(owner.holding(text, owner.entries, _NAMES))

    @cached_property
    def _refers_across_units(self) -> bool:
        tables = (file.section("abbrev") for file in self._files)
        return any(_REFERS_ACROSS_UNITS.search(ctypes.string_at(each.start, len(each))) for each in tables if each)

    @cached_property
    def _is_compacted(self) -> bool:
        """Whether dwz has been at it, which gives each reference as few bytes as it can."""
        return len(self._files) > 1 or any(self._own.at(at).tag == Tag.PARTIAL_UNIT for _, at in self._own.units[:1])

    def completing(self, entry: Entry) -> set[Entry]:
        """What seem to be the entries whose origin this one is."""
        owner = self._file_of(entry)
        if owner is None:
            return set()
        unit, _ = owner.unit_around(entry.position)
        distance = entry.position - unit.start
        shortest = 1 if len(unit) < 1 << 8 else 2 if len(unit) < 1 << 16 else 4
        found = set(owner.holding(distance.to_bytes(shortest, "little"), unit, _ORIGINS))
        if self._is_compacted:
            found.update(owner.holding(_leb128(distance), unit, _ORIGINS))
        # GCC declares a method in each unit that needs it, and no other unit refers to that.
        is_local = entry.has_own(At.DECLARATION) and entry.unit.text(At.PRODUCER).startswith("GNU ")
        for file in dict.fromkeys((self._own, owner)) if self._refers_across_units and not is_local else ():
            found.update(file.holding(entry.offset.to_bytes(4, "little"), file.entries, _ORIGINS))
        return {each for each in found if each.origin == entry}
