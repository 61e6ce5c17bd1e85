"""Some of a file's debug sections, read into memory for libdw, so that the file need not stay open."""

from __future__ import annotations

import os
import struct
import weakref
from collections.abc import Collection

from perfbpfd.host.elf.dwarf.entries import library
from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.libelf import ElfFile, Section, section_in_memory

_READ = 0
_SHF_COMPRESSED = 0x800
# The size of the content, in the header of a compressed section and in that of GNU's older kind.
_COMPRESSED, _OLD_COMPRESSED = struct.Struct("<8xQ"), struct.Struct(">4xQ")


def _named(image: Image, names: Collection[str]) -> dict[str, Section]:
    """The sections that a file has of these, by their names without `.debug_`."""
    found = ((name, image.sections.get(f".debug_{name}") or image.sections.get(f".zdebug_{name}")) for name in names)
    return {name: section for name, section in found if section}


def _unpacked_size(image: Image, section: Section) -> int:
    header, is_old = section.header, section.name.startswith(".z")
    if not (is_old or header.sh_flags & _SHF_COMPRESSED):
        return int(header.sh_size)
    start = image.file.read(header.sh_offset, _COMPRESSED.size).ljust(_COMPRESSED.size, b"\xff")
    return int(max(header.sh_size, *(_OLD_COMPRESSED if is_old else _COMPRESSED).unpack_from(start)))


def size_in_memory(image: Image, names: Collection[str]) -> int:
    """The bytes that `DebugSections` would keep of a file."""
    return sum(_unpacked_size(image, section) for section in _named(image, names).values())


def _end(handle: int, file: ElfFile) -> None:
    """The file is an argument so that it lives until now."""
    library().dwarf_end(handle)


class DebugSections:
    """libdw's view of a file that has only the sections with these names. Raises ValueError if it cannot be read."""

    def __init__(self, image: Image, names: Collection[str]) -> None:
        file, wanted = ElfFile(os.dup(image.file.fd)), _named(image, names)
        numbers = {section.number for section in wanted.values()}
        for section in file.sections():
            if "debug" in section.name and section.number not in numbers:
                file.hide(section.number)
        self.handle: int = library().dwarf_begin_elf(file.handle, _READ, None)
        if not self.handle:
            raise ValueError("its debug information cannot be read")
        weakref.finalize(self, _end, self.handle, file)
        # Where in this process's memory each lies.
        self.memory = {name: section_in_memory(file.handle, section.number) for name, section in wanted.items()}
        file.close_descriptor()
