"""This process's capabilities and limits."""

from __future__ import annotations

import logging
import re
import resource
from pathlib import Path

# The capabilities that matter here, each with the number of its bit.
CAPABILITIES = {
    "CAP_DAC_READ_SEARCH": 2,
    "CAP_IPC_LOCK": 14,
    "CAP_SYS_PTRACE": 19,
    "CAP_SYS_ADMIN": 21,
    "CAP_SYSLOG": 34,
    "CAP_PERFMON": 38,
    "CAP_BPF": 39,
}
# The inode numbers that the kernel fixes for its first namespaces.
_INITIAL_NAMESPACES = {"user": 0xEFFFFFFD, "pid": 0xEFFFFFFC, "cgroup": 0xEFFFFFFB}
_UNLIMITED = 1 << 62

log = logging.getLogger(__name__)


def in_initial_namespace(kind: str) -> bool:
    """Whether this process is in the host's "user", "pid" or "cgroup" namespace. It is, if the kernel has none."""
    path = Path("/proc/self/ns", kind)
    return not path.exists() or path.stat().st_ino == _INITIAL_NAMESPACES[kind]


def capabilities() -> set[str]:
    """The capabilities in effect. Those held in a user namespace count for nothing with perf and BPF."""
    status = Path("/proc/self/status").read_text(errors="replace")
    effective = re.search(r"^CapEff:\s*(\w+)", status, re.MULTILINE)
    if not effective or not in_initial_namespace("user"):
        return set()
    bits = int(effective[1], 16)
    return {name for name, bit in CAPABILITIES.items() if bits & (1 << bit)}


def may_trace() -> bool:
    """Whether this process may load tracing programs."""
    held = capabilities()
    return "CAP_SYS_ADMIN" in held or held >= {"CAP_BPF", "CAP_PERFMON"}


def limit(which: int) -> int:
    """The soft limit on a resource, such as `resource.RLIMIT_NOFILE`. No limit is a very large number."""
    soft, _ = resource.getrlimit(which)
    return _UNLIMITED if soft == resource.RLIM_INFINITY else soft


def raise_limits() -> None:
    """Lift the soft limits on descriptors and locked memory to the hard ones."""
    for which in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard = resource.getrlimit(which)
        try:
            resource.setrlimit(which, (hard, hard))
        except (ValueError, OSError) as error:
            # A sandbox may forbid it. A probe that does not fit the soft limit is refused with that reason.
            log.debug("cannot raise a soft limit to %d: %s", hard, error)
