"""The table of functions that every Go program has, even a stripped one (the runtime's pcHeader and _func)."""

from __future__ import annotations

import struct
from typing import NamedTuple

from perfbpfd.host.elf.image import Image

_MARKS = (".go.buildinfo", ".gopclntab", ".note.go.buildid")
# The table has a section of its own, unless another linker has merged it with other data.
_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab", ".data.rel.ro")
# The magic numbers of Go 1.18 and of Go 1.20, each with where a function's record has its flags.
_FLAGS_AT = {0xFFFFFFF0: 37, 0xFFFFFFF1: 41}
# The magic, the size of a pointer, the number of functions, and the offsets of the names and of the functions.
_HEADER = struct.Struct("<I3xBQ16xQ24xQ")
_TEXT_IN_HEADER, _TEXT_IN_MODULE = 24, 176
_WRITTEN_IN_ASSEMBLY = 4
_LONGEST_NAME = 4096


class GoFunction(NamedTuple):
    name: str
    size: int
    is_assembly: bool


def is_go(image: Image) -> bool:
    return any(name in image.sections for name in _MARKS)


def _find_table(image: Image) -> tuple[int, bytes] | None:
    """The table's address, and the bytes from there on."""
    instruction_step = 1 if image.machine == "x86_64" else 4
    for name in _SECTIONS:
        content = image.content(name)
        for magic in _FLAGS_AT:
            if (at := content.find(struct.pack("<I2xBB", magic, instruction_step, 8))) >= 0:
                return image.sections[name].header.sh_addr + at, content[at:]
    return None


def go_functions(image: Image) -> dict[int, GoFunction]:
    """Each function by its address. There are none before Go 1.18, whose table and calling convention differ."""
    found = _find_table(image) if is_go(image) else None
    if found is None:
        return {}
    address, table = found
    magic, _, count, names_at, records_at = _HEADER.unpack_from(table)
    text = image.pointer_at(address + _TEXT_IN_HEADER)
    if not text and ".go.module" in image.sections:
        text = image.pointer_at(image.sections[".go.module"].header.sh_addr + _TEXT_IN_MODULE)
    if not text:
        raise ValueError("its table of Go functions does not say where they begin")
    # Each function has its start and the offset of its record, and the last one's end follows.
    index = struct.unpack_from(f"<{2 * count + 1}I", table, records_at)
    functions = {}
    for start, record, end in zip(index[0::2], index[1::2], index[2::2], strict=False):
        name_at = names_at + struct.unpack_from("<4xi", table, records_at + record)[0]
        name = table[name_at : table.index(0, name_at, name_at + _LONGEST_NAME * 16)].decode(errors="replace")
        flags = table[records_at + record + _FLAGS_AT[magic]]
        functions[text + start] = GoFunction(name[:_LONGEST_NAME], end - start, bool(flags & _WRITTEN_IN_ASSEMBLY))
    return functions
