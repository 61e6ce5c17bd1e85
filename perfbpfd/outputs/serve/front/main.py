"""The front's start. It loads all that it will need, since it can open no file once it is confined."""

from __future__ import annotations

import asyncio
import logging
import os
import pickle
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

from perfbpfd.base.errors import ConfigError, HostError
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.kernel.confinement import confine
from perfbpfd.outputs.serve.front.access import Access
from perfbpfd.outputs.serve.front.channel import Channel
from perfbpfd.outputs.serve.front.server import Server
from perfbpfd.outputs.serve.messages import Subject

# What it needs to accept clients and to serve them.
SYSTEM_CALLS = """
    accept accept4 shutdown getsockname getpeername getsockopt setsockopt epoll_ctl epoll_wait epoll_pwait epoll_pwait2
"""
_KEPT_CAPABILITIES = "it cannot give up its capabilities; allow capset in the unit's SystemCallFilter"


def _read_settings() -> WebSpec:
    """Standard input is a file, which stays as it is: the front may have to start once more."""
    web: WebSpec = pickle.loads(os.pread(0, os.fstat(0).st_size, 0))
    return web


async def _run(listener: socket.socket, channel: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    access = Access(_read_settings())
    daemon = Channel(*await asyncio.open_connection(sock=channel))
    loop.set_default_executor(ThreadPoolExecutor(max_workers=1))
    # This imports the last modules, which the user `nobody` may be unable to read.
    server = Server(listener, access, daemon)
    loop.add_signal_handler(signal.SIGTERM, server.retire)
    # No client is accepted before the loop turns again.
    warnings = () if confine(SYSTEM_CALLS) else (_KEPT_CAPABILITIES,)
    access.complete_tls()
    os.close(0)
    daemon.tell(Subject.SERVING, *warnings)
    endings = [asyncio.create_task(daemon.receive_answers()), asyncio.create_task(server.finished.wait())]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)


def serve(listener: int, channel: int) -> None:
    """Serve on one socket, until the daemon at the other has gone or SIGTERM tells it to retire."""
    # A line for each bad request would let any client flood the journal.
    logging.getLogger("tornado.general").disabled = True
    try:
        asyncio.new_event_loop().run_until_complete(_run(socket.socket(fileno=listener), socket.socket(fileno=channel)))
    except (ConfigError, HostError, OSError) as error:
        sys.exit("; ".join(map(str.strip, str(error).splitlines())))
    # Nothing is left to save, and a thread may be in a long check of a password.
    os._exit(0)
