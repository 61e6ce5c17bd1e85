"""The script that compiles with bcc: C on stdin, JSON on stdout, the compiler's messages on stderr.

It runs under an interpreter that has the distribution's bcc, so it imports nothing of perfbpfd.
It calls libbcc directly: bcc's BPF class would attach functions by their names, and fall back to tracefs.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
from typing import Any

# The exit statuses, apart from 0.
DOES_NOT_COMPILE = 1
NO_BCC = 3
CANNOT_LOAD_BCC = 4

# bcc's flag for listing each instruction beside its source line.
_DEBUG_SOURCE = 8
_NOBODY = 65534
# The kernel takes no more.
_LARGEST_BTF = 16 << 20


def _functions(lib: Any, module: int) -> dict[str, str]:
    """The code of each function, in hexadecimal."""
    functions = {}
    for index in range(lib.bpf_num_functions(module)):
        name = lib.bpf_function_name(module, index)
        code = ctypes.string_at(lib.bpf_function_start(module, name), lib.bpf_function_size(module, name))
        functions[name.decode()] = code.hex()
    return functions


def _table(lib: Any, module: int, index: int) -> dict[str, Any]:
    """The description of one table. Its placeholder is the number that stands for it in the code."""
    name = lib.bpf_table_name(module, index)
    return {
        "name": name.decode(),
        "placeholder": lib.bpf_table_fd(module, name),
        "type": lib.bpf_table_type_id(module, index),
        "key_size": lib.bpf_table_key_size_id(module, index),
        "value_size": lib.bpf_table_leaf_size_id(module, index),
        "entries": lib.bpf_table_max_entries_id(module, index),
        "flags": lib.bpf_table_flags_id(module, index),
    }


def _tables(lib: Any, module: int) -> list[dict[str, Any]]:
    # bcc's Python binding does not declare these functions.
    lib.bpf_num_tables.argtypes = [ctypes.c_void_p]
    for function in (lib.bpf_table_name, lib.bpf_table_key_size_id, lib.bpf_table_leaf_size_id):
        function.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    lib.bpf_table_name.restype = ctypes.c_char_p
    return [_table(lib, module, index) for index in range(lib.bpf_num_tables(module))]


def _btf(lib: Any) -> str:
    """The program's types, in hexadecimal. bcc hands them only to the kernel, so they are read back from there."""
    for fd in os.listdir("/proc/self/fd"):
        if os.path.realpath(f"/proc/self/fd/{fd}").endswith("/anon_inode:btf"):
            content = ctypes.create_string_buffer(_LARGEST_BTF)
            # The beginning of struct bpf_btf_info: where to put the content, and its size.
            info = (ctypes.c_uint64 * 2)(ctypes.addressof(content), len(content))
            if lib.bpf_obj_get_info(int(fd), info, ctypes.byref(ctypes.c_uint32(ctypes.sizeof(info)))) == 0:
                return ctypes.string_at(content, ctypes.c_uint32(info[1]).value).hex()
    return ""


def _skip_kernel_symbols() -> None:
    """Stop being root, to save time.

    For root, libbcc reads all of kallsyms to choose among helpers that generated code calls by number anyway.
    """
    if os.geteuid() == 0:
        # Without CAP_SETUID this fails, and the compile only takes longer.
        with contextlib.suppress(OSError):
            os.seteuid(_NOBODY)
            # The stub headers are in a folder that only root may read.
            ctypes.CDLL(None).setfsuid(0)


def main() -> int:
    """Compile one source. An argument marks a user's program, whose instructions are then listed on stderr."""
    try:
        from bcc.libbcc import lib
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("bcc", "bcc.libbcc"):
            return NO_BCC
        print(str(error) or type(error).__name__, file=sys.stderr)
        return CANNOT_LOAD_BCC

    wants_listing = len(sys.argv) > 1
    if wants_listing:
        flags, options = _DEBUG_SOURCE, []
    else:
        flags, options = 0, [b"-g0"]
        _skip_kernel_symbols()
    source = sys.stdin.buffer.read()
    option_array = (ctypes.c_char_p * len(options))(*options)
    module = lib.bpf_module_create_c_from_string(source, flags, option_array, len(options), True, None)
    if not module:
        return DOES_NOT_COMPILE
    btf = _btf(lib) if wants_listing else ""
    print(json.dumps({"functions": _functions(lib, module), "tables": _tables(lib, module), "btf": btf}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
