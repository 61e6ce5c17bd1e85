"""The endpoint as the daemon sees it: a listening socket, and a front that it keeps running on that."""

from __future__ import annotations

import errno
import logging
import os
import socket
import threading
import time

from perfbpfd.base.errors import HostError
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.outputs.serve.answers import Answers
from perfbpfd.outputs.serve.front_process import FrontProcess

_BACKLOG = 256
# So many seconds lie between two starts at least, so that a front which keeps dying takes little of the host.
_PAUSE_BETWEEN_STARTS = 1.0
_FIRST_STARTS = 3

log = logging.getLogger(__name__)


def _address_text(host: str, port: int) -> str:
    """HOST:PORT, with brackets around an IPv6 address."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _listen(host: str, port: int) -> socket.socket:
    """Raises HostError."""
    remedy = "choose another address with --listen"
    try:
        name = host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        family, *_, address = socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=_BACKLOG, dualstack_ipv6=family == socket.AF_INET6)
    except (socket.gaierror, ValueError) as error:
        cause = getattr(error, "strerror", error)
    except OSError as error:
        cause = os.strerror(error.errno or errno.EINVAL)
        if error.errno == errno.EADDRINUSE:
            remedy = f"stop what uses the port, or {remedy}"
    raise HostError(f"cannot listen on {_address_text(host, port)}: {cause}", remedy)


def check_web(web: WebSpec) -> None:
    """Raises ConfigError if the front could not use this configuration."""
    if web.tls:
        # Imported here, so that a daemon without TLS does without its memory.
        from perfbpfd.outputs.serve.tls import check_tls

        check_tls(web.tls)


class Endpoint:
    """Making one binds the address and starts a front. It raises ConfigError or HostError.

    The socket stays open here, so clients wait in its queue while one front takes the place of another.
    """

    def __init__(self, listen: tuple[str, int], web: WebSpec, answers: Answers) -> None:
        check_web(web)
        self._web = web
        self._answers = answers
        self._listener = _listen(*listen)
        self._changing = threading.RLock()
        self._closing = threading.Event()
        self._started_at = 0.0
        # The current one, and those that are finishing their responses.
        self._fronts: set[FrontProcess] = set()
        try:
            self._start_front()
        except HostError:
            self._listener.close()
            raise

    @property
    def url(self) -> str:
        """Where it listens, with the real port if port 0 was asked for."""
        scheme = "https" if self._web.tls else "http"
        return f"{scheme}://{_address_text(*self._listener.getsockname()[:2])}"

    def _start_front(self) -> None:
        with self._changing:
            self._started_at = time.monotonic()
            self._front = FrontProcess(self._web, self._listener, self._answers, self._replace)
            self._fronts = {self._front, *(front for front in self._fronts if not front.has_ended)}

    def _replace(self, leaving: FrontProcess) -> None:
        """On the thread of a front that accepts no more clients. Unless another has its place already, start one."""
        cause = f"the front has ended ({leaving.cause or 'it was told to'})"
        while True:
            with self._changing:
                if leaving is not self._front or self._closing.is_set():
                    return
                if time.monotonic() >= self._started_at + _PAUSE_BETWEEN_STARTS:
                    log.warning("%s; starting another", cause)
                    try:
                        self._start_front()
                    except HostError as error:
                        cause = str(error)
                    continue
            self._closing.wait(self._started_at + _PAUSE_BETWEEN_STARTS - time.monotonic())

    def wait_until_serving(self) -> None:
        """Raises HostError if several fronts in a row end before they serve."""
        for _ in range(_FIRST_STARTS):
            front = self._front
            if front.wait_until_serving() or self._closing.is_set():
                return
        raise HostError(f"the front cannot start: {front.cause}", "check that perfbpfd's dependencies are installed")

    def configure(self, web: WebSpec, answers: Answers) -> None:
        """Take up a configuration that `check_web` has passed. When this returns, no new request gets the old rules.

        A front can open no file, and so cannot load a key. New rules therefore get a new front.
        """
        with self._changing:
            if (web, answers) == (self._web, self._answers) or self._closing.is_set():
                return
            self._web, self._answers, old = web, answers, self._front
            try:
                self._start_front()
            except HostError:
                # When the old front has died, `_replace` tries again to start one.
                old.kill()
        old.retire()

    def close(self) -> None:
        self._closing.set()
        with self._changing:
            for front in self._fronts:
                front.kill()
            # This frees the port at once, though a front that is dying still has the socket.
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
