"""Plain models of the protocols of `request`, and a wire that carries what they say in pieces of any size.

A model makes up a conversation from a seed. It knows what it has said, so it also knows what a probe must record.
"""

from typing import NamedTuple


class Turn(NamedTuple):
    """What the client sends, what the server then sends, and the requests that this ends, as the fields of events."""

    asks: bytes
    answers: bytes
    ended: tuple = ()
    # How many requests it leaves without an answer.
    unanswered: int = 0


def pipelined(turns):
    """One turn in which the client sends all these before it reads."""
    turns = list(turns)
    asks, answers = (b"".join(parts) for parts in zip(*((turn.asks, turn.answers) for turn in turns), strict=True))
    ended = tuple(request for turn in turns for request in turn.ended)
    return Turn(asks, answers, ended, sum(turn.unanswered for turn in turns))


def exchange(asks, answers, **fields):
    """A turn with one request, which has all of its bytes."""
    return Turn(asks, answers, ({**fields, "request_bytes": len(asks), "response_bytes": len(answers)},))


def payload(rng, decoy):
    """The bytes of a body or a value: mostly few, and often such as would begin a message."""
    size = rng.choice((0, 1, 7, 30, 63, 64, 65, 255, 256, 700, 5000))
    return rng.choice((rng.randbytes(size), (decoy * size)[:size], b"\r\n" * (size // 2)))


def depth(rng):
    """How many requests to send at once. Some pipelines are longer than a connection has notes at hand."""
    return rng.choice((1, 1, 1, 2, 3, 20))
