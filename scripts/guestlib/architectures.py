"""The architectures that a guest can have."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from guestlib.host import GuestError


@dataclass(frozen=True)
class Architecture:
    """One architecture: its names in Debian and in `uname -m`, and how QEMU emulates it."""

    debian: str
    machine: str
    board: str
    emulated_cpu: str
    console: str

    @property
    def is_native(self) -> bool:
        return self.machine == platform.machine()


# The plainest processors, since emulating vector instructions costs more than they save.
ARCHITECTURES = {
    "amd64": Architecture("amd64", "x86_64", "pc", "qemu64", "ttyS0"),
    "arm64": Architecture("arm64", "aarch64", "virt,gic-version=max", "cortex-a57", "ttyAMA0"),
}


def native() -> Architecture:
    """This machine's architecture."""
    for architecture in ARCHITECTURES.values():
        if architecture.is_native:
            return architecture
    raise GuestError(f"no guest for {platform.machine()}; known: {', '.join(ARCHITECTURES)}")
