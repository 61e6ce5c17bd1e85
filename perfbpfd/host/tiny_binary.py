"""A binary of a few hundred bytes, for trying user probes on a file that no other process runs."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import struct
from collections.abc import Callable, Iterator
from pathlib import Path

from perfbpfd.host.reading import os_error
from perfbpfd.kernel import elf_structs as elf
from perfbpfd.probes.language.layout import WORD, round_up

FUNCTION, PROVIDER, NOTE = "trial", "perfbpfd", "trial"
# For each machine: its number in ELF, then `nop` and `ret`. The function is two of the first and one of the second.
_MACHINES = {"x86_64": (62, "90", "c3"), "aarch64": (183, "1f2003d5", "c0035fd6")}
# A 64-bit, little-endian file of the current version.
_IDENTITY = b"\x7fELF\x02\x01\x01"
_CODE_OFFSET = 128
_USDT_NOTE_TYPE = 3
_SECTION_NAMES = (".text", ".symtab", ".strtab", ".note.stapsdt")
_TEXT_SECTION, _STRINGS_SECTION = 1, 3


def _padded(content: bytes, step: int) -> bytes:
    return content.ljust(round_up(len(content), step), b"\0")


def _usdt_note(address: int) -> bytes:
    """A note with no base, no semaphore and no arguments."""
    owner, content = b"stapsdt\0", struct.pack("<3Q", address, 0, 0) + f"{PROVIDER}\0{NOTE}\0\0".encode()
    return bytes(elf.NoteHeader(len(owner), len(content), _USDT_NOTE_TYPE)) + owner + _padded(content, 4)


def _content(machine: str) -> bytes:
    """The file. Its one segment puts each byte at the address that is its offset."""
    machine_number, nop, ret = _MACHINES[machine]
    code = bytes.fromhex(nop + nop + ret)
    strings = "\0".join(("", FUNCTION, *_SECTION_NAMES, "")).encode()
    symbol = elf.SymbolEntry(
        st_name=1, st_info=elf.STT_FUNC, st_shndx=_TEXT_SECTION, st_value=_CODE_OFFSET, st_size=len(code)
    )
    sections = (
        (elf.SHT_PROGBITS, code),
        (elf.SHT_SYMTAB, bytes(elf.SymbolEntry()) + bytes(symbol)),
        (elf.SHT_STRTAB, strings),
        (elf.SHT_NOTE, _usdt_note(_CODE_OFFSET + len(bytes.fromhex(nop)))),
    )
    body, section_headers = b"", [elf.SectionHeader()]
    for name, (type_, content) in zip(_SECTION_NAMES, sections, strict=True):
        section_headers.append(
            elf.SectionHeader(
                sh_name=strings.index(name.encode()),
                sh_type=type_,
                sh_offset=_CODE_OFFSET + len(body),
                sh_size=len(content),
                sh_link=_STRINGS_SECTION if type_ == elf.SHT_SYMTAB else 0,
                sh_addralign=4,
            )
        )
        body += _padded(content, WORD)
    size = _CODE_OFFSET + len(body)
    header = elf.FileHeader(
        e_ident=_IDENTITY,
        e_type=elf.ET_DYN,
        e_machine=machine_number,
        e_version=1,
        e_phoff=ctypes.sizeof(elf.FileHeader),
        e_shoff=size,
        e_phentsize=ctypes.sizeof(elf.SegmentHeader),
        e_phnum=1,
        e_shentsize=ctypes.sizeof(elf.SectionHeader),
        e_shnum=len(section_headers),
        e_shstrndx=_STRINGS_SECTION,
    )
    segment = elf.SegmentHeader(p_type=elf.PT_LOAD, p_flags=elf.PF_X, p_filesz=size, p_memsz=size)
    return _padded(bytes(header) + bytes(segment), _CODE_OFFSET) + body + b"".join(map(bytes, section_headers))


@contextlib.contextmanager
def tiny_binary(path: Path, machine: str) -> Iterator[Callable[[], object]]:
    """Write the binary and map it into this process. Yields its function, which passes the USDT probe once.

    Raises OSError, as on a file system that is mounted with noexec.
    """
    path.write_bytes(_content(machine))
    libc = ctypes.CDLL(None, use_errno=True)
    # Python's own mmap tells the address only of what can be written, and such memory gets no uprobes.
    libc.mmap.restype = ctypes.c_long
    with path.open("rb") as file:
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        address = libc.mmap(None, mmap.PAGESIZE, protection, mmap.MAP_PRIVATE, file.fileno(), ctypes.c_long(0))
    if address == -1:
        raise os_error(ctypes.get_errno())
    try:
        yield ctypes.CFUNCTYPE(None)(address + _CODE_OFFSET)
    finally:
        libc.munmap(ctypes.c_void_p(address), mmap.PAGESIZE)
