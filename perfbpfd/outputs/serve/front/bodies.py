"""The bodies of responses, which slow clients keep in memory for as long as they read."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Iterator

from perfbpfd.outputs.serve.messages import Heading, Response

PIECE_BYTES = 1 << 16
_GZIP_WINDOW_BITS = 31


def _gzipped(pieces: list[bytes]) -> list[bytes]:
    compressor = zlib.compressobj(level=1, wbits=_GZIP_WINDOW_BITS)
    return [piece for piece in (*map(compressor.compress, pieces), compressor.flush()) if piece]


def inflated(pieces: list[bytes]) -> Iterator[bytes]:
    """What a body in gzip holds, of which only one piece is in memory at a time."""
    decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS)
    for piece in pieces:
        rest = piece
        while plain := decompressor.decompress(rest, PIECE_BYTES):
            yield plain
            rest = decompressor.unconsumed_tail


class Answer:
    """A response that any number of clients may be sent. Its body is in pieces, which answers can share."""

    def __init__(self, heading: Heading, pieces: list[bytes]) -> None:
        self.heading = heading
        self.pieces = pieces
        self._gzipped: asyncio.Future[list[bytes]] | None = None

    @classmethod
    def of(cls, response: Response) -> Answer:
        return cls(Heading(0, response.status, len(response.body)), [response.body])

    async def gzipped(self) -> list[bytes]:
        """The body, compressed once for all who ask."""
        if self.heading.plain_size is not None:
            return self.pieces
        if self._gzipped is None:
            self._gzipped = asyncio.get_running_loop().run_in_executor(None, _gzipped, self.pieces)
        return await asyncio.shield(self._gzipped)


def share_pieces(new: list[bytes], earlier: list[bytes]) -> None:
    """Let a new body use the pieces of an earlier one wherever they are the same."""
    for position, piece in enumerate(earlier[: len(new)]):
        if new[position] == piece:
            new[position] = piece


def memory_of(bodies: list[list[bytes]]) -> int:
    """The bytes that these bodies take together."""
    distinct = {id(body): body for body in bodies}.values()
    return sum({id(piece): len(piece) for body in distinct for piece in body}.values())
