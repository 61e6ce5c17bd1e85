"""Finding the symbols that were stripped from a binary: in a separate debug file, or packed inside it."""

from __future__ import annotations

import contextlib
import errno
import lzma
import os
import zlib
from collections.abc import Iterator

from perfbpfd.host import binaries
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.image import Image
from perfbpfd.host.reading import raise_if_temporary

_DEBUG_FOLDER = "/usr/lib/debug"
_LARGEST_PACKED = 128 << 20
_CHUNK = 1 << 20


def open_image(copy: Copy) -> Image:
    with copy.pinned() as path:
        return Image(os.open(path, os.O_RDONLY))


def _candidates(image: Image, copy: Copy) -> Iterator[str]:
    """The places that debuggers look in: under the binary's own root, and by build id also on the host."""
    paths = []
    if image.build_id:
        paths.append(f"{_DEBUG_FOLDER}/.build-id/{image.build_id[:2]}/{image.build_id[2:]}.debug")
        yield paths[0]
    linked = os.fsdecode(image.content(".gnu_debuglink").partition(b"\0")[0])
    if linked and "/" not in linked:
        folder = os.path.dirname(copy.real_name)
        paths += [f"{folder}/{linked}", f"{folder}/.debug/{linked}", f"{_DEBUG_FOLDER}{folder}/{linked}"]
    yield from (binaries.inside(copy.root, path) for path in paths)


def _belongs_to(debug: Image, image: Image) -> bool:
    """The symbols of another build would put breakpoints inside instructions."""
    if image.build_id:
        return debug.build_id == image.build_id
    checksum = position = 0
    while chunk := debug.file.read(position, _CHUNK):
        checksum, position = zlib.crc32(chunk, checksum), position + len(chunk)
    return checksum.to_bytes(4, "little") == image.content(".gnu_debuglink")[-4:]


def _separate(image: Image, copy: Copy) -> Image | None:
    for candidate in binaries.distinct((), _candidates(image, copy)):
        try:
            debug = open_image(candidate)
            if ".symtab" in debug.sections and _belongs_to(debug, image):
                return debug
        except ValueError:
            continue
        except OSError as error:
            # Memory runs out only at the reader's own limit.
            if error.errno != errno.ENOMEM:
                raise_if_temporary(candidate.path, error)
    return None


def _packed(image: Image) -> Image | None:
    """MiniDebugInfo, which is a small ELF file in a section, compressed with xz."""
    with contextlib.suppress(lzma.LZMAError, ValueError):
        if content := lzma.LZMADecompressor().decompress(image.content(".gnu_debugdata"), _LARGEST_PACKED):
            with open(os.memfd_create("symbols"), "wb") as file:
                file.write(content)
                file.flush()
                return Image(os.dup(file.fileno()))
    return None


def stripped_symbols(image: Image, copy: Copy) -> Image | None:
    """A file with the table of symbols that a binary lacks, if there is one. A damaged one counts as none."""
    return None if ".symtab" in image.sections else _separate(image, copy) or _packed(image)
