"""Keeping this process's heap small, where the C library is glibc."""

from __future__ import annotations

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_LARGE_BLOCK = 1 << 21

_libc = ctypes.CDLL(None)


def release_memory() -> None:
    """Hand freed heap back to the kernel, where the C library can."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_heap_small() -> None:
    """Have all threads allocate from one heap, and large blocks go back to the kernel as soon as they are freed.

    glibc would reserve 64 MiB of address space for each thread, and keep the room of a large scrape for good.
    """
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK)
