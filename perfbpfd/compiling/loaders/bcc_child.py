"""The script that compiles with bcc: C on stdin, JSON on stdout, the compiler's messages on stderr.

It runs under an interpreter that has the distribution's bcc, so it imports nothing of perfbpfd.
It calls libbcc directly: bcc's BPF class would attach functions by their names, and fall back to tracefs.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import struct
import sys
import threading
from typing import Any

# The exit statuses, apart from 0, and from Python's own 1 and 2.
NO_BCC = 3
CANNOT_LOAD_BCC = 4
DOES_NOT_COMPILE = 5

# bcc's flag for listing each instruction beside its source line.
_DEBUG_SOURCE = 8
_NOBODY = 65534
# libseccomp's SCMP_ACT_ALLOW and SCMP_ACT_NOTIFY, and two commands of bpf(2).
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_GET_INFO, _BTF_LOAD = 15, 18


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


def _intercept_bpf_calls(btf: bytearray) -> None:
    """Have a thread answer this process's calls of bpf(2) in place of the kernel. `btf` gets the program's types.

    bcc creates a program's tables as it compiles, before `max_memory` has admitted them, and has no option against
    that. All that it needs of them is a descriptor each.
    """
    seccomp = ctypes.CDLL("libseccomp.so.2")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_ALLOW))
    seccomp.seccomp_rule_add_array(rules, _NOTIFY, seccomp.seccomp_syscall_resolve_name(b"bpf"), 0, None)
    if seccomp.seccomp_load(rules) or (listener := seccomp.seccomp_notify_fd(rules)) < 0:
        sys.exit("it cannot install a seccomp filter; allow the call seccomp, as the shipped unit does")

    def answer_calls() -> None:
        # As words: struct seccomp_notif, which has the call's id first and its arguments from the fifth.
        while seccomp.seccomp_notify_receive(listener, call := (ctypes.c_uint64 * 10)()) == 0:
            call_id, command, attributes = call[0], call[4] & 0xFFFFFFFF, call[5]
            if command == _BTF_LOAD:
                address, _, size = struct.unpack("QQI", ctypes.string_at(attributes, struct.calcsize("QQI")))
                btf[:] = ctypes.string_at(address, size)
            try:
                result = 0 if command == _GET_INFO else os.open(os.devnull, os.O_RDONLY)
            except OSError as error:
                result = -(error.errno or 0)
            seccomp.seccomp_notify_respond(listener, (ctypes.c_uint64 * 3)(call_id, result))
        # The calls that follow then fail, and do not wait for ever.
        os.close(listener)

    threading.Thread(target=answer_calls, daemon=True).start()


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

    btf = bytearray()
    if len(sys.argv) > 1:
        flags, options = _DEBUG_SOURCE, []
        _intercept_bpf_calls(btf)
    else:
        flags, options = 0, [b"-g0"]
        _skip_kernel_symbols()
    source = sys.stdin.buffer.read()
    option_array = (ctypes.c_char_p * len(options))(*options)
    module = lib.bpf_module_create_c_from_string(source, flags, option_array, len(options), True, None)
    if not module:
        return DOES_NOT_COMPILE
    print(json.dumps({"functions": _functions(lib, module), "tables": _tables(lib, module), "btf": btf.hex()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
