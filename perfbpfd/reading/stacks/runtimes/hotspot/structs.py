"""A JVM's memory, and the tables in which it describes its structures for debuggers (vmStructs)."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping

from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.language.layout import WORD

_MOST_ENTRIES = 4096
_LONGEST_NAME = 128
_PAGE = 4096
_MOST_BYTES = 16 << 20
# By the name of a field's type. Any other has a word.
_SIZES = {
    **dict.fromkeys(("bool", "u1"), 1),
    **dict.fromkeys(("u2", "unsigned short", "int16_t", "short"), 2),
    **dict.fromkeys(("int", "u4", "uint32_t", "unsigned int", "uint"), 4),
}
_SIGNED = ("int", "int16_t", "short")


class Unreadable(Exception):
    """Memory is not there, or does not hold what was expected."""


class Ended(Exception):
    """The process has ended, or runs another program."""


class Memory:
    """That of one process. It takes over the descriptor. Its methods raise Unreadable or Ended."""

    def __init__(self, handle: Handle) -> None:
        self._fd = handle.fd
        weakref.finalize(self, handle.close)

    def read(self, address: int, size: int) -> bytes:
        if not 0 <= size <= _MOST_BYTES:
            raise Unreadable
        try:
            content = os.pread(self._fd, size, address)
        except (OSError, OverflowError):
            raise Unreadable from None
        if len(content) < size:
            raise Unreadable if content else Ended
        return content

    def number(self, address: int, size: int = WORD) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def text(self, address: int) -> str:
        """A short C string. The next page is read only if the string reaches it."""
        content = self.read(address, min(_PAGE - address % _PAGE, _LONGEST_NAME))
        if b"\0" not in content:
            content = self.read(address, _LONGEST_NAME)
        return content.partition(b"\0")[0].decode(errors="replace")


class Structs:
    """Fields are known as `Type::_field`. Asking for one that this JVM lacks raises KeyError."""

    def __init__(self, memory: Memory, variables: Mapping[str, int]) -> None:
        """`variables` has the addresses of the library's exported variables."""
        self.memory = memory
        self._variables = variables
        # The offset, or the address if it is static; and the size and whether it has a sign.
        self._fields: dict[str, tuple[int, int, bool]] = {}
        text = functools.cache(lambda address: memory.text(address) if address else "")
        columns = "TypeName", "FieldName", "TypeString", "IsStatic", "Offset", "Address"
        for owner, name, type_, is_static, offset, address in self._rows("Struct", columns):
            kind = text(type_).removeprefix("volatile ")
            place = address if is_static & 0xFF else offset
            self._fields[f"{text(owner)}::{text(name)}"] = place, _SIZES.get(kind, WORD), kind in _SIGNED
        self.sizes = {text(name): size for name, size in self._rows("Type", ("TypeName", "Size"))}

    def _rows(self, table: str, columns: tuple[str, ...]) -> Iterator[list[int]]:
        """The words in these columns. The table ends where the first is 0."""

        def exported(name: str) -> int:
            return self.memory.number(self._variables[f"gHotSpotVM{table}{name}"])

        first, stride = exported("s"), exported("EntryArrayStride")
        offsets = [exported(f"Entry{column}Offset") for column in columns]
        for number in range(_MOST_ENTRIES):
            row = self.memory.read(first + number * stride, stride)
            words = [int.from_bytes(row[offset : offset + WORD], "little") for offset in offsets]
            if not words[0]:
                return
            yield words

    def fields(self) -> Iterable[str]:
        return self._fields

    def has(self, field: str) -> bool:
        return field in self._fields

    def first_of(self, *fields: str) -> str:
        """The one that this JVM has, of a field that has been moved or renamed."""
        return next(filter(self.has, fields), fields[0])

    def place(self, field: str) -> int:
        """Its offset, or its address if it is static."""
        return self._fields[field][0]

    def read(self, field: str, address: int = 0) -> int:
        """A field of the structure at an address, or a static one. Raises Unreadable."""
        place, size, is_signed = self._fields[field]
        return int.from_bytes(self.memory.read(address + place, size), "little", signed=is_signed)

    def within(self, copy: bytes, field: str) -> int:
        """A field of a structure that has been read."""
        place, size, is_signed = self._fields[field]
        return int.from_bytes(copy[place : place + size], "little", signed=is_signed)

    @functools.cached_property
    def version(self) -> int:
        return self.read("Abstract_VM_Version::_vm_major_version")
