"""The host's cgroups, each as its path from the top of the tree and by its id, which is its folder's inode number."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from perfbpfd.base.watcher import StopSignal
from perfbpfd.host.facts import Facts, is_root_cgroup
from perfbpfd.kernel.inotify import NewNames

# The watches are made anew this often, which makes up for notices that the kernel has dropped.
_SECONDS_BETWEEN_WALKS = 300


class CgroupTree:
    """Any thread may use this."""

    def __init__(self) -> None:
        self.root = os.fsencode(Facts().cgroup_root or "/sys/fs/cgroup")

    @property
    def is_whole(self) -> bool:
        """Whether it is the host's. Paths from the top of a cgroup namespace would not be."""
        return is_root_cgroup(os.fsdecode(self.root))

    def id_of(self, path: bytes) -> int | None:
        """None if there is no such cgroup."""
        try:
            return os.stat(self.root + path).st_ino
        except OSError:
            return None

    def walk(self, top: bytes = b"", before_listing: Callable[[str], None] = lambda folder: None) -> dict[int, bytes]:
        """A cgroup and all below it."""
        found, paths = {}, [top] if self.is_whole else []
        while paths:
            path = paths.pop()
            if cgroup_id := self.id_of(path):
                found[cgroup_id] = path or b"/"
            # It may go at any moment, or be closed to this user.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                before_listing(os.fsdecode(self.root + path))
                with os.scandir(self.root + path) as entries:
                    paths += (path + b"/" + entry.name for entry in entries if entry.is_dir())
        return found

    def changes(self, stop: StopSignal) -> Iterator[dict[int, bytes]]:
        """For a Watcher: all cgroups, and then those that are created."""
        while not stop.is_set:
            with contextlib.closing(NewNames()) as new_names:
                next_walk = time.monotonic() + _SECONDS_BETWEEN_WALKS
                yield self.walk(b"", new_names.watch)
                while (left := next_walk - time.monotonic()) > 0 and stop.wait_for_any([new_names.fd], left):
                    for folder, name in new_names.read():
                        yield self.walk(os.fsencode(f"{folder}/{name}").removeprefix(self.root), new_names.watch)
