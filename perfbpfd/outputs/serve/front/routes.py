"""From a request to its answer: who may ask, and what the daemon is asked."""

from __future__ import annotations

from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from tornado.httputil import HTTPHeaders

from perfbpfd.outputs.export.negotiation import native_layout, negotiate
from perfbpfd.outputs.serve.front.access import Access
from perfbpfd.outputs.serve.front.bodies import Answer
from perfbpfd.outputs.serve.front.daemon_connection import DaemonConnection
from perfbpfd.outputs.serve.messages import Subject, plain

_PROFILES = "/profile/"
# These need no password: they reveal nothing, and a kubelet cannot take one from a Secret.
_HEALTH_CHECKS = {"/-/healthy": Subject.HEALTHY, "/-/ready": Subject.READY}


class Request(NamedTuple):
    method: str
    path: str
    query: str
    headers: HTTPHeaders

    @property
    def may_wait_long(self) -> bool:
        return self.path.startswith(_PROFILES)


def _refusal(status: HTTPStatus, message: str) -> Answer:
    return Answer.of(plain(status, message))


async def answer_to(request: Request, access: Access, daemon: DaemonConnection) -> Answer:
    if not access.is_within_rate():
        return _refusal(HTTPStatus.TOO_MANY_REQUESTS, "Too many requests for this endpoint's rate_limit")
    if request.method not in ("GET", "HEAD"):
        return _refusal(HTTPStatus.METHOD_NOT_ALLOWED, "All routes are read-only")
    if request.path in _HEALTH_CHECKS:
        return await daemon.ask_together(_HEALTH_CHECKS[request.path])
    accepted = await access.accepts(request.headers.get("Authorization", ""))
    if accepted is None:
        return _refusal(HTTPStatus.TOO_MANY_REQUESTS, "Too many passwords to check")
    if not accepted:
        return _refusal(HTTPStatus.UNAUTHORIZED, "Unauthorized")
    if request.path == "/metrics":
        format_ = negotiate(request.headers.get("Accept", ""))
        layout = native_layout(request.headers.get("User-Agent", ""))
        return await daemon.ask_together(Subject.METRICS, format_.name, layout.name)
    if request.path == "/":
        return await daemon.ask_together(Subject.STATUS_PAGE)
    if request.path.startswith(_PROFILES):
        return await daemon.ask(Subject.PROFILE, unquote(request.path.removeprefix(_PROFILES)), request.query)
    return _refusal(HTTPStatus.NOT_FOUND, "Not found. Metrics are at /metrics")
