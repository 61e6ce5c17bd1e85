"""A file that a process may be running, and the ways to it: through links, globs and the roots of other processes."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from perfbpfd.base.frozen import frozen
from perfbpfd.base.text import is_glob
from perfbpfd.host import maps
from perfbpfd.host.reading import link_target, names_in, status_of
from perfbpfd.kernel.syscalls import Handle

# The way out of a sandbox or a container that has the host's process ids.
HOST_ROOT = "/proc/1/root"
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
    # What tells it from other files, and from itself with another content.
    identity: str
    # Whether this process sees it under the path.
    own: bool
    # For a file to probe, the name of its inode, with which `identity` begins. One that is only read has none.
    inode: str = ""

    @property
    def is_replaced(self) -> bool:
        """Whether its path no longer leads to it, so that it is reached through a process that runs it."""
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

    def _is_behind(self, handle: Handle) -> bool:
        if self.inode:
            # The child processes get a Copy but never open one, and start sooner without this.
            from perfbpfd.host import inodes

            return inodes.identify(handle).identity == self.identity
        return _fingerprint(os.fstat(handle.fd)) == self.identity.rpartition("-")[0]

    @contextlib.contextmanager
    def pinned(self) -> Iterator[str]:
        """A path that cannot lead to another file. An offset meant for one binary would corrupt its successor."""
        with Handle(os.open(self.path, os.O_PATH)) as handle:
            if not self._is_behind(handle):
                raise OSError(errno.ESTALE, "the file has just been replaced")
            yield f"/proc/self/fd/{handle.fd}"


class Root(NamedTuple):
    """What decides where a process's paths lead: its mount namespace, and the folder that it is confined to."""

    namespace: int
    folder: str


def all_pids() -> list[int]:
    """All processes. By the time that one is looked at it may have ended, or it may be closed to this one."""
    return [int(name) for name in names_in("/proc") if name.isdigit()]


def root_of(task: int | str) -> Root | None:
    """The root of a thread, or of "self". None if that has ended, or is closed to this process."""
    namespace, folder = link_target(f"/proc/{task}/ns/mnt"), link_target(f"/proc/{task}/root")
    return Root(int(namespace.strip("mnt:[]")), folder.rstrip("/")) if namespace and folder else None


def home_roots() -> list[str]:
    """This process's root, whose path is empty, and the host's if that is another."""
    return [""] if root_of(1) in (None, root_of("self")) else ["", HOST_ROOT]


def other_roots() -> list[str]:
    """A path to each root but this process's."""
    own = root_of("self")
    paths = {root_of(pid): f"/proc/{pid}/root" for pid in reversed(all_pids())}
    return [path for root, path in paths.items() if root not in (own, None)]


def inside(root: str, path: str, on_step: Callable[[str, str], object] = lambda folder, name: None) -> str:
    """Resolve a path under another root. The kernel would follow an absolute link from this process's root.

    `on_step` is told of each name that is looked up.
    """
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
        folder = "/".join((root, *resolved))
        on_step(folder or "/", part)
        target = link_target(f"{folder}/{part}")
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


def distinct(own: Collection[str], others: Iterable[str]) -> list[Copy]:
    """One Copy for each content among these paths, to be read. Those to be probed come from `Facts.copies`.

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
