"""Who may use the endpoint, as config/ reads it and serve/ enforces it."""

from __future__ import annotations

from dataclasses import field

from perfbpfd.base.frozen import frozen


@frozen
class WebSpec:
    """The contents of a web configuration file in Prometheus's format."""

    cert_file: str = ""
    key_file: str = ""
    client_ca_file: str = ""
    client_auth: str = "NoClientCert"
    client_sans: tuple[str, ...] = ()
    min_version: str = "TLS12"
    max_version: str = "TLS13"
    # Each user's name and the bcrypt hash of the password.
    users: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    headers: tuple[tuple[str, str], ...] = ()
