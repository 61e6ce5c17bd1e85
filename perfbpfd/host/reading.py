"""Reading the host's files, and telling "it is not there" from "it cannot be read just now".

The difference matters: a probe whose function seems to have gone is detached, while one that could not be
planned for lack of memory or permission keeps running.
"""

from __future__ import annotations

import errno
import os
import stat
from pathlib import Path

from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.kernel.syscalls import Handle, describe

_MORE_FILES = "raise LimitNOFILE= or ulimit -n, then try again"
_MORE_MEMORY = "free some memory or raise MemoryMax=, then try again"
_SEE_KERNEL_LOG = "look for the cause in the kernel's log (dmesg), then try again"
_ALLOW_READING = "let perfbpfd read it: check its mode, and any sandbox or security policy that hides it"
# The errors that say nothing about the file itself, each with its remedy.
_TEMPORARY: dict[int | None, str] = {
    errno.EMFILE: _MORE_FILES,
    errno.ENFILE: "raise the sysctl fs.file-max, then try again",
    errno.ENOMEM: _MORE_MEMORY,
    errno.ENOBUFS: _MORE_MEMORY,
    errno.EIO: _SEE_KERNEL_LOG,
}


def os_error(number: int) -> OSError:
    """The exception for an errno."""
    return OSError(number, os.strerror(number))


def unreadable(path: str | Path, error: OSError) -> ProbeError:
    """The error for a file that may well exist, but could not be read."""
    message = f"cannot read {path}: {describe(error)}"
    if isinstance(error, PermissionError):
        return ProbeError(Reason.PERMISSION, message, _ALLOW_READING)
    return ProbeError(Reason.RESOURCES, message, _TEMPORARY.get(error.errno, _SEE_KERNEL_LOG))


def raise_if_temporary(path: str | Path, error: OSError) -> None:
    """Raise ProbeError if the same read may succeed later. Call this before taking an error for a missing file."""
    if error.errno in _TEMPORARY:
        raise unreadable(path, error) from None


def read_public(path: Path) -> bytes | None:
    """Read a file that every user should be able to read. None if it does not exist; else a failure is a ProbeError."""
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(path, error) from None
    except MemoryError:
        raise unreadable(path, os_error(errno.ENOMEM)) from None


def read_if_allowed(path: Path) -> bytes | None:
    """Read a file that the kernel may lack or refuse, as it refuses tracefs to most users. None if it does."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise_if_temporary(path, error)
        return None
    except MemoryError:
        raise unreadable(path, os_error(errno.ENOMEM)) from None


def first_bytes(path: str, count: int) -> bytes:
    """The beginning of a regular file, or nothing if there is no such file within this process's reach."""
    try:
        # Opening anything else, such as a pipe or a device, may block or have an effect.
        with Handle(os.open(path, os.O_PATH)) as handle:
            if not stat.S_ISREG(os.fstat(handle.fd).st_mode):
                return b""
            with Handle(os.open(f"/proc/self/fd/{handle.fd}", os.O_RDONLY | os.O_NONBLOCK)) as file:
                return os.read(file.fd, count)
    except OSError as error:
        raise_if_temporary(path, error)
        return b""


def status_of(path: str | Path) -> os.stat_result | None:
    """A file's status, or None if there is no such file within this process's reach."""
    try:
        return os.stat(path)
    except OSError as error:
        raise_if_temporary(path, error)
        return None


def names_in(folder: str | Path) -> list[str]:
    """The names in a folder, or none if there is no such folder within this process's reach."""
    try:
        return os.listdir(folder)
    except OSError as error:
        raise_if_temporary(folder, error)
        return []


def link_target(path: str) -> str | None:
    """Where a symbolic link leads, or None if there is no such link within this process's reach."""
    try:
        return os.readlink(path)
    except OSError as error:
        raise_if_temporary(path, error)
        return None
