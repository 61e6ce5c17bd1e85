"""The symbols of an ELF file, from <linux/elf.h>."""

from __future__ import annotations

from perfbpfd.kernel.structs import KernelStruct, u8, u16, u32, u64

# The types of symbol that are functions. An indirect function only chooses the code that is really called.
STT_FUNC = 2
STT_GNU_IFUNC = 10


class ElfSymbol(KernelStruct):
    """One entry of the symbol table of a 64-bit file."""

    c_name = "struct elf64_sym"
    _fields_ = (
        ("st_name", u32),
        ("st_info", u8),
        ("st_other", u8),
        ("st_shndx", u16),
        ("st_value", u64),
        ("st_size", u64),
    )

    @property
    def type(self) -> int:
        return int(self.st_info & 0xF)
