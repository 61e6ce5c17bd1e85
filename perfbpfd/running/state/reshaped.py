"""The bundled probes whose metrics had other shapes in 0.1.0, so that their stored totals can be recognised."""

from __future__ import annotations

import functools
from dataclasses import replace
from pathlib import Path

from perfbpfd.probes.config.load import load_text
from perfbpfd.probes.config.metrics import RECORDING_OPTIONS
from perfbpfd.probes.config.spec import ProbeSpec


@functools.cache
def _released() -> dict[str, ProbeSpec]:
    path = Path(__file__).with_name("reshaped.yaml")
    return {spec.name: spec for spec in load_text(path.read_text(), str(path)).probes}


def with_former_metrics(spec: ProbeSpec) -> ProbeSpec | None:
    """The spec with the metrics that it had then, if it is one of those probes and the user has kept its measure."""
    if spec.overrides is None or not spec.overrides.isdisjoint(RECORDING_OPTIONS) or spec.name not in _released():
        return None
    return replace(spec, metrics=_released()[spec.name].metrics)
