"""The front end for a file of ebpf_exporter's. It comes with an object, and says what to read from that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

from perfbpfd.kernel import bpf
from perfbpfd.outputs.export.json_lines import Row
from perfbpfd.probes.ebpf_exporter.series import series_of
from perfbpfd.probes.ebpf_exporter.spec import ExporterSpec
from perfbpfd.running.parts.base import Part
from perfbpfd.running.parts.exporter import CgroupIdMap, CountedRecords, MirroredMap, OwnMetrics
from perfbpfd.running.parts.streams import ProgramOutput


def _key_row(key_size: int, payload: bytes) -> Row:
    return (payload[:key_size],)


def exporter_parts(exporter: ExporterSpec, maps: Mapping[int, bpf.MapSpec], ring_pages: int) -> Iterator[Part]:
    """The parts that read an object with these maps as the file asks. Raises ProbeError."""
    for placeholder, series in series_of(exporter, maps):
        if series.counts_records:
            yield CountedRecords(placeholder, series)
            yield ProgramOutput(placeholder, ring_pages, series.key_size, partial(_key_row, series.key_size))
        else:
            yield MirroredMap(placeholder, series)
    if exporter.cgroup_map:
        yield CgroupIdMap(exporter.cgroup_map)
    yield OwnMetrics(exporter)
