"""The structs that programs fill with values: keys, events and saved starts."""

from __future__ import annotations

from collections.abc import Sequence

from perfbpfd.base.frozen import frozen
from perfbpfd.compiling.compiler import tree
from perfbpfd.compiling.compiler.check.constants import STRING_SIZE
from perfbpfd.compiling.compiler.description import RecordFormat
from perfbpfd.probes.decoders.string import MarkedText
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.probes.language.layout import WORD, Layout
from perfbpfd.probes.language.nodes import Node

# The field in which a record has one bit for each column that could not be read.
FAULTS = "faults"
# The name of an event's struct.
EVENT = "event"
# Programs hash and compare a long string in pieces of so many bytes, and stop where it has ended.
STRING_PIECE = 32


@frozen
class ColumnFields:
    """Where one column goes: its value, the number of its text if it has a `map`, and its bit among the faults."""

    value: str
    text: str | None
    fault_bit: int | None
    # The value is a string whose room is mostly unused, and is worked on piece by piece.
    is_long_string: bool


@frozen
class RecordLayout:
    """A series' key or an event's record."""

    struct: Layout
    columns: tuple[ColumnFields, ...]
    format: RecordFormat

    def long_strings(self) -> list[range]:
        """The words of each long string."""
        fields = (self.struct.fields[column.value] for column in self.columns if column.is_long_string)
        return [range(field.offset // WORD, field.offset // WORD + (field.count or 0)) for field in fields]

    @property
    def usual_size(self) -> int:
        """How many of its bytes a hit works on, unless a string is unusually long."""
        return self.struct.size - sum(len(words) * WORD - STRING_SIZE for words in self.long_strings())

    def size_before(self, column: int) -> int:
        """How many bytes the columns before this number take."""
        if column == len(self.columns):
            return self.struct.size
        return self.struct.fields[self.columns[column].value].offset


@frozen
class SavedFields:
    """Where one saved value goes, with the status of its read if that can fail, and its address if it is read again."""

    value: str
    fault: str | None
    address: str | None


@frozen
class NestingLayout:
    """An entry in the map of outermost calls: its key, which names a stack, and the call that is pending there."""

    nest: Layout
    outer: Layout


@frozen
class CallLayout:
    """A start that waits for its end: the key that joins the two, and what the start saves."""

    match: Layout
    call: Layout
    saved: tuple[SavedFields, ...]
    nesting: NestingLayout | None = None


def _add_value(struct: Layout, name: str, node: Node) -> str:
    size = tree.size_of(node)
    return struct.add(name, None if size is None else size // WORD)


def add_columns(struct: Layout, columns: Sequence[tree.Column]) -> RecordLayout:
    """Append columns to a struct. Where a column lies depends only on those before it."""
    fields, captured = [], []
    for number, column in enumerate(columns):
        value = _add_value(struct, f"value_{number}", column.node)
        text = struct.add(f"text_{number}") if column.fold else None
        can_fail = column.node.can_fail
        if can_fail and FAULTS not in struct.fields:
            struct.add(FAULTS)
        may_be_cut, size = tree.may_be_cut(column.node), tree.size_of(column.node) or WORD
        is_long_string = may_be_cut and size > STRING_SIZE and size % STRING_PIECE == 0
        fields.append(ColumnFields(value, text, number if can_fail else None, is_long_string))
        captured.append(
            CapturedColumn(
                column.name,
                MarkedText() if may_be_cut else column.printer,
                struct.position(value),
                fold_position=struct.position(text) if text else None,
                texts=column.fold.texts if column.fold else (),
                fault=(struct.position(FAULTS), number) if can_fail else None,
            )
        )
    return RecordLayout(struct, tuple(fields), RecordFormat(struct.format, tuple(captured)))


def lay_out_key(metric_number: int, labels: Sequence[tree.Column]) -> RecordLayout:
    return add_columns(Layout(f"key_{metric_number}"), labels)


def lay_out_event(fields: Sequence[tree.Column]) -> RecordLayout:
    struct = Layout(EVENT)
    struct.add("time")
    return add_columns(struct, fields)


def lay_out_exemplar(metric_number: int, fields: Sequence[tree.Column]) -> RecordLayout:
    struct = Layout(f"latest_{metric_number}")
    struct.add("time")
    struct.add("value")
    return add_columns(struct, fields)


def _lay_out_nesting() -> NestingLayout:
    nest, outer = Layout("nest"), Layout("outer")
    for name in ("stack", "per"):
        nest.add(name)
    for name in ("id", "since", "position", "return_address"):
        outer.add(name)
    return NestingLayout(nest, outer)


def lay_out_parts(name: str, key: Sequence[Node]) -> Layout:
    """The key that joins a start to its end."""
    struct = Layout(name)
    for number, node in enumerate(key):
        _add_value(struct, f"part_{number}", node)
    return struct


def lay_out_call(start: tree.StartHook) -> CallLayout:
    match = lay_out_parts("match", start.key)
    call = Layout("call")
    call.add("since")
    call.add("thread")
    fields = []
    for number, saved in enumerate(start.saved):
        value = _add_value(call, f"value_{number}", saved.node)
        fault = call.add(f"fault_{number}") if saved.node.can_fail else None
        address = call.add(f"address_{number}") if saved.is_read_again else None
        fields.append(SavedFields(value, fault, address))
    nesting = _lay_out_nesting() if start.nesting else None
    if nesting:
        call.add("nest", inner=nesting.nest)
    return CallLayout(match, call, tuple(fields), nesting)
