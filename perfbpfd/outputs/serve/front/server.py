"""Accepting clients, within limits on their number and on the memory that the slow ones hold."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Iterable

from tornado.ioloop import IOLoop

from perfbpfd.outputs.serve.front.access import Access
from perfbpfd.outputs.serve.front.bodies import memory_of, share_pieces
from perfbpfd.outputs.serve.front.client import Client
from perfbpfd.outputs.serve.front.daemon_connection import DaemonConnection
from perfbpfd.outputs.serve.front.streams import Stream, TlsStream
from perfbpfd.outputs.serve.messages import MAX_CONNECTIONS, MAX_REQUEST_BYTES, Subject

# The bodies that are being sent may take this much, or as much as so many of the largest if that is more.
_MEMORY_FOR_BODIES, _WHOLE_BODIES = 32 << 20, 3
# What a client may send ahead of its next request.
_MOST_UNREAD_BYTES = 8 * MAX_REQUEST_BYTES
_PAUSE_AFTER_FAILURE = 1.0

log = logging.getLogger(__name__)


def _slowest(clients: Iterable[Client]) -> Client | None:
    """The client that has kept us waiting longest, if any does."""
    awaited = [client for client in clients if client.awaited_since is not None]
    return min(awaited, key=lambda client: client.awaited_since or 0, default=None)


class Server:
    """It accepts clients from when it is made. `finished` is set when it has retired, and its last client has gone."""

    def __init__(self, listener: socket.socket, access: Access, daemon: DaemonConnection) -> None:
        self._listener = listener
        self._access = access
        self._daemon = daemon
        self._clients: set[Client] = set()
        self._is_retired = False
        self.finished = asyncio.Event()
        listener.setblocking(False)
        self._watch()

    def _watch(self) -> None:
        if not self._is_retired:
            IOLoop.current().add_handler(self._listener, lambda *_: self._accept_one(), IOLoop.READ)

    def _accept_one(self) -> None:
        """One in each turn of the loop, so that a request which has arrived is read before a flood can push it out."""
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):  # another front has taken the client, or it has left
            return
        except OSError as error:
            log.warning("cannot accept a client: %s", error.strerror)
            if slowest := _slowest(self._clients):
                slowest.drop()
            # The client stays in the queue, so the socket stays readable.
            IOLoop.current().remove_handler(self._listener)
            IOLoop.current().call_later(_PAUSE_AFTER_FAILURE, self._watch)
            return
        self._admit(connection)

    def _admit(self, connection: socket.socket) -> None:
        """At the limit, the slowest client is dropped to make room."""
        if len(self._clients) >= MAX_CONNECTIONS:
            slowest = _slowest(self._clients)
            if slowest is None:
                connection.close()
                return
            slowest.drop()
        try:
            stream = self._stream_of(connection)
        except OSError:  # the client has left again
            connection.close()
            return
        self._clients.add(Client(stream, self._access, self._daemon, self._bound_memory, self._forget))

    def _stream_of(self, connection: socket.socket) -> Stream:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._access.tls is None:
            return Stream(connection, max_buffer_size=_MOST_UNREAD_BYTES)
        wrapped = self._access.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
        return TlsStream(wrapped, max_buffer_size=_MOST_UNREAD_BYTES)

    def _bound_memory(self, newest: Client) -> None:
        """A client begins to read a body. That shares what it can with the others, and the slowest make room for it."""
        readers = [client for client in self._clients if client.body and client.body is not newest.body]
        for body in {id(client.body): client.body for client in readers}.values():
            share_pieces(newest.body, body)
        while slowest := _slowest(readers):
            bodies = [newest.body, *(client.body for client in readers)]
            largest = max(sum(map(len, body)) for body in bodies)
            if memory_of(bodies) <= max(_MEMORY_FOR_BODIES, _WHOLE_BODIES * largest):
                return
            readers.remove(slowest)
            slowest.drop()

    def _forget(self, client: Client) -> None:
        self._clients.discard(client)
        if self._is_retired and not self._clients:
            self.finished.set()

    def retire(self) -> None:
        """Leave new clients to the next front."""
        if not self._is_retired:
            self._is_retired = True
            IOLoop.current().remove_handler(self._listener)
            self._listener.close()
            for client in list(self._clients):
                client.retire()
            self._daemon.tell(Subject.RETIRED)
            if not self._clients:
                self.finished.set()
