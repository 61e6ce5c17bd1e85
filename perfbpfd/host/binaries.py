"""Finding all the files that processes may be running under one path.

Beside the file that this process sees there, containers have their own, and a process may still be running
one that an upgrade has replaced. A uprobe belongs to a file, so each of these copies needs its own.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfbpfd.base.frozen import frozen
from perfbpfd.host.reading import link_target, names_in, read_if_allowed, status_of
from perfbpfd.kernel.syscalls import Handle

# The kernel gives up on a path after as many symbolic links.
_MOST_LINKS = 40
_DELETED = " (deleted)"


def _fingerprint(status: os.stat_result) -> str:
    """A text that outlasts a rename or an unlink of a file, and changes with its content."""
    return f"{status.st_ino & 0xFFFFFFFF}-{status.st_size}-{status.st_mtime_ns}"


@frozen
class Copy:
    """One of the files behind a path."""

    # How this process can open it.
    path: str
    # Its fingerprint, then a number that tells apart files with the same one.
    identity: str
    # Whether it is the file that this process sees under the path.
    own: bool

    @property
    def is_replaced(self) -> bool:
        """Whether it has lost its name, and exists only because some process still runs it."""
        return not self.own and "/map_files/" in self.path

    @contextlib.contextmanager
    def pinned(self) -> Iterator[str]:
        """A path that cannot lead to another file. An offset meant for one binary would corrupt its successor."""
        fingerprint, _, _ = self.identity.rpartition("-")
        with Handle(os.open(self.path, os.O_PATH)) as handle:
            if _fingerprint(os.fstat(handle.fd)) != fingerprint:
                raise OSError(errno.ESTALE, "the file has just been replaced")
            yield f"/proc/self/fd/{handle.fd}"


def _pids() -> list[str]:
    """All processes. By the time that one is looked at it may have ended, or it may be closed to this one."""
    return [name for name in names_in("/proc") if name.isdigit()]


def other_roots() -> list[str]:
    """The root folder of each mount namespace but this process's."""
    own_namespace = link_target("/proc/self/ns/mnt")
    roots: dict[str, str] = {}
    for pid in _pids():
        namespace = link_target(f"/proc/{pid}/ns/mnt")
        if namespace and namespace != own_namespace:
            roots.setdefault(namespace, f"/proc/{pid}/root")
    return list(roots.values())


def inside(root: str, path: str) -> str:
    """Resolve a path under another root. The kernel would follow an absolute link from this process's root."""
    resolved: list[str] = []
    remaining = path.split("/")
    links_followed = 0
    while remaining and links_followed <= _MOST_LINKS:
        part = remaining.pop(0)
        if part in ("", "."):
            continue
        if part == "..":
            resolved = resolved[:-1]
            continue
        target = link_target("/".join((root, *resolved, part)))
        if target is None:
            resolved.append(part)
            continue
        links_followed += 1
        if target.startswith("/"):
            resolved = []
        remaining = target.split("/") + remaining
    return "/".join((root, *resolved))


def _deleted_code(pid: str) -> Iterator[tuple[str, str]]:
    """The deleted files that a process has mapped as code: the former path of each, and a way to open it."""
    maps = os.fsdecode(read_if_allowed(Path(f"/proc/{pid}/maps")) or b"")
    if _DELETED not in maps:
        return
    for line in maps.split("\n"):
        if not line.endswith(_DELETED):
            continue
        addresses, permissions, *_, path = line.split(None, 5)
        if "x" in permissions:
            # The names in map_files lack the leading zeros that maps has.
            start, end = (int(address, 16) for address in addresses.split("-"))
            yield path.removesuffix(_DELETED), f"/proc/{pid}/map_files/{start:x}-{end:x}"


def mapped_but_deleted() -> dict[str, list[str]]:
    """For each deleted or replaced file that a process still runs, by its former path: ways to open it."""
    found: dict[str, list[str]] = {}
    for pid in _pids():
        for former_path, way_to_open in _deleted_code(pid):
            found.setdefault(former_path, []).append(way_to_open)
    return found


def distinct(own: str, others: Iterable[str]) -> list[Copy]:
    """One Copy for each inode among these paths. Two uprobes on one inode would count every call twice.

    The device number is no guide: overlay mounts give one underlying file a different one in each container.
    """
    seen_inodes = set()
    files_by_fingerprint: Counter[str] = Counter()
    copies = []
    for path in (own, *others):
        status = status_of(path)
        if status is None or not stat.S_ISREG(status.st_mode):
            continue
        fingerprint = _fingerprint(status)
        inode = (fingerprint, status.st_ctime_ns)
        if inode not in seen_inodes:
            seen_inodes.add(inode)
            files_by_fingerprint[fingerprint] += 1
            copies.append(Copy(path, f"{fingerprint}-{files_by_fingerprint[fingerprint]}", own=path == own))
    return copies
