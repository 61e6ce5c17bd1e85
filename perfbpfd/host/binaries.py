"""The files behind a path: ours, those of other mount namespaces, and replaced ones still in use."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from perfbpfd.kernel.syscalls import Handle

_MOST_LINKS = 40


def _content(status: os.stat_result) -> str:
    return f"{status.st_ino & 0xFFFFFFFF}-{status.st_size}-{status.st_mtime_ns}"


@dataclass(frozen=True)
class Copy:
    """`identity` outlasts a rename or an unlink, and changes with the content."""

    path: str
    identity: str
    own: bool

    @property
    def is_replaced(self) -> bool:
        return not self.own and "/map_files/" in self.path

    @contextlib.contextmanager
    def pinned(self) -> Iterator[str]:
        """A path that cannot lead to another file. An offset meant for one binary would corrupt its successor."""
        with Handle(os.open(self.path, os.O_PATH)) as handle:
            if _content(os.fstat(handle.fd)) != self.identity.rpartition("-")[0]:
                raise OSError(errno.ESTALE, "the file has just been replaced")
            yield f"/proc/self/fd/{handle.fd}"


def _pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def other_roots() -> list[str]:
    """The root folder of each mount namespace but ours."""
    roots = {os.readlink("/proc/self/ns/mnt"): ""}
    for pid in _pids():
        with contextlib.suppress(OSError):
            roots.setdefault(os.readlink(f"/proc/{pid}/ns/mnt"), f"/proc/{pid}/root")
    return [root for root in roots.values() if root]


def inside(root: str, path: str) -> str:
    """The path under another root. The kernel would follow an absolute link from ours."""
    done: list[str] = []
    todo, links = path.split("/")[::-1], 0
    while todo and links <= _MOST_LINKS:
        part = todo.pop()
        if part == "..":
            done = done[:-1]
        elif part not in ("", "."):
            try:
                target = os.readlink("/".join((root, *done, part)))
            except OSError:
                done.append(part)
                continue
            links, done = links + 1, [] if target.startswith("/") else done
            todo += target.split("/")[::-1]
    return "/".join((root, *done))


def mapped_but_deleted() -> dict[str, list[str]]:
    """For each deleted or replaced file that a process still runs, ways to open it."""
    found: dict[str, list[str]] = {}
    for pid in _pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as file:
            maps = file.read()
            for line in maps.splitlines() if b" (deleted)" in maps else ():
                span, permissions, *_, path = os.fsdecode(line).split(None, 5)
                if "x" in permissions and path.endswith(" (deleted)"):
                    span = "-".join(f"{int(end, 16):x}" for end in span.split("-"))
                    found.setdefault(path.removesuffix(" (deleted)"), []).append(f"/proc/{pid}/map_files/{span}")
    return found


def distinct(own: str, others: Iterable[str]) -> list[Copy]:
    """One Copy for each inode. Two uprobes on one inode would count every call twice.

    The device number is no guide: overlay mounts give one underlying file a different one in each container.
    """
    seen = set()
    alike: Counter[str] = Counter()
    copies = []
    for path in (own, *others):
        try:
            status = os.stat(path)
        except OSError:
            continue
        content = _content(status)
        if stat.S_ISREG(status.st_mode) and (content, status.st_ctime_ns) not in seen:
            seen.add((content, status.st_ctime_ns))
            alike[content] += 1
            copies.append(Copy(path, f"{content}-{alike[content]}", path == own))
    return copies
