"""The control socket: one JSON line asks, and JSON lines answer. Only the daemon's user and root may use it."""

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
from collections.abc import Callable, Mapping
from typing import Any

from perfbpfd.base.errors import HostError, NoProfile, ProbeError, Stopped
from perfbpfd.base.loop import Loop
from perfbpfd.base.threads import start_thread

MAX_CLIENTS = 32
_MAX_REQUEST = 4096
_PATIENCE = 10.0
_PAUSE_AFTER_FAILURE = 1.0
# struct ucred: a process, its user and its group.
_CREDENTIALS = struct.Struct("=iII")

# Given the request and the connection, it returns the answer, or None if it has answered by itself.
Command = Callable[[dict[str, Any], socket.socket], Any]

log = logging.getLogger(__name__)


def default_path() -> str:
    return os.path.join(os.environ.get("RUNTIME_DIRECTORY", "/run/perfbpfd").partition(":")[0], "control.sock")


def _is_abandoned(path: str) -> bool:
    """Whether there is a socket at the path on which nobody listens."""
    if not (os.path.lexists(path) and stat.S_ISSOCK(os.lstat(path).st_mode)):
        return False
    with socket.socket(socket.AF_UNIX) as caller:
        caller.setblocking(False)
        return caller.connect_ex(path) not in (0, errno.EAGAIN)


class ControlServer:
    """Accepts clients on a loop, and gives each a thread."""

    def __init__(self, path: str, commands: Mapping[str, Command], loop: Loop) -> None:
        self._loop = loop
        self._path = path
        self._commands = commands
        self._room = threading.Semaphore(MAX_CLIENTS)
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            os.makedirs(os.path.dirname(path) or ".", mode=0o700, exist_ok=True)
            if _is_abandoned(path):
                os.unlink(path)
            self.socket.bind(path)
            os.chmod(path, 0o600)
            self.socket.listen(MAX_CLIENTS)
        except OSError as error:
            self.socket.close()
            problem = f"cannot make the control socket {path}: {error.strerror or error}"
            raise HostError(problem, "choose another with --control") from None
        self.socket.setblocking(False)
        self._watch()

    def _watch(self) -> None:
        if self.socket.fileno() >= 0:
            self._loop.watch(self.socket.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            connection, _ = self.socket.accept()
        except (BlockingIOError, ConnectionAbortedError):  # the client has left again
            return
        except OSError as error:
            log.warning("cannot accept a client of the control socket: %s", error.strerror)
            # The client stays in the queue, so the socket stays readable.
            self._loop.unwatch(self.socket.fileno())
            self._loop.later(_PAUSE_AFTER_FAILURE, self._watch)
            return
        _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
        if uid not in (0, os.geteuid()) or not self._room.acquire(blocking=False):
            connection.close()
            return
        try:
            start_thread("control", lambda: self._serve(connection))
        except HostError as error:
            log.warning("cannot serve a client of the control socket: %s", error)
            self._room.release()
            connection.close()

    def _serve(self, connection: socket.socket) -> None:
        try:
            with connection, connection.makefile("rb") as reader:
                connection.settimeout(_PATIENCE)
                answer = self._answer(reader.readline(_MAX_REQUEST), connection)
                if answer is not None:
                    connection.sendall(json.dumps(answer).encode() + b"\n")
        except OSError as error:
            log.debug("a client of the control socket has left: %s", error)
        finally:
            self._room.release()

    def _answer(self, line: bytes, connection: socket.socket) -> Any:
        """The answer to a request. A command that fails is answered with its cause."""
        try:
            request = json.loads(line)
            command = self._commands[request["command"]]
        except (ValueError, KeyError, TypeError, RecursionError):
            return {"error": "the daemon does not know this request; are they of the same version?"}
        try:
            return command(request, connection)
        except ConnectionError:
            raise
        except Stopped:
            return {"error": "the daemon is stopping"}
        except (HostError, NoProfile, ProbeError) as error:
            return {"error": str(error)}
        except OSError as error:
            log.warning("the command %s failed: %s", request["command"], error)
            return {"error": f"the daemon cannot do that: {error.strerror or error}"}
        except Exception:
            log.exception("internal error; please report it")
            return {"error": "internal error; see the daemon's log"}

    def close(self) -> None:
        self._loop.unwatch(self.socket.fileno())
        self.socket.close()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)
