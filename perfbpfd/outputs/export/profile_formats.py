"""The forms in which a profile leaves the daemon, and how large each may be."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from perfbpfd.outputs.export import flame_graph, folded, pprof
from perfbpfd.outputs.export.call_tree import MOST_STACKS, CallTree, Detail
from perfbpfd.outputs.export.profile import Profile
from perfbpfd.outputs.export.trimming import Size, Trimmed

# A body is held compressed, and may take this much so. Eight of them fit the front's memory for slow clients.
MOST_GZIP_BYTES = 3 << 20
_NO_LIMIT = sys.maxsize
_LARGEST = Size(stacks=MOST_STACKS + 1, frames=5_000_000, boxes=_NO_LIMIT, text_bytes=16 << 20)
# A profile that came out too large is trimmed again, to this share of the frames that should just fit.
_MARGIN = 0.9
_GZIP_LEVEL, _GZIP_WINDOW_BITS = 4, 31

Writer = Callable[[Profile], Iterable[bytes]]


class Encoded(NamedTuple):
    """A profile in gzip, and its size without that."""

    gzipped: bytes
    plain_size: int


def _gzip(pieces: Iterable[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_WINDOW_BITS)
    yield from filter(None, map(compressor.compress, pieces))
    yield compressor.flush()


def _encode_within(pieces: Iterable[bytes], most_plain_bytes: int) -> Encoded | float:
    """The pieces in gzip or, if they are too large, the share of them that would fit."""
    body, plain_size, gzip_size = bytearray(), 0, 0

    def measured() -> Iterator[bytes]:
        nonlocal plain_size
        for piece in pieces:
            plain_size += len(piece)
            yield piece

    for piece in _gzip(measured()):
        gzip_size += len(piece)
        if gzip_size <= MOST_GZIP_BYTES:
            body += piece
    if gzip_size <= MOST_GZIP_BYTES and plain_size <= most_plain_bytes:
        return Encoded(bytes(body), plain_size)
    return min(MOST_GZIP_BYTES / gzip_size, most_plain_bytes / plain_size)


class Format(NamedTuple):
    """One way to write a profile, with the limits to which it is trimmed first."""

    name: str
    write: Writer
    detail: Detail
    content_type: str
    # Of the names of files in this format.
    endings: tuple[str, ...]
    # Gzip is a part of the format, and not only of its transfer.
    is_gzip: bool = False
    # Its reader adds up the profiles that it gets, so none may count from the probe's start.
    needs_window: bool = False
    largest: Size = _LARGEST
    most_frames_per_stack: int = _NO_LIMIT
    most_plain_bytes: int = _NO_LIMIT

    def tree(self, profile: Profile) -> CallTree:
        return CallTree(profile, self.detail)

    def encode(self, tree: CallTree, write: Writer | None = None) -> Encoded:
        """As much of a tree as fits this format. It is written in this format too, unless `write` is given."""
        limit = self.largest
        while True:
            trimmed = Trimmed(tree, limit, self.most_frames_per_stack)
            result = _encode_within((write or self.write)(trimmed.profile()), self.most_plain_bytes)
            if isinstance(result, Encoded):
                return result
            limit = limit._replace(frames=int(trimmed.size.frames * result * _MARGIN))
            del trimmed

    def fitted(self, profile: Profile) -> Profile:
        """A profile that `write` can take. For a file, only the limits on its stacks apply, and none on its bytes."""
        if profile.is_trimmed:
            return profile
        return Trimmed(self.tree(profile), self.largest, self.most_frames_per_stack).profile()

    def pieces(self, profile: Profile) -> Iterable[bytes]:
        """The content of a file in this format."""
        pieces = self.write(self.fitted(profile))
        return _gzip(pieces) if self.is_gzip else pieces


_PPROF = Format(
    "pprof", pprof.write, pprof.DETAIL, "application/octet-stream", (".pprof", ".pb.gz", ".prof", ".pb"), is_gzip=True
)
_FOLDED = Format("folded", folded.write, folded.DETAIL, "text/plain; charset=utf-8", (".folded", ".txt"))
_HTML = Format(
    "html",
    flame_graph.write,
    flame_graph.DETAIL,
    "text/html; charset=utf-8",
    (".html", ".htm"),
    largest=_LARGEST._replace(boxes=250_000),
)
# Pyroscope's default limits. That on a profile's size is 4 MiB, but its rate limit lets only 2 MiB pass at once.
_PYROSCOPE = _PPROF._replace(
    name="pyroscope",
    endings=(),
    needs_window=True,
    largest=_LARGEST._replace(stacks=16_000),
    most_frames_per_stack=1000,
    most_plain_bytes=2_000_000,
)
FORMATS = {each.name: each for each in (_PPROF, _FOLDED, _HTML, _PYROSCOPE)}
