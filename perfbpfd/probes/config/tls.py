"""The section `tls_server_config` of the web configuration."""

from __future__ import annotations

import logging

from perfbpfd.base import shapes
from perfbpfd.base.errors import Problem
from perfbpfd.base.shapes import Option, RedactableProblem, Settings
from perfbpfd.base.web_spec import CIPHER_SUITES, CURVES, TLS_13_SUITES, ClientAuth, Pem, TlsSpec
from perfbpfd.probes.config import files, yamlfile

_VERSION = shapes.choice("TLS10", "TLS11", "TLS12", "TLS13")
_AUTH_TYPES = {each.value: each for each in ClientAuth} | {"RequireClientCert": ClientAuth.REQUIRE_ANY}
_PLAIN_OPTIONS = {
    "client_allowed_sans": Option(shapes.list_of(shapes.TEXT, 256), "Names of which a client's certificate needs one"),
    "min_version": Option(_VERSION, "TLS12 by default"),
    "max_version": Option(_VERSION, "TLS13 by default"),
    "cipher_suites": Option(shapes.list_of(shapes.choice(*CIPHER_SUITES, *TLS_13_SUITES), 64), "The suites to allow"),
    "prefer_server_cipher_suites": Option(shapes.BOOLEAN, "Whether their order counts, or the client's"),
    "curve_preferences": Option(shapes.list_of(shapes.choice(*CURVES), 16), "The curves to allow, the best first"),
}
TLS_OPTIONS = {
    "cert_file": Option(shapes.TEXT, "The file of the server's certificate"),
    "cert": Option(shapes.TEXT, "The server's certificate, in PEM"),
    "key_file": Option(shapes.TEXT, "The file of its private key"),
    "key": Option(shapes.TEXT, "Its private key, in PEM"),
    "client_ca_file": Option(shapes.TEXT, "The file of the authority that signs clients' certificates"),
    "client_ca": Option(shapes.TEXT, "That authority, in PEM"),
    "client_auth_type": Option(shapes.choice(*_AUTH_TYPES, ""), "Whether clients need a certificate"),
    **_PLAIN_OPTIONS,
}

log = logging.getLogger(__name__)


def _pem(tls: Settings, inline: str) -> Pem | None:
    """What the option `inline` holds, or the file that its twin names. An empty text counts as left out."""
    by_file = f"{inline}_file"
    text, name = tls.values.get(inline), tls.values.get(by_file)
    if text and name:
        raise RedactableProblem(f"both {inline} and {by_file} are given", "remove one", place=tls.places[inline])
    if not name:
        return Pem(text.encode(errors="replace"), inline, place=tls.places[inline]) if text else None
    path, place = yamlfile.path_beside(tls.place, name), tls.places[by_file]
    try:
        content = files.read(path, yamlfile.MAX_BYTES)
    except OSError:
        hint = "give the path of a PEM file, not its contents, and check the path and its permissions"
        raise RedactableProblem(f"cannot read the file that {by_file} names", hint, place=place) from None
    if len(content) > yamlfile.MAX_BYTES:
        message = f"the file that {by_file} names is larger than {yamlfile.MAX_BYTES >> 20} MiB"
        raise RedactableProblem(message, "give the path of a PEM file", place=place)
    return Pem(content, by_file, place)


def _needed_pem(tls: Settings, inline: str) -> Pem:
    if pem := _pem(tls, inline):
        return pem
    hint = f"give the path of a PEM file, or its text as {inline}"
    raise RedactableProblem(f'"{inline}_file" is missing', hint, place=tls.place)


def _check_agreement(spec: TlsSpec) -> None:
    """Refuse options that the others would leave without effect."""
    if (spec.client_ca and not spec.client_auth.verifies) or (
        spec.client_allowed_sans and spec.client_auth is ClientAuth.NONE
    ):
        hint = "give both client_ca_file and client_auth_type: RequireAndVerifyClientCert"
        raise RedactableProblem("clients' certificates would not be checked", hint, place=spec.place)
    if spec.min_version > spec.max_version:
        raise RedactableProblem("min_version is above max_version", "lower it, or raise the other", place=spec.place)
    if spec.cipher_suites and spec.max_version != "TLS13" and CIPHER_SUITES.keys().isdisjoint(spec.cipher_suites):
        hint = "list an older suite too, or raise max_version"
        raise RedactableProblem("all of cipher_suites need TLS13", hint, place=spec.place)


def _warn_of_weak_checks(spec: TlsSpec) -> None:
    if spec.client_auth.verifies and not spec.client_ca:
        log.warning("%s: without client_ca_file, any authority that this host trusts vouches for clients", spec.place)
    if spec.client_allowed_sans and not spec.client_auth.verifies:
        log.warning("%s: no authority checks client_allowed_sans, so a client can claim any name", spec.place)


def read_tls(tls: Settings, problems: list[Problem]) -> TlsSpec | None:
    """The section with the contents of its files, or None after adding to `problems`."""
    try:
        spec = TlsSpec(
            cert=_needed_pem(tls, "cert"),
            key=_needed_pem(tls, "key"),
            client_ca=_pem(tls, "client_ca"),
            client_auth=_AUTH_TYPES.get(tls.values.get("client_auth_type", ""), ClientAuth.NONE),
            place=tls.place,
            **tls.pick(*_PLAIN_OPTIONS),
        )
        _check_agreement(spec)
        if spec.client_auth.verifies and tls.pick("client_ca", "client_ca_file"):
            # Left empty, it would let any authority of the host's vouch for clients.
            _needed_pem(tls, "client_ca")
    except Problem as problem:
        problems.append(problem)
        return None
    _warn_of_weak_checks(spec)
    return spec
