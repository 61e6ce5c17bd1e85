"""What the front and the daemon say to each other, over a pair of sockets.

The front sends Questions. The daemon answers each with a Heading, and then the body.
A client may have taken the front over, so the daemon trusts nothing that it says.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import NamedTuple

from perfbpfd.base.errors import Keyword

MAX_CONNECTIONS = 64
MAX_REQUEST_BYTES = 16384
# JSON may spell a character of a request with six.
MAX_QUESTION_BYTES = 8 * MAX_REQUEST_BYTES
# The front wakes this often, even with nothing to do. One that uses no CPU for the longer time has stalled.
# A busy host may wake a sound front late by up to the difference. A stuck one must go within a scrape's usual 10 s.
SECONDS_BETWEEN_TICKS, MOST_IDLE_SECONDS = 1, 5

_PLAIN_TEXT = "text/plain; charset=utf-8"
_NOTHING_MAY_LOAD = "default-src 'none'"


class Subject(Keyword):
    """What a Question is about."""

    # The front's first question. The answer is its WebSpec.
    SETTINGS = "settings"
    HEALTHY = "healthy"
    READY = "ready"
    # Its arguments are the names of a ScrapeFormat and of a NativeLayout.
    METRICS = "metrics"
    STATUS_PAGE = "status_page"
    # Its arguments are the probe and the query of the request.
    PROFILE = "profile"
    # The rest get no answer. The client of the question with this number has left.
    CANCEL = "cancel"
    # The front has begun, or has ceased, to accept clients.
    SERVING = "serving"
    RETIRED = "retired"


class Question(NamedTuple):
    number: int
    subject: Subject
    arguments: tuple[str, ...] = ()


class Response(NamedTuple):
    """What a route answers."""

    status: HTTPStatus
    body: bytes
    content_type: str = _PLAIN_TEXT
    # Its Content-Security-Policy.
    policy: str = _NOTHING_MAY_LOAD
    is_compressed: bool = False
    # If the body is in gzip only for its transfer: the size of what it holds.
    plain_size: int | None = None


class Heading(NamedTuple):
    """A Response without its body, to the question with this number."""

    number: int
    status: int
    size: int
    content_type: str = _PLAIN_TEXT
    policy: str = _NOTHING_MAY_LOAD
    is_compressed: bool = False
    plain_size: int | None = None


def plain(status: HTTPStatus, message: str) -> Response:
    return Response(status, f"{message}\n".encode(errors="replace"))


NO_ANSWER = plain(HTTPStatus.SERVICE_UNAVAILABLE, "The daemon does not answer")
