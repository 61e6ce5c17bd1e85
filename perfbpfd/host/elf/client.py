"""The daemon's side of the child process that reads binaries."""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, ClassVar, cast

from perfbpfd.base.children.process import Child, ChildEnded, Ending, python_command
from perfbpfd.base.errors import ProbeError, Reason
from perfbpfd.host.binaries import Copy
from perfbpfd.host.elf.answers import (
    Answer,
    Failure,
    Function,
    Functions,
    LacksDisassembler,
    Location,
    Member,
    Members,
    Needs,
    Prototype,
    Prototypes,
    Question,
    Ready,
    TypeInfo,
    UsdtNote,
)
from perfbpfd.host.elf.fatal_files import FatalFiles
from perfbpfd.host.elf.handover import WantsDebugFiles, open_debug_files, open_file
from perfbpfd.host.reading import raise_if_temporary, unreadable

_NAME = "the reader of binaries"
_PATIENCE, _MOST_IDLE_SECONDS = 120, 10
_MOST_REPLY_BYTES = 256 << 20
_MOST_ANSWERS_NOTED = 4096
# A binary's own, and the one that it shares with others.
_MOST_DEBUG_FILES = 2
_REMEDY = "look in the kernel's log and at MemoryMax=, then try again"


class Reader:
    """Starts the child when there is a question for it, and remembers the answers."""

    _fatal: ClassVar[FatalFiles] = FatalFiles(_NAME)
    # The hashes of questions that any child has answered. If one fails later, the file is not to blame.
    _answered: ClassVar[deque[int]] = deque(maxlen=_MOST_ANSWERS_NOTED)

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._with_disassembler = False
        self._child: Child | None = None
        self._is_ready = False
        self._close_child: Callable[[], object] = lambda: None
        self._replies: dict[tuple[Any, ...], Answer | Failure] = {}

    def _start(self) -> Child:
        """Raises OSError."""
        arguments = self._machine, self._with_disassembler
        command = python_command(f"from perfbpfd.host.elf.server import serve; serve{arguments}")
        child = Child(command, patience=_PATIENCE, most_idle_seconds=_MOST_IDLE_SECONDS, most_bytes=_MOST_REPLY_BYTES)
        self._child, self._close_child, self._is_ready = child, weakref.finalize(self, child.close), False
        return child

    def start_ahead(self) -> None:
        """Let the child get ready while this process does other things. If that fails, the first question will too."""
        with contextlib.suppress(OSError):
            self._child = self._child or self._start()

    def _running_child(self, path: str) -> Child:
        """Raises ProbeError, or ChildEnded if the child was killed as it started."""
        try:
            child = self._child or self._start()
        except OSError as error:
            raise unreadable(path, error) from None
        try:
            if not self._is_ready:
                child.receive(Ready)
        except ChildEnded as ended:
            if ended.how in (Ending.KILLED, Ending.STALLED):
                raise
            said = child.stderr.decode(errors="replace").splitlines()[-1:]
            raise ProbeError(Reason.RESOURCES, f"cannot read {path}: {_NAME} {ended} as it started", *said) from None
        self._is_ready = True
        return child

    def load_disassembler(self) -> None:
        """A confined child can load nothing, so one that lacks it is replaced."""
        if not self._with_disassembler:
            self.close()
            self._with_disassembler = True

    def _converse(self, copy: Copy, kind: Any, method: str, arguments: tuple[Any, ...]) -> Answer | Failure:
        """Put a question to the child once. Raises ChildEnded, ProbeError or OSError."""
        child = self._running_child(copy.path)
        with contextlib.ExitStack() as opened:
            child.send(Question(open_file(copy, opened), method, arguments))
            for _ in range(_MOST_DEBUG_FILES):
                reply = child.receive(Answer | Failure | LacksDisassembler | WantsDebugFiles)
                if not isinstance(reply, WantsDebugFiles):
                    break
                child.send(open_debug_files(reply._replace(binary=copy), opened))
            else:
                reply = child.receive(Answer | Failure | LacksDisassembler)
        if isinstance(reply, LacksDisassembler) and not self._with_disassembler:
            self.load_disassembler()
            return self._converse(copy, kind, method, arguments)
        if isinstance(reply, Failure) or (isinstance(reply, Answer) and isinstance(reply.value, kind)):
            return reply
        raise child.give_up(Ending.CRASHED, "gave a wrong kind of answer")

    def _reply(self, copy: Copy, kind: Any, method: str, arguments: tuple[Any, ...]) -> Answer | Failure:
        """A child that ends gets one successor. Raises ProbeError or OSError."""
        question = hash((copy.identity, method, arguments))
        is_sound = question in self._answered
        for _ in range(2):
            if not is_sound and self._fatal.refusal(copy.identity):
                break
            try:
                reply = self._converse(copy, kind, method, arguments)
            except ChildEnded as ended:
                self.close()
                cause = f"{_NAME} {ended}"
                if not is_sound and ended.how in (Ending.CRASHED, Ending.OUT_OF_CPU_TIME):
                    self._fatal.blame(copy.identity, copy.path, ended)
                continue
            if isinstance(reply, Answer) and not is_sound:
                self._answered.append(question)
            if isinstance(reply, Failure) and reply.reason is Reason.UNREADABLE and is_sound:
                return Failure(Reason.RESOURCES, reply.message, (_REMEDY,))
            return reply
        if not is_sound and (refusal := self._fatal.refusal(copy.identity)):
            return Failure(Reason.UNREADABLE, f"cannot read {copy.path}: {refusal}", ("it may be damaged",))
        return Failure(Reason.RESOURCES, f"cannot read {copy.path}: {cause}", (_REMEDY,))

    def ask(self, copy: Copy, kind: Any, method: str, *arguments: object) -> Any:
        """Call a method of the child's Binary, whose result has the type `kind`. Raises ProbeError."""
        key = (copy, method, arguments)
        if key not in self._replies:
            try:
                self._replies[key] = self._reply(copy, kind, method, arguments)
            except ProbeError:
                self.close()
                raise
            except OSError as error:
                raise_if_temporary(copy.path, error)
                raise ProbeError(Reason.UNREADABLE, f"cannot read {copy.path}: {error.strerror}") from None
        reply = self._replies[key]
        if isinstance(reply, Failure):
            raise ProbeError(reply.reason, reply.message, *reply.hints)
        return reply.value

    def close(self) -> None:
        """End the child. A later question starts another."""
        self._close_child()
        self._child = None


class Binary:
    """An executable or a library. Its methods are those of binary.py's Binary, and raise ProbeError."""

    def __init__(self, reader: Reader, copy: Copy) -> None:
        self._reader = reader
        self._copy = copy

    def functions(self, pattern: str, needs: Needs, most: int) -> Functions:
        self._reader.load_disassembler()
        return cast(Functions, self._reader.ask(self._copy, Functions, "functions", pattern, needs, most))

    def has_function(self, pattern: str) -> bool:
        self._reader.load_disassembler()
        return cast(bool, self._reader.ask(self._copy, bool, "has_function", pattern))

    def function_names(self, glob: str) -> list[str]:
        return cast(list[str], self._reader.ask(self._copy, list, "function_names", glob))

    def notes(self) -> tuple[UsdtNote, ...]:
        return cast(tuple[UsdtNote, ...], self._reader.ask(self._copy, tuple, "notes"))

    def location(self, name: str) -> Location | None:
        return cast(Location | None, self._reader.ask(self._copy, Location | None, "location", name))

    def variable(self, name: str) -> int | None:
        return cast(int | None, self._reader.ask(self._copy, int | None, "variable", name))

    def prototype(self, place: Function) -> Prototype | None:
        return cast(Prototype | None, self._reader.ask(self._copy, Prototype | None, "prototype", place))

    def prototypes(self, glob: str, most: int) -> dict[str, Prototype]:
        return cast(Prototypes, self._reader.ask(self._copy, Prototypes, "prototypes", glob, most)).found

    def type_named(self, spelling: str) -> TypeInfo | None:
        return cast(TypeInfo | None, self._reader.ask(self._copy, TypeInfo | None, "type_named", spelling))

    def type_of_variable(self, name: str) -> TypeInfo | None:
        return cast(TypeInfo | None, self._reader.ask(self._copy, TypeInfo | None, "type_of_variable", name))

    def members(self, struct: int) -> tuple[Member, ...]:
        return cast(Members, self._reader.ask(self._copy, Members, "members", struct)).found
