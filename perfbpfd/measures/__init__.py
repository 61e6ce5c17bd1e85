"""One file a kind of metric: its layout, update and family. Each lists its own in `MEASURES`."""

from __future__ import annotations

import functools

from perfbpfd.measures.base import Measure
from perfbpfd.model.registry import discover


@functools.cache
def measures() -> dict[str, Measure]:
    return discover(__name__, "MEASURES")
