"""C types from BTF, the description of its types that the kernel carries. libbpf parses and searches it."""

from __future__ import annotations

import bisect
import ctypes
import functools
import logging
import os
import re
import weakref
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from perfbpfd.host.libbpf import checked, libbpf
from perfbpfd.host.reading import raise_if_temporary, read_public, status_of, unreadable
from perfbpfd.kernel import btf_structs as abi
from perfbpfd.kernel.structs import KernelStruct, u32
from perfbpfd.kernel.syscalls import describe
from perfbpfd.probes.language.types import VOID, Array, Int, Opaque, Signature, Struct, StructMember, Type, pointer_to

# The kinds that `Btf.find` takes for a function, a variable, a typedef and a struct.
FUNC, VARIABLE, TYPEDEF, STRUCT = abi.KIND_FUNC, abi.KIND_VAR, abi.KIND_TYPEDEF, abi.KIND_STRUCT

_ENUM_KINDS = (abi.KIND_ENUM, abi.KIND_ENUM64)
# The kinds that a name can have, by the keyword before it, in the order in which they are tried.
_KINDS_BY_KEYWORD = {
    "struct": (abi.KIND_STRUCT,),
    "union": (abi.KIND_UNION,),
    "enum": _ENUM_KINDS,
    "": (abi.KIND_TYPEDEF, abi.KIND_STRUCT, abi.KIND_UNION, abi.KIND_ENUM, abi.KIND_INT),
}
_IGNORED_QUALIFIERS = (abi.KIND_VOLATILE, abi.KIND_RESTRICT, abi.KIND_TYPE_TAG)
_POSSIBLE_TYPE_IDS = range(1, 1 << 20)
_BEYOND_EVERY_ADDRESS = 1 << 64
# The second word of a function's record: one of three linkages, and the kind.
_INFO_OF_FUNCTION = re.compile(b"[\0-\2]\0\0%c" % FUNC)
_SEARCHES_WORTH_AN_INDEX = 40

Item = TypeVar("Item", bound=KernelStruct)

log = logging.getLogger(__name__)


def _uses_of_name(raw: bytes, name: str) -> Iterator[int]:
    """The offsets in the type section of a BTF file whose bytes could be a reference to this name."""
    header = abi.BtfHeader.from_buffer_copy(raw)
    strings_start = header.hdr_len + header.str_off
    preceding_nul = raw.find(b"\0" + name.encode() + b"\0", strings_start)
    if preceding_nul < 0:
        return
    reference = bytes(u32(preceding_nul + 1 - strings_start))
    types_start = header.hdr_len + header.type_off
    position = types_start - 1
    while (position := raw.find(reference, position + 1, types_start + header.type_len)) >= 0:
        yield position - types_start


def _possible_functions(raw: bytes) -> dict[bytes, int]:
    """By name, the first offset in the type section of a BTF file whose bytes could be the record of a function."""
    header = abi.BtfHeader.from_buffer_copy(raw)
    strings_start, types_start = header.hdr_len + header.str_off, header.hdr_len + header.type_off
    offsets: dict[bytes, int] = {}
    for info in _INFO_OF_FUNCTION.finditer(raw, types_start, types_start + header.type_len):
        record = info.start() - abi.BtfType.info.offset
        name_start = strings_start + int.from_bytes(raw[record : info.start()], "little")
        offsets.setdefault(raw[name_start : raw.find(b"\0", name_start)], record - types_start)
    return offsets


class Global(NamedTuple):
    """A variable of a BPF program, and where it lies in its section."""

    name: str
    type: Type
    offset: int
    is_volatile: bool


class Btf:
    """The types of the kernel, of a module on top of them, or of a BPF program."""

    def __init__(self, pointer: int, path: Path | None = None, base: Btf | None = None) -> None:
        self._lib = libbpf()
        self._pointer = pointer
        self._path = path
        self._base = base  # libbpf reads it for as long as this one lives
        self._types: dict[int, Type] = {0: VOID}
        self._ids: dict[tuple[str, int], int] = {}
        self._functions_sought = 0
        self._enumerators_by_name: dict[str, int | None] = {}
        weakref.finalize(self, self._lib.btf__free, pointer)

    @classmethod
    def read(cls, path: Path, base: Btf | None = None) -> Btf | None:
        """Parse a file. None if there is none that libbpf understands; ProbeError if it cannot be read just now."""
        if status_of(path) is None:
            return None
        try:
            pointer = checked(libbpf().btf__parse_raw_split(os.fsencode(path), base._pointer if base else None))
        except FileNotFoundError:  # Its module has just been unloaded.
            return None
        except PermissionError as error:
            raise unreadable(path, error) from None
        except OSError as error:
            raise_if_temporary(path, error)
            log.warning("libbpf cannot parse %s: %s; it may be too old for this kernel", path, describe(error))
            return None
        return cls(pointer, path, base)

    @classmethod
    def loaded(cls, btf_id: int) -> Btf:
        """The types that a BPF program was loaded with. Raises OSError if the kernel does not hand them out."""
        return cls(checked(libbpf().btf__load_from_kernel_by_id(btf_id)))

    @classmethod
    def from_bytes(cls, raw: bytes) -> Btf:
        """The types of a user's program, which the kernel has found to be sound. Raises OSError."""
        return cls(checked(libbpf().btf__new(raw, len(raw))))

    def find(self, name: str, kind: int) -> int:
        """The id of the type with this name and kind, or 0.

        A module's own type goes before the kernel's. A function of the kernel's is never taken for the module's.
        """
        if (name, kind) not in self._ids:
            found = self._find_function(name) if kind == FUNC else self._search(name, kind)
            if found and self._base and found < self._base._end_of_ids:
                found = self._own_ids.get((name, kind), 0 if kind == FUNC else found)
            self._ids[name, kind] = found
        return self._ids[name, kind]

    def _search(self, name: str, kind: int) -> int:
        """libbpf goes through all types and gives the first that it finds. The kernel's come before a module's."""
        return max(0, int(self._lib.btf__find_by_name_kind(self._pointer, name.encode(), kind)))

    def _find_function(self, name: str) -> int:
        """Like `_search`, but by an index once so many of the kernel's functions are wanted that making one pays."""
        self._functions_sought += 1
        if self._base or not self._path or self._functions_sought < _SEARCHES_WORTH_AN_INDEX or not self._raw:
            return self._search(name, FUNC)
        offset = self._function_offsets.get(name.encode())
        if offset is None:
            return 0
        type_id = self._id_at(offset)
        is_right = self._record(type_id).kind == FUNC and self.name_of(type_id) == name
        return type_id if is_right else self._search(name, FUNC)

    @functools.cached_property
    def _function_offsets(self) -> dict[bytes, int]:
        assert self._raw
        return _possible_functions(self._raw)

    def _id_at(self, offset: int) -> int:
        """The type whose record holds an offset in the type section. The records lie in the order of their ids."""
        return bisect.bisect(_POSSIBLE_TYPE_IDS, self._address(1) + offset, key=self._address)

    @functools.cached_property
    def _end_of_ids(self) -> int:
        """One more than the last type's id."""
        return _POSSIBLE_TYPE_IDS[bisect.bisect_left(_POSSIBLE_TYPE_IDS, _BEYOND_EVERY_ADDRESS, key=self._address)]

    @functools.cached_property
    def _own_ids(self) -> dict[tuple[str, int], int]:
        """The types that a module adds to the kernel's, by name and kind. Of several, it has the first."""
        assert self._base
        ids = {}
        for type_id in reversed(range(self._base._end_of_ids, self._end_of_ids)):
            record = self._record(type_id)
            if record.name_off:
                ids[self.string(record.name_off), record.kind] = type_id
        return ids

    def is_per_cpu(self, variable: str) -> bool:
        """Whether a variable is one of those of which each CPU has its own."""
        section, wanted = self.find(".data..percpu", abi.KIND_DATASEC), self.find(variable, VARIABLE)
        return bool(section) and any(each.type == wanted for each in _items(self._record(section), abi.BtfVariable))

    def variables(self, section: str) -> list[Global]:
        """The variables in a section of data, such as `.rodata`."""
        found = []
        for each in _items(self._record(self.find(section, abi.KIND_DATASEC)), abi.BtfVariable):
            record = self._record(each.type)
            name, is_volatile = self.string(record.name_off), self._is_volatile(record.type)
            found.append(Global(name, self.type(record.type), each.offset, is_volatile))
        return found

    def _is_volatile(self, type_id: int) -> bool:
        record = self._record(type_id)
        if record.kind == abi.KIND_ARRAY:
            return self._is_volatile(abi.BtfArray.from_address(_end_of(record)).type)
        if record.kind in (abi.KIND_CONST, abi.KIND_TYPEDEF):
            return self._is_volatile(record.type)
        return record.kind == abi.KIND_VOLATILE

    def name_of(self, type_id: int) -> str:
        return self.string(self._record(type_id).name_off)

    def named(self, spelling: str) -> Type | None:
        """The type with a name such as `struct file`, `file` or `dev_t`."""
        keyword, _, name = spelling.partition(" ")
        if keyword not in _KINDS_BY_KEYWORD:
            keyword, name = "", spelling
        for kind in _KINDS_BY_KEYWORD[keyword]:
            if type_id := self.find(name, kind):
                return self.type(type_id)
        return None

    def signature(self, function: str) -> Signature | None:
        """The parameters and the result of a function."""
        type_id = self.find(function, abi.KIND_FUNC)
        return self._prototype(function, self._record(type_id).type) if type_id else None

    def callback(self, typedef: str) -> Signature | None:
        """The prototype behind a typedef for a pointer to a function. It has no parameter names."""
        type_id = self.find(typedef, abi.KIND_TYPEDEF)
        if not type_id:
            return None
        pointer_id = self._record(type_id).type
        return self._prototype(typedef, self._record(pointer_id).type)

    def enumerator(self, name: str) -> int | None:
        """The value of a constant of any of the kernel's enums, anonymous ones too."""
        if name not in self._enumerators_by_name:
            self._enumerators_by_name[name] = self._find_enumerator(name)
        return self._enumerators_by_name[name]

    @functools.cached_property
    def _raw(self) -> bytes | None:
        assert self._path
        return read_public(self._path)

    def _find_enumerator(self, name: str) -> int | None:
        """Walking 100,000 types from Python is slow, so this looks in the raw bytes for uses of the name."""
        for offset in _uses_of_name(self._raw, name) if self._raw else ():
            type_id = self._id_at(offset)
            if self._record(type_id).kind in _ENUM_KINDS:
                enum = self.type(type_id)
                if isinstance(enum, Int) and name in (values := dict(enum.enumerators)):
                    return values[name]
        return None

    def type(self, type_id: int) -> Type:
        if type_id not in self._types:
            self._types[type_id] = self._build(type_id)
        return self._types[type_id]

    def _address(self, type_id: int) -> int:
        """Where libbpf keeps a type's record."""
        return int(self._lib.btf__type_by_id(self._pointer, type_id) or _BEYOND_EVERY_ADDRESS)

    def string(self, offset: int) -> str:
        """A name, or a line of source, by its place among the strings."""
        return (self._lib.btf__name_by_offset(self._pointer, offset) or b"").decode(errors="replace")

    def _record(self, type_id: int) -> abi.BtfType:
        """A type's record, or an empty one for an id that does not exist. It lies in libbpf's memory."""
        address = self._lib.btf__type_by_id(self._pointer, type_id)
        return abi.BtfType.from_address(address) if address else abi.BtfType()

    def _prototype(self, name: str, type_id: int) -> Signature:
        record = self._record(type_id)
        parameters = tuple(
            (self.string(parameter.name_off), self.type(parameter.type))
            for parameter in _items(record, abi.BtfParam)
            if parameter.type
        )
        return Signature(name, self.type(record.type), parameters)

    def _members(self, type_id: int) -> list[StructMember]:
        record = self._record(type_id)
        has_bit_widths = record.kind_flag
        members = []
        for member in _items(record, abi.BtfMember):
            bits, bit_offset = divmod(member.offset, 1 << 24) if has_bit_widths else (0, member.offset)
            members.append(StructMember(self.string(member.name_off), self.type(member.type), bit_offset, bits))
        return members

    def _enumerators(self, record: abi.BtfType) -> Iterator[tuple[str, int]]:
        is_signed = record.kind_flag
        if record.kind == abi.KIND_ENUM:
            for item in _items(record, abi.BtfEnum):
                yield self.string(item.name_off), item.val if is_signed else u32(item.val).value
        else:
            for wide in _items(record, abi.BtfEnum64):
                value = wide.val_hi32 << 32 | wide.val_lo32
                yield self.string(wide.name_off), ctypes.c_int64(value).value if is_signed else value

    def _build(self, type_id: int) -> Type:
        record = self._record(type_id)
        name, kind = self.string(record.name_off), record.kind
        if kind == abi.KIND_INT:
            encoding = u32.from_address(_end_of(record)).value
            return Int(record.size, bool(encoding & abi.INT_SIGNED), name, character=name.endswith("char"))
        if kind == abi.KIND_PTR:
            return pointer_to(self.type(record.type))
        if kind == abi.KIND_ARRAY:
            array = abi.BtfArray.from_address(_end_of(record))
            element = self.type(array.type)
            return Array(element, array.nelems, f"{element.spelling}[{array.nelems}]")
        if kind in (abi.KIND_STRUCT, abi.KIND_UNION):
            keyword = "struct" if kind == abi.KIND_STRUCT else "union"
            load_members = functools.cache(lambda: self._members(type_id))
            return Struct(name, record.size, f"{keyword} {name}".strip(), load_members)
        if kind in _ENUM_KINDS:
            return Int(record.size, record.kind_flag, f"enum {name}".strip(), tuple(self._enumerators(record)))
        if kind == abi.KIND_FWD:
            keyword = "union" if record.kind_flag else "struct"
            return self.named(f"{keyword} {name}") or Opaque(f"{keyword} {name}")
        if kind == abi.KIND_TYPEDEF:
            target = replace(self.type(record.type), spelling=name)
            # A u8 is an unsigned char underneath, but an array of them is no string.
            return replace(target, character=False) if isinstance(target, Int) else target
        if kind == abi.KIND_CONST:
            target = self.type(record.type)
            return replace(target, spelling=f"const {target.spelling}")
        if kind in _IGNORED_QUALIFIERS:
            return self.type(record.type)
        return Opaque("function" if kind == abi.KIND_FUNC_PROTO else name)


def _end_of(record: abi.BtfType) -> int:
    """The address of what follows a type's record."""
    return ctypes.addressof(record) + ctypes.sizeof(record)


def _items(record: abi.BtfType, item_type: type[Item]) -> list[Item]:
    """The members, parameters or enumerators that follow a type's record."""
    first, size = _end_of(record), ctypes.sizeof(item_type)
    return [item_type.from_address(first + n * size) for n in range(record.vlen)]
