"""One ELF file as it lies in memory: its segments and sections, and the tables that describe its code."""

from __future__ import annotations

import mmap
import os
import re
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from perfbpfd.base.memfd import create_memfd
from perfbpfd.host.elf.libelf import ElfFile
from perfbpfd.kernel import elf_structs as elf
from perfbpfd.kernel.elf_structs import SegmentHeader

# The sections of the stubs through which a file calls functions of other files.
STUBS = (".plt", ".plt.sec", ".plt.got", ".iplt")
_SHF_EXECINSTR = 4
# Offset, then type and symbol, then addend.
_RELOCATION = struct.Struct("<QIIq")
# For each machine, the type of relocation that only adds the address at which the file was loaded.
_RELATIVE = {"x86_64": 8, "aarch64": 1027}
# The header of .eh_frame_hdr as every linker writes it: version 1, and a table of 32-bit distances.
_SEARCH_TABLE = b"\x01\x1b\x03\x3b"
_FRAME_DESCRIPTION = struct.Struct("<8xiI")
# The property GNU_PROPERTY_X86_FEATURE_1_AND, and one of its bits.
_X86_FEATURES, _SHADOW_STACK = re.compile(rb"\x02\0\0\xc0\x04\0\0\0(.)", re.DOTALL), 2


class Relocation(NamedTuple):
    """What the dynamic linker puts into a word: the address of a dynamic symbol, or else perhaps a known address."""

    symbol: int
    address: int | None


class Image:
    """A 64-bit ELF file. It takes over the descriptor. Every method raises ValueError if the file is damaged."""

    def __init__(self, fd: int) -> None:
        self.file = ElfFile(fd)
        header = self.file.header()
        self.machine = elf.MACHINES.get(header.e_machine, f"machine {header.e_machine}")
        self.segments = self.file.segments()
        self.sections = {section.name: section for section in self.file.sections()}
        if not self.sections:
            raise ValueError("it is cut short, or has no sections")
        self.loaded = [segment for segment in self.segments if segment.p_type == elf.PT_LOAD]

    @classmethod
    def of_bytes(cls, content: bytes) -> Image:
        fd = create_memfd("image")
        os.write(fd, content)
        return cls(fd)

    def content(self, name: str) -> bytes:
        """The bytes of a section, or none if there is no such section."""
        return self.file.content(self.sections[name].number) if name in self.sections else b""

    def notes(self, name: str) -> Iterator[bytes]:
        return self.file.notes(self.sections[name].number) if name in self.sections else iter(())

    @cached_property
    def build_id(self) -> str:
        return next(self.notes(".note.gnu.build-id"), b"").hex()

    @cached_property
    def may_use_shadow_stack(self) -> bool:
        """On x86-64, a process can have one only if each of its files says that it can."""
        features = _X86_FEATURES.search(self.content(".note.gnu.property"))
        return bool(features and features[1][0] & _SHADOW_STACK)

    @property
    def is_library(self) -> bool:
        """Only a program has an interpreter, or no dynamic section at all; libc is the one library that can be run."""
        return ".dynamic" in self.sections and (".interp" not in self.sections or ".gnu.version_d" in self.sections)

    def span(self, section_name: str) -> range:
        """The addresses of a section that the file has."""
        header = self.sections[section_name].header
        return range(header.sh_addr, header.sh_addr + header.sh_size)

    @property
    def code_sections(self) -> dict[str, range]:
        """The addresses of each section that has code, by its name."""
        return {name: self.span(name) for name, each in self.sections.items() if each.header.sh_flags & _SHF_EXECINSTR}

    def is_in(self, address: int, *section_names: str) -> bool:
        return any(address in self.span(name) for name in section_names if name in self.sections)

    def _segment_at(self, address: int) -> SegmentHeader | None:
        return next((each for each in self.loaded if 0 <= address - each.p_vaddr < each.p_filesz), None)

    def offset_of(self, address: int, permission: int = 0) -> int:
        """Where in the file the byte at an address lies, or 0 if no segment with that permission has it."""
        segment = self._segment_at(address)
        if segment is None or segment.p_flags & permission != permission:
            return 0
        return int(address - segment.p_vaddr + segment.p_offset)

    def is_constant(self, address: int) -> bool:
        """Whether the file has the byte at an address, and nothing but the dynamic linker writes to it."""
        is_read_only = bool(self.offset_of(address)) and not self.offset_of(address, elf.PF_W)
        return is_read_only or self.is_in(address, ".data.rel.ro")

    def is_writable_twice(self, offset: int) -> bool:
        """Whether an earlier writable segment ends in the page of the file that has this offset, and so maps it too."""
        ends = (each.p_offset + each.p_filesz for each in self.loaded if each.p_flags & elf.PF_W)
        return any(offset - offset % mmap.PAGESIZE < end <= offset for end in ends)

    def read(self, address: int, size: int) -> bytes:
        """The bytes at an address. They are fewer if their segment ends sooner."""
        segment = self._segment_at(address)
        if segment is None:
            return b""
        return self.file.read(self.offset_of(address), min(size, segment.p_vaddr + segment.p_filesz - address))

    @cached_property
    def relocations(self) -> dict[int, Relocation]:
        """By the address of the word that each fills."""
        relative, found = _RELATIVE.get(self.machine), {}
        for section in self.sections.values():
            if section.header.sh_type == elf.SHT_RELA and section.header.sh_addr:
                for at, type_, symbol, addend in _RELOCATION.iter_unpack(self.file.content(section.number)):
                    found[at] = Relocation(symbol, addend if type_ == relative else None)
        return found

    def pointer_at(self, address: int) -> int:
        """The address that a word holds once the file is loaded."""
        if number := int.from_bytes(self.read(address, 8), "little"):
            return number
        return self.relocations.get(address, Relocation(0, 0)).address or 0

    @cached_property
    def described_code(self) -> dict[int, int]:
        """The size of each piece of code that has rules for unwinding, by its address. Stripping keeps these."""
        table = self.content(".eh_frame_hdr")
        if not table.startswith(_SEARCH_TABLE) or ".eh_frame" not in self.sections:
            return {}
        base, frames = self.sections[".eh_frame_hdr"].header.sh_addr, self.content(".eh_frame")
        frames_address, sizes = self.sections[".eh_frame"].header.sh_addr, {}
        (count,) = struct.unpack_from("<8xI", table)
        for start, description in struct.iter_unpack("<ii", table[12 : 12 + 8 * count]):
            distance, size = _FRAME_DESCRIPTION.unpack_from(frames, base + description - frames_address)
            # The two tables agree unless the description has another encoding than the usual one.
            if description + 8 + distance == start:
                sizes[base + start] = size
        return sizes

    def thread_offset(self, position: int) -> int:
        """How far from the thread pointer a program's own thread-local variable at this position lies."""
        [block] = [segment for segment in self.segments if segment.p_type == elf.PT_TLS]
        alignment = block.p_align or 1
        if self.machine == "aarch64":
            # The block follows two words of the C library's.
            return int(position + 16 + (block.p_vaddr - 16) % alignment)
        return int(position - block.p_memsz - (-block.p_vaddr - block.p_memsz) % alignment)
