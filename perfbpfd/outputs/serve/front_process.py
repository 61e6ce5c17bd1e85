"""The daemon's side of one front, the child process that faces the network: starting, answering and ending it."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable

from perfbpfd.base.children.process import Child, ChildEnded, Ending, python_command
from perfbpfd.base.errors import HostError
from perfbpfd.base.threads import start_thread
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.outputs.serve.answers import Answers
from perfbpfd.outputs.serve.messages import (
    MAX_CONNECTIONS,
    MAX_QUESTION_BYTES,
    MOST_IDLE_SECONDS,
    NO_ANSWER,
    Heading,
    Question,
    Response,
    Subject,
)

# A question outlasts its client by a moment, so there may be more of them than connections.
_MOST_QUESTIONS = 2 * MAX_CONNECTIONS
_LONGEST_LOG_LINE = 1024
_RETIRING_PATIENCE, _MESSAGE_PATIENCE = 10.0, 60.0
# Tornado loads the host's authorities for its client when it is imported, which would take 2 MB.
_NO_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}
# It also loads curses to colour its log, unless that import fails.
_NO_COLOURS = "sys.modules['curses'] = None"
_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "OPENSSL_")

log = logging.getLogger(__name__)


class FrontProcess:
    """Making one starts it, or raises HostError. `on_leaving` is called on its thread when it retires or ends."""

    def __init__(
        self, web: WebSpec, listener: socket.socket, answers: Answers, on_leaving: Callable[[FrontProcess], None]
    ) -> None:
        self._web = web
        self._answers = answers
        self._on_leaving = on_leaving
        # For each question that is being answered, whether its client has left.
        self._open_questions: dict[int, threading.Event] = {}
        # Each is also set when the front ends.
        self._has_started, self._has_retired = threading.Event(), threading.Event()
        self._has_served = False
        # Why it has ended.
        self.cause = ""
        statements = f"{_NO_COLOURS}; from perfbpfd.outputs.serve.front.main import serve; serve({listener.fileno()})"
        try:
            self._child = Child(
                python_command(statements),
                patience=_MESSAGE_PATIENCE,
                most_idle_seconds=MOST_IDLE_SECONDS,
                most_bytes=MAX_QUESTION_BYTES,
                on_stderr=self._pass_on_log,
                env=_NO_AUTHORITIES
                | {name: os.environ[name] for name in os.environ if name.startswith(_KEPT_VARIABLES)},
                pass_fds=[listener.fileno()],
            )
        except OSError as error:
            remedy = "check the limits on tasks, memory and open files"
            raise HostError(f"cannot start the front: {error.strerror}", remedy) from None
        try:
            start_thread("front", self._read_questions)
        except HostError:
            self._child.close()
            raise

    def _pass_on_log(self, piece: bytes) -> None:
        """Until it serves, only the last line is kept: if it cannot start, that one says why."""
        for line in filter(None, piece.decode(errors="replace").splitlines()):
            if self._has_served:
                log.warning("the front: %s", line[:_LONGEST_LOG_LINE])
            else:
                self.cause = line[:_LONGEST_LOG_LINE]

    def _read_questions(self) -> None:
        try:
            while True:
                self._take(self._child.listen(Question))
        except ChildEnded as ended:
            self.cause = self.cause or f"it {ended}"
        finally:
            self._child.close()
            for client_left in list(self._open_questions.values()):
                client_left.set()
            self._has_retired.set()
            self._on_leaving(self)
            self._has_started.set()

    def _take(self, question: Question) -> None:
        if question.subject is Subject.SETTINGS:
            self._child.send(self._web)
        elif question.subject is Subject.SERVING:
            self._has_served, self.cause = True, ""
            self._has_started.set()
            for warning in question.arguments:
                log.warning("the front: %s", warning)
        elif question.subject is Subject.RETIRED:
            self._has_retired.set()
            self._on_leaving(self)
        elif question.subject is Subject.CANCEL:
            if client_left := self._open_questions.get(question.number):
                client_left.set()
        elif question.number in self._open_questions:
            raise self._child.give_up(Ending.CRASHED, "asked a question twice")
        elif len(self._open_questions) >= _MOST_QUESTIONS:
            self._send(question.number, NO_ANSWER)
        else:
            self._open_questions[question.number] = threading.Event()
            try:
                start_thread("answer", lambda: self._answer(question))
            except HostError as error:
                log.warning("cannot answer a request: %s", error)
                del self._open_questions[question.number]
                self._send(question.number, NO_ANSWER)

    def _answer(self, question: Question) -> None:
        response = NO_ANSWER
        try:
            response = self._answers.to(question, self._open_questions[question.number])
        except Exception:
            log.exception("a request failed")
        self._send(question.number, response)
        del self._open_questions[question.number]

    def _send(self, number: int, response: Response) -> None:
        status, body, *rest = response
        heading = Heading(number, status, len(body), *rest)  # type: ignore[arg-type]
        # If the front has gone, the thread that reads from it notices.
        with contextlib.suppress(ChildEnded):
            self._child.send(heading, trailer=body)

    @property
    def has_ended(self) -> bool:
        return self._child.process.returncode is not None

    def wait_until_serving(self) -> bool:
        """Returns False if it ends instead, once `on_leaving` has returned."""
        self._has_started.wait()
        return self._has_served

    def retire(self) -> None:
        """Return once it accepts no more clients. It finishes the responses that are under way, and then exits."""
        self._child.process.terminate()
        if not self._has_retired.wait(_RETIRING_PATIENCE):
            self.kill()

    def kill(self) -> None:
        self._child.kill()
