"""The control socket: one JSON line asks, JSON lines answer. Only the daemon's user and root may use it."""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import os
import socket
import stat
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from perfbpfd.base.errors import HostError

MAX_CLIENTS = 32
_MAX_REQUEST = 4096
_PATIENCE = 10.0

# Given the request and the connection; returns the answer, or None if it has answered by itself.
Command = Callable[[dict[str, Any], socket.socket], Any]

log = logging.getLogger(__name__)


def default_path() -> str:
    return os.path.join(os.environ.get("RUNTIME_DIRECTORY", "/run/perfbpfd").partition(":")[0], "control.sock")


def _is_answered(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return probe.connect_ex(path) in (0, errno.EAGAIN)


class ControlServer:
    """The loop calls `accept` when the socket is readable; each client then gets a thread."""

    def __init__(self, path: str, commands: Mapping[str, Command]) -> None:
        self._path, self._commands = path, commands
        self._room = threading.Semaphore(MAX_CLIENTS)
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
            if os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode) and not _is_answered(path):
                os.unlink(path)
            self.socket.bind(path)
            os.chmod(path, 0o600)
            self.socket.listen(MAX_CLIENTS)
        except OSError as error:
            self.socket.close()
            cause = error.strerror or error
            raise HostError(f"cannot make the control socket {path}: {cause}; choose another with --control") from None
        self.socket.setblocking(False)

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            connection, _ = self.socket.accept()
            _, uid, _ = struct.unpack("=iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            if uid in (0, os.geteuid()) and self._room.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(connection,), name="control", daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as reader, contextlib.suppress(OSError):
                connection.settimeout(_PATIENCE)
                try:
                    request = json.loads(reader.readline(_MAX_REQUEST))
                    command = self._commands[request["command"]]
                except (ValueError, KeyError, TypeError, RecursionError):
                    answer = {"error": "the daemon does not know this request; are they of the same version?"}
                else:
                    answer = command(request, connection)
                if answer is not None:
                    connection.sendall(json.dumps(answer).encode() + b"\n")
        except Exception:
            log.exception("internal error; please report it")
        finally:
            self._room.release()

    def close(self) -> None:
        self.socket.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


def ask(path: str, command: str, **arguments: Any) -> Iterator[bytes]:
    """The lines of the answer."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(path)
            connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
            with connection.makefile("rb") as reader:
                first = reader.readline()
                if not first:
                    raise ConnectionResetError
                if first.startswith(b'{"error"'):
                    raise HostError(json.loads(first)["error"])
                yield first
                yield from reader
        except PermissionError:
            raise HostError(f"may not use {path}; run as root or as the daemon's user") from None
        except (ConnectionResetError, BrokenPipeError):
            raise HostError(
                f"the daemon at {path} hung up; it takes {MAX_CLIENTS} clients, of its own user or root"
            ) from None
        except OSError:
            remedy = "start one with `perfbpfd run`, or name its socket with --control"
            raise HostError(f"no daemon answers at {path}; {remedy}") from None


def ask_once(path: str, command: str) -> Any:
    return json.loads(b"".join(ask(path, command)))
