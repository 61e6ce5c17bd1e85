"""Asking a running daemon, over its control socket."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Callable, Generator
from typing import Any

from perfbpfd.base.errors import HostError
from perfbpfd.outputs.daemon.control import MAX_CLIENTS

# A little longer than the daemon itself waits for its probes.
PATIENCE = 35.0


def _request(connection: socket.socket, command: str, **arguments: Any) -> None:
    connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")


def _is_responsive(path: str) -> bool:
    """Whether the daemon still answers. It need not know the request: its error is answer enough."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        try:
            connection.connect(path)
            _request(connection, "ping")
            connection.recv(1)
        except TimeoutError:
            return False
        except OSError:  # it is busy or has gone, and the connection that waits will show which
            return True
    return True


def _wait_for_answer(connection: socket.socket, path: str, may_take_long: bool) -> None:
    """Wait for the first byte. For a command that may take long, wait as long as the daemon shows signs of life."""
    connection.settimeout(1.0 if may_take_long else PATIENCE)
    while True:
        try:
            connection.recv(1, socket.MSG_PEEK)
            return
        except TimeoutError:
            if not (may_take_long and _is_responsive(path)):
                raise


def _checked(line: bytes) -> bytes:
    """The first line of an answer, unless there is none or it tells of an error."""
    if not line:
        raise ConnectionResetError
    if line.startswith(b'{"error"'):
        raise HostError(json.loads(line)["error"])
    return line


def ask(path: str, command: str, **arguments: Any) -> Generator[bytes, None, None]:
    """The lines of the answer. Raises HostError."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.settimeout(PATIENCE)
            connection.connect(path)
            _request(connection, command, **arguments)
            _wait_for_answer(connection, path, may_take_long=command in ("reload", "profile", "pending"))
            connection.settimeout(None if command == "tail" else PATIENCE)
            with connection.makefile("rb") as reader:
                yield _checked(reader.readline())
                if arguments.get("is_window"):
                    # The caller has come back for more, which ends the window.
                    connection.shutdown(socket.SHUT_WR)
                    _wait_for_answer(connection, path, may_take_long=True)
                    connection.settimeout(PATIENCE)
                    yield _checked(reader.readline())
                yield from reader
        except PermissionError:
            raise HostError(f"may not use {path}", "run as root or as the daemon's user") from None
        except (TimeoutError, BlockingIOError):
            problem = f"the daemon at {path} does not answer"
            raise HostError(problem, "see whether it is stopped or stuck: systemctl status perfbpfd") from None
        except (ConnectionResetError, BrokenPipeError):
            remedy = f"it takes {MAX_CLIENTS} clients, of its own user or root"
            raise HostError(f"the daemon at {path} hung up", remedy) from None
        except OSError:
            remedy = "start one with `perfbpfd run`, or name its socket with --control"
            raise HostError(f"no daemon answers at {path}", remedy) from None


def ask_once(path: str, command: str, **arguments: Any) -> Any:
    """The answer to a command that has only one."""
    return json.loads(b"".join(ask(path, command, **arguments)))


def ask_for_window(path: str, command: str, wait: Callable[[], object], **arguments: Any) -> Any:
    """The answer to a command about what happens while `wait` runs."""
    with contextlib.closing(ask(path, command, is_window=True, **arguments)) as lines:
        next(lines)
        wait()
        return json.loads(next(lines))
