"""The metrics in which ebpf_exporter tells of itself, as far as alerts and dashboards lean on them."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from perfbpfd.kernel.program_info import ProgramInfo
from perfbpfd.outputs.export.family import Family
from perfbpfd.outputs.export.metric_types import COUNTER, GAUGE
from perfbpfd.probes.ebpf_exporter.spec import PREFIX, ExporterSpec
from perfbpfd.probes.language.columns import LabelSet

# By the end of each one's name: its type, its help and its labels.
_METRICS = {
    "enabled_configs": (GAUGE, "1 for each file of ebpf_exporter's whose probe is attached", ("name",)),
    "ebpf_program_info": (GAUGE, "1 for each attached program of such a file", ("config", "program", "tag", "id")),
    "ebpf_program_attached": (GAUGE, "1 for each attached program, by its id", ("id",)),
    "decoder_errors_total": (COUNTER, "Readings of a map that met a key which could not be decoded", ("config",)),
}
OWN_NAMES = tuple(_METRICS)


def own_families(exporter: ExporterSpec, programs: Sequence[tuple[str, ProgramInfo]], errors: int) -> Iterator[Family]:
    """The series of one running file, given its programs with the names of their functions, and its errors so far."""
    name = os.path.splitext(os.path.basename(exporter.path))[0]
    samples: dict[str, dict[LabelSet, int]] = {
        "enabled_configs": {(name,): 1},
        "ebpf_program_info": {(name, function, info.tag, str(info.id)): 1 for function, info in programs},
        "ebpf_program_attached": {(str(info.id),): 1 for _, info in programs},
        "decoder_errors_total": {(name,): errors},
    }
    for metric, (type_, help_, labels) in _METRICS.items():
        values = samples[metric]
        yield Family(PREFIX + metric, type_.name, help_, labels, tuple(values), (tuple(values.values()),))
