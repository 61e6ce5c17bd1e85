"""From the records in a probe's rings to typed rows."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from perfbpfd.compiling.loaders.layouts import Unpacker
from perfbpfd.compiling.loaders.short_records import without_padding
from perfbpfd.kernel import perf
from perfbpfd.outputs.export.json_lines import Row
from perfbpfd.ringbuf import RAW_PAYLOAD, Records

TIMED_SAMPLES = perf.SAMPLE_RAW | perf.SAMPLE_TIME
# A sample with its time: after the header, the time and the size of the payload that follows.
_TIMED_SAMPLE = struct.Struct("=8xQI")

# The fields of some records, and the monotonic time of each, the oldest first.
TimedRows = tuple[Sequence[Row], Sequence[int]]


class Rows(NamedTuple):
    """Records that were read together. Unpacking takes time, so a sink may leave that to another thread."""

    records: int
    size: int
    unpack: Callable[[], TimedRows]


def generated_rows(record_format: str, batches: Sequence[Records]) -> TimedRows:
    """The events of a generated probe, whose records have this format of the struct module and begin with a time."""
    unpack = struct.Struct(f"={RAW_PAYLOAD}x{record_format.removeprefix('=')}").unpack_from
    rows = [unpack(records.data, at) for records in batches for at in records.starts.get(perf.RECORD_SAMPLE, ())]
    if len(batches) > 1:
        rows.sort()
    return rows, [row[0] for row in rows]


def timed_payloads(batches: Sequence[Records]) -> list[tuple[int, bytes]]:
    """The time and the content of each sample that has TIMED_SAMPLES, the oldest first."""
    samples = []
    for records in batches:
        for at in records.starts.get(perf.RECORD_SAMPLE, ()):
            time, size = _TIMED_SAMPLE.unpack_from(records.data, at)
            start = at + _TIMED_SAMPLE.size
            samples.append((time, without_padding(records.data[start : start + size])))
    return sorted(samples)


def program_rows(row_of: Callable[[bytes], Row], batches: Sequence[Records]) -> TimedRows:
    """The samples that a user's program has sent through a perf event array, to which the kernel adds the time."""
    samples = timed_payloads(batches)
    return [row_of(payload) for _, payload in samples], [time for time, _ in samples]


def struct_row(record: Unpacker, payload: bytes) -> Row:
    """The fields, and then a bit for each that is missing, since a program may leave out the end of a struct."""
    size = len(payload)
    missing = (n for n, field in enumerate(record.fields) if not field.is_in(size)) if size < record.size else ()
    return [*record.row(payload), sum(1 << position for position in missing)]
