"""The daemon's side of `perfbpfd tail`."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator

from perfbpfd.base.errors import HostError, suggest
from perfbpfd.outputs.export.event_bus import EventBus
from perfbpfd.outputs.export.line_output import LineOutput
from perfbpfd.outputs.export.line_writer import LineWriter


class _Client:
    """Listens to the bus for one client, which wants one probe's events or, with None, all."""

    def __init__(self, writer: LineWriter, probe: object) -> None:
        self._writer = writer
        self._probe = probe
        self._missed = 0
        self._lock = threading.Lock()

    def subscribe(self, bus: EventBus, greeting: bytes) -> None:
        """The greeting goes out before any event, and no event that comes after it is missed."""
        with self._lock:
            bus.listen(self)
            self._writer.write(greeting)

    def receive(self, probe: str, lines: bytes) -> None:
        if self._probe in (None, probe):
            with self._lock:
                notice = b'{"dropped":%d}\n' % self._missed if self._missed else b""
                self._missed = 0 if self._writer.write(notice + lines) else self._missed + lines.count(b"\n")

    def missed(self, probe: str, count: int) -> None:
        if self._probe in (None, probe):
            with self._lock:
                self._missed += count


@contextlib.contextmanager
def client_on(connection: socket.socket, probe: object) -> Iterator[_Client]:
    """A listener that writes a probe's events to a socket, from a thread of its own."""
    writer = LineWriter(LineOutput(lambda: os.dup(connection.fileno())))
    try:
        yield _Client(writer, probe)
    finally:
        writer.close(patience=0)


def serve(bus: EventBus, connection: socket.socket, probe: object, sources: list[str]) -> None:
    """Stream events until the client leaves. The first line names the probes; a slow client is told what it missed."""
    if probe is not None and probe not in sources:
        hint = suggest(str(probe), sources) or "add `events` to a probe"
        raise HostError(f'no probe named "{probe}" has events', hint)
    connection.settimeout(None)
    with client_on(connection, probe) as client:
        try:
            client.subscribe(bus, json.dumps({"probes": sources if probe is None else [probe]}).encode() + b"\n")
            while connection.recv(4096):
                pass
        finally:
            bus.unlisten(client)
