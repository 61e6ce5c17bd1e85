"""Does to its own sockets on loopback what no load generator does on purpose, and prints its own figures as JSON.

python3 sockets.py STEP [PROTOCOL]
"""

import contextlib
import json
import select
import socket
import struct
import sys
import time

PORT = 19439
# Where struct tcp_info has the smoothed round-trip time, in microseconds.
TCPI_RTT = 68
PROTOCOLS = {
    "IPv4": (socket.AF_INET, "127.0.0.1", socket.IPPROTO_TCP),
    "IPv6": (socket.AF_INET6, "::1", socket.IPPROTO_TCP),
    "MPTCP": (socket.AF_INET, "127.0.0.1", socket.IPPROTO_MPTCP),
}
FAMILY, HOST, PROTOCOL = PROTOCOLS[sys.argv[2] if len(sys.argv) > 2 else "IPv4"]


def new_socket():
    return socket.socket(FAMILY, socket.SOCK_STREAM, PROTOCOL)


def listen(port, backlog):
    listener = new_socket()
    listener.bind((HOST, port))
    listener.listen(backlog)
    return listener


def dial(port):
    client = new_socket()
    client.connect((HOST, port))
    return client


def troubles():
    """Has connections refused, reset, and turned away by a full queue."""
    seen = {"refused": 0, "reset": 0}
    for _ in range(20):
        try:
            dial(PORT)
        except ConnectionRefusedError:
            seen["refused"] += 1
    with listen(PORT, 1) as listener:
        for _ in range(10):
            with dial(PORT) as client:
                with listener.accept()[0] as server:
                    # Closing a socket with unread data sends a reset.
                    client.send(b"unread")
                    server.recv(1, socket.MSG_PEEK)
                try:
                    client.recv(1)
                except ConnectionResetError:
                    seen["reset"] += 1
    return seen


def overflows():
    """Twenty clients call a listener that has room for two. They have time to try again once."""
    with listen(PORT, 1), contextlib.ExitStack() as clients:
        for _ in range(20):
            client = clients.enter_context(new_socket())
            client.setblocking(False)
            client.connect_ex((HOST, PORT))
        time.sleep(1.5)
    return {}


def silent_clients():
    """The listener sends its SYN-ACK again, since it ignores the ACK of a client that has sent no data."""
    with listen(PORT, 8) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        clients = [dial(PORT) for _ in range(5)]
        for _ in clients:
            listener.accept()
    return {}


def slow_talks():
    """Times each stage of two connections, over a loopback that delays its packets."""
    seen = {"connect": 0, "accept": 0, "life": 0, "round trip": 0, "bytes": 0}
    with listen(PORT, 8) as listener:
        for _ in range(2):
            began = time.monotonic()
            client = dial(PORT)
            connected = time.monotonic()
            # The listener becomes readable when the connection enters its queue.
            select.select([listener], [], [])
            queued = time.monotonic()
            time.sleep(0.4)
            server, _ = listener.accept()
            seen["accept"] += time.monotonic() - queued
            seen["connect"] += connected - began
            seen["bytes"] += client.send(bytes(5000))
            server.recv(5000, socket.MSG_WAITALL)
            client.shutdown(socket.SHUT_WR)
            server.recv(1)
            server.close()
            client.recv(1)
            seen["life"] += time.monotonic() - connected
            if PROTOCOL == socket.IPPROTO_TCP:
                info = client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 104)
                seen["round trip"] += struct.unpack_from("I", info, TCPI_RTT)[0] / 1e6
            client.close()
    return seen


def stray_datagrams():
    """Sends to a port at which nothing listens."""
    with socket.socket(FAMILY, socket.SOCK_DGRAM) as sender:
        for _ in range(100):
            sender.sendto(b"stray", (HOST, PORT))
    return {}


def unanswered_lookups():
    """Asks a name server of its own that never answers. /etc/resolv.conf must name it."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as name_server:
        name_server.bind(("127.0.0.1", 53))
        began = time.monotonic()
        with contextlib.suppress(socket.gaierror):
            socket.getaddrinfo(b"unanswered.test.", None, socket.AF_INET)
        return {"seconds": time.monotonic() - began}


STEPS = (troubles, overflows, silent_clients, slow_talks, stray_datagrams, unanswered_lookups)
print(json.dumps({step.__name__: step for step in STEPS}[sys.argv[1]]()))
