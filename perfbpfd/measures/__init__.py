"""One file a kind of metric: its layout, update and family. Each lists its own in `MEASURES`."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.measures.base import Measure


@functools.cache
def measures() -> dict[str, Measure]:
    return discover(__name__, "MEASURES")
