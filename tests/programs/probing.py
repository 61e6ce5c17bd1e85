"""What perfbpfd says about a program's functions: whether it takes them, and what its metrics show after a run."""

import enum
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import yaml

from perfbpfd import Engine
from perfbpfd.base.errors import ProbeError, ProbeState, Reason
from perfbpfd.compiling.compiler.sites import resolve
from perfbpfd.host.elf.answers import Returns
from perfbpfd.host.facts import Facts
from perfbpfd.outputs.export.exposition import Exposition
from perfbpfd.outputs.export.negotiation import ScrapeFormat
from perfbpfd.probes.config.spec import Targets
from perfbpfd.probes.sources.base import Wanted
from tests.support.daemon import wait_for
from tests.support.metrics import Metrics

# The limits of docs/configuration.md.
MOST_SITES_OF_A_PROBE, MOST_SITES, MOST_PROBES = 512, 4096, 512
_INT3 = b"\xcc"


class Mode(enum.Enum):
    COUNTED = "counting"
    TIMED = "timing"


class Plan(NamedTuple):
    """The targets that name a function; and of the sites that they get, the offsets and the labels `function`."""

    targets: tuple[str, ...]
    offsets: frozenset[int]
    labels: frozenset[str]

    @property
    def size(self):
        """How much of a probe it takes. A probe may have only as many targets as sites."""
        return max(len(self.targets), len(self.offsets))


class Reading(NamedTuple):
    """One probe's numbers after a run. `recorded` is by function, and `lost` by reason, with `pending` as one."""

    # Why the probe was not attached throughout, if it was not.
    failure: str
    hits: int
    recorded: dict
    lost: dict[str, int]


class _Group:
    """The functions of one probe, as they are gathered. Its `marks` are their labels and their sites."""

    def __init__(self):
        self.functions, self._size, self._marks = [], 0, set()

    def has_room(self, size, marks):
        return self._size + size <= MOST_SITES_OF_A_PROBE and self._marks.isdisjoint(marks)

    def add(self, function, size, marks):
        self.functions.append(function)
        self._size += size
        self._marks |= marks


class Prober:
    """Probes the functions of one program, in one mode. Each function has either a plan or a refusal."""

    def __init__(self, stage, functions, mode, cache_dir):
        self._stage, self._mode, self._cache_dir = stage, mode, cache_dir
        self.plans, self.refusals = {}, {}
        facts = Facts()
        try:
            for function in functions:
                try:
                    self.plans[function] = self._plan(function, facts)
                except ProbeError as error:
                    self.refusals[function] = f"{error.reason.name.lower()}: {error.message}"
        finally:
            facts.close_binaries()

    def _plan(self, function, facts):
        """Raises ProbeError. Code that several functions share is asked for by all their names, if one will not do."""
        path = self._stage.files[function.file]
        targets = tuple(f"{path}:{name}" for name in (function.name, *function.other_names))
        wanted = Wanted(Returns.PAIRED if self._mode is Mode.TIMED else Returns.UNHOOKED)
        try:
            resolved = resolve(Targets("uprobe", targets[:1]), facts, wanted)
            targets = targets[:1]
        except ProbeError as error:
            if error.reason is not Reason.AMBIGUOUS or len(targets) > MOST_SITES_OF_A_PROBE:
                raise
            resolved = resolve(Targets("uprobe", targets), facts, wanted)
        if resolved.skipped:
            raise ProbeError(Reason.UNSUPPORTED, f"a gap for {resolved.skipped[0].what}")
        sites = [placement.site for placement in resolved.placements]
        return Plan(targets, frozenset(site.entry.offset for site in sites), frozenset(site.function for site in sites))

    def _site_count(self, functions):
        return sum(len(self.plans[function].offsets) for function in functions)

    def into_probes(self, functions):
        """Divides functions into groups that each fit one probe, and in which no two share a site or a label."""
        groups = []
        for function in functions:
            plan = self.plans[function]
            marks = plan.labels | {(function.file, offset) for offset in plan.offsets}
            group = next((each for each in groups if each.has_room(plan.size, marks)), None)
            if group is None:
                groups.append(group := _Group())
            group.add(function, plan.size, marks)
        return [group.functions for group in groups]

    def into_runs(self, groups):
        """Divides groups into lists that each fit one configuration."""
        runs, sites = [], 0
        for group in groups:
            sites += self._site_count(group)
            if not runs or sites > MOST_SITES or len(runs[-1]) == MOST_PROBES:
                runs.append([])
                sites = self._site_count(group)
            runs[-1].append(group)
        return runs

    def run(self, groups):
        """Runs the program under one probe for each group. Returns its Outcome, and each group's Reading."""
        with Engine(self._cache_dir) as engine:

            def attach_to_waiting_process(pid):
                engine.apply(self._configuration(groups))
                attached = {probe.name for probe in engine.snapshot().probes if probe.state is ProbeState.ATTACHED}
                functions = [each for index, group in enumerate(groups) if f"p{index}" in attached for each in group]
                wait_for(lambda: self._has_breakpoints(pid, functions))

            if self._stage.program.waits:
                outcome = self._stage.run(while_it_waits=attach_to_waiting_process)
            else:
                engine.apply(self._configuration(groups))
                outcome = self._stage.run()
            snapshot = engine.snapshot()
        return outcome, self._readings(groups, snapshot)

    def _configuration(self, groups):
        measure = {"latency": {"buckets": ["1s"]}} if self._mode is Mode.TIMED else {}
        probes = {
            f"p{index}": {
                "uprobe": [target for function in group for target in self.plans[function].targets],
                "labels": ["function"],
                **measure,
            }
            for index, group in enumerate(groups)
        }
        return yaml.safe_dump({"inventory": False, "probes": probes}, width=10**6)

    def _has_breakpoints(self, pid, functions):
        """Whether a process has a breakpoint at each site of these functions, wherever it has mapped them as code."""
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                addresses, modes, first_offset, *_, path = line.split()
                start, end = (int(address, 16) for address in addresses.split("-"))
                if "x" not in modes or Path(path) not in self._stage.files.values():
                    continue
                offsets = (at for each in functions if each.file == Path(path).name for at in self.plans[each].offsets)
                for address in (start + offset - int(first_offset, 16) for offset in offsets):
                    if start <= address < end and (memory.seek(address), memory.read(1))[1] != _INT3:
                        return False
        return True

    def _readings(self, groups, snapshot):
        metrics = Metrics(Exposition().render(snapshot, ScrapeFormat.TEXT).decode())
        statuses = {probe.name: probe for probe in snapshot.probes}
        readings = []
        for index, group in enumerate(groups):
            status = statuses[f"p{index}"]
            metric = f"{status.name}_" + ("seconds_count" if self._mode is Mode.TIMED else "total")
            by_label = Counter(metrics.by(metric, "function"))
            recorded = {each: int(sum(by_label[label] for label in self.plans[each].labels)) for each in group}
            lost = metrics.books(status.name)
            hits, _ = lost.pop("hits", 0), lost.pop("recorded", 0)
            cause = status.cause.partition("\n")[0]
            failure = "" if status.state is ProbeState.ATTACHED else f"{status.reason.name.lower()}: {cause}"
            readings.append(Reading(failure, hits, recorded, lost))
        return readings
