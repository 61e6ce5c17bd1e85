"""Files that exist only in memory."""

from __future__ import annotations

import ctypes
import os

_MFD_CLOEXEC = 1

_libc = ctypes.CDLL(None, use_errno=True)


def create_memfd(name: str) -> int:
    """The descriptor of a new, empty file in memory, which closes on exec. Raises OSError.

    This asks the C library, because a Python that was built against an old one, as conda's is, lacks `os.memfd_create`.
    """
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return fd
