"""Runs alone, under an interpreter that has the distribution's bcc: C on stdin, JSON on stdout.

It calls libbcc directly. bcc's BPF class would attach functions by their names, and fall back to tracefs.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import sys
from typing import Any

NO_BCC = 3
_DEBUG_SOURCE = 8
_NOBODY = 65534


def _tables(lib: Any, module: int) -> list[dict[str, Any]]:
    by_id = [ctypes.c_void_p, ctypes.c_size_t]
    lib.bpf_num_tables.argtypes = [ctypes.c_void_p]
    lib.bpf_table_name.argtypes = lib.bpf_table_key_size_id.argtypes = lib.bpf_table_leaf_size_id.argtypes = by_id
    lib.bpf_table_name.restype = ctypes.c_char_p
    tables = []
    for n in range(lib.bpf_num_tables(module)):
        name = lib.bpf_table_name(module, n)
        fields = (lib.bpf_perf_event_field(module, name, i) for i in range(lib.bpf_perf_event_fields(module, name)))
        tables.append(
            {
                "name": name.decode(),
                "placeholder": lib.bpf_table_fd(module, name),
                "type": lib.bpf_table_type_id(module, n),
                "key_size": lib.bpf_table_key_size_id(module, n),
                "value_size": lib.bpf_table_leaf_size_id(module, n),
                "entries": lib.bpf_table_max_entries_id(module, n),
                "flags": lib.bpf_table_flags_id(module, n),
                "key": (lib.bpf_table_key_desc(module, name) or b"null").decode(),
                "value": (lib.bpf_table_leaf_desc(module, name) or b"null").decode(),
                "event": [field.decode() for field in fields],
            }
        )
    return tables


def _skip_kernel_symbols() -> None:
    """For root, libbcc reads all of kallsyms to choose among helpers that generated code calls by number anyway."""
    if os.geteuid() == 0:
        with contextlib.suppress(OSError):
            os.seteuid(_NOBODY)
            # The stub headers are in a folder that only root may read.
            ctypes.CDLL(None).setfsuid(0)


def main() -> int:
    """An argument marks a user's program: each instruction is then listed beside its source line on stderr."""
    try:
        from bcc.libbcc import lib
    except (ImportError, OSError):
        return NO_BCC
    flags, options = (_DEBUG_SOURCE, []) if sys.argv[1:] else (0, [b"-g0"])
    if not flags:
        _skip_kernel_symbols()
    array = (ctypes.c_char_p * len(options))(*options)
    module = lib.bpf_module_create_c_from_string(sys.stdin.buffer.read(), flags, array, len(options), True, None)
    if not module:
        return 1
    functions = {}
    for n in range(lib.bpf_num_functions(module)):
        name = lib.bpf_function_name(module, n)
        code = ctypes.string_at(lib.bpf_function_start(module, name), lib.bpf_function_size(module, name))
        functions[name.decode()] = code.hex()
    print(json.dumps({"functions": functions, "tables": _tables(lib, module)}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
