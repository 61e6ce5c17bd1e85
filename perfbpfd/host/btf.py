"""BTF, through libbpf."""

from __future__ import annotations

import bisect
import ctypes
import functools
import os
import struct
import weakref
from dataclasses import replace
from pathlib import Path

from perfbpfd.base.errors import HostError
from perfbpfd.language.types import VOID, Array, Int, Opaque, Signature, Struct, StructMember, Type, pointer_to

INT, PTR, ARRAY, STRUCT, UNION, ENUM, FWD, TYPEDEF, VOLATILE, CONST, RESTRICT, FUNC, FUNC_PROTO = range(1, 14)
TYPE_TAG, ENUM64 = 18, 19
_KINDS = {
    "struct": (STRUCT,),
    "union": (UNION,),
    "enum": (ENUM, ENUM64),
    "": (TYPEDEF, STRUCT, UNION, ENUM, INT),
}
_HEADER = struct.Struct("=III")


@functools.cache
def _libbpf() -> ctypes.CDLL:
    for name in ("libbpf.so.1", "libbpf.so.0"):
        try:
            lib = ctypes.CDLL(name)
            break
        except OSError:
            continue
    else:
        raise HostError("libbpf is missing; it comes with bcc: apt install python3-bpfcc")
    pointer, text, u32 = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint32
    prototypes: dict[str, tuple[type | None, list[type]]] = {
        "btf__parse_raw_split": (pointer, [text, pointer]),
        "btf__load_from_kernel_by_id": (pointer, [u32]),
        "btf__free": (None, [pointer]),
        "btf__type_by_id": (pointer, [pointer, u32]),
        "btf__name_by_offset": (text, [pointer, u32]),
        "btf__find_by_name_kind": (ctypes.c_int32, [pointer, text, u32]),
        "libbpf_get_error": (ctypes.c_long, [pointer]),
        "libbpf_set_print": (pointer, [pointer]),
    }
    for function, (result, arguments) in prototypes.items():
        getattr(lib, function).restype = result
        getattr(lib, function).argtypes = arguments
    lib.libbpf_set_print(None)
    return lib


class Btf:
    """The types of the kernel, of a module on top of them, or of a BPF program."""

    def __init__(self, pointer: int, path: Path | None = None, base: Btf | None = None) -> None:
        self._lib = _libbpf()
        self._pointer = pointer
        self._path = path
        self._base = base  # libbpf reads it for as long as this one lives
        self._types: dict[int, Type] = {0: VOID}
        self._found: dict[tuple[str, int], int] = {}
        weakref.finalize(self, self._lib.btf__free, pointer)

    @classmethod
    def read(cls, path: Path, base: Btf | None = None) -> Btf | None:
        if not path.exists():
            return None
        pointer = _libbpf().btf__parse_raw_split(os.fsencode(path), base._pointer if base else None)
        return cls(pointer, path, base) if pointer and not _libbpf().libbpf_get_error(pointer) else None

    @classmethod
    def loaded(cls, btf_id: int) -> Btf | None:
        pointer = _libbpf().btf__load_from_kernel_by_id(btf_id)
        return cls(pointer) if pointer and not _libbpf().libbpf_get_error(pointer) else None

    def find(self, name: str, kind: int) -> int:
        """The type's id, or 0."""
        if (name, kind) not in self._found:
            self._found[name, kind] = max(0, self._lib.btf__find_by_name_kind(self._pointer, name.encode(), kind))
        return self._found[name, kind]

    def name_of(self, type_id: int) -> str:
        return self._header(type_id)[0]

    def named(self, spelling: str) -> Type | None:
        """By a name such as `struct file`, `file` or `dev_t`."""
        keyword, _, name = spelling.partition(" ")
        if keyword not in _KINDS:
            keyword, name = "", spelling
        type_id = next(filter(None, (self.find(name, kind) for kind in _KINDS[keyword])), 0)
        return self.type(type_id) if type_id else None

    def signature(self, function: str) -> Signature | None:
        type_id = self.find(function, FUNC)
        return self._prototype(function, self._header(type_id)[4]) if type_id else None

    def callback(self, typedef: str) -> Signature | None:
        """The prototype behind a typedef for a pointer to a function. It has no parameter names."""
        type_id = self.find(typedef, TYPEDEF)
        return self._prototype(typedef, self._header(self._header(type_id)[4])[4]) if type_id else None

    def enumerator(self, name: str) -> int | None:
        """The value of a constant of any enum, anonymous ones too.

        Walking 100,000 types from Python is slow, so this looks in the raw bytes for uses of the name.
        """
        assert self._path
        raw = self._path.read_bytes()
        header_size, types_at, types_size, strings_at = struct.unpack_from("=4I", raw, 4)
        offset = raw.find(b"\0" + name.encode() + b"\0", header_size + strings_at) + 1
        if not offset:
            return None
        use = struct.pack("=I", offset - header_size - strings_at)
        types = raw[header_size + types_at :][:types_size]
        first = self._lib.btf__type_by_id(self._pointer, 1)
        position = -1
        while (position := types.find(use, position + 1)) >= 0:
            type_id = bisect.bisect(range(1, 1 << 20), first + position, key=self._address)
            if self._header(type_id)[1] in (ENUM, ENUM64):
                found = self.type(type_id)
                if isinstance(found, Int) and name in dict(found.enumerators):
                    return dict(found.enumerators)[name]
        return None

    def type(self, type_id: int) -> Type:
        if type_id not in self._types:
            self._types[type_id] = self._build(type_id)
        return self._types[type_id]

    def _address(self, type_id: int) -> int:
        return int(self._lib.btf__type_by_id(self._pointer, type_id) or 1 << 64)

    def _string(self, offset: int) -> str:
        return (self._lib.btf__name_by_offset(self._pointer, offset) or b"").decode(errors="replace")

    def _header(self, type_id: int) -> tuple[str, int, int, bool, int]:
        """Name, kind, number of items, the kind's flag, and the size or the id referred to."""
        address = self._lib.btf__type_by_id(self._pointer, type_id)
        name, info, last = _HEADER.unpack(ctypes.string_at(address, _HEADER.size)) if address else (0, 0, 0)
        return self._string(name), info >> 24 & 0x1F, info & 0xFFFF, bool(info >> 31), last

    def _items(self, type_id: int, layout: str, count: int) -> list[tuple[int, ...]]:
        raw = ctypes.string_at(self._address(type_id) + _HEADER.size, struct.calcsize(layout) * count)
        return list(struct.iter_unpack(layout, raw))

    def _prototype(self, name: str, type_id: int) -> Signature:
        _, _, count, _, result = self._header(type_id)
        items = self._items(type_id, "=II", count)
        parameters = tuple((self._string(offset), self.type(kind)) for offset, kind in items if kind)
        return Signature(name, self.type(result), parameters)

    def _members(self, type_id: int) -> list[StructMember]:
        _, _, count, has_bit_sizes, _ = self._header(type_id)
        return [
            StructMember(
                self._string(name),
                self.type(kind),
                *((at & 0xFFFFFF, at >> 24) if has_bit_sizes else (at, 0)),
            )
            for name, kind, at in self._items(type_id, "=III", count)
        ]

    def _build(self, type_id: int) -> Type:
        name, kind, count, flag, last = self._header(type_id)
        if kind == INT:
            signed = bool(self._items(type_id, "=I", 1)[0][0] >> 24 & 1)
            return Int(last, signed, name, character=name.endswith("char"))
        if kind == PTR:
            return pointer_to(self.type(last))
        if kind == ARRAY:
            element, _, length = self._items(type_id, "=III", 1)[0]
            return Array(self.type(element), length, f"{self.type(element).spelling}[{length}]")
        if kind in (STRUCT, UNION):
            spelling = f"{'struct' if kind == STRUCT else 'union'} {name}".strip()
            return Struct(name, last, spelling, functools.cache(lambda: self._members(type_id)))
        if kind in (ENUM, ENUM64):
            layout = "=I" + ("q" if kind == ENUM64 else "i")
            items = self._items(type_id, layout if flag else layout.upper(), count)
            enumerators = tuple((self._string(offset), value) for offset, value in items)
            return Int(last, flag, f"enum {name}".strip(), enumerators)
        if kind == FWD:
            spelling = f"{'union' if flag else 'struct'} {name}"
            return self.named(spelling) or Opaque(spelling)
        if kind == TYPEDEF:
            target = replace(self.type(last), spelling=name)
            # A u8 is an unsigned char underneath, but an array of them is no string.
            return replace(target, character=False) if isinstance(target, Int) else target
        if kind == CONST:
            return replace(self.type(last), spelling=f"const {self.type(last).spelling}")
        if kind in (VOLATILE, RESTRICT, TYPE_TAG):
            return self.type(last)
        return Opaque("function" if kind == FUNC_PROTO else name)
