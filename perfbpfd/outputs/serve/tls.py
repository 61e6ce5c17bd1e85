"""The TLS context of a web configuration. The daemon makes one to check it, and the front to use it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import ssl
from collections.abc import Iterator

from perfbpfd.base.errors import ConfigError, Place, Problem
from perfbpfd.base.memfd import create_memfd
from perfbpfd.base.web_spec import CIPHER_SUITES, CURVES, TLS_13_SUITES, ClientAuth, Pem, TlsSpec

_VERSIONS = {"TLS10": "TLSv1", "TLS11": "TLSv1_1", "TLS12": "TLSv1_2", "TLS13": "TLSv1_3"}
# SSL_CTRL_SET_GROUPS_LIST, which OpenSSL has only as a macro's argument.
_SET_CURVES = 92
_NO_SUCH_SUITES = "this host's OpenSSL has none of them; list others"
_ACCEPT_ANY_CERTIFICATE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 1)


def _unusable(options: str, cause: str | None, hint: str, place: Place) -> ConfigError:
    """The error names the options and not their values, since a web configuration's text is never repeated."""
    return ConfigError([Problem(f"cannot use the web configuration's {options} for TLS: {cause}", hint, place=place)])


@contextlib.contextmanager
def _as_file(pem: Pem) -> Iterator[str]:
    """A path with this content, since Python loads keys only from files. Nothing is written to a disk."""
    with open(create_memfd("pem"), "wb") as file:
        file.write(pem.content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _load_own_certificate(context: ssl.SSLContext, spec: TlsSpec) -> None:
    try:
        with _as_file(spec.cert) as cert, _as_file(spec.key) as key:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        hint = "both must be PEM, and the key must belong to the certificate and have no passphrase"
        raise _unusable(f"{spec.cert.option} and {spec.key.option}", error.strerror, hint, spec.cert.place) from None


def _set_client_auth(context: ssl.SSLContext, spec: TlsSpec) -> None:
    context.verify_mode = ssl.CERT_REQUIRED if spec.client_auth.requires else ssl.CERT_OPTIONAL
    if not spec.client_auth.verifies:
        return
    if authority := spec.client_ca:
        try:
            with _as_file(authority) as path:
                context.load_verify_locations(path)
        except OSError as error:
            hint = "it must hold certificates in PEM"
            raise _unusable(authority.option, error.strerror, hint, authority.place) from None
    elif os.path.isfile(hosts_authorities := ssl.get_default_verify_paths().openssl_cafile):
        context.load_verify_locations(hosts_authorities)


def _set_versions_and_suites(context: ssl.SSLContext, spec: TlsSpec) -> None:
    older = [CIPHER_SUITES[name] for name in spec.cipher_suites if name in CIPHER_SUITES]
    context.minimum_version = ssl.TLSVersion[
        _VERSIONS["TLS13" if spec.cipher_suites and not older else spec.min_version]
    ]
    context.maximum_version = ssl.TLSVersion[_VERSIONS[spec.max_version]]
    if context.minimum_version < ssl.TLSVersion.TLSv1_2:
        # OpenSSL speaks those versions only at its lowest level of security, and Python's suites are all too new.
        older = [*(older or (name for name in CIPHER_SUITES.values() if name.startswith("ECDHE"))), "@SECLEVEL=0"]
    try:
        if older:
            context.set_ciphers(":".join(older))
    except ssl.SSLError:
        raise _unusable("cipher_suites", "they are refused", _NO_SUCH_SUITES, spec.place) from None
    if not spec.prefer_server_cipher_suites:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE


def tls_context(spec: TlsSpec) -> ssl.SSLContext:
    """A context with the settings that Python offers. Raises ConfigError if one or a certificate cannot be used."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_own_certificate(context, spec)
    _set_versions_and_suites(context, spec)
    if spec.client_auth is not ClientAuth.NONE:
        _set_client_auth(context, spec)
    return context


@functools.cache
def _openssl() -> ctypes.CDLL:
    """The very OpenSSL that Python's module is linked with. This opens no file, since that is loaded already."""
    return ctypes.CDLL(getattr(ssl._ssl, "__file__", None))  # type: ignore[attr-defined]


def _accepts_any_certificate(spec: TlsSpec) -> bool:
    return spec.client_auth is not ClientAuth.NONE and not spec.client_auth.verifies


def set_what_python_lacks(ssl_ctx: ctypes.c_void_p, spec: TlsSpec) -> None:
    """Give an SSL_CTX of OpenSSL's the settings that Python's ssl module does not offer. Raises ConfigError."""
    suites = ":".join(name for name in spec.cipher_suites if name in TLS_13_SUITES).encode()
    if suites and not _openssl().SSL_CTX_set_ciphersuites(ssl_ctx, suites):
        raise _unusable("cipher_suites", "they are refused", _NO_SUCH_SUITES, spec.place)
    curves = ":".join(dict.fromkeys(CURVES[name] for name in spec.curve_preferences)).encode()
    if curves and not _openssl().SSL_CTX_ctrl(ssl_ctx, _SET_CURVES, ctypes.c_long(), curves):
        raise _unusable("curve_preferences", "they are refused", "this host's OpenSSL lacks one of them", spec.place)
    if _accepts_any_certificate(spec):
        _openssl().SSL_CTX_set_cert_verify_callback(ssl_ctx, _ACCEPT_ANY_CERTIFICATE, None)


def check_tls(spec: TlsSpec) -> None:
    """Raises ConfigError if the front could not use these settings. What Python lacks is tried on a spare SSL_CTX."""
    tls_context(spec)
    if spec.curve_preferences or set(spec.cipher_suites) & set(TLS_13_SUITES) or _accepts_any_certificate(spec):
        openssl = _openssl()
        if not hasattr(openssl, "SSL_CTX_new"):
            raise _unusable("options", "this Python hides its OpenSSL", "use the distribution's Python", spec.place)
        openssl.SSL_CTX_new.restype = openssl.TLS_server_method.restype = ctypes.c_void_p
        spare = ctypes.c_void_p(openssl.SSL_CTX_new(ctypes.c_void_p(openssl.TLS_server_method())))
        try:
            set_what_python_lacks(spare, spec)
        finally:
            openssl.SSL_CTX_free(spare)
