"""The functions of libbpf that parse and search BTF, and read ring buffers."""

from __future__ import annotations

import ctypes
import errno
import functools

from perfbpfd.host.reading import os_error
from perfbpfd.kernel.libraries import declare, load_library

_POINTER, _TEXT, _U32 = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint32
# What libbpf calls with each record of a ring buffer: a context, the record's address and its size.
ON_RECORD = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_size_t)
# Each function's result and arguments.
_PROTOTYPES: dict[str, tuple[type | None, list[type]]] = {
    "btf__parse_raw_split": (_POINTER, [_TEXT, _POINTER]),
    "btf__load_from_kernel_by_id": (_POINTER, [_U32]),
    "btf__new": (_POINTER, [_TEXT, _U32]),
    "btf__free": (None, [_POINTER]),
    "btf__type_by_id": (_POINTER, [_POINTER, _U32]),
    "btf__name_by_offset": (_TEXT, [_POINTER, _U32]),
    "btf__find_by_name_kind": (ctypes.c_int32, [_POINTER, _TEXT, _U32]),
    "ring_buffer__new": (_POINTER, [ctypes.c_int, ON_RECORD, _POINTER, _POINTER]),
    "ring_buffer__consume": (ctypes.c_int, [_POINTER]),
    "ring_buffer__free": (None, [_POINTER]),
    "libbpf_set_print": (_POINTER, [_POINTER]),
}


@functools.cache
def libbpf() -> ctypes.CDLL:
    """The library, with its own messages switched off. Raises HostError if it cannot be loaded."""
    remedy = "version 1 is needed: apt install libbpf1"
    library = load_library("libbpf.so.1", remedy, functools.partial(ctypes.CDLL, use_errno=True))
    declare(library, _PROTOTYPES)
    library.libbpf_set_print(None)
    return library


def checked(pointer: int | None) -> int:
    """The pointer that libbpf has just returned, or OSError if that is NULL."""
    if not pointer:
        raise os_error(ctypes.get_errno() or errno.EINVAL)
    return pointer
