"""The daemon's side of `perfbpfd tail`."""

from __future__ import annotations

import json
import os
import socket
from typing import Any

from perfbpfd.base.errors import suggest
from perfbpfd.engine.host import Host
from perfbpfd.export.writer import Writer


def serve(host: Host, connection: socket.socket, probe: object, sending: list[str]) -> dict[str, Any] | None:
    """Stream events until the client leaves. The first line names the probes; a slow client is told what it missed."""
    if probe is not None and probe not in sending:
        hint = suggest(str(probe), sending) or "add `events` to a probe"
        return {"error": f'no probe named "{probe}" has events; {hint}'}
    connection.settimeout(None)
    fd = os.dup(connection.fileno())
    writer = Writer(lambda: fd)
    missed = 0

    def dropped(count: int) -> None:
        nonlocal missed
        missed += count

    def listen(name: str, lines: bytes) -> None:
        nonlocal missed
        if probe in (None, name):
            if missed and writer.has_room:
                count, missed = missed, 0
                writer.write(b'{"dropped":%d}\n' % count)
            writer.write(lines, dropped)

    def subscribe() -> None:
        writer.write(json.dumps({"probes": sending if probe is None else [probe]}).encode() + b"\n")
        host.bus.listeners.add(listen)

    host.loop.call(subscribe)
    try:
        while connection.recv(4096):
            pass
    finally:
        host.loop.post(lambda: host.bus.listeners.discard(listen))
        writer.close()
        connection.shutdown(socket.SHUT_RDWR)
    return None
