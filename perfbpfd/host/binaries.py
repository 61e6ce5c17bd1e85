"""Finding all the files that processes may be running under one path.

Beside the file that this process sees there, containers have their own, and a process may still be running
one that an upgrade has replaced. A uprobe belongs to a file, so each of these copies needs its own.
"""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import re
import stat
from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import is_glob
from perfbpfd.host import maps
from perfbpfd.host.reading import link_target, names_in, status_of
from perfbpfd.kernel.syscalls import Handle

# The kernel gives up on a path after as many symbolic links.
_MOST_LINKS = 40
_THROUGH_A_PROCESS = re.compile(r"(/proc/\d+)/(root|map_files)(/.*)", re.DOTALL)
_MOST_MATCHES, _MOST_CANDIDATES = 256, 4096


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
    # Whether this process sees it under the path.
    own: bool

    @property
    def is_replaced(self) -> bool:
        """Whether it has lost its name, and exists only because some process still runs it."""
        return not self.own and "/map_files/" in self.path

    @property
    def root(self) -> str:
        """The root folder of the processes that see it, or nothing if that is this process's."""
        found = _THROUGH_A_PROCESS.fullmatch(self.path)
        return f"{found[1]}/root" if found else ""

    @property
    def real_name(self) -> str:
        """Its path under its root, without links."""
        if self.is_replaced:
            return (link_target(self.path) or "").removesuffix(maps.DELETED)
        return self.path.removeprefix(self.root) if self.root else os.path.realpath(self.path)

    def may_be_run_by(self, pid: int) -> bool:
        """False if the process surely sees another file under its path, or none."""
        root = f"/proc/{pid}/root"
        if self.is_replaced or status_of(root) is None:
            return True
        status = status_of(inside(root, self.real_name))
        return status is not None and self.identity.startswith(_fingerprint(status) + "-")

    @contextlib.contextmanager
    def pinned(self) -> Iterator[str]:
        """A path that cannot lead to another file. An offset meant for one binary would corrupt its successor."""
        fingerprint, _, _ = self.identity.rpartition("-")
        with Handle(os.open(self.path, os.O_PATH)) as handle:
            if _fingerprint(os.fstat(handle.fd)) != fingerprint:
                raise OSError(errno.ESTALE, "the file has just been replaced")
            yield f"/proc/self/fd/{handle.fd}"


def all_pids() -> list[int]:
    """All processes. By the time that one is looked at it may have ended, or it may be closed to this one."""
    return [int(name) for name in names_in("/proc") if name.isdigit()]


def other_roots() -> list[str]:
    """The root folder of each mount namespace but this process's."""
    own_namespace = link_target("/proc/self/ns/mnt")
    roots: dict[str, str] = {}
    for pid in all_pids():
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


def matching(root: str, glob: str) -> list[str]:
    """The paths under a root that a glob matches. A file that has the glob itself for its path is the only match."""
    if not is_glob(glob) or status_of(inside(root, glob)):
        return [glob]
    paths = [""]
    for part in filter(None, glob.split("/")):
        longer: list[str] = []
        for path in paths:
            names = sorted(fnmatch.filter(names_in(inside(root, path) or "/"), part)) if is_glob(part) else [part]
            longer += (f"{path}/{name}" for name in names)
        paths = longer[:_MOST_CANDIDATES]
    if len(paths) > _MOST_MATCHES:
        paths = [path for path in paths if status_of(inside(root, path))]
    return paths[:_MOST_MATCHES]


def mapped_but_deleted() -> dict[str, list[str]]:
    """For each deleted or replaced file that a process still runs, by its former path: ways to open it."""
    found: dict[str, list[str]] = {}
    for pid in all_pids():
        deleted = (line for line in maps.code_lines(pid) if line.endswith(maps.DELETED.encode()))
        for mapping in maps.parse(b"\n".join(deleted)):
            found.setdefault(mapping.path, []).append(mapping.link_in(pid))
    return found


def distinct(own: Collection[str], others: Iterable[str]) -> list[Copy]:
    """One Copy for each inode among these paths. Two uprobes on one inode would count every call twice.

    The device number is no guide: overlay mounts give one underlying file a different one in each container.
    """
    seen_inodes = set()
    files_by_fingerprint: Counter[str] = Counter()
    copies = []
    for path in (*own, *others):
        status = status_of(path)
        if status is None or not stat.S_ISREG(status.st_mode):
            continue
        fingerprint = _fingerprint(status)
        inode = (fingerprint, status.st_ctime_ns)
        if inode not in seen_inodes:
            seen_inodes.add(inode)
            files_by_fingerprint[fingerprint] += 1
            copies.append(Copy(path, f"{fingerprint}-{files_by_fingerprint[fingerprint]}", own=path in own))
    return copies
