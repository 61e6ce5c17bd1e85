"""Memory barriers, for words that the kernel shares with this process."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from perfbpfd.kernel.libraries import load_library
from perfbpfd.kernel.syscalls import MACHINE

_MEMORY_ORDER_SEQ_CST = 5


@functools.cache
def fence_for(machine: str = MACHINE) -> Callable[[], object]:
    """A barrier to call after a load that must acquire, and before a store that must release.

    x86-64 keeps those orders by itself. Elsewhere it is C11's atomic_thread_fence, from libatomic.
    """
    if machine == "x86_64":
        return lambda: None
    libatomic = load_library("libatomic.so.1", "install it with: apt install libatomic1", ctypes.PyDLL)
    return functools.partial(libatomic.atomic_thread_fence, _MEMORY_ORDER_SEQ_CST)
