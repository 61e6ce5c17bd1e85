"""Who may use the endpoint: TLS, clients' certificates, and passwords."""

from __future__ import annotations

import base64
import hashlib
import ssl
import threading
from typing import Any

from perfbpfd.base.errors import ConfigError, Place, Problem
from perfbpfd.base.web_spec import WebSpec

_VERSIONS = {"TLS10": "TLSv1", "TLS11": "TLSv1_1", "TLS12": "TLSv1_2", "TLS13": "TLSv1_3"}
_CLIENTS = {"VerifyClientCertIfGiven": ssl.CERT_OPTIONAL, "RequireAndVerifyClientCert": ssl.CERT_REQUIRED}
_BCRYPT_BYTES = 72
_MOST_WAITING = 24


def _context(web: WebSpec) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion[_VERSIONS[web.min_version]]
    context.maximum_version = ssl.TLSVersion[_VERSIONS[web.max_version]]
    file = web.cert_file
    try:
        context.load_cert_chain(web.cert_file, web.key_file, password="")
        if file := web.client_ca_file:
            context.load_verify_locations(file)
            context.verify_mode = _CLIENTS[web.client_auth]
    except OSError as error:
        hint = "it must be PEM, and the key must belong to the certificate and have no passphrase"
        raise ConfigError([Problem(f"cannot use it for TLS: {error.strerror}", hint, place=Place(file))]) from None
    return context


class Access:
    """Raises ConfigError for a certificate that cannot be used."""

    def __init__(self, web: WebSpec) -> None:
        self.web = web
        self.tls = _context(web) if web.cert_file else None
        self._users = dict(web.users)
        self._accepted: set[bytes] = set()
        self._hashing = threading.Lock()
        self._waiting = threading.Semaphore(_MOST_WAITING)

    def accepts_peer(self, certificate: dict[str, Any] | None) -> bool:
        names = {value for _, value in (certificate or {}).get("subjectAltName", ())}
        return not self.web.client_sans or not names.isdisjoint(self.web.client_sans)

    def accepts(self, authorization: str) -> bool | None:
        """None if too many passwords wait to be checked. One that was right before never waits."""
        if not self._users:
            return True
        fingerprint = hashlib.sha256(authorization.encode(errors="replace")).digest()
        if fingerprint in self._accepted:
            return True
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, _, password = base64.b64decode(encoded, validate=True).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != "basic":
            return False
        import bcrypt

        hashed = self._users.get(user.decode(errors="replace"))
        # One hash at a time, so that guessing takes one CPU at most. An unknown user costs the same as a known one.
        if not self._waiting.acquire(blocking=False):
            return None
        try:
            with self._hashing:
                right = bcrypt.checkpw(password[:_BCRYPT_BYTES], (hashed or self.web.users[0][1]).encode())
        except ValueError:
            right = False
        finally:
            self._waiting.release()
        if right and hashed and len(self._accepted) < 1024:
            self._accepted.add(fingerprint)
        return bool(right and hashed)
