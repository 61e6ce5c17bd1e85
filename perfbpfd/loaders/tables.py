"""How to read the tables of a user's program (bcc's word for its maps) as metrics and events."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Sequence
from typing import Any

from perfbpfd.base.errors import ProbeError, mismatch, suggest
from perfbpfd.base.frozen import frozen
from perfbpfd.base.quantities import U64
from perfbpfd.config.spec import Column, MapExport, ProgramSpec
from perfbpfd.decoders import decoders
from perfbpfd.decoders.plain import Number, ProcessId
from perfbpfd.decoders.string import Text
from perfbpfd.kernel import bpf, cpus
from perfbpfd.language import syntax as ast
from perfbpfd.language.columns import CapturedColumn
from perfbpfd.language.values import Names, Printer, Shown
from perfbpfd.loaders.bcc_types import Leaf, c_type_of, leaves_of

_READABLE_MAPS = (
    bpf.MAP_HASH,
    bpf.MAP_ARRAY,
    bpf.MAP_PERCPU_HASH,
    bpf.MAP_PERCPU_ARRAY,
    bpf.MAP_LRU_HASH,
    bpf.MAP_LRU_PERCPU_HASH,
)
_PROCESS_ID_FIELDS = ("pid", "tid", "tgid")
_IP_ADDRESS_SIZES = (4, 16)


@frozen
class Table:
    """One table, as bcc describes it."""

    # The number that stands for it in the code.
    placeholder: int
    spec: bpf.MapSpec
    # The descriptions of its key's and its value's types; see bcc_types.py.
    key: Any
    value: Any
    # For a perf output: the fields of what is submitted, as `name#type`.
    event: Sequence[str]

    @classmethod
    def from_bcc(cls, table: dict[str, Any]) -> Table:
        is_output = table["type"] == bpf.MAP_PERF_EVENT_ARRAY
        spec = bpf.MapSpec(
            name=table["name"],
            type=table["type"],
            key_size=table["key_size"],
            value_size=table["value_size"],
            entries=max(cpus.possible()) + 1 if is_output else table["entries"],
            flags=table["flags"],
        )
        return cls(table["placeholder"], spec, json.loads(table["key"]), json.loads(table["value"]), table["event"])


@frozen
class Hex(Printer):
    """Prints an array of anything but `char` as hexadecimal digits."""

    kind = "hex"

    def show(self, raw: bytes, names: Names) -> Shown:
        return raw.hex()


def _plain_printer(leaf: Leaf) -> Printer:
    """How a field prints if the user names no decoder."""
    if not leaf.is_number:
        return Text() if leaf.c_type._type_ is ctypes.c_char else Hex()
    if leaf.name in _PROCESS_ID_FIELDS:
        return ProcessId()
    # A row has every number sign-extended to 64 bits, so only a u64 may have its top bit set and be positive.
    may_be_negative = leaf.c_type is not ctypes.c_uint64
    return Number(may_be_negative)


def _decoder_applies(decoder: str, leaf: Leaf) -> bool:
    if decoders()[decoder].reads_memory:
        return False
    if leaf.is_number:
        return decoder != "str"
    return decoder == "str" or (decoder == "inet" and ctypes.sizeof(leaf.c_type) in _IP_ADDRESS_SIZES)


class Unpacker:
    """Reads a key, a value or an event as a row of fields: 64-bit words for numbers, and bytes for arrays."""

    def __init__(self, description: Any, scalar_name: str, size: int | None = None) -> None:
        """A type that is no struct has one field, `scalar_name`. `size` is what the kernel's map has for the type."""
        if isinstance(description, str):
            description = ["", [[scalar_name, description]]]
        self._type = c_type_of(description)
        self.size = ctypes.sizeof(self._type)
        if size is not None and size != self.size:
            raise mismatch(
                f"bcc's description covers {self.size} of {size} bytes", "use plain integer fields and arrays"
            )
        self._leaves = list(leaves_of(self._type))
        self.names = [leaf.name for leaf in self._leaves]

    def row(self, raw: bytes, offset: int = 0) -> list[Any]:
        """The fields of the value that begins at `offset`, in the order of `names`."""
        whole = self._type.from_buffer_copy(raw, offset)
        row: list[int | bytes] = []
        for leaf in self._leaves:
            if leaf.is_number:
                item = whole
                for name in leaf.path:
                    item = getattr(item, name)
                row.append(ord(item) if leaf.c_type is ctypes.c_char else item & U64)
            else:
                # Straight from the bytes: ctypes would end an array of char at its first zero.
                start = offset + leaf.offset
                row.append(raw[start : start + ctypes.sizeof(leaf.c_type)])
        return row

    def position(self, name: str) -> int:
        """Where a field is in a row."""
        if name not in self.names:
            raise mismatch(f'there is no field "{name}"', suggest(name, self.names))
        return self.names.index(name)

    def number(self, name: str) -> int:
        """Where a field that must be a number is in a row."""
        position = self.position(name)
        if not self._leaves[position].is_number:
            raise mismatch(f'the field "{name}" is not a number')
        return position

    def column(self, label: str, name: str, decoder: str = "") -> CapturedColumn:
        """The field `name` as a label or as a field of an event."""
        position = self.position(name)
        leaf = self._leaves[position]
        if decoder and not _decoder_applies(decoder, leaf):
            raise mismatch(f'{decoder}() does not apply to the field "{name}"')
        printer = decoders()[decoder].printer if decoder else _plain_printer(leaf)
        return CapturedColumn(label, printer, position)

    def columns(self, leave_out: str = "") -> tuple[CapturedColumn, ...]:
        """A column for each field, under the field's own name."""
        return tuple(self.column(name.replace(".", "_"), name) for name in self.names if name != leave_out)


@frozen
class ExportedMap:
    """A table that is read as a metric."""

    export: MapExport
    placeholder: int
    key: Unpacker
    value: Unpacker
    labels: tuple[CapturedColumn, ...]
    # Where the number to export is in a value's row, and where a histogram's slot is in a key's row.
    value_position: int
    bucket_position: int | None


@frozen
class Output:
    """A BPF_PERF_OUTPUT that is read as events."""

    name: str
    placeholder: int
    record: Unpacker


@frozen
class Exports:
    """All that is read from one program."""

    maps: tuple[ExportedMap, ...]
    outputs: tuple[Output, ...]


def _label(key: Unpacker, column: Column) -> CapturedColumn:
    value = column.value
    if isinstance(value, ast.Decode):
        return key.column(column.name, str(value.base), value.name)
    return key.column(column.name, str(value))


def _exported_map(export: MapExport, table: Table) -> ExportedMap:
    if table.spec.type not in _READABLE_MAPS:
        raise mismatch(f"{export.map} is neither a hash nor an array")
    key = Unpacker(table.key, "key", table.spec.key_size)
    value = Unpacker(table.value, "value", table.spec.value_size)

    bucket_field = ""
    if export.measure.bounds:
        # bcc's own histograms keep the bucket in the last field of the key.
        bucket_field = export.bucket or key.names[-1]
    if export.labels is None:
        labels = key.columns(leave_out=bucket_field)
    else:
        labels = tuple(_label(key, column) for column in export.labels)
    for column in labels:
        if column.name in ("le", "quantile") or column.name.startswith("__"):
            raise mismatch(f'the field "{column.name}" is a reserved label', "rename it under `labels`")

    default_value_field = value.names[0] if len(value.names) == 1 else "value"
    value_position = value.number(export.value or default_value_field)
    bucket_position = key.number(bucket_field) if bucket_field else None
    return ExportedMap(export, table.placeholder, key, value, labels, value_position, bucket_position)


def _event_field(table: Table, field: str) -> list[Any]:
    """From an event's `name#type` or `name#type[length]` to the form in which bcc describes a table's fields."""
    name, _, declared = field.partition("#")
    element, _, dimensions = declared.replace("const ", "").partition("[")
    if not dimensions:
        return [name, element.strip()]
    length = dimensions.rstrip("]")
    if not length.isdigit():
        raise mismatch(f'the field "{name}" of {table.spec.name} has several dimensions', "make it flat")
    return [name, element.strip(), [int(length)]]


def _output(table: Table) -> Output:
    fields = [_event_field(table, field) for field in table.event]
    if not fields:
        raise mismatch(f"bcc does not describe what goes into {table.spec.name}", "submit a pointer to a struct")
    return Output(table.spec.name, table.placeholder, Unpacker(["", fields], ""))


def describe_exports(program: ProgramSpec, tables: Sequence[Table]) -> Exports:
    """Match the metrics and events that the configuration asks for with the tables that the program has."""
    by_name = {table.spec.name: table for table in tables}
    maps = []
    for export in program.metrics:
        try:
            if export.map not in by_name:
                raise mismatch(f'{program.path} has no table "{export.map}"', suggest(export.map, by_name))
            maps.append(_exported_map(export, by_name[export.map]))
        except ProbeError as error:
            raise error.at(export.place) from None

    outputs = {name: table for name, table in by_name.items() if table.spec.type == bpf.MAP_PERF_EVENT_ARRAY}
    for name in program.outputs:
        if name not in outputs:
            raise mismatch(f'{program.path} has no BPF_PERF_OUTPUT "{name}"', suggest(name, outputs))
    chosen = program.outputs or [name for name, table in outputs.items() if table.event]
    return Exports(tuple(maps), tuple(_output(outputs[name]) for name in chosen))
