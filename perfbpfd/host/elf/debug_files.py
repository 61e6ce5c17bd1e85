"""Finding the symbols that were stripped from a binary: in a separate debug file, or packed inside it."""

from __future__ import annotations

import contextlib
import errno
import lzma
import os
import zlib
from collections.abc import Callable

from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.handover import DebugFiles, WantsDebugFiles
from perfbpfd.host.elf.image import Image
from perfbpfd.host.reading import raise_if_temporary

_LARGEST_PACKED = 128 << 20
_CHUNK = 1 << 20

# Has the daemon open the files that may have a binary's symbols.
AskForDebugFiles = Callable[[WantsDebugFiles], DebugFiles | None]


def _belongs_to(debug: Image, image: Image) -> bool:
    """The symbols of another build would put breakpoints inside instructions."""
    if image.build_id:
        return debug.build_id == image.build_id
    checksum = position = 0
    while chunk := debug.file.read(position, _CHUNK):
        checksum, position = zlib.crc32(chunk, checksum), position + len(chunk)
    return checksum.to_bytes(4, "little") == image.content(".gnu_debuglink")[-4:]


def _separate(image: Image, copy: Copy, ask: AskForDebugFiles) -> Image | None:
    linked_name = os.fsdecode(image.content(".gnu_debuglink").partition(b"\0")[0])
    found = ask(WantsDebugFiles(copy, image.build_id, linked_name))
    candidates = found.files if found else ()
    try:
        for candidate in candidates:
            try:
                debug = Image(os.dup(candidate.fd))
                if ".symtab" in debug.sections and _belongs_to(debug, image):
                    return debug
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


def _packed(image: Image) -> Image | None:
    """MiniDebugInfo, which is a small ELF file in a section, compressed with xz."""
    with contextlib.suppress(lzma.LZMAError, ValueError):
        if content := lzma.LZMADecompressor().decompress(image.content(".gnu_debugdata"), _LARGEST_PACKED):
            return Image.of_bytes(content)
    return None


def stripped_symbols(image: Image, copy: Copy, ask: AskForDebugFiles) -> Image | None:
    """A file with the table of symbols that a binary lacks, if there is one. A damaged one counts as none."""
    return None if ".symtab" in image.sections else _separate(image, copy, ask) or _packed(image)
