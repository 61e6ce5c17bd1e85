"""Raw system calls, and the descriptors that they return."""

from __future__ import annotations

import ctypes
import errno
import os
from collections.abc import Callable

from perfbpfd.base.errors import HostError

MACHINE = os.uname().machine
_NUMBERS = {
    "x86_64": {"perf_event_open": 298, "bpf": 321, "ptrace": 101},
    "aarch64": {"perf_event_open": 241, "bpf": 280, "ptrace": 117},
}
_MOST_ARGUMENTS = 5

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long] * (1 + _MOST_ARGUMENTS)


class Handle:
    """The owner of a file descriptor. Closing it twice is harmless."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._companions: list[Callable[[], object]] = []

    def closes_with(self, close: Callable[[], object]) -> None:
        """Have something else closed when this is."""
        self._companions.append(close)

    def fileno(self) -> int:
        return self.fd

    def close(self) -> None:
        while self._companions:
            self._companions.pop()()
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def syscall(name: str, *arguments: int) -> int:
    """Make a system call, again if a signal interrupts it. Raises OSError with the kernel's errno."""
    if MACHINE not in _NUMBERS:
        raise HostError(f"{MACHINE} is not supported", "use an x86-64 or arm64 host")
    padded = arguments + (0,) * (_MOST_ARGUMENTS - len(arguments))
    while (result := _libc.syscall(_NUMBERS[MACHINE][name], *padded)) < 0:
        number = ctypes.get_errno()
        if number != errno.EINTR:
            raise OSError(number, os.strerror(number))
    return int(result)


def describe(error: OSError) -> str:
    """An error's text and its name, as in "Permission denied (EACCES)"."""
    return f"{error.strerror} ({errno.errorcode.get(error.errno or 0, error.errno)})"
