"""How a child process gives up every privilege, and then nearly every system call."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import sys
from pathlib import Path

from perfbpfd.kernel.libraries import load_library

_NOBODY = 65534
_PR_SET_DUMPABLE, _PR_CAPBSET_DROP, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL = 4, 24, 47, 4
_CAPABILITY_VERSION_3 = 0x20080522
_MOST_CAPABILITIES = 64

# With these it can use the descriptors that it has. It cannot open a file, make a socket, start a process, or signal
# or inspect another. A name that this architecture lacks is passed over.
_ALLOWED_CALLS = """
    read readv write writev recvfrom recvmsg sendto sendmsg close poll ppoll
    brk mmap munmap mremap mprotect madvise
    futex rseq set_robust_list sched_yield getpid gettid getrandom exit exit_group
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
    clock_gettime clock_nanosleep gettimeofday time
"""
_CLONE_THREAD = 0x10000
_FIONBIO = 0x5421
# libseccomp's SCMP_ACT_ALLOW, SCMP_ACT_ERRNO and SCMP_CMP_MASKED_EQ.
_ALLOW, _FAIL_WITH, _MASKED_EQUAL = 0x7FFF0000, 0x50000, 7


class _ArgumentTest(ctypes.Structure):
    """libseccomp's struct scmp_arg_cmp."""

    _fields_ = (("arg", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def _command(number: int) -> _ArgumentTest:
    """The test that the second argument is this number."""
    return _ArgumentTest(1, _MASKED_EQUAL, 0xFFFFFFFF, number)


# It may start threads, make a socket non-blocking, and copy and check descriptors.
_ALLOWED_IF = (
    ("clone", _ArgumentTest(0, _MASKED_EQUAL, _CLONE_THREAD, _CLONE_THREAD)),
    ("ioctl", _command(_FIONBIO)),
    ("fcntl", _command(fcntl.F_DUPFD_CLOEXEC)),
    ("fcntl", _command(fcntl.F_GETFD)),
)

_libc = ctypes.CDLL(None)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


def _has_capabilities(kind: str) -> bool:
    """Whether there are any in one of this process's sets, by its name in /proc."""
    return re.search(rf"^Cap{kind}:\s*0+$", Path("/proc/self/status").read_text(), re.MULTILINE) is None


def _drop_privileges() -> bool:
    """Become nobody, if it may change its user, and give up all capabilities. False if it could not do the latter."""
    # These steps each take a capability that the unit's user lacks. The filter confines it without them too.
    for capability in range(_MOST_CAPABILITIES):
        _libc.prctl(_PR_CAPBSET_DROP, capability, 0, 0, 0)
    with contextlib.suppress(OSError):
        os.setgroups([])
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)
    header, no_capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _libc.capset(header, no_capabilities)
    if _has_capabilities("Amb") and _libc.prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0) == 0:
        # A unit's filter may forbid capset. Capabilities that are no longer ambient end with an exec.
        os.execv(sys.executable, sys.orig_argv)
    # Other processes of its user must not read its memory, which may hold a key.
    _libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    return not _has_capabilities("Prm")


def _restrict_system_calls(seccomp: ctypes.CDLL, further_calls: str) -> None:
    seccomp.seccomp_init.restype = ctypes.c_void_p
    # With this error, the C library tries clone in place of clone3, whose flags no filter can see.
    rules = ctypes.c_void_p(seccomp.seccomp_init(_FAIL_WITH | errno.ENOSYS))
    always = ((name, None) for name in f"{_ALLOWED_CALLS} {further_calls}".split())
    for name, test in (*always, *_ALLOWED_IF):
        if (number := seccomp.seccomp_syscall_resolve_name(name.encode())) >= 0:
            seccomp.seccomp_rule_add_array(rules, _ALLOW, number, test is not None, test and ctypes.byref(test))
    if failure := seccomp.seccomp_load(rules):
        raise OSError(-failure, f"the kernel refuses a seccomp filter: {os.strerror(-failure)}")
    seccomp.seccomp_release(rules)


def confine(further_calls: str) -> bool:
    """Give up all privileges, and all system calls but the basic ones and these. Raises HostError or OSError.

    Call it after the last import, and before the first thread or message: it may have to run the process's command
    again. Returns False if the process keeps capabilities, which the filter then leaves it no way to use.
    """
    seccomp = load_library("libseccomp.so.2", "install libseccomp2", ctypes.CDLL)
    has_none = _drop_privileges()
    _restrict_system_calls(seccomp, further_calls)
    return has_none
