"""One file per kind of metric: its totals, and how a hit changes them. Each file lists its own in `MEASURES`."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.probes.measures.base import Measure


@functools.cache
def measures() -> dict[str, Measure]:
    """Every measure, by its name in the configuration."""
    return discover(__name__, "MEASURES")
