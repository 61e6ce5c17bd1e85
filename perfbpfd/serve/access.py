"""Decides who may use the endpoint: TLS, clients' certificates, and passwords."""

from __future__ import annotations

import base64
import hashlib
import logging
import ssl
import threading
from typing import Any

from perfbpfd.base.errors import ConfigError, Problem
from perfbpfd.base.web_spec import WebSpec

_TLS_VERSIONS = {"TLS10": "TLSv1", "TLS11": "TLSv1_1", "TLS12": "TLSv1_2", "TLS13": "TLSv1_3"}
_VERIFY_MODES = {"VerifyClientCertIfGiven": ssl.CERT_OPTIONAL, "RequireAndVerifyClientCert": ssl.CERT_REQUIRED}
# bcrypt uses only this much of a password, and its newer releases refuse more.
_BCRYPT_BYTES = 72
_MOST_WAITING_CHECKS = 24
_MOST_REMEMBERED_HEADERS = 1024

log = logging.getLogger(__name__)


def _unusable(options: str, error: OSError, hint: str) -> ConfigError:
    """The error names the options and not their values, since a web configuration's text is never repeated."""
    return ConfigError([Problem(f"cannot use the web configuration's {options} for TLS: {error.strerror}", hint)])


def _tls_context(web: WebSpec) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion[_TLS_VERSIONS[web.min_version]]
    context.maximum_version = ssl.TLSVersion[_TLS_VERSIONS[web.max_version]]
    try:
        # Without a password, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(web.cert_file, web.key_file, password="")
    except OSError as error:
        hint = "both must be PEM, and the key must belong to the certificate and have no passphrase"
        raise _unusable("cert_file and key_file", error, hint) from None
    if web.client_ca_file:
        try:
            context.load_verify_locations(web.client_ca_file)
        except OSError as error:
            raise _unusable("client_ca_file", error, "it must hold certificates in PEM") from None
        context.verify_mode = _VERIFY_MODES[web.client_auth]
    return context


def _basic_credentials(authorization: str) -> tuple[str, bytes] | None:
    """The user and the password in an Authorization header, or None if it has none."""
    scheme, _, encoded = authorization.partition(" ")
    if scheme.lower() != "basic":
        return None
    try:
        user, _, password = base64.b64decode(encoded, validate=True).partition(b":")
    except ValueError:
        # A client may send anything. It is told that it is unauthorized.
        return None
    return user.decode(errors="replace"), password


class Access:
    """The rules of one web configuration. Making one raises ConfigError if a certificate cannot be used."""

    def __init__(self, web: WebSpec) -> None:
        self.web = web
        self.tls = _tls_context(web) if web.cert_file else None
        self._hashes = dict(web.users)
        # Fingerprints of the Authorization headers that were right, which spare each scrape a slow bcrypt check.
        self._accepted: set[bytes] = set()
        self._hashing = threading.Lock()
        self._room_to_wait = threading.Semaphore(_MOST_WAITING_CHECKS)

    def accepts_peer(self, certificate: dict[str, Any] | None) -> bool:
        """Whether a client's certificate, which TLS has verified, has one of the allowed names."""
        names = {value for _, value in (certificate or {}).get("subjectAltName", ())}
        return not self.web.client_sans or not names.isdisjoint(self.web.client_sans)

    def accepts(self, authorization: str) -> bool | None:
        """Whether an Authorization header lets its client in, or None if too many passwords wait to be checked.

        A header that was right before never waits, so a flood of guesses cannot lock out Prometheus.
        """
        if not self._hashes:
            return True
        fingerprint = hashlib.sha256(authorization.encode(errors="replace")).digest()
        if fingerprint in self._accepted:
            return True
        credentials = _basic_credentials(authorization)
        if credentials is None:
            return False
        if not self._room_to_wait.acquire(blocking=False):
            return None
        try:
            is_right = self._is_right(*credentials)
        finally:
            self._room_to_wait.release()
        if is_right and len(self._accepted) < _MOST_REMEMBERED_HEADERS:
            self._accepted.add(fingerprint)
        return is_right

    def _is_right(self, user: str, password: bytes) -> bool:
        # Imported here, so that a daemon without passwords starts without it.
        import bcrypt

        # An unknown user is checked against another's hash, so that the time taken does not tell who exists.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        try:
            # One hash at a time, so that guessing takes one CPU at most.
            with self._hashing:
                matches = bcrypt.checkpw(password[:_BCRYPT_BYTES], hashed.encode())
        except ValueError:
            # Older releases of bcrypt refuse a password with a NUL. Any other refusal is about the hash.
            if b"\0" not in password:
                log.warning("bcrypt cannot use a hash in basic_auth_users; make it again with: htpasswd -nB USER")
            return False
        return matches and user in self._hashes
