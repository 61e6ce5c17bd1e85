"""What a file of ebpf_exporter's asks for. Everything here is frozen."""

from __future__ import annotations

import dataclasses
from dataclasses import field
from typing import Any

from perfbpfd.base.errors import NOWHERE, Place, ProbeError, Reason
from perfbpfd.base.frozen import frozen
from perfbpfd.outputs.export.metric_types import COUNTER, HISTOGRAM
from perfbpfd.probes.ebpf_exporter import sections

PREFIX = "ebpf_exporter_"
# That exporter puts this before each cgroup's path.
CGROUP_ROOT = "/sys/fs/cgroup"
_NOT_ON_THIS_HOST = (
    Reason.ABSENT, Reason.MODULE, Reason.BINARY, Reason.AMBIGUOUS, Reason.BLACKLISTED, Reason.UNTRACEABLE,
)  # fmt: skip


@frozen
class Decoder:
    """One step from a label's bytes to its text, with the options of those decoders that have any."""

    name: str
    static_map: tuple[tuple[str, str], ...] | None = None
    allow_unknown: bool = False
    regexps: tuple[str, ...] = ()


@frozen
class Label:
    """The next `size` bytes of a key. `padding` bytes after them are skipped."""

    name: str
    size: int
    padding: int
    decoders: tuple[Decoder, ...]


@frozen
class Buckets:
    """The slots of a histogram, rising, and the bound of each. The slot after the last holds the sum."""

    slots: tuple[int, ...]
    bounds: tuple[float, ...]
    multiplier: float


@frozen
class Metric:
    """A counter or, with `buckets`, a histogram, whose last label is then the slot. Its map has its name."""

    name: str
    help: str
    labels: tuple[Label, ...]
    buckets: Buckets | None = None
    # For a counter of the records of a perf event array: the seconds after which an idle series goes.
    flush_interval: float | None = None
    place: Place = field(default=NOWHERE, compare=False)

    @property
    def sample_names(self) -> list[str]:
        """Every name that it takes up in either text format."""
        metric_type = HISTOGRAM if self.buckets else COUNTER
        return [metric_type.family_name(PREFIX + self.name) + suffix for suffix in metric_type.sample_suffixes]


@frozen
class CgroupMap:
    """The map that is to hold the cgroups whose path matches any of `regexps`."""

    name: str
    is_storage: bool
    regexps: tuple[str, ...]
    place: Place = field(default=NOWHERE, compare=False)


@frozen
class ExporterSpec:
    """One file."""

    path: str
    metrics: tuple[Metric, ...]
    # Each symbol of the kernel, the constant that gets its address, and where the file asks for it.
    kaddrs: tuple[tuple[str, str, Place], ...] = ()
    cgroup_map: CgroupMap | None = None
    # If it asks for what cannot be done here: the message and the hints.
    fault: tuple[str, ...] = ()

    def meaning(self) -> dict[str, Any]:
        """All that decides what is counted, as JSON. Its hash is stored, so the form must never change."""
        metrics = [
            {
                "name": metric.name,
                "labels": [dataclasses.astuple(label) for label in metric.labels],
                "buckets": metric.buckets and dataclasses.astuple(metric.buckets),
                "counts_records": metric.flush_interval is not None,
            }
            for metric in self.metrics
        ]
        cgroups = self.cgroup_map and [self.cgroup_map.name, self.cgroup_map.regexps]
        return {"metrics": metrics, "kaddrs": [name for name, _, _ in self.kaddrs], "cgroup_id_map": cgroups}

    @staticmethod
    def goes_without(section: str, error: ProbeError) -> bool:
        """Whether that exporter would run on without a program whose target is not there. Some objects count on it."""
        return error.reason in _NOT_ON_THIS_HOST and not sections.is_loaded_for_its_target(section)
