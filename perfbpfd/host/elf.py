"""Functions and USDT notes of executables and libraries, through pyelftools."""

from __future__ import annotations

import fnmatch
import re
import struct
from dataclasses import dataclass
from typing import Any

_SYMBOL = struct.Struct("<IBBHQQ")
_FUNC, _GNU_IFUNC = 2, 10


@dataclass(frozen=True)
class ElfFunction:
    name: str
    offset: int
    indirect: bool


@dataclass(frozen=True)
class UsdtNote:
    """`offset` and `semaphore` are places in the file; the latter is 0 if there is none."""

    provider: str
    name: str
    address: int
    offset: int
    semaphore: int
    arguments: str


class Binary:
    """Raises ValueError for anything but a 64-bit ELF file."""

    def __init__(self, path: str) -> None:
        from elftools.elf.elffile import ELFFile

        self._tables: list[tuple[bytes, bytes]] = []
        self.notes: list[UsdtNote] = []
        with open(path, "rb") as file:
            try:
                self._read(ELFFile(file))
            except Exception as error:  # on damaged files pyelftools raises errors of many kinds
                raise ValueError(f"not a 64-bit ELF file ({error})") from None

    def _read(self, elf: Any) -> None:
        if elf.elfclass != 64 or not elf.little_endian:
            raise ValueError("its class or byte order differs")
        self._segments = [
            (segment["p_vaddr"], segment["p_filesz"], segment["p_offset"]) for segment in elf.iter_segments("PT_LOAD")
        ]
        sections = {section.name: section for section in elf.iter_sections()}
        self.is_go = bool(sections.keys() & {".go.buildinfo", ".gopclntab", ".note.go.buildid"})
        for section in sections.values():
            if section["sh_type"] in ("SHT_SYMTAB", "SHT_DYNSYM") and section["sh_size"] % _SYMBOL.size == 0:
                self._tables.append((section.data(), elf.get_section(section["sh_link"]).data()))
        for note in sections[".note.stapsdt"].iter_notes() if ".note.stapsdt" in sections else ():
            address, base, semaphore = struct.unpack_from("<3Q", note["n_descdata"])
            provider, name, arguments = note["n_descdata"][24:].decode(errors="replace").split("\0")[:3]
            # Prelinking moves the sections but not the addresses in the notes.
            shift = sections[".stapsdt.base"]["sh_addr"] - base if ".stapsdt.base" in sections else 0
            offsets = self._offset(address + shift), self._offset(semaphore + shift) if semaphore else 0
            self.notes.append(UsdtNote(provider, name, address + shift, *offsets, arguments))

    def _offset(self, address: int) -> int:
        return next((address - start + at for start, size, at in self._segments if 0 <= address - start < size), 0)

    def _symbols(self, pattern: str) -> list[tuple[str, int, int]]:
        matches = re.compile(fnmatch.translate(pattern)).match
        found = []
        for symbols, strings in self._tables:
            for name_at, info, _, section, address, _ in _SYMBOL.iter_unpack(symbols):
                if section and address:
                    name = strings[name_at : strings.find(b"\0", name_at)].decode(errors="replace")
                    name = name.partition("@")[0]
                    if matches(name):
                        found.append((name, info & 0xF, address))
        return found

    def functions(self, pattern: str) -> list[ElfFunction]:
        found = (
            ElfFunction(name, self._offset(address), kind == _GNU_IFUNC)
            for name, kind, address in self._symbols(pattern)
            if kind in (_FUNC, _GNU_IFUNC)
        )
        return [function for function in dict.fromkeys(found) if function.offset]

    def address_of(self, name: str) -> int | None:
        addresses = {address for _, _, address in self._symbols(name)}
        return addresses.pop() if len(addresses) == 1 else None
