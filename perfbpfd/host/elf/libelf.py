"""The segments, sections and notes of an ELF file, read with elfutils' libelf."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import Any, NamedTuple

from perfbpfd.host.reading import os_error
from perfbpfd.kernel.elf_structs import FileHeader, NoteHeader, SectionHeader, SegmentHeader
from perfbpfd.kernel.libraries import declare, load_library

_EV_CURRENT = _ELF_C_READ = 1
_ELF_C_FDDONE = 6
_SHT_NOBITS = 8
# The magic, then ELFCLASS64 and ELFDATA2LSB.
_64_BIT_LITTLE_ENDIAN = b"\x7fELF\x02\x01"


class _Data(ctypes.Structure):
    """The beginning of libelf's Elf_Data."""

    _fields_ = (("d_buf", c_void_p), ("d_type", c_int), ("d_version", c_uint), ("d_size", c_size_t))


_SIZE = POINTER(c_size_t)
# Each function's result and arguments.
_PROTOTYPES: dict[str, tuple[Any, list[Any]]] = {
    "elf_begin": (c_void_p, [c_int, c_int, c_void_p]),
    "elf_end": (c_int, [c_void_p]),
    "elf_cntl": (c_int, [c_void_p, c_int]),
    "elf_errmsg": (c_char_p, [c_int]),
    "elf_getident": (c_void_p, [c_void_p, _SIZE]),
    "elf64_getehdr": (POINTER(FileHeader), [c_void_p]),
    "elf_getphdrnum": (c_int, [c_void_p, _SIZE]),
    "elf64_getphdr": (POINTER(SegmentHeader), [c_void_p]),
    "elf_getshdrstrndx": (c_int, [c_void_p, _SIZE]),
    "elf_getshdrnum": (c_int, [c_void_p, _SIZE]),
    "elf_getscn": (c_void_p, [c_void_p, c_size_t]),
    "elf64_getshdr": (POINTER(SectionHeader), [c_void_p]),
    "elf_strptr": (c_char_p, [c_void_p, c_size_t, c_size_t]),
    "elf_getdata": (POINTER(_Data), [c_void_p, c_void_p]),
    "gelf_getnote": (c_size_t, [POINTER(_Data), c_size_t, POINTER(NoteHeader), _SIZE, _SIZE]),
}


@functools.cache
def libelf() -> ctypes.CDLL:
    opener = functools.partial(ctypes.CDLL, use_errno=True)
    library = load_library("libelf.so.1", "it comes with bcc: apt install python3-bpfcc", opener)
    declare(library, _PROTOTYPES)
    library.elf_version(_EV_CURRENT)
    return library


def _failure() -> Exception:
    """The error of the last call: the system's if there was one, or else libelf's."""
    if number := ctypes.get_errno():
        return os_error(number)
    return ValueError(libelf().elf_errmsg(-1).decode(errors="replace"))


def _pointer(function: str, *arguments: object) -> Any:
    """Call a function that returns NULL when it fails."""
    ctypes.set_errno(0)
    if result := getattr(libelf(), function)(*arguments):
        return result
    raise _failure()


class Section(NamedTuple):
    """A section, and its number in the file."""

    number: int
    name: str
    header: SectionHeader


class ElfFile:
    """A 64-bit, little-endian file. It takes over a descriptor. Every method raises ValueError if it is damaged."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.handle = libelf().elf_begin(fd, _ELF_C_READ, None)
        self._close = weakref.finalize(self, os.close, fd)
        weakref.finalize(self, libelf().elf_end, self.handle)
        identity = libelf().elf_getident(self.handle, None)
        if not identity or ctypes.string_at(identity, len(_64_BIT_LITTLE_ENDIAN)) != _64_BIT_LITTLE_ENDIAN:
            raise ValueError("its magic, class or byte order differs")

    def close_descriptor(self) -> None:
        """Keep only what has been read."""
        libelf().elf_cntl(self.handle, _ELF_C_FDDONE)
        self._close()

    def hide(self, section: int) -> None:
        """Make a section seem empty to another library that is given `handle`. The file itself does not change."""
        _pointer("elf64_getshdr", _pointer("elf_getscn", self.handle, section)).contents.sh_type = _SHT_NOBITS

    def header(self) -> FileHeader:
        return FileHeader.from_buffer_copy(_pointer("elf64_getehdr", self.handle).contents)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.fd, size, offset)

    def _number(self, function: str) -> int:
        number = c_size_t()
        ctypes.set_errno(0)
        if getattr(libelf(), function)(self.handle, byref(number)):
            raise _failure()
        return number.value

    def segments(self) -> list[SegmentHeader]:
        count = self._number("elf_getphdrnum")
        headers = _pointer("elf64_getphdr", self.handle)[:count] if count else []
        return [SegmentHeader.from_buffer_copy(header) for header in headers]

    def sections(self) -> Iterator[Section]:
        for number in range(1, self._number("elf_getshdrnum")):
            header = _pointer("elf64_getshdr", _pointer("elf_getscn", self.handle, number)).contents
            name = libelf().elf_strptr(self.handle, self._number("elf_getshdrstrndx"), header.sh_name) or b""
            yield Section(number, name.decode(errors="replace"), SectionHeader.from_buffer_copy(header))

    def _data(self, section: int) -> Any:
        return _pointer("elf_getdata", _pointer("elf_getscn", self.handle, section), None)

    def content(self, section: int) -> bytes:
        data = self._data(section).contents
        return ctypes.string_at(data.d_buf, data.d_size) if data.d_buf else b""

    def notes(self, section: int) -> Iterator[bytes]:
        """The content of each note in a section."""
        data, content = self._data(section), self.content(section)
        header, name_at, content_at, offset = NoteHeader(), c_size_t(), c_size_t(), 0
        while offset := libelf().gelf_getnote(data, offset, byref(header), byref(name_at), byref(content_at)):
            yield content[content_at.value : content_at.value + header.n_descsz]


def section_in_memory(handle: int, number: int) -> range:
    """The addresses at which libelf has a section of a file that another library has opened."""
    data = _pointer("elf_getdata", _pointer("elf_getscn", handle, number), None).contents
    return range(data.d_buf, data.d_buf + data.d_size) if data.d_buf else range(0)
