"""One file per kind of hook: its targets, its sites and what they offer. Each file lists its own in `SOURCES`."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.probes.sources.base import Source


@functools.cache
def sources() -> dict[str, Source]:
    """Every source, by its name in the configuration."""
    return discover(__name__, "SOURCES")
