"""The processes whose memory the unwinder may read. The daemon decides that, and needs nothing else of the runtimes."""

from __future__ import annotations

import contextlib
import os

from perfbpfd.base.children.codec import Descriptor
from perfbpfd.host import maps
from perfbpfd.host.reading import names_in
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.reading.stacks.messages import Memory, WantsMemory
from perfbpfd.reading.stacks.runtimes import hotspot


def has_tables_in_memory(path: str) -> bool:
    """Whether a library describes its generated code only in the memory of its process."""
    return path.endswith(f"/{hotspot.LIBRARY}")


def open_memory(wanted: WantsMemory, opened: contextlib.ExitStack) -> Memory | None:
    """A descriptor stays with the program that ran when it was opened, so the check comes second."""
    for task in names_in(f"/proc/{wanted.pid}/task"):
        with contextlib.suppress(OSError):  # that thread has ended, or the process is closed to this one
            memory = opened.enter_context(Handle(os.open(f"/proc/{wanted.pid}/task/{task}/mem", os.O_RDONLY)))
            if code := maps.parse(b"\n".join(maps.code_in(maps.read(int(task))))):
                there = (each for each in code if each.start <= wanted.address < each.end)
                return Memory(Descriptor(memory.fd)) if any(has_tables_in_memory(each.path) for each in there) else None
    return None
