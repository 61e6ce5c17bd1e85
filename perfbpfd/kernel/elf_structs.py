"""The parts of a 64-bit ELF file, from <linux/elf.h>."""

from __future__ import annotations

import ctypes

from perfbpfd.kernel.structs import KernelStruct, u8, u16, u32, u64

# The types of symbol that are functions. An indirect function only chooses the code that is really called.
STT_FUNC = 2
STT_GNU_IFUNC = 10
# The types of a variable that all threads share, and of one that each has for itself.
STT_OBJECT = 1
STT_TLS = 6
# A file that can be loaded at any address.
ET_DYN = 3
MACHINES = {62: "x86_64", 183: "aarch64"}
EM_BPF = 247
# A segment that is loaded, and the pattern of each thread's variables.
PT_LOAD = 1
PT_TLS = 7
# A segment may be run, or written.
PF_X = 1
PF_W = 2
# The sections that hold code or data, symbols, strings, relocations, notes, and the symbols for the dynamic linker.
SHT_PROGBITS = 1
SHT_SYMTAB = 2
SHT_STRTAB = 3
SHT_RELA = 4
SHT_NOTE = 7
SHT_DYNSYM = 11


class FileHeader(KernelStruct):
    """The beginning of a file."""

    c_name = "struct elf64_hdr"
    _fields_ = (
        ("e_ident", ctypes.c_char * 16),
        ("e_type", u16),
        ("e_machine", u16),
        ("e_version", u32),
        ("e_entry", u64),
        ("e_phoff", u64),
        ("e_shoff", u64),
        ("e_flags", u32),
        ("e_ehsize", u16),
        ("e_phentsize", u16),
        ("e_phnum", u16),
        ("e_shentsize", u16),
        ("e_shnum", u16),
        ("e_shstrndx", u16),
    )


class SegmentHeader(KernelStruct):
    """One entry of the table of program headers."""

    c_name = "struct elf64_phdr"
    _fields_ = (
        ("p_type", u32),
        ("p_flags", u32),
        ("p_offset", u64),
        ("p_vaddr", u64),
        ("p_paddr", u64),
        ("p_filesz", u64),
        ("p_memsz", u64),
        ("p_align", u64),
    )


class SectionHeader(KernelStruct):
    """One entry of the table of sections."""

    c_name = "struct elf64_shdr"
    _fields_ = (
        ("sh_name", u32),
        ("sh_type", u32),
        ("sh_flags", u64),
        ("sh_addr", u64),
        ("sh_offset", u64),
        ("sh_size", u64),
        ("sh_link", u32),
        ("sh_info", u32),
        ("sh_addralign", u64),
        ("sh_entsize", u64),
    )


class NoteHeader(KernelStruct):
    """What comes before the name and the content of a note."""

    c_name = "struct elf64_note"
    _fields_ = (("n_namesz", u32), ("n_descsz", u32), ("n_type", u32))


class SymbolEntry(KernelStruct):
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
