"""The parts for the metrics and events that the configuration asks of a user's program, in C or as an object."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from perfbpfd.compiling.loaders.tables import Exports, Output
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.language.columns import CapturedColumn
from perfbpfd.reading.readers.records import struct_row
from perfbpfd.running.parts.base import Part
from perfbpfd.running.parts.event_lines import EventLines
from perfbpfd.running.parts.programs import TableMetric
from perfbpfd.running.parts.streams import ProgramOutput, RingBuffer

# The keys that every line of a user's program has. A field whose name is taken gets `_` after it.
_HEADING = ("timestamp", "probe", "output")


def _columns(output: Output) -> Iterator[CapturedColumn]:
    """The columns of the rows that `struct_row` makes of an output's records."""
    taken = set(_HEADING)
    for column in output.record.columns():
        name = column.name
        while name in taken:
            name += "_"
        taken.add(name)
        yield replace(column, name=name, fault=(len(output.record.fields), column.position))


def exported_parts(spec: ProbeSpec, exports: Exports, maps: Mapping[int, bpf.MapSpec]) -> Iterator[Part]:
    """A part for each metric, and a stream with its sink for each output."""
    yield from (TableMetric(spec, each) for each in exports.maps)
    for output in exports.outputs:
        placeholder, row_of = output.placeholder, partial(struct_row, output.record)
        yield EventLines(placeholder, {"probe": spec.name, "output": output.name}, list(_columns(output)))
        if maps[placeholder].type == bpf.MAP_RINGBUF:
            yield RingBuffer(placeholder, row_of)
        else:
            yield ProgramOutput(placeholder, spec.pages_per_ring, output.record.whole_size, row_of)


def record_sizes(parts: Iterable[Part]) -> dict[int, int]:
    """The bytes that these parts read of each record in a perf event array, by its placeholder."""
    return {part.placeholder: part.record_size for part in parts if isinstance(part, ProgramOutput)}
