"""One file a decoder: what it captures and how it prints. Each lists its own in `DECODERS`."""

from __future__ import annotations

import functools

from perfbpfd.base.registry import discover
from perfbpfd.decoders.base import Decoder


@functools.cache
def decoders() -> dict[str, Decoder]:
    return discover(__name__, "DECODERS")
