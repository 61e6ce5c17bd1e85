"""Decides who may use the endpoint: clients' certificates, passwords, and the rate of requests."""

from __future__ import annotations

import asyncio
import base64
import ctypes
import ipaddress
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from perfbpfd.base.web_spec import WebSpec
from perfbpfd.outputs.serve.tls import set_what_python_lacks, tls_context

# bcrypt uses only this much of a password, and its newer releases refuse more.
_BCRYPT_BYTES = 72
_MOST_WAITING_CHECKS = 24
_MOST_REMEMBERED_HEADERS = 1024

log = logging.getLogger(__name__)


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


def _names_in(certificate: dict[str, Any]) -> set[str]:
    """Its alternative names. An IPv6 address is there in its short form too, as Prometheus's exporters spell it."""
    pairs = certificate.get("subjectAltName", ())
    addresses = [value.strip() for kind, value in pairs if kind == "IP Address" and ":" in value]
    return {value for _, value in pairs} | {str(ipaddress.ip_address(address)) for address in addresses}


class Access:
    """The rules of one web configuration."""

    def __init__(self, web: WebSpec) -> None:
        self.web = web
        self.tls = tls_context(web.tls) if web.tls else None
        self._hashes = dict(web.users)
        if self._hashes:
            # Imported here, so that a front without passwords does without their memory.
            import hashlib

            import bcrypt

            self._check_password, self._sha256 = bcrypt.checkpw, hashlib.sha256
        # Fingerprints of the Authorization headers that were right, which spare each scrape a slow bcrypt check.
        self._accepted: set[bytes] = set()
        # One hash at a time, so that guessing takes one CPU at most.
        self._hasher = ThreadPoolExecutor(max_workers=1)
        self._waiting_checks = 0
        # How many requests the rate limit allowed at that time.
        self._allowance, self._allowance_time = float("inf"), time.monotonic()

    def complete_tls(self) -> None:
        """Set what Python does not offer. This relies on CPython's private layout, so it is for a confined process."""
        if self.web.tls:
            # The SSL_CTX is the first member of a PySSLContext.
            set_what_python_lacks(ctypes.c_void_p.from_address(id(self.tls) + object.__basicsize__), self.web.tls)

    def accepts_peer(self, certificate: dict[str, Any] | None) -> bool:
        """Whether a client's certificate, which TLS has accepted, has one of the allowed names."""
        allowed = self.web.tls.client_allowed_sans if self.web.tls else ()
        return not allowed or not _names_in(certificate or {}).isdisjoint(allowed)

    def is_within_rate(self) -> bool:
        """Count a request against `rate_limit`, which all clients share."""
        limit, now = self.web.rate_limit, time.monotonic()
        if limit is None:
            return True
        allowance = min(self._allowance + (now - self._allowance_time) / limit.interval, limit.burst)
        is_allowed = allowance >= 1
        self._allowance, self._allowance_time = (allowance - 1 if is_allowed else allowance), now
        return is_allowed

    async def accepts(self, authorization: str) -> bool | None:
        """Whether an Authorization header lets its client in, or None if too many passwords wait to be checked.

        A header that was right before never waits, so a flood of guesses cannot lock out Prometheus.
        """
        if not self._hashes:
            return True
        fingerprint = self._sha256(authorization.encode(errors="replace")).digest()
        if fingerprint in self._accepted:
            return True
        credentials = _basic_credentials(authorization)
        if credentials is None:
            return False
        if self._waiting_checks >= _MOST_WAITING_CHECKS:
            return None
        self._waiting_checks += 1
        try:
            is_right = await asyncio.get_running_loop().run_in_executor(self._hasher, self._is_right, *credentials)
        finally:
            self._waiting_checks -= 1
        if is_right and len(self._accepted) < _MOST_REMEMBERED_HEADERS:
            self._accepted.add(fingerprint)
        return is_right

    def _is_right(self, user: str, password: bytes) -> bool:
        # An unknown user is checked against another's hash, so that the time taken does not tell who exists.
        hashed = self._hashes.get(user) or next(iter(self._hashes.values()))
        try:
            matches = self._check_password(password[:_BCRYPT_BYTES], hashed.encode())
        except ValueError:
            # Older releases of bcrypt refuse a password with a NUL. Any other refusal is about the hash.
            if b"\0" not in password:
                log.warning("bcrypt cannot use a hash in basic_auth_users; make it again with: htpasswd -nB USER")
            return False
        return matches and user in self._hashes
