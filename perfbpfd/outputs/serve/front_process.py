"""The daemon's side of one front: starting it, answering it, and ending it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Callable

from perfbpfd.base.children.process import python_command
from perfbpfd.base.errors import HostError
from perfbpfd.base.threads import start_thread
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.outputs.serve.answers import Answers
from perfbpfd.outputs.serve.messages import (
    MAX_CONNECTIONS,
    MAX_LINE_BYTES,
    NO_ANSWER,
    Heading,
    Question,
    Response,
    Subject,
)

# A question outlasts its client by a moment, so there may be more of them than connections.
_MOST_QUESTIONS = 2 * MAX_CONNECTIONS
_LONGEST_LOG_LINE = 1024
_RETIRING_PATIENCE = 10.0
# Tornado loads the host's authorities for its client when it is imported, which would take 2 MB.
_NO_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}
# It also loads curses to colour its log, unless that import fails.
_NO_COLOURS = "sys.modules['curses'] = None"
_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "OPENSSL_")

log = logging.getLogger(__name__)


def _parse(line: bytes) -> Question:
    """Raises ValueError."""
    match json.loads(line):
        case [int(number), str(subject), list(arguments)] if all(isinstance(each, str) for each in arguments):
            return Question(number, Subject(subject), tuple(arguments))
    raise ValueError(line)


def _spawn(web: WebSpec, listener: socket.socket, channel: socket.socket) -> subprocess.Popen[bytes]:
    """The front reads its configuration from standard input, and logs to standard error. Raises OSError."""
    descriptors = listener.fileno(), channel.fileno()
    kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT_VARIABLES)}
    with open(os.memfd_create("web"), "wb") as settings:
        pickle.dump(web, settings)
        settings.flush()
        return subprocess.Popen(
            python_command(
                f"{_NO_COLOURS}; from perfbpfd.outputs.serve.front.main import serve; serve(*{descriptors})"
            ),
            stdin=settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=descriptors,
            env=kept | _NO_AUTHORITIES,
            start_new_session=True,
        )


class FrontProcess:
    """Making one starts it, or raises HostError. `on_leaving` is called on its thread when it retires or ends."""

    def __init__(
        self, web: WebSpec, listener: socket.socket, answers: Answers, on_leaving: Callable[[FrontProcess], None]
    ) -> None:
        self._answers = answers
        self._on_leaving = on_leaving
        # For each question that is being answered, whether its client has left.
        self._open_questions: dict[int, threading.Event] = {}
        self._sending = threading.Lock()
        # Each is also set when the front ends.
        self._has_started, self._has_retired = threading.Event(), threading.Event()
        self.has_served = False
        # Why it has ended.
        self.cause = ""
        try:
            self._channel, other_end = socket.socketpair()
            with other_end:
                self._process = _spawn(web, listener, other_end)
        except OSError as error:
            remedy = "check the limits on tasks, memory and open files"
            raise HostError(f"cannot start the front: {error.strerror}", remedy) from None
        try:
            self._log_reader = start_thread("front log", self._pass_on_log)
            start_thread("front", self._read_questions)
        except HostError:
            self._process.kill()
            raise

    def _pass_on_log(self) -> None:
        """Until it serves, only the last line is kept: if it cannot start, that one says why."""
        assert self._process.stderr
        with self._process.stderr as lines:
            while line := lines.readline(_LONGEST_LOG_LINE).decode(errors="replace"):
                if self.has_served:
                    log.warning("the front: %s", line.rstrip())
                else:
                    self.cause = line.strip()

    def _read_questions(self) -> None:
        try:
            with contextlib.suppress(OSError), self._channel.makefile("rb") as lines:
                while line := lines.readline(MAX_LINE_BYTES):
                    self._take(_parse(line))
            # It has closed the channel, and may still be writing why.
            self._log_reader.join(_RETIRING_PATIENCE)
        except (ValueError, RecursionError):
            self.cause = "it has sent what is no question"
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        self._process.kill()
        status = self._process.wait()
        self.cause = self.cause or (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"
        for client_left in list(self._open_questions.values()):
            client_left.set()
        with self._sending:
            self._channel.close()
        self._has_started.set()
        self._has_retired.set()
        self._on_leaving(self)

    def _take(self, question: Question) -> None:
        if question.subject is Subject.SERVING:
            self.has_served, self.cause = True, ""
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
            raise ValueError(question)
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
        with self._sending, contextlib.suppress(OSError):
            self._channel.sendall(json.dumps(heading).encode() + b"\n")
            self._channel.sendall(body)

    @property
    def has_ended(self) -> bool:
        return self._process.returncode is not None

    def wait_until_serving(self) -> None:
        """Raises HostError if it ends instead."""
        self._has_started.wait()
        if not self.has_served:
            raise HostError(f"the front cannot start: {self.cause}", "check that perfbpfd's dependencies are installed")

    def retire(self) -> None:
        """Return once it accepts no more clients. It finishes the responses that are under way, and then exits."""
        self._process.terminate()
        if not self._has_retired.wait(_RETIRING_PATIENCE):
            self._process.kill()

    def kill(self) -> None:
        self._process.kill()
