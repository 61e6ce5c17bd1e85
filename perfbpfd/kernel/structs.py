"""The base class of the kernel's structs, and the integer types of their fields."""

from __future__ import annotations

import ctypes
from typing import ClassVar

u8, u16, u32, u64 = ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64
s16, s32 = ctypes.c_int16, ctypes.c_int32


class KernelStruct(ctypes.Structure):
    """A struct of the kernel's ABI, whose fields have the kernel's names.

    tests/unit/test_kernel_abi.py compares every subclass with the running kernel's BTF.
    """

    # The type in the kernel's source, and then any members that lead into it, as in "union bpf_attr.batch".
    c_name: ClassVar[str]
    # Whether the kernel is told the struct's size, so that the fields after the last one needed can be left out.
    is_extensible: ClassVar[bool] = False
