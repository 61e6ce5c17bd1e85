"""Telling Node from other programs, so that a profile can say how to get its functions named."""

from __future__ import annotations

from perfbpfd.host.elf.image import Image
from perfbpfd.host.elf.symbols import Symbols
from perfbpfd.reading.stacks.frames import GENERATED, note
from perfbpfd.reading.stacks.messages import PackedStack
from perfbpfd.reading.stacks.runtimes.base import Runtime

LIBRARY = "libnode.so"


class Node(Runtime):
    def unnamed_code(self, has_perf_map: bool) -> PackedStack:
        if has_perf_map:
            return GENERATED
        return note("jit", "run node with --perf-basic-prof --interpreted-frames-native-stack for names")


def recognise(image: Image, symbols: Symbols) -> Node | None:
    """Each add-on registers with a function that Node exports."""
    return Node() if any(each.name == "node_module_register" and each.is_defined for each in symbols.dynamic) else None
