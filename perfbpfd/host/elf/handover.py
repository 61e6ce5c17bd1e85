"""Opening binaries for a child process, which can open nothing itself."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from perfbpfd.base.children.codec import Descriptor
from perfbpfd.host import binaries
from perfbpfd.host.binaries import Copy
from perfbpfd.host.reading import raise_if_temporary

_DEBUG_FOLDER = "/usr/lib/debug"
_BUILD_ID, _FILE_NAME = re.compile(r"[0-9a-f]+"), re.compile(r"[^/\0]+")
# The start of a 64-bit, little-endian ELF file of the type ET_EXEC or ET_DYN. A core dump has another type.
_PROGRAM_OR_LIBRARY = re.compile(rb"\x7fELF\x02\x01.{10}[\x02\x03]\x00", re.DOTALL)
# That of dwz has the type ET_REL.
_SHARED_DEBUG_FILE = re.compile(rb"\x7fELF\x02\x01.{10}\x01\x00", re.DOTALL)
_HEADER_BYTES = 64


class OpenFile(NamedTuple):
    """A file that the daemon has opened for reading."""

    copy: Copy
    fd: Descriptor


class WantsDebugFiles(NamedTuple):
    """A child asks for the files that may have a binary's symbols. The texts are from the binary, or empty."""

    binary: Copy
    build_id: str
    linked_name: str
    # In the place of that name, the path of the file that dwz has made of what several debug files share.
    shared_path: str = ""


class DebugFiles(NamedTuple):
    files: tuple[OpenFile, ...]


def open_file(copy: Copy, opened: contextlib.ExitStack) -> OpenFile:
    """Open a regular file until `opened` ends. Raises OSError, rather than wait for somebody's lease on it."""
    with copy.pinned() as path:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    opened.callback(os.close, fd)
    return OpenFile(copy, Descriptor(fd))


def open_if_binary(copy: Copy, opened: contextlib.ExitStack, is_shared: bool = False) -> OpenFile | None:
    """Open a file that a child has named, if it is a program, a library or a debug file. Raises OSError."""
    # The kernel's own files mostly have the size 0, and to read one of those can have effects.
    if os.stat(copy.path).st_size < _HEADER_BYTES:
        return None
    file = open_file(copy, opened)
    return (
        file
        if (_SHARED_DEBUG_FILE if is_shared else _PROGRAM_OR_LIBRARY).match(os.pread(file.fd, _HEADER_BYTES, 0))
        else None
    )


def _debug_paths(wanted: WantsDebugFiles) -> Iterator[str]:
    """The places that debuggers look in: under the binary's own root, and by build id also on the host."""
    binary, build_id, linked, shared = wanted
    paths = []
    if _BUILD_ID.fullmatch(build_id):
        paths.append(f"{_DEBUG_FOLDER}/.build-id/{build_id[:2]}/{build_id[2:]}.debug")
        yield paths[0]
    if _FILE_NAME.fullmatch(linked):
        folder = os.path.dirname(binary.real_name)
        paths += [f"{folder}/{linked}", f"{folder}/.debug/{linked}", f"{_DEBUG_FOLDER}{folder}/{linked}"]
    if shared.startswith("/") and "\0" not in shared:
        paths.append(os.path.normpath(shared))
        if paths[-1].startswith(f"{_DEBUG_FOLDER}/"):
            yield paths[-1]
    yield from (binaries.inside(binary.root, path) for path in paths)


def open_debug_files(wanted: WantsDebugFiles, opened: contextlib.ExitStack) -> DebugFiles:
    """Raises ProbeError if there is a shortage."""
    files = []
    for candidate in binaries.distinct((), _debug_paths(wanted)):
        try:
            files.append(open_if_binary(candidate, opened, is_shared=bool(wanted.shared_path)))
        except OSError as error:
            raise_if_temporary(candidate.path, error)
    return DebugFiles(tuple(filter(None, files)))
