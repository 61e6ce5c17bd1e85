"""Finding what was stripped from a binary: in a separate debug file, or packed inside it."""

from __future__ import annotations

import contextlib
import errno
import lzma
import os
import zlib
from collections.abc import Callable
from typing import NamedTuple

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.handover import DebugFiles, WantsDebugFiles
from perfbpfd.host.elf.image import Image
from perfbpfd.host.reading import raise_if_temporary

_LARGEST_PACKED = 128 << 20
_CHUNK = 1 << 20

# Has the daemon open the files that may have a binary's symbols.
AskForDebugFiles = Callable[[WantsDebugFiles], DebugFiles | None]


class DebugFile(NamedTuple):
    image: Image
    copy: Copy


def _has_checksum(debug: Image, checksum: bytes) -> bool:
    found = position = 0
    while chunk := debug.file.read(position, _CHUNK):
        found, position = zlib.crc32(chunk, found), position + len(chunk)
    return found.to_bytes(4, "little") == checksum


def _first_that_fits(wanted: WantsDebugFiles, ask: AskForDebugFiles, fits: Callable[[Image], bool]) -> DebugFile | None:
    found = ask(wanted)
    candidates = found.files if found else ()
    try:
        for candidate in candidates:
            try:
                debug = Image(os.dup(candidate.fd))
                if fits(debug):
                    return DebugFile(debug, candidate.copy)
            except ValueError:
                continue
            except OSError as error:
                # Memory runs out only at the reader's own limit.
                if error.errno != errno.ENOMEM:
                    raise_if_temporary(candidate.copy.path, error)
    finally:
        for candidate in candidates:
            os.close(candidate.fd)
    return None


def separate_debug_file(image: Image, copy: Copy, ask: AskForDebugFiles) -> DebugFile | None:
    """The file that a binary's build id or its debug link leads to, if there is one."""
    link = image.content(".gnu_debuglink")

    def fits(debug: Image) -> bool:
        """The symbols of another build would put breakpoints inside instructions."""
        is_same_build = debug.build_id == image.build_id if image.build_id else _has_checksum(debug, link[-4:])
        return ".symtab" in debug.sections and is_same_build

    return _first_that_fits(WantsDebugFiles(copy, image.build_id, os.fsdecode(link.partition(b"\0")[0])), ask, fits)


def shared_debug_file(debug: DebugFile, binary: Copy, ask: AskForDebugFiles) -> Image | None:
    """The file into which dwz has moved a part of a debug file, if it has. Raises ValueError if that is missing."""
    path, _, build_id = debug.image.content(".gnu_debugaltlink").partition(b"\0")
    if not path:
        return None
    whole_path = os.path.join(os.path.dirname(debug.copy.path.removeprefix(debug.copy.root)), os.fsdecode(path))
    wanted = WantsDebugFiles(binary, build_id.hex(), "", whole_path)
    if found := _first_that_fits(wanted, ask, lambda shared: shared.build_id == build_id.hex()):
        return found.image
    raise ValueError(f"{whole_path} is missing")


def _packed(image: Image) -> Image | None:
    """MiniDebugInfo, which is a small ELF file in a section, compressed with xz."""
    with contextlib.suppress(lzma.LZMAError, ValueError):
        if content := lzma.LZMADecompressor().decompress(image.content(".gnu_debugdata"), _LARGEST_PACKED):
            return Image.of_bytes(content)
    return None


def stripped_symbols(image: Image, separate: Callable[[], DebugFile | None]) -> Image | None:
    """A file with the table of symbols that a binary lacks, if there is one. A damaged one counts as none."""
    if ".symtab" in image.sections:
        return None
    return found.image if (found := separate()) else _packed(image)
