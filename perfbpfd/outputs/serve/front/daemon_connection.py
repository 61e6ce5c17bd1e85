"""The front's side of its talk with the daemon."""

from __future__ import annotations

import asyncio
import contextlib
import itertools

from perfbpfd.base.children import codec
from perfbpfd.base.children.connection import HEADER
from perfbpfd.outputs.serve.front.bodies import PIECE_BYTES, Answer
from perfbpfd.outputs.serve.messages import Heading, Question, Subject

_Key = tuple[Subject, tuple[str, ...]]


class DaemonConnection:
    """Sends questions, and hands each answer to those who wait for it."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._numbers = itertools.count(1)
        self._awaited: dict[int, asyncio.Future[Answer]] = {}
        # For each shared question: the asking that clients can still join, and the lock that its turn takes.
        self._next_asking: dict[_Key, asyncio.Task[Answer]] = {}
        self._turns: dict[_Key, asyncio.Lock] = {}

    def tell(self, subject: Subject, *arguments: str, number: int = 0) -> None:
        text, _, _ = codec.encode(Question(number, subject, arguments))
        self._writer.write(HEADER.pack(len(text), 0) + text)

    async def ask(self, subject: Subject, *arguments: str) -> Answer:
        number = next(self._numbers)
        self._awaited[number] = asyncio.get_running_loop().create_future()
        self.tell(subject, *arguments, number=number)
        try:
            return await self._awaited[number]
        except asyncio.CancelledError:
            self.tell(Subject.CANCEL, number=number)
            raise
        finally:
            del self._awaited[number]

    async def ask_together(self, subject: Subject, *arguments: str) -> Answer:
        """Clients that come while the daemon is answering share its next answer. So none gets an older reading."""
        key = subject, arguments

        async def in_turn() -> Answer:
            async with self._turns.setdefault(key, asyncio.Lock()):
                del self._next_asking[key]
                return await self.ask(subject, *arguments)

        if key not in self._next_asking:
            self._next_asking[key] = asyncio.create_task(in_turn())
        return await asyncio.shield(self._next_asking[key])

    async def _receive(self) -> None:
        size, _ = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        heading = codec.decode(Heading, await self._reader.readexactly(size), b"")
        sizes = (min(PIECE_BYTES, heading.size - done) for done in range(0, heading.size, PIECE_BYTES))
        pieces = [await self._reader.readexactly(size) for size in sizes]
        if (awaited := self._awaited.get(heading.number)) and not awaited.done():
            awaited.set_result(Answer(heading, pieces))

    async def receive_answers(self) -> None:
        """Returns when the daemon has gone."""
        with contextlib.suppress(asyncio.IncompleteReadError, OSError):
            while True:
                await self._receive()
