"""What a host must have before any probe can run on it."""

from __future__ import annotations

import contextlib
import os

from perfbpfd.base.errors import HostError
from perfbpfd.kernel.features import has_atomics


def check_kernel() -> None:
    """Raise HostError if the kernel is too old. Any other obstacle is left for the probes to meet and to name."""
    with contextlib.suppress(OSError):
        if not has_atomics():
            raise HostError(
                f"Linux {os.uname().release} has no atomic compare-and-swap for BPF programs",
                "use Linux 5.15 or later on x86-64, or 5.18 or later on arm64",
            )
