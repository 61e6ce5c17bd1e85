"""The front's start. It loads all that it will need, since it can open no file once it is confined."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from perfbpfd.base.children.connection import Connection
from perfbpfd.base.errors import ConfigError, HostError
from perfbpfd.base.heap import keep_heap_small
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.kernel.confinement import confine
from perfbpfd.outputs.serve.front.access import Access
from perfbpfd.outputs.serve.front.daemon_connection import DaemonConnection
from perfbpfd.outputs.serve.front.server import Server
from perfbpfd.outputs.serve.messages import SECONDS_BETWEEN_TICKS, Question, Subject

# What it needs to accept clients, to serve them, and to limit its own time.
SYSTEM_CALLS = """
    accept accept4 shutdown getsockname getpeername getsockopt setsockopt epoll_ctl epoll_wait epoll_pwait epoll_pwait2
    setitimer
"""
_MOST_CPU_SECONDS_BETWEEN_TICKS = 20
_KEPT_CAPABILITIES = "it cannot give up its capabilities; allow capset in the unit's SystemCallFilter"


def _tick() -> None:
    """Show the daemon that the event loop still turns. If it spins in one place, the timer's signal ends the front."""
    signal.setitimer(signal.ITIMER_PROF, _MOST_CPU_SECONDS_BETWEEN_TICKS)
    asyncio.get_running_loop().call_later(SECONDS_BETWEEN_TICKS, _tick)


async def _run(listener: socket.socket) -> None:
    loop, connection = asyncio.get_running_loop(), Connection()
    # If `confine` has run the command again, the socket is still as asyncio left it.
    connection.socket.setblocking(True)
    connection.send(Question(0, Subject.SETTINGS))
    access = Access(connection.receive(WebSpec))
    daemon = DaemonConnection(*await asyncio.open_connection(sock=connection.socket))
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1))
    # This imports the last modules, which the user `nobody` may be unable to read.
    server = Server(listener, access, daemon)
    loop.add_signal_handler(signal.SIGTERM, server.retire)
    # No client is accepted before the loop turns again.
    warnings = () if confine(SYSTEM_CALLS) else (_KEPT_CAPABILITIES,)
    access.complete_tls()
    _tick()
    daemon.tell(Subject.SERVING, *warnings)
    endings = [asyncio.create_task(daemon.receive_answers()), asyncio.create_task(server.finished.wait())]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)


def serve(listener: int) -> None:
    """Serve on this socket, until the daemon has gone or SIGTERM tells it to retire."""
    keep_heap_small()
    # A line for each bad request would let any client flood the journal.
    logging.getLogger("tornado.general").disabled = True
    try:
        asyncio.new_event_loop().run_until_complete(_run(socket.socket(fileno=listener)))
    except (ConfigError, HostError, OSError) as error:
        sys.exit("; ".join(map(str.strip, str(error).splitlines())))
    # Nothing is left to save, and a thread may be in a long check of a password.
    os._exit(0)
