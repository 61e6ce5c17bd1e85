"""PERF_RECORD_KSYMBOL and PERF_RECORD_BPF_EVENT."""

from __future__ import annotations

import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from perfbpfd.base.text import from_c
from perfbpfd.inventory.programs import CodeSymbol
from perfbpfd.kernel import perf
from perfbpfd.ringbuf import HEADER, Records

# These are no samples, so only a watermark in bytes wakes the reader.
ATTR = perf.Attr(
    perf.TYPE_SOFTWARE,
    perf.SW_DUMMY,
    sample_type=perf.SAMPLE_TID | perf.SAMPLE_TIME,
    flags=perf.KSYMBOL | perf.BPF_EVENT | perf.SAMPLE_ID_ALL | perf.WATERMARK | perf.USE_CLOCKID,
    wakeup=1,
    clock=time.CLOCK_MONOTONIC,
)
_TRAILER = struct.Struct("=IIQ")
_KSYMBOL = struct.Struct("=QIHH")
_BPF_EVENT = struct.Struct("=HHI8s")
_TYPE_BPF, _UNREGISTER, _LOAD, _UNLOAD = 1, 1, 1, 2


@dataclass(frozen=True)
class Change:
    """Of a symbol, or else of a program."""

    time: int
    pid: int
    tid: int
    arrives: bool
    symbol: CodeSymbol | None = None
    program_id: int = 0
    tag: str = ""


def changes(records: Records) -> Iterator[Change]:
    data = records.data
    for kind in (perf.RECORD_KSYMBOL, perf.RECORD_BPF_EVENT):
        for start in records.starts.get(kind, ()):
            body, trailer = start + HEADER.size, start + HEADER.unpack_from(data, start)[2] - _TRAILER.size
            pid, tid, when = _TRAILER.unpack_from(data, trailer)
            if kind == perf.RECORD_KSYMBOL:
                address, size, type_, flags = _KSYMBOL.unpack_from(data, body)
                if type_ == _TYPE_BPF:
                    symbol = CodeSymbol(from_c(data[body + _KSYMBOL.size : trailer]), address, size)
                    yield Change(when, pid, tid, not flags & _UNREGISTER, symbol)
            else:
                type_, _, program_id, tag = _BPF_EVENT.unpack_from(data, body)
                if type_ in (_LOAD, _UNLOAD):
                    yield Change(when, pid, tid, type_ == _LOAD, program_id=program_id, tag=tag.hex())
