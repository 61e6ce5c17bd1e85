"""Addresses, and Prometheus's web configuration file: TLS and basic authentication."""

from __future__ import annotations

import os
import re

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Option, Settings
from perfbpfd.base.web_spec import WebSpec
from perfbpfd.config import yamlfile


def _bcrypt_hash(text: str) -> str:
    # The text may be a password, so the message does not repeat it.
    if not re.fullmatch(r"\$2[aby]\$(0[4-9]|[12]\d|3[01])\$[./A-Za-z0-9]{53}", text):
        raise Problem("this is not a bcrypt hash", "make one with: htpasswd -nB USER")
    return text


_VERSION = shapes.choice("TLS10", "TLS11", "TLS12", "TLS13")
_VERIFYING = ("VerifyClientCertIfGiven", "RequireAndVerifyClientCert")
_FILES = ("cert_file", "key_file", "client_ca_file")
_TLS = {
    "cert_file": Option(shapes.TEXT, "The server's certificate", required=True),
    "key_file": Option(shapes.TEXT, "Its private key", required=True),
    "client_ca_file": Option(shapes.TEXT, "The authority that signs clients' certificates"),
    "client_auth_type": Option(shapes.choice("NoClientCert", *_VERIFYING), "Whether clients need a certificate"),
    "client_allowed_sans": Option(shapes.list_of(shapes.TEXT, 256), "Names of which a client's certificate needs one"),
    "min_version": Option(_VERSION, "TLS12 by default"),
    "max_version": Option(_VERSION, "TLS13 by default"),
}
_HEADERS = shapes.map_of(shapes.pattern("a header's name", r"[A-Za-z-]+"), shapes.pattern("one line", r"[ -~]*"), 16)
_HTTP = {
    "http2": Option(shapes.BOOLEAN, "Accepted; only HTTP/1.1 is spoken"),
    "headers": Option(_HEADERS, "Added to every response"),
}

_OPTIONS = {
    "tls_server_config": Option(shapes.record(_TLS), "TLS"),
    "http_server_config": Option(shapes.record(_HTTP), "HTTP"),
    "basic_auth_users": Option(
        shapes.map_of(shapes.TEXT, shapes.scalar("a bcrypt hash", _bcrypt_hash), 256),
        "Users and the bcrypt hashes of their passwords",
    ),
}


def parse_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+(?:%\w+)?)\]|([A-Za-z0-9_.-]{0,253})):([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise Problem(
            f'"{text:.60}" is not an address', "write HOST:PORT, as in 127.0.0.1:19435, [::1]:19435 or :19435"
        )
    return found[1] or found[2], int(found[3])


def read_web(path: str, problems: list[Problem]) -> WebSpec:
    before = len(problems)
    record = shapes.read_record(_OPTIONS, yamlfile.parse(yamlfile.read_text(path), path, problems), problems)
    if len(problems) > before:
        return WebSpec()
    tls, http = (
        record.values.get(name, Settings(record.place)) for name in ("tls_server_config", "http_server_config")
    )
    files = {name: os.path.join(os.path.dirname(path), file) for name, file in tls.pick(*_FILES).items()}
    for name, file in files.items():
        if not os.access(file, os.R_OK):
            problems.append(
                Problem(f"cannot read {file}", "check the path and its permissions", place=tls.places[name])
            )
    client_auth = tls.values.get("client_auth_type", "NoClientCert")
    verifies = client_auth in _VERIFYING
    if verifies != ("client_ca_file" in files) or ("client_allowed_sans" in tls.values and not verifies):
        hint = "give both client_ca_file and client_auth_type: RequireAndVerifyClientCert"
        problems.append(Problem("clients' certificates would not be checked", hint, place=tls.place))
    return WebSpec(
        client_auth=client_auth,
        client_sans=tls.values.get("client_allowed_sans", ()),
        users=tuple((user, hashed) for user, hashed, _ in record.values.get("basic_auth_users", ())),
        headers=tuple((name, value) for name, value, _ in http.values.get("headers", ())),
        **files,
        **tls.pick("min_version", "max_version"),
    )
