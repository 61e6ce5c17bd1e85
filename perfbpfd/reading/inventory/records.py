"""The perf records in which the kernel announces that BPF programs and their symbols come and go."""

from __future__ import annotations

import time
from collections.abc import Iterator
from ctypes import sizeof

from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import from_c
from perfbpfd.kernel import perf
from perfbpfd.kernel import perf_structs as abi
from perfbpfd.reading.inventory.programs import CodeSymbol
from perfbpfd.ringbuf import Records

# The event that receives these records. They are not samples, so only a watermark in bytes wakes the reader.
ATTR = perf.Attr(
    perf.TYPE_SOFTWARE,
    perf.SW_DUMMY,
    sample_type=perf.SAMPLE_TID | perf.SAMPLE_TIME,
    flags=perf.KSYMBOL | perf.BPF_EVENT | perf.SAMPLE_ID_ALL | perf.WATERMARK | perf.USE_CLOCKID,
    wakeup=1,
    clock=time.CLOCK_MONOTONIC,
)


@frozen
class Change:
    """The arrival or departure of a symbol or, if `symbol` is None, of a program; with when and by which thread."""

    time: int
    pid: int
    tid: int
    arrives: bool
    symbol: CodeSymbol | None = None
    program_id: int = 0
    tag: str = ""


def _sample_id_offset(start: int, header: abi.RecordHeader) -> int:
    """Where the time and the thread are, at the end of the record that begins at `start`."""
    return int(start + header.size - sizeof(abi.SampleId))


def _symbol_change(data: bytes, start: int) -> Change | None:
    record = abi.KsymbolRecord.from_buffer_copy(data, start)
    if record.ksym_type != abi.RECORD_KSYMBOL_TYPE_BPF:
        return None
    name_end = _sample_id_offset(start, record.header)
    origin = abi.SampleId.from_buffer_copy(data, name_end)
    symbol = CodeSymbol(from_c(data[start + sizeof(record) : name_end]), record.addr, record.len)
    arrives = not record.flags & abi.RECORD_KSYMBOL_FLAGS_UNREGISTER
    return Change(origin.time, origin.pid, origin.tid, arrives, symbol)


def _program_change(data: bytes, start: int) -> Change | None:
    record = abi.BpfEventRecord.from_buffer_copy(data, start)
    if record.type not in (abi.BPF_EVENT_PROG_LOAD, abi.BPF_EVENT_PROG_UNLOAD):
        return None
    origin = abi.SampleId.from_buffer_copy(data, _sample_id_offset(start, record.header))
    arrives = record.type == abi.BPF_EVENT_PROG_LOAD
    return Change(origin.time, origin.pid, origin.tid, arrives, program_id=record.id, tag=bytes(record.tag).hex())


def changes(records: Records) -> Iterator[Change]:
    """The changes that a batch of records tells of. They are not in order of time."""
    for kind, parse in ((perf.RECORD_KSYMBOL, _symbol_change), (perf.RECORD_BPF_EVENT, _program_change)):
        for start in records.starts.get(kind, ()):
            if change := parse(records.data, start):
                yield change
