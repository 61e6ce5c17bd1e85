"""The functions and USDT probes of executables and libraries."""

from __future__ import annotations

import contextlib
import ctypes
import fnmatch
import re
import struct
from collections.abc import Iterator

from perfbpfd.base.frozen import frozen
from perfbpfd.host.libelf import ElfFile, Section
from perfbpfd.host.reading import raise_if_temporary
from perfbpfd.kernel.elf_structs import PT_LOAD, SHT_DYNSYM, SHT_SYMTAB, STT_FUNC, STT_GNU_IFUNC, STT_OBJECT, ElfSymbol

_SYMBOL_SIZE = ctypes.sizeof(ElfSymbol)
_GO_SECTIONS = {".go.buildinfo", ".gopclntab", ".note.go.buildid"}
# A USDT note begins with three addresses: of the probe, of the section .stapsdt.base, and of the semaphore.
_USDT_ADDRESSES = struct.Struct("<3Q")


@frozen
class ElfFunction:
    """A function and its offset in the file. An indirect one only chooses the code that is really called."""

    name: str
    offset: int
    indirect: bool


@frozen
class UsdtNote:
    """One site of a USDT probe. `offset` and `semaphore` are offsets in the file; the latter is 0 if there is none."""

    provider: str
    name: str
    address: int
    offset: int
    semaphore: int
    arguments: str


class Binary:
    """An executable or a library. Raises ValueError for anything but a 64-bit ELF file."""

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            try:
                with contextlib.closing(ElfFile(file.fileno())) as elf:
                    self._read(elf)
            except (OSError, ValueError, struct.error) as error:
                if isinstance(error, OSError):
                    raise_if_temporary(path, error)
                raise ValueError(f"not a 64-bit ELF file ({error})") from None

    def _read(self, elf: ElfFile) -> None:
        loaded = (segment for segment in elf.segments() if segment.p_type == PT_LOAD)
        self._segments = [(segment.p_vaddr, segment.p_filesz, segment.p_offset) for segment in loaded]
        sections = {section.name: section for section in elf.sections()}
        if not sections:
            raise ValueError("it is cut short, or has no sections")
        # Only a program has an interpreter, or no dynamic section at all; libc is the one library that can be run.
        self._is_library = ".dynamic" in sections and (".interp" not in sections or ".gnu.version_d" in sections)
        self.is_go = not _GO_SECTIONS.isdisjoint(sections)
        # Each table of symbols, with the strings that hold their names.
        self._symbol_tables: list[tuple[ctypes.Array[ElfSymbol], bytes]] = []
        for number, _, header in sections.values():
            if header.sh_type in (SHT_SYMTAB, SHT_DYNSYM) and header.sh_size % _SYMBOL_SIZE == 0:
                raw = elf.content(number)
                symbols = (ElfSymbol * (len(raw) // _SYMBOL_SIZE)).from_buffer_copy(raw)
                self._symbol_tables.append((symbols, elf.content(header.sh_link)))
        self.notes = list(self._usdt_notes(elf, sections))

    def _usdt_notes(self, elf: ElfFile, sections: dict[str, Section]) -> Iterator[UsdtNote]:
        if ".note.stapsdt" not in sections:
            return
        for content in elf.notes(sections[".note.stapsdt"].number):
            address, base, semaphore = _USDT_ADDRESSES.unpack_from(content)
            provider, name, arguments, *_ = content[_USDT_ADDRESSES.size :].decode(errors="replace").split("\0")
            # Prelinking moves the sections but not the addresses in the notes.
            shift = sections[".stapsdt.base"].header.sh_addr - base if ".stapsdt.base" in sections else 0
            yield UsdtNote(
                provider=provider,
                name=name,
                address=address + shift,
                offset=self._file_offset(address + shift),
                semaphore=self._file_offset(semaphore + shift) if semaphore else 0,
                arguments=arguments,
            )

    def _file_offset(self, address: int) -> int:
        """Where in the file the byte that is loaded at an address lies, or 0 if it lies in no segment."""
        for start, size, offset in self._segments:
            if start <= address < start + size:
                return int(address - start + offset)
        return 0

    def address_at(self, offset: int) -> int:
        """Where the byte at an offset in the file is loaded. It must lie in a segment."""
        return next(
            int(start + offset - first) for start, size, first in self._segments if first <= offset < first + size
        )

    def _symbols(self, pattern: str, even_at_zero: bool = False) -> Iterator[tuple[str, ElfSymbol]]:
        """The defined symbols whose name, without any @VERSION, matches a glob."""
        matches = re.compile(fnmatch.translate(pattern)).match
        for symbols, strings in self._symbol_tables:
            for symbol in symbols:
                if symbol.st_shndx and (symbol.st_value or even_at_zero):
                    start = symbol.st_name
                    versioned_name = strings[start : strings.find(b"\0", start)].decode(errors="replace")
                    name = versioned_name.partition("@")[0]
                    if matches(name):
                        yield name, symbol

    def functions(self, pattern: str) -> list[ElfFunction]:
        """The functions that match a name or a glob, each once."""
        found = (
            ElfFunction(name, self._file_offset(symbol.st_value), indirect=symbol.type == STT_GNU_IFUNC)
            for name, symbol in self._symbols(pattern)
            if symbol.type in (STT_FUNC, STT_GNU_IFUNC)
        )
        return [function for function in dict.fromkeys(found) if function.offset]

    def address_of(self, name: str) -> int | None:
        """The address of a symbol, or None if there is no such symbol or more than one."""
        addresses: set[int] = {symbol.st_value for _, symbol in self._symbols(name)}
        return addresses.pop() if len(addresses) == 1 else None

    def variable(self, name: str) -> int | None:
        """The address of a variable, or None if nothing has this name. Raises ValueError if it has no one address."""
        symbols = [symbol for _, symbol in self._symbols(name, even_at_zero=True)]
        if not symbols:
            return None
        if len({symbol.st_value for symbol in symbols}) > 1:
            raise ValueError("several symbols have that name")
        if symbols[0].type != STT_OBJECT:
            raise ValueError("it is a function, or each thread has its own")
        if self._is_library and not all(symbol.is_local for symbol in symbols):
            raise ValueError("a library exports it, so a program may be using a copy of its own")
        return int(symbols[0].st_value)
