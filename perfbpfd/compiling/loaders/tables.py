"""Which tables of a user's program (bcc's word for its maps) are read as which metrics and events."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from perfbpfd.base.errors import ProbeError, mismatch, suggest
from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.loaders.layouts import Field, Unpacker
from perfbpfd.kernel import bpf, cpus
from perfbpfd.probes.config.spec import Column, MapExport, ProgramSpec, SumExport
from perfbpfd.probes.language import syntax as ast
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.types import Type


@frozen
class Table:
    """A map with the types that the compiler gives for it. An object's global variable is a table of one value."""

    name: str
    # The number that stands for its map in the code.
    placeholder: int
    spec: bpf.MapSpec
    # For an output, `value` is the type of its records, or None if that is not known.
    key: Type | None
    value: Type | None
    is_variable: bool = False
    names_enums: bool = False
    # For an output without a type: how to give it one.
    remedy: str = ""

    @property
    def is_output(self) -> bool:
        return self.spec.type in bpf.OUTPUTS


def for_this_host(spec: bpf.MapSpec) -> bpf.MapSpec:
    """The map as it must be created. A perf event array has a place for each CPU, and a ring buffer has no keys."""
    if spec.type == bpf.MAP_PERF_EVENT_ARRAY:
        return replace(spec, key_size=4, value_size=4, entries=max(cpus.possible()) + 1)
    return replace(spec, key_size=0, value_size=0) if spec.type == bpf.MAP_RINGBUF else spec


@frozen
class TablePart:
    """Numbers of one table that feed a metric."""

    placeholder: int
    key: Unpacker
    labels: tuple[CapturedColumn, ...]
    # The number in each value, or for a histogram that lies in an array, one for each slot.
    values: tuple[Field, ...]
    # The field of the key that holds a histogram's slot.
    bucket: Field | None = None
    # The numbers are those of a histogram's sum.
    is_sum: bool = False


@frozen
class ExportedMap:
    """A metric, and the tables that it is read from."""

    export: MapExport
    parts: tuple[TablePart, ...]


@frozen
class Output:
    """A perf event array or a ring buffer that is read as events."""

    name: str
    placeholder: int
    record: Unpacker


@frozen
class Exports:
    """All that the configuration asks to be read from one program."""

    maps: tuple[ExportedMap, ...]
    outputs: tuple[Output, ...]
    warnings: tuple[str, ...]


def _label(key: Unpacker, column: Column) -> CapturedColumn:
    value = column.value
    if isinstance(value, ast.Decode):
        return key.column(column.name, str(value.base), value.name)
    return key.column(column.name, str(value))


def _labels(export: MapExport, table: Table, key: Unpacker, bucket_field: str = "") -> tuple[CapturedColumn, ...]:
    if export.labels is not None:
        labels = tuple(_label(key, column) for column in export.labels)
    else:
        labels = () if table.is_variable else key.columns(leave_out=bucket_field)
    for column in labels:
        if sum(other.name == column.name for other in labels) > 1:
            raise mismatch(f'the label "{column.name}" is repeated', "name each, as in labels: {from: inet(saddr)}")
        if not (column.name.isascii() and column.name.isidentifier()):
            raise mismatch(f'the field "{column.name}" cannot be the name of a label', "rename it under `labels`")
        if column.name in ("le", "quantile") or column.name.startswith("__"):
            raise mismatch(f'the field "{column.name}" is a reserved label', "rename it under `labels`")
    return labels


def _key_and_value(table: Table) -> tuple[Unpacker, Unpacker]:
    if table.spec.type not in bpf.HASHES_AND_ARRAYS:
        raise mismatch(f"{table.name} is neither a hash nor an array")
    if table.key is None or table.value is None:
        raise mismatch(f"the compiler does not describe the keys and values of {table.name}", table.remedy)
    return Unpacker(table.key, "key", table.names_enums), Unpacker(table.value, "value", table.names_enums)


def _value_field(value: Unpacker, name: str) -> str:
    return name or (value.names[0] if len(value.names) == 1 else "value")


def _main_part(export: MapExport, table: Table) -> TablePart:
    key, value = _key_and_value(table)
    value_field = _value_field(value, export.value)
    if export.measure.bounds and not export.bucket and (slots := value.field(value_field).elements()):
        return TablePart(table.placeholder, key, _labels(export, table, key), tuple(slots))
    if table.is_variable and not value.field(value_field).is_number:
        raise mismatch(f"{table.name} is not a number", "an array of numbers can be a histogram")
    values = (value.number(value_field),)
    if not export.measure.bounds:
        return TablePart(table.placeholder, key, _labels(export, table, key), values)
    if table.is_variable:
        raise mismatch(f"{table.name} is one number, so it is no histogram", "use an array, with an element per slot")
    # bcc's own histograms keep the bucket in the last field of the key.
    bucket = key.number(export.bucket or key.names[-1])
    return TablePart(table.placeholder, key, _labels(export, table, key, bucket.name), values, bucket)


def _sum_part(export: MapExport, wanted: SumExport, main: TablePart, tables: Mapping[str, Table]) -> TablePart:
    """A sum that lies in a further field of the histogram's values, or in another table."""
    _, own_value = _key_and_value(tables[export.map])
    if wanted.name in own_value.names:
        return replace(main, values=(own_value.number(wanted.name),), bucket=None, is_sum=True)
    table_name, _, field = wanted.name.partition(".")
    if table_name not in tables:
        message = f'the sum "{wanted.name}" is neither a field of the values of {export.map} nor a table'
        raise mismatch(message, suggest(wanted.name, [*own_value.names, *tables]))
    table = tables[table_name]
    key, value = _key_and_value(table)
    if export.labels is not None or not main.labels:
        labels = tuple(_label(key, column) for column in export.labels or ())
    elif len(main.labels) == 1 and key.names == ["key"]:
        # A key that is one number has no name of its own, and stands for the only label.
        labels = (replace(main.labels[0], position=0),)
    else:
        labels = tuple(key.column(column.name, main.key.names[column.position]) for column in main.labels)
    return TablePart(table.placeholder, key, labels, (value.number(_value_field(value, field)),), is_sum=True)


def _exported_map(export: MapExport, tables: Mapping[str, Table]) -> ExportedMap:
    main = _main_part(export, tables[export.map])
    if export.sum is None or export.sum.slot is not None:
        return ExportedMap(export, (main,))
    return ExportedMap(export, (main, _sum_part(export, export.sum, main, tables)))


def _output(table: Table) -> Output:
    if table.value is None:
        raise mismatch(f"the type of the records of {table.name} is not known", table.remedy)
    return Output(table.name, table.placeholder, Unpacker(table.value, "value", table.names_enums))


def describe_exports(program: ProgramSpec, tables: Sequence[Table]) -> Exports:
    """Match the metrics and events that the configuration asks for with the tables that the program has."""
    by_name, counts = {table.name: table for table in tables}, Counter(table.name for table in tables)
    maps = []
    for export in program.metrics:
        try:
            if export.map not in by_name:
                raise mismatch(f'{program.path} has no table "{export.map}"', suggest(export.map, by_name))
            for name in (export.map, export.sum.name.partition(".")[0] if export.sum else ""):
                if counts[name] > 1:
                    raise mismatch(f'{program.path} has several variables "{name}"', "rename one")
            maps.append(_exported_map(export, by_name))
        except ProbeError as error:
            raise error.at(export.place) from None

    outputs = {name: table for name, table in by_name.items() if table.is_output}
    for name in program.outputs:
        if name not in outputs:
            raise mismatch(f'{program.path} has no perf output or ring buffer "{name}"', suggest(name, outputs))
    chosen = program.outputs or [name for name, table in outputs.items() if table.value]
    untyped = [table for table in outputs.values() if table.value is None and not program.outputs]
    warnings = (
        f"{each.name} is not read, since the type of its records is not known; {each.remedy}" for each in untyped
    )
    return Exports(tuple(maps), tuple(_output(outputs[name]) for name in chosen), tuple(warnings))
