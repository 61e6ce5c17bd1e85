"""One file per decoder: what it captures and how that prints. Each file lists its decoders in `DECODERS`."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.probes.decoders.base import Decoder


@functools.cache
def decoders() -> dict[str, Decoder]:
    """Every decoder, by its name in expressions."""
    return discover(__name__, "DECODERS")
