"""All the symbols of one binary, from every place that has some, indexed once."""

from __future__ import annotations

import bisect
import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from perfbpfd.host.elf.golang import go_functions, is_go
from perfbpfd.host.elf.image import Image
from perfbpfd.kernel import elf_structs as elf

# The name, the type and binding, the section, the value and the size.
_SYMBOL = struct.Struct("<IBxHQQ")
# Of a version that the file defines: its number, and the distances to its name and to the next.
_DEFINITION = struct.Struct("<4xH6xII")
# Of a library that it needs: how many versions, and the distances to the first and to the next library.
_NEEDED_LIBRARY = struct.Struct("<2xH4xII")
# Of one of those versions: its number, its name, and the distance to the next.
_NEEDED_VERSION = struct.Struct("<6xHII")
_FIRST_NAMED_VERSION, _VERSION_BITS = 2, 0x7FFF
_LONGEST_NAME = 4096
_LOCAL, _WEAK = 0, 2


class ElfSymbol(NamedTuple):
    """A name for an address. One that the file imports is not `is_defined`."""

    name: str
    address: int
    size: int
    type: int
    version: str = ""
    is_local: bool = False
    is_defined: bool = True
    is_weak: bool = False

    @property
    def is_function(self) -> bool:
        return self.type in (elf.STT_FUNC, elf.STT_GNU_IFUNC)


def _string(strings: bytes, at: int) -> str:
    """A longer name is cut, which leaves it of use only to a glob."""
    end = strings.find(0, at, at + _LONGEST_NAME)
    return strings[at : end if end >= 0 else at + _LONGEST_NAME].decode(errors="replace")


def _chain(content: bytes, record: struct.Struct, at: int = 0) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Records that each end in the distance to the next, with where each lies."""
    while content:
        fields = record.unpack_from(content, at)
        yield at, fields
        if not fields[-1]:
            return
        at += fields[-1]


def _version_names(image: Image, strings: bytes) -> dict[int, str]:
    defined, needed, names = image.content(".gnu.version_d"), image.content(".gnu.version_r"), {}
    for at, (number, name_at, _) in _chain(defined, _DEFINITION):
        names[number] = _string(strings, struct.unpack_from("<I", defined, at + name_at)[0])
    for at, (_, first, _) in _chain(needed, _NEEDED_LIBRARY):
        for _, (number, name, _) in _chain(needed, _NEEDED_VERSION, at + first):
            names[number] = _string(strings, name)
    return {number: name for number, name in names.items() if number >= _FIRST_NAMED_VERSION}


def _dynamic_versions(image: Image, strings: bytes) -> list[str]:
    """The version of each dynamic symbol, or nothing if the file has no versions."""
    numbers = memoryview(image.content(".gnu.version")).cast("H")
    names = _version_names(image, strings) if numbers else {}
    return [names.get(number & _VERSION_BITS, "") for number in numbers]


def _table(image: Image, section: str) -> list[ElfSymbol]:
    """The symbols of one table, in its order."""
    if section not in image.sections or image.sections[section].header.sh_type not in (elf.SHT_SYMTAB, elf.SHT_DYNSYM):
        return []
    strings, symbols = image.file.content(image.sections[section].header.sh_link), []
    content = image.content(section)
    versions = _dynamic_versions(image, strings) if section == ".dynsym" else []
    unknown = itertools.repeat(None, len(content) // _SYMBOL.size)
    for entry, version in zip(_SYMBOL.iter_unpack(content), versions or unknown, strict=True):
        name_at, info, in_section, value, size = entry
        name, _, in_name = _string(strings, name_at).partition("@")
        version = in_name.lstrip("@") if version is None else version
        binding, type_ = divmod(info, 16)
        is_local, is_weak = binding == _LOCAL, binding == _WEAK
        symbols.append(ElfSymbol(name, value, size, type_, version, is_local, in_section != 0, is_weak))
    return symbols


class Symbols:
    """The symbols of a binary, together with those of its debug file if it has one."""

    def __init__(self, image: Image, debug: Image | None) -> None:
        self._image = image
        self.is_go = is_go(image)
        self.go = go_functions(image)
        self.dynamic = _table(image, ".dynsym")
        own = _table(debug or image, ".symtab")
        self.is_stripped = not own
        self.all = self.dynamic + own
        named = {symbol.address for symbol in own if symbol.is_function} if self.go else ()
        self.all += (ElfSymbol(go.name, at, go.size, elf.STT_FUNC) for at, go in self.go.items() if at not in named)
        self.functions = [each for each in self.all if each.is_function and each.is_defined and each.address]

    def is_go_function(self, address: int) -> bool:
        """Whether the function at an address is Go's. Without Go's table, all of a Go program's count as such."""
        return address in self.go or (self.is_go and not self.go)

    @cached_property
    def by_name(self) -> dict[str, list[ElfSymbol]]:
        """The defined symbols."""
        found = defaultdict(list)
        for symbol in self.all:
            if symbol.is_defined:
                found[symbol.name].append(symbol)
        return dict(found)

    @cached_property
    def at_address(self) -> dict[int, list[ElfSymbol]]:
        """The functions."""
        found = defaultdict(list)
        for symbol in self.functions:
            found[symbol.address].append(symbol)
        return dict(found)

    @cached_property
    def _extents(self) -> list[tuple[int, int]]:
        sizes = dict(self._image.described_code)
        # Of several symbols at one address, the largest comes last and wins.
        sizes.update(sorted((symbol.address, symbol.size) for symbol in self.functions if symbol.size))
        described = sorted((start, start + size) for start, size in sizes.items())
        return sorted([*described, *self._unsized(described)])

    def _unsized(self, described: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
        """Assembly often gives a function no size. It then reaches to the next function, or to its section's end."""
        ends = (self._image.span(name).stop for name in self._image.sections)
        bounds = sorted({*self.at_address, *(start for start, _ in described), *ends})
        for start in self.at_address:
            before = bisect.bisect(described, start, key=lambda extent: extent[0]) - 1
            following = bisect.bisect(bounds, start)
            if (before < 0 or described[before][1] <= start) and following < len(bounds):
                yield start, bounds[following]

    def extent_around(self, address: int) -> tuple[int, int] | None:
        """The start and the end of the piece of code that has this address, if anything describes one."""
        position = bisect.bisect(self._extents, address, key=lambda extent: extent[0]) - 1
        return self._extents[position] if position >= 0 and address < self._extents[position][1] else None

    def extents_between(self, low: int, high: int) -> list[tuple[int, int]]:
        """The pieces of code that begin between two addresses, and the last one before them."""
        first, last = (bisect.bisect(self._extents, at, key=lambda extent: extent[0]) for at in (low, high))
        return self._extents[max(first - 1, 0) : last]
