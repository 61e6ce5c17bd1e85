"""Plays both ends of each protocol on loopback. Of each three requests, the last gets an error."""

import socket
import struct

PORT = 19441
QUERY = struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + b"\4shop\0\0\1\0\1"
READY = b"Z\0\0\0\5I"
TALKS = (
    (b"GET / HTTP/1.1\r\n\r\n", b"HTTP/1.1 204 OK\r\n\r\n", b"HTTP/1.1 503 Busy\r\nContent-Length: 0\r\n\r\n"),
    (b"*2\r\n$4\r\nincr\r\n$1\r\na\r\n", b":1\r\n", b"-ERR no number\r\n"),
    (b"Q\0\0\0\15select 1\0", b"C\0\0\0\15SELECT 1\0" + READY, b"E\0\0\0\14C22012\0\0" + READY),
    (b"\0\26" + QUERY, b"\0\26\0\1\x81\x80" + QUERY[4:], b"\0\26\0\1\x81\x82" + QUERY[4:]),
)

with socket.create_server(("127.0.0.1", PORT)) as listener:
    for request, success, failure in TALKS:
        with socket.create_connection(("127.0.0.1", PORT)) as client, listener.accept()[0] as server:
            for response in (success, success, failure):
                server.recv(client.send(request))
                client.recv(server.send(response))
