"""All the runtimes that are known."""

from __future__ import annotations

import os

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.reading.stacks.runtimes.base import Runtime
from perfbpfd.reading.stacks.runtimes.cpython import runtime as cpython
from perfbpfd.reading.stacks.runtimes.hotspot import LIBRARY as OF_HOTSPOT
from perfbpfd.reading.stacks.runtimes.hotspot import runtime as hotspot
from perfbpfd.reading.stacks.runtimes.node import runtime as node


def runtime_in(image: Image, symbols: Symbols) -> Runtime | None:
    found = (each.recognise(image, symbols) for each in (cpython, hotspot, node))
    return next(filter(None, found), None)


def may_generate_code(path: str) -> bool:
    """Whether a library is worth reading to find out whose the generated code in its process is."""
    return os.path.basename(path).startswith((OF_HOTSPOT, node.LIBRARY))
