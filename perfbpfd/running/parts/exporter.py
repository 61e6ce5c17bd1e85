"""The parts that a file of ebpf_exporter's asks for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from perfbpfd.compiling.compiler.plan import Hook
from perfbpfd.compiling.loaders.attachment import Attachment
from perfbpfd.kernel.program_info import ProgramInfo, program_info
from perfbpfd.outputs.export.family import Family
from perfbpfd.probes.ebpf_exporter.cgroup_map import ChosenCgroups
from perfbpfd.probes.ebpf_exporter.own_metrics import own_families
from perfbpfd.probes.ebpf_exporter.series import MapSeries
from perfbpfd.probes.ebpf_exporter.spec import CgroupMap, ExporterSpec
from perfbpfd.probes.language.values import Topic
from perfbpfd.reading.readers.books import DECODER_ERRORS
from perfbpfd.reading.readers.events import EventAccount
from perfbpfd.reading.readers.mirrors import Mirror, RecordCounts
from perfbpfd.reading.readers.records import Rows
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.running.parts.base import Part
from perfbpfd.running.state.names import keys_table


class _ExporterMetric(Part):
    """One metric of the file, on the map at `placeholder`."""

    def __init__(self, placeholder: int, series: MapSeries) -> None:
        shape = MetricShape(
            name=series.name,
            type=series.type,
            help=series.metric.help,
            labels=series.labels,
            width=series.width,
            factor=series.factor,
            bounds=series.bounds,
            exported=lambda family: replace(family, bound_texts=series.bound_texts),
            is_mirror=not series.counts_records,
            expire=series.metric.flush_interval,
        )
        self.shapes = [shape]
        self.topics = series.topics
        self._placeholder = placeholder
        self._series = series

    @property
    def name(self) -> str:
        return self._series.name


class MirroredMap(_ExporterMetric):
    """A metric that shows a map as it stands."""

    def open(self) -> None:
        around, totals = self.around, self.around.totals.metric(self.shapes[0])
        journal_table = keys_table(around.generation, totals.position)
        reader = Mirror(self._series, around.maps[self._placeholder], totals, journal_table)
        reader.restore(around.stored)
        around.readers.append(reader)


class CountedRecords(_ExporterMetric):
    """The sink that counts a stream's records in a metric. Each row has one field, which is its key."""

    def open(self) -> None:
        around, totals = self.around, self.around.totals.metric(self.shapes[0])
        self._counts = RecordCounts(self._series, totals, keys_table(around.generation, totals.position))
        self._counts.restore(around.stored)
        around.readers.append(self._counts)
        around.sinks[self._placeholder].append(self._take)

    def _take(self, rows: Rows) -> None:
        self._counts.add(key for [key] in rows.unpack()[0])
        self.around.totals.write_journal()
        EventAccount(self.around.totals.journal).delivered(rows.records, for_the_log=False)


class CgroupIdMap(Part):
    """The map that tells the program which cgroups its user has chosen."""

    topics = (Topic.CGROUPS,)

    def __init__(self, wanted: CgroupMap) -> None:
        self._wanted = wanted

    def open(self) -> None:
        self._chosen = ChosenCgroups(self._wanted, self.around.maps, self.around.context.names.cgroups.tree)

    def sweep(self) -> None:
        self._chosen.remove_dead()

    def follow_cgroups(self, cgroups: Mapping[int, bytes]) -> None:
        self._chosen.add(cgroups)


class OwnMetrics(Part):
    """The file's series in the metrics in which ebpf_exporter tells of itself."""

    def __init__(self, exporter: ExporterSpec) -> None:
        self._exporter = exporter
        # For each attached program: its function's name, and what the kernel says of it.
        self._programs: Sequence[tuple[str, ProgramInfo]] = ()

    def tune(self, newer: OwnMetrics) -> None:
        self._exporter = newer._exporter

    def follow_hooks(self, attached: Iterable[Sequence[tuple[Hook, Attachment]]]) -> None:
        self._programs = [(hook.body, program_info(each.program)) for site in attached for hook, each in site]

    def hooks_gone(self) -> None:
        self._programs = ()

    def books(self, counted: Mapping[str, int]) -> Mapping[str, int]:
        return {DECODER_ERRORS: counted.get(DECODER_ERRORS, 0)}

    def families(self) -> Iterable[Family]:
        return own_families(self._exporter, self._programs, self.around.totals.books().get(DECODER_ERRORS, 0))
