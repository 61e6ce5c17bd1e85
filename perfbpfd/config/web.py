"""The web configuration file, in Prometheus's format: TLS, passwords and extra headers."""

from __future__ import annotations

import logging
import os
import re

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Option, RedactableProblem, Settings
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.config import yamlfile
from perfbpfd.config.address import parse_address
from perfbpfd.config.redaction import redacted

__all__ = ["WEB_OPTIONS", "parse_address", "read_web"]

_BCRYPT_HASH = re.compile(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{53}")
_LAYOUT_HINT = "write each entry as NAME: VALUE, indented under its section, with a plain space after the colon"

log = logging.getLogger(__name__)


def _bcrypt_hash(text: str) -> str:
    if not _BCRYPT_HASH.fullmatch(text):
        raise RedactableProblem("this is not a bcrypt hash", "make one with: htpasswd -nB USER")
    return text


_TLS_VERSION = shapes.choice("TLS10", "TLS11", "TLS12", "TLS13")
_VERIFYING_AUTH_TYPES = ("VerifyClientCertIfGiven", "RequireAndVerifyClientCert")
_FILE_OPTIONS = ("cert_file", "key_file", "client_ca_file")
_TLS_OPTIONS = {
    "cert_file": Option(shapes.TEXT, "The server's certificate", required=True),
    "key_file": Option(shapes.TEXT, "Its private key", required=True),
    "client_ca_file": Option(shapes.TEXT, "The authority that signs clients' certificates"),
    "client_auth_type": Option(
        shapes.choice("NoClientCert", *_VERIFYING_AUTH_TYPES), "Whether clients need a certificate"
    ),
    "client_allowed_sans": Option(shapes.list_of(shapes.TEXT, 256), "Names of which a client's certificate needs one"),
    "min_version": Option(_TLS_VERSION, "TLS12 by default"),
    "max_version": Option(_TLS_VERSION, "TLS13 by default"),
}
_HEADERS = shapes.map_of(
    shapes.pattern("a header's name", r"[A-Za-z-]+"), shapes.pattern("one line of ASCII", r"[ -~]*"), 16
)
_HTTP_OPTIONS = {
    "http2": Option(shapes.BOOLEAN, "Accepted; only HTTP/1.1 is spoken"),
    "headers": Option(_HEADERS, "Added to every response"),
}
WEB_OPTIONS = {
    "tls_server_config": Option(shapes.record(_TLS_OPTIONS), "TLS"),
    "http_server_config": Option(shapes.record(_HTTP_OPTIONS), "HTTP"),
    "basic_auth_users": Option(
        shapes.map_of(shapes.TEXT, shapes.scalar("a bcrypt hash", _bcrypt_hash), 256),
        "Users and the bcrypt hashes of their passwords",
    ),
}


def _tls_files(tls: Settings, problems: list[Problem]) -> dict[str, str]:
    """The path for each option that names a file."""
    paths = {option: yamlfile.path_beside(tls.place, name) for option, name in tls.pick(*_FILE_OPTIONS).items()}
    for option, path in paths.items():
        if os.path.isdir(path) or not os.access(path, os.R_OK):
            hint = "give the path of a PEM file, not its contents, and check the path and its permissions"
            message = f"cannot read the file that {option} names"
            problems.append(RedactableProblem(message, hint, place=tls.places[option]))
    return paths


def _client_auth(tls: Settings, problems: list[Problem]) -> str:
    """The value of `client_auth_type`, which must agree with the other options about clients."""
    auth_type: str = tls.values.get("client_auth_type", "NoClientCert")
    verifies = auth_type in _VERIFYING_AUTH_TYPES
    has_authority = "client_ca_file" in tls.values
    lists_names = "client_allowed_sans" in tls.values
    if verifies != has_authority or (lists_names and not verifies):
        hint = "give both client_ca_file and client_auth_type: RequireAndVerifyClientCert"
        problems.append(RedactableProblem("clients' certificates would not be checked", hint, place=tls.place))
    return auth_type


def _read(path: str, problems: list[Problem]) -> WebSpec:
    root = yamlfile.parse(yamlfile.read_text(path), path, problems)
    if root.value is None:
        # Prometheus's format allows this, but the file may have been cut short.
        log.warning("%s is empty, so the endpoint has no TLS and asks for no password", path)
    settings = shapes.read_record(WEB_OPTIONS, root, problems)
    if problems:
        return WebSpec()
    tls = settings.values.get("tls_server_config", Settings(settings.place))
    http = settings.values.get("http_server_config", Settings(settings.place))
    files = _tls_files(tls, problems)
    return WebSpec(
        client_auth=_client_auth(tls, problems),
        client_sans=tls.values.get("client_allowed_sans", ()),
        users=tuple((user, hashed) for user, hashed, _ in settings.values.get("basic_auth_users", ())),
        headers=tuple((name, value) for name, value, _ in http.values.get("headers", ())),
        **files,
        **tls.pick("min_version", "max_version"),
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
