"""Reading the keys, values and records of a user's program, where the compiler says that their fields lie."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from perfbpfd.base.errors import mismatch, suggest
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.probes.decoders import decoders
from perfbpfd.probes.decoders.plain import Number, ProcessId, enum_printer
from perfbpfd.probes.decoders.string import Text
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.layout import WORD
from perfbpfd.probes.language.types import Array, Int, Opaque, Pointer, Struct, Type, is_signed
from perfbpfd.probes.language.values import Names, Printer, Shown

_PROCESS_ID_FIELDS = ("pid", "tid", "tgid")
_IP_ADDRESS_SIZES = (4, 16)


@frozen
class Hex(Printer):
    """Prints a 128-bit number, or an array of anything but `char`, as hexadecimal digits in the order of memory."""

    kind = "hex"

    def show(self, raw: bytes, names: Names) -> Shown:
        return raw.hex()


def _is_plain_char(type_: Type) -> bool:
    words = type_.spelling.split()
    return isinstance(type_, Int) and type_.character and "signed" not in words and "unsigned" not in words


class Field:
    """A number or an array within a struct, however deeply it is nested. `name` is as in `outer.inner`."""

    def __init__(self, name: str, type_: Type, bit_offset: int, bits: int = 0) -> None:
        self.name = name
        self.type = type_
        self._bit_offset = bit_offset
        self.bits = bits or 8 * type_.size
        self.is_number = isinstance(type_, Int | Pointer) and self.bits <= 8 * WORD
        self.is_text = isinstance(type_, Array) and _is_plain_char(type_.element)
        # Whether `char` has a sign depends on the machine, so it is read as a byte.
        self._is_signed = is_signed(type_) and not _is_plain_char(type_)
        self._start, self._shift = divmod(bit_offset, 8)
        # An array without a length takes the rest of a record.
        self.end = (bit_offset + self.bits + 7) // 8 if self.bits else sys.maxsize

    def read(self, raw: bytes) -> Any:
        """A number as a 64-bit word, extended by its sign. Anything else as bytes."""
        content = raw[self._start : self.end]
        if not self.is_number:
            return content
        number = int.from_bytes(content, "little") >> self._shift & (1 << self.bits) - 1
        is_negative = self._is_signed and number >> self.bits - 1
        return number - (1 << self.bits) & U64 if is_negative else number

    def is_in(self, size: int) -> bool:
        """Whether a record of this size has it. A text may end early, and one without a length may be empty."""
        return self._start + bool(self.bits) <= size if self.is_text else self.end <= size

    def elements(self) -> list[Field]:
        """A field for each element, if it is an array of numbers."""
        if not (isinstance(self.type, Array) and isinstance(element := self.type.element, Int)) or self.is_text:
            return []
        return [Field(self.name, element, self._bit_offset + 8 * n * element.size) for n in range(self.type.length)]

    def _plain_printer(self, names_enums: bool) -> Printer:
        """How it prints if the user names no decoder."""
        if not self.is_number:
            return Text() if self.is_text else Hex()
        if self.name in _PROCESS_ID_FIELDS:
            return ProcessId()
        if names_enums and isinstance(self.type, Int) and self.type.enumerators:
            return enum_printer(self.type.enumerators)
        # Only an unsigned 64-bit number may have its top bit set and be positive.
        return Number(signed=self._is_signed or self.bits < 8 * WORD)

    def _takes(self, decoder: str) -> bool:
        if decoders()[decoder].reads_memory:
            return False
        if self.is_number:
            return decoder != "str"
        return decoder == "str" or (decoder == "inet" and self.type.size in _IP_ADDRESS_SIZES)

    def printer(self, decoder: str, names_enums: bool) -> Printer:
        if not decoder:
            return self._plain_printer(names_enums)
        if not self._takes(decoder):
            raise mismatch(f'{decoder}() does not apply to the field "{self.name}"')
        return decoders()[decoder].printer


def _fields_of(struct: Struct, prefix: str = "", bit_offset: int = 0) -> Iterator[Field]:
    """All numbers and arrays in a struct, but for padding."""
    for member in struct.members():
        member = replace(member, name=prefix + member.name, bit_offset=bit_offset + member.bit_offset)
        if isinstance(member.type, Struct):
            yield from _fields_of(member.type, f"{member.name}.", member.bit_offset)
        elif isinstance(member.type, Opaque):
            message = f'the field "{member.name}" is a {member.type.spelling}, which cannot be exported'
            raise mismatch(message, "use integers and arrays of char")
        elif not member.name.removeprefix(prefix).startswith("__pad"):
            field = Field(member.name, member.type, member.bit_offset, member.bits)
            if member.type.size or field.is_text:
                yield field


class Unpacker:
    """Reads a key, a value or a record as a row of fields: 64-bit words for numbers, and bytes for arrays."""

    def __init__(self, type_: Type, scalar_name: str, names_enums: bool) -> None:
        """A type that is no struct has one field, `scalar_name`. Without `names_enums`, an enum prints as a number."""
        self.size = type_.size
        self.fields = list(_fields_of(type_)) if isinstance(type_, Struct) else [Field(scalar_name, type_, 0)]
        self.names = [field.name for field in self.fields]
        self._names_enums = names_enums
        # How many bytes hold all fields. A text without a length has no bound.
        self.whole_size = max((field.end for field in self.fields), default=0)

    def row(self, raw: bytes) -> list[Any]:
        """The fields, in the order of `names`."""
        return [field.read(raw) for field in self.fields]

    def field(self, name: str) -> Field:
        if name not in self.names:
            raise mismatch(f'there is no field "{name}"', suggest(name, self.names))
        return self.fields[self.names.index(name)]

    def number(self, name: str) -> Field:
        """A field that must be a number."""
        field = self.field(name)
        if not field.is_number:
            raise mismatch(f'the field "{name}" is not a number')
        return field

    def column(self, label: str, name: str, decoder: str = "") -> CapturedColumn:
        """The field `name` as a label or as a field of an event."""
        return CapturedColumn(label, self.field(name).printer(decoder, self._names_enums), self.names.index(name))

    def columns(self, leave_out: str = "") -> tuple[CapturedColumn, ...]:
        """A column for each field, under the field's own name."""
        return tuple(self.column(name.replace(".", "_"), name) for name in self.names if name != leave_out)
