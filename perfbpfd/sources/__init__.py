"""One file a kind of hook: its options, sites, terms, and how it opens. Each lists its own in `SOURCES`."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.sources.base import Source


@functools.cache
def sources() -> dict[str, Source]:
    return discover(__name__, "SOURCES")
