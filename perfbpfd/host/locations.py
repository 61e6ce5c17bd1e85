"""From the way in which a target names its file to paths: as it stands, by a glob, or by a short name."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from perfbpfd.base.text import is_glob
from perfbpfd.host import binaries
from perfbpfd.host.reading import first_bytes, read_if_allowed, status_of
from perfbpfd.kernel.syscalls import MACHINE

_LIBRARY_FOLDERS = tuple(
    f"{prefix}/{folder}"
    for prefix in ("/usr", "", "/usr/local")
    for folder in (f"lib/{MACHINE}-linux-gnu", f"lib/{MACHINE}-linux-musl", "lib64", "lib")
)
# Libraries there cannot be probed. They belong to a short name only while a process runs them, and are a gap then.
_FOLDER_FOR_32_BITS = re.compile(r"(/usr(/local)?)?/(libx?32|lib/((i[3-6]86|arm)-linux-\w+|x86_64-linux-gnux32))/?")
# How a 32-bit ELF file begins.
_ELF_32 = b"\x7fELF\x01"
# musl's C library is its dynamic linker too, and only that name is the same in all distributions.
_OTHER_NAMES = {"libc": (f"ld-musl-{MACHINE}.so.1", "ld-musl-i386.so.1", "ld-musl-arm*.so.1")}
_PROGRAM_FOLDERS = ("/usr/bin", "/usr/sbin", "/bin", "/sbin", "/usr/local/bin", "/usr/local/sbin")


def is_one_path(location: str) -> bool:
    return location.startswith("/") and not is_glob(location)


def _library_folders(root: str) -> list[str]:
    """The usual ones, and on the host also those that the dynamic linker has been told of. Links lead to some twice."""
    folders = list(_LIBRARY_FOLDERS)
    for name in [] if root else binaries.matching("", "/etc/ld.so.conf.d/*.conf"):
        lines = os.fsdecode(read_if_allowed(Path(name)) or b"").splitlines()
        folders += (line.strip() for line in lines if line.startswith("/"))
    folders = [folder for folder in folders if not _FOLDER_FOR_32_BITS.fullmatch(folder)]
    return list(dict.fromkeys(binaries.inside(root, folder).removeprefix(root) for folder in folders))


def _file_names(name: str) -> tuple[tuple[str, ...], ...]:
    """Globs for a library's file, the likelier first. `libc.so` beside `libc.so.6` is only a script for the linker."""
    if ".so" in name:
        return ((name,),)
    return (f"{name}.so.[0-9]*", f"{name}.musl-*.so.1", *_OTHER_NAMES.get(name, ())), (f"{name}.so",)


def _real_file_names(name: str) -> list[str]:
    """Globs for the files to which those names may be links, as `libc.so.6` was to `libc-2.31.so`."""
    with_version = f"{name}.[0-9]*" if ".so" in name else f"{name}-[0-9]*.so"
    return [*(glob for globs in _file_names(name) for glob in globs), with_version]


def _is_left_until_run(root: str, location: str, path: str) -> bool:
    """Whether it is a 32-bit library, in a place where a process that runs it will be noticed."""
    way = binaries.inside(root, path)
    return covered(location, way.removeprefix(root)) and first_bytes(way, len(_ELF_32)) == _ELF_32


def _existing(root: str, globs: list[str]) -> list[str]:
    return [path for glob in globs for path in binaries.matching(root, glob) if status_of(binaries.inside(root, path))]


def paths_under(root: str, location: str) -> list[str]:
    """The paths that a location stands for under a root. A short name is a library's, or else a program's."""
    if location.startswith("/"):
        return binaries.matching(root, location)
    folders = _library_folders(root)
    for names in _file_names(location):
        if paths := _existing(root, [f"{folder}/{name}" for folder in folders for name in names]):
            return [path for path in paths if not _is_left_until_run(root, location, path)]
    return _existing(root, [f"{folder}/{location}" for folder in _PROGRAM_FOLDERS])


def covered(location: str, real_path: str) -> bool:
    """Whether a location stands for a path that has no links, whatever is there now."""
    if location.startswith("/"):
        return real_path == location or (is_glob(location) and PurePosixPath(real_path).match(location))
    folder, name = os.path.split(real_path)
    if folder in _LIBRARY_FOLDERS or _FOLDER_FOR_32_BITS.fullmatch(folder):
        return any(fnmatch.fnmatchcase(name, glob) for glob in _real_file_names(location))
    return name == location and folder in _PROGRAM_FOLDERS


def steps(root: str, location: str) -> set[tuple[str, str]]:
    """Each folder in which a change of names could change what a location stands for, with a glob for those names."""
    globs = [location]
    if not location.startswith("/"):
        names = [name for names in _file_names(location) for name in names]
        globs = [f"{folder}/{name}" for folder in _library_folders(root) for name in names]
        globs += (f"{folder}/{location}" for folder in _PROGRAM_FOLDERS)
    found: set[tuple[str, str]] = set()
    for glob in globs:
        while glob.strip("/"):
            glob, name = os.path.split(glob.rstrip("/"))
            found.update((binaries.inside(root, folder) or "/", name) for folder in binaries.matching(root, glob))
    for path in paths_under(root, location):
        binaries.inside(root, path, lambda folder, name: found.add((folder, name)))
    return found


def ways_under(roots: Iterable[str], location: str) -> list[str]:
    """The paths by which this process can open what a location stands for under these roots."""
    return [binaries.inside(root, path) for root in roots for path in paths_under(root, location)]
