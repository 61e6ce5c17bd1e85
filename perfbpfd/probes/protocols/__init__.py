"""The protocols of the source `request`. Each lists itself in `PROTOCOLS`, and has its parser in a header beside it."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.probes.protocols.base import Protocol


@functools.cache
def protocols() -> dict[str, Protocol]:
    """Every protocol, by its name in the configuration."""
    return discover(__name__, "PROTOCOLS")
