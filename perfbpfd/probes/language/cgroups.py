"""How cgroups are named. Programs and the daemon both follow this: the prelude's constants are made from it."""

from __future__ import annotations

# A program writes down a cgroup's names as its path, followed by its unit. Each has this many bytes.
# A last word says where the path has the UID of a pod.
PATH_SIZE = 768
UNIT_SIZE = 256
NAMES_SIZE = PATH_SIZE + UNIT_SIZE + 8
# The most levels of a path that a program follows.
DEEPEST = 16

# A program compares a name's last word with each of these, so none may be longer than 8 bytes.
SLICE_SUFFIX = ".slice"
UNIT_SUFFIXES = (".service", ".scope", ".socket", ".mount", ".swap")
# systemd puts this before a name that could be taken for a controller's file, or that begins with it already.
ESCAPE = "_"

_MOUNT_POINT = "/sys/fs/cgroup"


def unit_of(path: str) -> str:
    """The first part of the path that is no slice, if it is a systemd unit. Otherwise it is empty."""
    for name in path.split("/"):
        if name and not name.endswith(SLICE_SUFFIX):
            return name.removeprefix(ESCAPE) if name.endswith(UNIT_SUFFIXES) else ""
    return ""


def from_root(written: str) -> str:
    """A path, or the beginning of one, as the kernel spells it: without the mount point, and with one leading slash."""
    if written == _MOUNT_POINT or written.startswith(_MOUNT_POINT + "/"):
        written = written.removeprefix(_MOUNT_POINT)
    return "/" + written.lstrip("/")
