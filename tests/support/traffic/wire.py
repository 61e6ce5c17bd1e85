"""Both ends of a connection, in one thread. Bytes go in random pieces, through calls of several kinds."""

import contextlib
import socket

ADDRESSES = {"ipv4": (socket.AF_INET, "127.0.0.1"), "ipv6": (socket.AF_INET6, "::1"), "unix": (socket.AF_UNIX, None)}


@contextlib.contextmanager
def connection(transport, port):
    """The client's socket and the server's."""
    family, host = ADDRESSES[transport]
    address = (host, port) if host else f"\0wire-{port}"
    with socket.socket(family) as listener, socket.socket(family) as client:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
        client.connect(address)
        with listener.accept()[0] as server:
            for end in (client, server) if host else ():
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield client, server


def _pieces(rng, data):
    style = rng.choice(("whole", "few", "few", "crumbs"))
    count = {"whole": 0, "few": rng.randint(1, 4), "crumbs": min(len(data), 24)}[style]
    # Most of what can go wrong is near the start.
    cuts = sorted({rng.randint(0, min(len(data), rng.choice((40, 300, len(data))))) for _ in range(count)})
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def _receive(rng, receiver, size):
    while size:
        wanted = rng.choice((size, size, rng.randint(1, size)))
        way = rng.randrange(8)
        if way == 0:
            receiver.recv(wanted, socket.MSG_PEEK)
        elif way == 1:
            split = rng.randint(0, wanted)
            size -= receiver.recvmsg_into([bytearray(split), bytearray(0), bytearray(wanted - split)])[0]
        else:
            size -= len(receiver.recv(wanted))


def carry(rng, sender, receiver, data):
    """Send the bytes and receive them. A send may be offered more than the socket takes."""
    for piece in _pieces(rng, data):
        rest = piece
        while rest:
            segments = _pieces(rng, rest) if rng.random() < 0.3 else [rest]
            sent = sender.sendmsg(segments, [], socket.MSG_DONTWAIT)
            _receive(rng, receiver, sent)
            rest = rest[sent:]


def play(rng, client, server, turns):
    for turn in turns:
        carry(rng, client, server, turn.asks)
        carry(rng, server, client, turn.answers)
