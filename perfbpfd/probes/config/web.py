"""The web configuration file, in Prometheus's format: TLS, passwords, extra headers and a rate limit."""

from __future__ import annotations

import logging
import re

from perfbpfd.base import quantities, shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Option, RedactableProblem, Settings
from perfbpfd.base.web_spec import RateLimit, WebSpec
from perfbpfd.probes.config import yamlfile
from perfbpfd.probes.config.redaction import redacted
from perfbpfd.probes.config.tls import TLS_OPTIONS, read_tls

_BCRYPT_HASH = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{53}")
_LAYOUT_HINT = "write each entry as NAME: VALUE, indented under its section, with a plain space after the colon"

log = logging.getLogger(__name__)


def _bcrypt_hash(text: str) -> str:
    if not _BCRYPT_HASH.fullmatch(text):
        raise RedactableProblem("this is not a bcrypt hash", "make one with: htpasswd -nB USER")
    return text


def _go_duration(text: str) -> float | None:
    """In seconds. Go writes several parts together, as in 1m30s, and takes a bare number for nanoseconds."""
    if re.fullmatch("[0-9]{1,18}", text):
        return int(text) / 1e9
    parts = [quantities.duration(part) for part in re.findall(r"[0-9.]+[^0-9.]*|[^0-9.]+", text)]
    return float(sum(filter(None, parts))) if parts and None not in parts else None


_RATE_OPTIONS = {
    "interval": Option(shapes.scalar("a duration such as 500ms", _go_duration), "The time per request; 0 for no limit"),
    "burst": Option(shapes.whole(0, 10**9), "How many requests may come at once"),
}
_HEADERS = shapes.map_of(
    shapes.pattern("a header's name", r"[A-Za-z-]+"), shapes.pattern("one line of ASCII", r"[ -~]*"), 16
)
_HTTP_OPTIONS = {
    "http2": Option(shapes.BOOLEAN, "Accepted; only HTTP/1.1 is spoken"),
    "headers": Option(_HEADERS, "Added to every response"),
}
WEB_OPTIONS = {
    "tls_server_config": Option(shapes.record(TLS_OPTIONS), "TLS"),
    "http_server_config": Option(shapes.record(_HTTP_OPTIONS), "HTTP"),
    "basic_auth_users": Option(
        shapes.map_of(shapes.TEXT, shapes.scalar("a bcrypt hash", _bcrypt_hash), 256),
        "Users and the bcrypt hashes of their passwords",
    ),
    "rate_limit": Option(shapes.record(_RATE_OPTIONS), "A limit on the requests of all clients together"),
}


def _rate_limit(given: Settings) -> RateLimit | None:
    limit = RateLimit(given.values.get("interval", 0), given.values.get("burst", 0))
    if limit.interval and not limit.burst:
        log.warning("%s: with a burst of 0, rate_limit refuses every request", given.place)
    return limit if limit.interval else None


def _read(path: str, problems: list[Problem]) -> WebSpec:
    root = yamlfile.parse(yamlfile.read(path), path, problems)
    if root.value is None:
        # Prometheus's format allows this, but the file has more likely been cut short.
        hint = "restore it; to serve with no TLS and no password, write {}"
        raise RedactableProblem("the web configuration is empty", hint, place=root.place)
    settings = shapes.read_record(WEB_OPTIONS, root, problems)
    if problems:
        return WebSpec()
    tls, nothing = settings.values.get("tls_server_config"), Settings(settings.place)
    http = settings.values.get("http_server_config", nothing)
    if http.values.get("http2"):
        log.warning("%s: http2 has no effect; only HTTP/1.1 is spoken", http.places["http2"])
    return WebSpec(
        tls=tls and read_tls(tls, problems),
        users=tuple((user, hashed) for user, hashed, _ in settings.values.get("basic_auth_users", ())),
        headers=tuple((name, value) for name, value, _ in http.values.get("headers", ())),
        rate_limit=_rate_limit(settings.values.get("rate_limit", nothing)),
    )


def read_web(path: str, problems: list[Problem]) -> WebSpec:
    """Read a web configuration file. The problems that it adds repeat none of the file's text."""
    found: list[Problem] = []
    try:
        web = _read(path, found)
    except Problem as problem:
        found.append(problem)
        web = WebSpec()
    problems += (redacted(problem, _LAYOUT_HINT) for problem in found)
    return web
