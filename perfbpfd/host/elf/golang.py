"""The table of functions that every Go program has, even a stripped one (the runtime's pcHeader and _func)."""

from __future__ import annotations

import bisect
import struct
from collections.abc import Iterator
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
# Where the header has the offset of the tables of values by address, and a record that of its frame's sizes.
_VALUES_IN_HEADER, _FRAME_SIZES_IN_RECORD = 56, 16
# A function's flags.
_OUTERMOST, _SWITCHES_STACK, _WRITTEN_IN_ASSEMBLY = 1, 2, 4
_LONGEST_NAME = 4096
_INSTRUCTION_STEP = {"x86_64": 1, "aarch64": 4}


class GoFunction(NamedTuple):
    name: str
    size: int
    flags: int
    # Where the sizes of its frame are, among the tables of values. 0 if it has none.
    frame_sizes: int

    @property
    def is_assembly(self) -> bool:
        return bool(self.flags & _WRITTEN_IN_ASSEMBLY)


class GoFrame(NamedTuple):
    """How far a function has moved the stack pointer, up to the address `end`."""

    size: int
    end: int
    is_outermost: bool
    switches_stack: bool


def is_go(image: Image) -> bool:
    return any(name in image.sections for name in _MARKS)


def _find_table(image: Image) -> tuple[int, bytes] | None:
    """The table's address, and the bytes from there on."""
    for name in _SECTIONS:
        content = image.content(name)
        for magic in _FLAGS_AT:
            if (at := content.find(struct.pack("<I2xBB", magic, _INSTRUCTION_STEP[image.machine], 8))) >= 0:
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
        (frame_sizes,) = struct.unpack_from("<I", table, records_at + record + _FRAME_SIZES_IN_RECORD)
        functions[text + start] = GoFunction(name[:_LONGEST_NAME], end - start, flags, frame_sizes)
    return functions


def _numbers(content: memoryview) -> Iterator[int]:
    """Decode unsigned numbers of varying length. Each has seven bits in a byte, the lowest first."""
    number = shift = 0
    for byte in content:
        number, shift = number | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80 or shift > 32:
            yield number
            number = shift = 0


class FrameSizes:
    """The size of the frame at each address of these functions. Go's own unwinder goes by the same table."""

    def __init__(self, image: Image, functions: dict[int, GoFunction]) -> None:
        found = _find_table(image)
        assert found
        values_at, records_at = struct.unpack_from("<2Q", found[1], _VALUES_IN_HEADER)
        self._values = memoryview(found[1][values_at:records_at])
        self._step = _INSTRUCTION_STEP[image.machine]
        self._functions = functions
        self._starts = sorted(functions)

    def at(self, address: int) -> GoFrame | None:
        """The table has pairs: the change of the size, with its sign in the lowest bit, and for how long that holds."""
        end = self._starts[max(bisect.bisect(self._starts, address) - 1, 0)]
        function, size = self._functions[end], -1
        if not (0 <= address - end < function.size and function.frame_sizes):
            return None
        numbers = _numbers(self._values[function.frame_sizes :])
        for change, length in zip(numbers, numbers, strict=False):
            if not change:
                break
            size, end = size + (change >> 1 ^ -(change & 1)), end + length * self._step
            if address < end:
                return GoFrame(size, end, bool(function.flags & _OUTERMOST), bool(function.flags & _SWITCHES_STACK))
        return None
