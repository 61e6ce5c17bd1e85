"""ctypes types from bcc's descriptions of the keys, values and events of a user's program."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from typing import Any

from perfbpfd.base.errors import mismatch
from perfbpfd.base.frozen import frozen
from perfbpfd.language.types import BUILTIN_INTS

_SIGNED = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
# Names of integer types that BUILTIN_INTS knows by another.
_SYNONYMS = {
    "unsigned long long": "u64",
    "signed char": "s8",
    "_Bool": "u8",
    "uid_t": "u32",
    "gid_t": "u32",
    "dev_t": "u32",
    "loff_t": "s64",
    "uintptr_t": "u64",
    "__be16": "u16",
    "__be32": "u32",
}
# ctypes needs a name for every field. Those made up for anonymous fields begin with this.
_ANONYMOUS = "$"


@frozen
class Leaf:
    """A number or an array within a struct, however deeply it is nested."""

    # The names of the fields that lead to it.
    path: tuple[str, ...]
    c_type: Any
    # For an array: where its bytes begin in the outermost struct.
    offset: int

    @property
    def name(self) -> str:
        """Its name as the user writes it, such as `outer.inner`."""
        return ".".join(part for part in self.path if not part.startswith(_ANONYMOUS))

    @property
    def is_number(self) -> bool:
        return not issubclass(self.c_type, ctypes.Array)


def _builtin_name(name: str) -> str:
    """The name in BUILTIN_INTS of a C type, if it has one there."""
    if fixed_width := re.fullmatch(r"(u?)int(\d+)_t", name):
        return (fixed_width[1] or "s") + fixed_width[2]
    if name.endswith("*"):
        return "u64"
    if name.startswith("enum "):
        return "u32"
    return _SYNONYMS.get(name, name)


def _scalar(name: str) -> Any:
    if name == "char":
        return ctypes.c_char
    if name.endswith("__int128"):
        return ctypes.c_uint8 * 16
    integer = BUILTIN_INTS.get(_builtin_name(name))
    if integer is None:
        raise mismatch(f"a field of type {name} cannot be exported", "use integers and arrays of char")
    return _SIGNED[integer.size] if integer.signed else _UNSIGNED[integer.size]


def _field(index: int, description: list[Any]) -> tuple[Any, ...]:
    """An item of `_fields_`, from [name, type], [name, type, [length]] or [name, type, bits]."""
    name, field_type, *detail = description
    anonymous_name = f"{_ANONYMOUS}{index}"
    if detail and isinstance(detail[0], str):  # An anonymous struct or union stands in the list as itself.
        return anonymous_name, c_type_of(description)
    if detail and isinstance(detail[0], list):
        length = detail[0][0]
        return name, c_type_of(field_type) * length
    return name or anonymous_name, c_type_of(field_type), *detail


def c_type_of(description: Any) -> Any:
    """The ctypes type for a description: either a type's name, or [name, fields] and perhaps a kind of struct."""
    if isinstance(description, str):
        return _scalar(description)
    kind = description[2] if len(description) > 2 else "struct"
    packing = {"_pack_": 1, "_layout_": "ms"} if kind == "struct_packed" else {}
    fields = [_field(index, field) for index, field in enumerate(description[1])]
    base = ctypes.Union if kind == "union" else ctypes.Structure
    return type("described", (base,), {**packing, "_fields_": fields})


def leaves_of(c_type: Any, path: tuple[str, ...] = (), offset: int = 0) -> Iterator[Leaf]:
    """All numbers and arrays in a struct, but for the padding that bcc adds. `path` and `offset` lead to the struct."""
    for name, field_type, *_ in c_type._fields_:
        field_offset = offset + getattr(c_type, name).offset
        if hasattr(field_type, "_fields_"):
            yield from leaves_of(field_type, (*path, name), field_offset)
        elif not name.startswith("__pad"):
            yield Leaf((*path, name), field_type, field_offset)
