"""Memory ordering for words that the kernel shares with us."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

from perfbpfd.base.errors import HostError
from perfbpfd.kernel.syscalls import MACHINE

_SEQ_CST = 5


@functools.cache
def fence_for(machine: str = MACHINE) -> Callable[[], object]:
    """A barrier that serves after an acquiring load and before a releasing store.

    x86-64 keeps those orders by itself. Elsewhere it is C11's atomic_thread_fence, from libatomic.
    """
    if machine == "x86_64":
        return lambda: None
    try:
        return functools.partial(ctypes.PyDLL("libatomic.so.1").atomic_thread_fence, _SEQ_CST)
    except OSError:
        raise HostError("libatomic is missing; install it with: apt install libatomic1") from None
