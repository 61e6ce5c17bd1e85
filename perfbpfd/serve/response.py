"""What a route answers."""

from __future__ import annotations

from http import HTTPStatus

from perfbpfd.base.frozen import frozen
from perfbpfd.export import page


@frozen
class Response:
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    # Its Content-Security-Policy.
    policy: str = page.POLICY
    is_compressed: bool = False
