"""The parts of a user's own program: its maps, the metrics that are read from them, and the code that runs once."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from perfbpfd.compiling.loaders.bytecode import Bytecode
from perfbpfd.compiling.loaders.tables import ExportedMap
from perfbpfd.host.facts import Facts
from perfbpfd.kernel import bpf
from perfbpfd.probes.config.spec import ProbeSpec
from perfbpfd.probes.measures import measures
from perfbpfd.probes.sources.base import ON_REQUEST
from perfbpfd.reading.readers.shapes import MetricShape
from perfbpfd.reading.readers.tables import TableReader
from perfbpfd.running.context import Context
from perfbpfd.running.parts.base import Part, bytes_beyond_one_entry
from perfbpfd.running.state.names import keys_table

# The largest context that the kernel takes for a program that the daemon runs itself.
_NO_ARGUMENTS = bytes(96)

# Makes the maps of these specs for the probe of this name, and has the stack close them.
CreateMaps = Callable[[Mapping[int, bpf.MapSpec], str, contextlib.ExitStack], dict[int, bpf.Map]]


class ProgramMaps(Part):
    """Maps that belong to a program. `create` makes them, if they are more than empty maps of their specs."""

    def __init__(self, specs: Mapping[int, bpf.MapSpec], create: CreateMaps | None = None) -> None:
        self.maps = specs
        self._create = create

    def savings(self, facts: Facts) -> Counter[str]:
        specs = self.maps.values()
        return Counter({f"the size of the map {spec.name}": bytes_beyond_one_entry(spec, facts) for spec in specs})

    def create_maps(self, probe: str, context: Context, undo: contextlib.ExitStack) -> dict[int, bpf.Map]:
        return self._create(self.maps, probe, undo) if self._create else super().create_maps(probe, context, undo)

    def growth(self) -> object:
        """The program may add a key at any time."""
        return time.monotonic_ns()


class TableMetric(Part):
    """A metric that is read from one or two of a program's tables."""

    def __init__(self, spec: ProbeSpec, exported: ExportedMap) -> None:
        export = exported.export
        shape = MetricShape(
            name=measures()[export.measure.kind].metric(f"{spec.name}_{export.name}", export.measure),
            type=export.type,
            help=export.help.strip() or spec.help.strip() or f"The table {export.map} of the program {spec.name}",
            labels=tuple(column.name for column in exported.parts[0].labels),
            width=len(export.measure.bounds) + (2 if export.sum else 1),
            factor=export.measure.factor,
            bounds=export.measure.bounds,
        )
        self.shapes = [shape]
        self.topics = {column.printer.topic for table in exported.parts for column in table.labels}
        self._exported = exported

    @property
    def name(self) -> str:
        return self.shapes[0].name

    def open(self) -> None:
        around, totals = self.around, self.around.totals.metric(self.shapes[0])
        journal_table = keys_table(around.generation, totals.position)
        for table in self._exported.parts:
            reader = TableReader(self._exported, table, around.maps[table.placeholder], totals, journal_table)
            reader.restore(around.stored)
            around.readers.append(reader)


class Starters(Part):
    """The programs of an object that run once, when the others have been attached."""

    def __init__(self, programs: Sequence[Bytecode]) -> None:
        self._programs = programs

    def open(self) -> None:
        """They are loaded now, so that the verifier can refuse one before anything has changed."""
        loading = (code.load(ON_REQUEST, self.around.probe, self.around.descriptors) for code in self._programs)
        self._loaded = list(map(self.resources.enter_context, loading))

    def hooks_turned_on(self) -> None:
        for program in self._loaded:
            bpf.run_once(program, _NO_ARGUMENTS)
