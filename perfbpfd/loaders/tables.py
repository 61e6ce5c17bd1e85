"""The tables of a user's program, laid out as bcc describes them."""

from __future__ import annotations

import ctypes
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from perfbpfd.base.errors import ProbeError, mismatch, suggest
from perfbpfd.base.quantities import U64
from perfbpfd.config.spec import Column, MapExport, ProgramSpec
from perfbpfd.decoders import decoders
from perfbpfd.decoders.plain import Number, ProcessId
from perfbpfd.decoders.string import Text
from perfbpfd.kernel import bpf, cpus
from perfbpfd.language import syntax as ast
from perfbpfd.language.columns import CapturedColumn
from perfbpfd.language.types import BUILTIN_INTS
from perfbpfd.language.values import Names, Printer, Shown

_SIGNED = {1: ctypes.c_int8, 2: ctypes.c_int16, 4: ctypes.c_int32, 8: ctypes.c_int64}
_UNSIGNED = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_OTHER_NAMES = {
    "unsigned long long": "u64",
    "signed char": "s8",
    "_Bool": "u8",
    "uid_t": "u32",
    "gid_t": "u32",
}
_OTHER_NAMES |= {"dev_t": "u32", "loff_t": "s64", "uintptr_t": "u64", "__be16": "u16", "__be32": "u32"}
_READABLE = (
    bpf.MAP_HASH, bpf.MAP_ARRAY, bpf.MAP_PERCPU_HASH, bpf.MAP_PERCPU_ARRAY, bpf.MAP_LRU_HASH, bpf.MAP_LRU_PERCPU_HASH
)  # fmt: skip


@dataclass(frozen=True)
class Table:
    placeholder: int
    spec: bpf.MapSpec
    key: Any
    value: Any
    # For a perf output: the fields of what is submitted, as `name#type`.
    event: Sequence[str]

    @classmethod
    def from_bcc(cls, table: dict[str, Any]) -> Table:
        spec = bpf.MapSpec(*(table[name] for name in ("name", "type", "key_size", "value_size", "entries", "flags")))
        if spec.type == bpf.MAP_PERF_EVENT_ARRAY:
            spec = replace(spec, entries=max(cpus.possible()) + 1)
        return cls(table["placeholder"], spec, json.loads(table["key"]), json.loads(table["value"]), table["event"])


def _scalar(name: str) -> Any:
    if name == "char":
        return ctypes.c_char
    if name.endswith("__int128"):
        return ctypes.c_uint8 * 16
    name = re.sub(r"^(u?)int(\d+)_t$", lambda found: (found[1] or "s") + found[2], name)
    name = "u64" if name.endswith("*") else "u32" if name.startswith("enum ") else _OTHER_NAMES.get(name, name)
    if name not in BUILTIN_INTS:
        raise mismatch(f"a field of type {name} cannot be exported", "use integers and arrays of char")
    return (_SIGNED if BUILTIN_INTS[name].signed else _UNSIGNED)[BUILTIN_INTS[name].size]


def _c_type(description: Any) -> Any:
    """From bcc's description: a type's name, or [name, fields, kind] with fields [name, type, length or bits]."""
    if isinstance(description, str):
        return _scalar(description)
    fields: list[tuple[Any, ...]] = []
    for n, (name, inner, *extra) in enumerate(description[1]):
        if extra and isinstance(extra[0], str):  # an anonymous struct or union stands in the list as itself
            fields.append((f"${n}", _c_type([name, inner, *extra])))
        elif extra and isinstance(extra[0], list):
            fields.append((name, _c_type(inner) * extra[0][0]))
        else:
            fields.append((name or f"${n}", _c_type(inner), *extra))
    kind = description[2] if len(description) > 2 else "struct"
    packing = {"_pack_": 1, "_layout_": "ms"} if kind == "struct_packed" else {}
    return type("described", (ctypes.Union if kind == "union" else ctypes.Structure,), {**packing, "_fields_": fields})


def _leaves(c_type: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, inner, *_ in c_type._fields_:
        if hasattr(inner, "_fields_"):
            yield from _leaves(inner, (*path, name))
        elif not name.startswith("__pad"):
            yield (*path, name), inner


@dataclass(frozen=True)
class Hex(Printer):
    def show(self, raw: bytes, names: Names) -> Shown:
        return raw.hex()


class Unpacker:
    """Reads a described value as a row: 64-bit words for numbers, bytes for arrays."""

    def __init__(self, description: Any, scalar_name: str, size: int | None = None) -> None:
        self._type = _c_type(["", [[scalar_name, description]]] if isinstance(description, str) else description)
        self.size = ctypes.sizeof(self._type)
        if size is not None and size != self.size:
            raise mismatch(
                f"bcc's description covers {self.size} of {size} bytes", "use plain integer fields and arrays"
            )
        self._leaves = list(_leaves(self._type))
        self.names = [".".join(part for part in path if not part.startswith("$")) for path, _ in self._leaves]

    def row(self, raw: bytes, offset: int = 0) -> list[Any]:
        whole, row = self._type.from_buffer_copy(raw, offset), []
        for path, c_type in self._leaves:
            item = whole
            for name in path:
                item = getattr(item, name)
            row.append(item & U64 if isinstance(item, int) else item[0] if c_type is ctypes.c_char else bytes(item))
        return row

    def position(self, name: str) -> int:
        if name not in self.names:
            raise mismatch(f'there is no field "{name}"', suggest(name, self.names))
        return self.names.index(name)

    def is_number(self, position: int) -> bool:
        return not issubclass(self._leaves[position][1], ctypes.Array)

    def number(self, name: str) -> int:
        if not self.is_number(self.position(name)):
            raise mismatch(f'the field "{name}" is not a number')
        return self.position(name)

    def column(self, label: str, name: str, decoder: str = "") -> CapturedColumn:
        position = self.position(name)
        c_type = self._leaves[position][1]
        printer: Printer
        if decoder:
            takes_bytes = decoder == "str" or (decoder == "inet" and ctypes.sizeof(c_type) in (4, 16))
            if decoder == "str" if self.is_number(position) else not takes_bytes:
                raise mismatch(f'{decoder}() does not apply to the field "{name}"')
            printer = decoders()[decoder].printer
        elif self.is_number(position):
            printer = ProcessId() if name in ("pid", "tid", "tgid") else Number(c_type is not ctypes.c_uint64)
        else:
            printer = Text() if c_type._type_ is ctypes.c_char else Hex()
        return CapturedColumn(label, printer, position)

    def columns(self, leave_out: str = "") -> tuple[CapturedColumn, ...]:
        return tuple(self.column(name.replace(".", "_"), name) for name in self.names if name != leave_out)


@dataclass(frozen=True)
class ExportedMap:
    export: MapExport
    placeholder: int
    key: Unpacker
    value: Unpacker
    labels: tuple[CapturedColumn, ...]
    value_position: int
    bucket_position: int | None


@dataclass(frozen=True)
class Output:
    name: str
    placeholder: int
    record: Unpacker


@dataclass(frozen=True)
class Exports:
    maps: tuple[ExportedMap, ...]
    outputs: tuple[Output, ...]


def _label(key: Unpacker, column: Column) -> CapturedColumn:
    value = column.value
    if isinstance(value, ast.Decode):
        return key.column(column.name, str(value.base), value.name)
    return key.column(column.name, str(value))


def _exported(export: MapExport, table: Table) -> ExportedMap:
    if table.spec.type not in _READABLE:
        raise mismatch(f"{export.map} is neither a hash nor an array")
    key = Unpacker(table.key, "key", table.spec.key_size)
    value = Unpacker(table.value, "value", table.spec.value_size)
    # bcc's own histograms keep the bucket in the last field of the key.
    bucket = (export.bucket or key.names[-1]) if export.type == "histogram" else ""
    labels = key.columns(bucket) if export.labels is None else tuple(_label(key, column) for column in export.labels)
    for column in labels:
        if column.name in ("le", "quantile") or column.name.startswith("__"):
            raise mismatch(f'the field "{column.name}" is a reserved label', "rename it under `labels`")
    position = value.number(export.value or (value.names[0] if len(value.names) == 1 else "value"))
    return ExportedMap(export, table.placeholder, key, value, labels, position, key.number(bucket) if bucket else None)


def _output(table: Table) -> Output:
    fields = []
    for field in table.event:
        name, _, declared = field.partition("#")
        base, _, length = declared.replace("const ", "").partition("[")
        if not length.rstrip("]").isdigit() and length:
            raise mismatch(f'the field "{name}" of {table.spec.name} has several dimensions', "make it flat")
        fields.append([name, base.strip(), *([[int(length.rstrip("]"))]] if length else [])])
    if not fields:
        raise mismatch(f"bcc does not describe what goes into {table.spec.name}", "submit a pointer to a struct")
    return Output(table.spec.name, table.placeholder, Unpacker(["", fields], ""))


def describe_exports(program: ProgramSpec, tables: Sequence[Table]) -> Exports:
    by_name = {table.spec.name: table for table in tables}
    outputs = {name: table for name, table in by_name.items() if table.spec.type == bpf.MAP_PERF_EVENT_ARRAY}
    maps = []
    for export in program.metrics:
        try:
            if export.map not in by_name:
                raise mismatch(f'{program.path} has no table "{export.map}"', suggest(export.map, by_name))
            maps.append(_exported(export, by_name[export.map]))
        except ProbeError as error:
            raise error.at(export.place) from None
    for name in program.outputs:
        if name not in outputs:
            raise mismatch(f'{program.path} has no BPF_PERF_OUTPUT "{name}"', suggest(name, outputs))
    chosen = program.outputs or [name for name, table in outputs.items() if table.event]
    return Exports(tuple(maps), tuple(_output(outputs[name]) for name in chosen))
