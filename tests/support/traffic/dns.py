"""DNS."""

import struct

from tests.support.traffic import Turn, depth, exchange, payload

FIELDS = ("name", "type", "rcode")
_TYPES = {"A": 1, "AAAA": 28, "SRV": 33, "HTTPS": 65, "4321": 4321}
_CODES = {"NOERROR": 0, "SERVFAIL": 2, "NXDOMAIN": 3, "REFUSED": 5}


def query_and_reply(rng, number, prefix=lambda message: b""):
    """`prefix` gives what goes before a message."""
    sizes = rng.choice(((), (3,), (8, 7, 3), (63, 9, 63, 1), (1,) * 40))
    labels = ["".join(rng.choices("abXY-_0", k=size)) for size in sizes]
    kind, code = rng.choice(list(_TYPES)), rng.choice(list(_CODES))
    question = b"".join(bytes([len(each)]) + each.encode() for each in labels) + struct.pack("!xHH", _TYPES[kind], 1)
    options = rng.choice((b"", b"\0\0\x29\x10\0\0\0\0\0\0\0"))
    query = struct.pack("!6H", number, 0x120, 1, 0, 0, bool(options)) + question + options
    reply = struct.pack("!6H", number, 0x8180 | _CODES[code], 1, 1, 0, 0) + question + payload(rng, query)[:1200]
    name = ".".join(labels).lower() or "."
    return exchange(prefix(query) + query, prefix(reply) + reply, name=name, type=kind, rcode=code)


def conversation(rng, length):
    """Over TCP. The replies come in any order."""
    turns = []
    for _ in range(length):
        numbers = rng.sample(range(1 << 16), depth(rng))
        asked = [query_and_reply(rng, number, lambda message: struct.pack("!H", len(message))) for number in numbers]
        answered = rng.sample(asked, len(asked))
        ended = tuple(turn.ended[0] for turn in answered)
        turns.append(Turn(b"".join(turn.asks for turn in asked), b"".join(turn.answers for turn in answered), ended))
    return turns
