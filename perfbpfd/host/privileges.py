"""This process's capabilities and limits."""

from __future__ import annotations

import contextlib
import re
import resource
from pathlib import Path

CAPABILITIES = {"CAP_DAC_READ_SEARCH": 2, "CAP_IPC_LOCK": 14, "CAP_SYS_PTRACE": 19, "CAP_SYS_ADMIN": 21}
CAPABILITIES |= {"CAP_SYSLOG": 34, "CAP_PERFMON": 38, "CAP_BPF": 39}
# The inode numbers that the kernel fixes for its first namespaces.
_INITIAL = {"user": 0xEFFFFFFD, "pid": 0xEFFFFFFC}


def in_initial_namespace(kind: str) -> bool:
    path = Path("/proc/self/ns", kind)
    return not path.exists() or path.stat().st_ino == _INITIAL[kind]


def capabilities() -> set[str]:
    """Those held in a user namespace count for nothing with perf and BPF."""
    found = re.search(r"^CapEff:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"), re.MULTILINE)
    bits = int(found[1], 16) if found and in_initial_namespace("user") else 0
    return {name for name, bit in CAPABILITIES.items() if bits >> bit & 1}


def may_trace() -> bool:
    held = capabilities()
    return "CAP_SYS_ADMIN" in held or held >= {"CAP_BPF", "CAP_PERFMON"}


def limit(which: int) -> int:
    soft = resource.getrlimit(which)[0]
    return 1 << 62 if soft == resource.RLIM_INFINITY else soft


def raise_limits() -> None:
    """Lift the soft limits on descriptors and locked memory to the hard ones."""
    for which in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(which, (resource.getrlimit(which)[1],) * 2)
