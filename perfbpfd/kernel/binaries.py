"""The files behind a path: ours, those of other mount namespaces, and replaced ones still in use."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Copy:
    """`identity` outlasts a rename or an unlink, and changes with the content."""

    path: str
    identity: str
    own: bool


def _pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def other_roots() -> list[str]:
    """The root folder of each mount namespace but ours."""
    roots = {os.readlink("/proc/self/ns/mnt"): ""}
    for pid in _pids():
        with contextlib.suppress(OSError):
            roots.setdefault(os.readlink(f"/proc/{pid}/ns/mnt"), f"/proc/{pid}/root")
    return [root for root in roots.values() if root]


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
        identity = f"{status.st_ino & 0xFFFFFFFF}-{status.st_size}-{status.st_mtime_ns}"
        if stat.S_ISREG(status.st_mode) and (identity, status.st_ctime_ns) not in seen:
            seen.add((identity, status.st_ctime_ns))
            alike[identity] += 1
            copies.append(Copy(path, f"{identity}-{alike[identity]}", path == own))
    return copies
