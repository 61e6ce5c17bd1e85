"""The TLS context of a web configuration. The daemon makes one to check it, and the front to use it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import ssl
from collections.abc import Iterator

from perfbpfd.base.errors import ConfigError, Place, Problem
from perfbpfd.base.web_spec import CIPHER_SUITES, CURVES, TLS_13_SUITES, ClientAuth, Pem, TlsSpec

_VERSIONS = {"TLS10": "TLSv1", "TLS11": "TLSv1_1", "TLS12": "TLSv1_2", "TLS13": "TLSv1_3"}
# SSL_CTRL_SET_GROUPS_LIST, which OpenSSL has only as a macro's argument.
_SET_CURVES = 92
_ACCEPT_ANY_CERTIFICATE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(lambda *_: 1)


def _unusable(options: str, cause: str | None, hint: str, place: Place) -> ConfigError:
    """The error names the options and not their values, since a web configuration's text is never repeated."""
    return ConfigError([Problem(f"cannot use the web configuration's {options} for TLS: {cause}", hint, place=place)])


@contextlib.contextmanager
def _as_file(pem: Pem) -> Iterator[str]:
    """A path with this content, since Python loads keys only from files. Nothing is written to a disk."""
    with open(os.memfd_create("pem"), "wb") as file:
        file.write(pem.content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _call_openssl(context: ssl.SSLContext, option: str, place: Place, function: str, *arguments: object) -> int:
    """Call a function on the context's SSL_CTX, for a setting that Python's ssl module does not offer."""
    try:
        # Looking in the module finds the very OpenSSL that it is linked with.
        call = getattr(ctypes.CDLL(getattr(ssl._ssl, "__file__", None)), function)  # type: ignore[attr-defined]
    except AttributeError:
        raise _unusable(option, "this Python hides its OpenSSL", "use the distribution's Python", place) from None
    # The pointer is the first member of CPython's PySSLContext.
    return int(call(ctypes.c_void_p.from_address(id(context) + object.__basicsize__), *arguments))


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
        function = "SSL_CTX_set_cert_verify_callback"
        _call_openssl(context, "client_auth_type", spec.place, function, _ACCEPT_ANY_CERTIFICATE, None)
    elif authority := spec.client_ca:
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
    newer = [name for name in spec.cipher_suites if name in TLS_13_SUITES]
    context.minimum_version = ssl.TLSVersion[_VERSIONS["TLS13" if newer and not older else spec.min_version]]
    context.maximum_version = ssl.TLSVersion[_VERSIONS[spec.max_version]]
    if context.minimum_version < ssl.TLSVersion.TLSv1_2:
        # OpenSSL speaks those versions only at its lowest level of security, and Python's suites are all too new.
        older = [*(older or (name for name in CIPHER_SUITES.values() if name.startswith("ECDHE"))), "@SECLEVEL=0"]
    hint = "this host's OpenSSL has none of them; list others"
    try:
        if older:
            context.set_ciphers(":".join(older))
    except ssl.SSLError:
        raise _unusable("cipher_suites", "they are refused", hint, spec.place) from None
    names = ":".join(newer).encode()
    if newer and not _call_openssl(context, "cipher_suites", spec.place, "SSL_CTX_set_ciphersuites", names):
        raise _unusable("cipher_suites", "they are refused", hint, spec.place)
    if not spec.prefer_server_cipher_suites:
        context.options &= ~ssl.OP_CIPHER_SERVER_PREFERENCE


def _set_curves(context: ssl.SSLContext, spec: TlsSpec) -> None:
    names = ":".join(dict.fromkeys(CURVES[name] for name in spec.curve_preferences)).encode()
    if not _call_openssl(context, "curve_preferences", spec.place, "SSL_CTX_ctrl", _SET_CURVES, ctypes.c_long(), names):
        raise _unusable("curve_preferences", "they are refused", "this host's OpenSSL lacks one of them", spec.place)


def tls_context(spec: TlsSpec) -> ssl.SSLContext:
    """Raises ConfigError if a certificate or a setting cannot be used."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _load_own_certificate(context, spec)
    _set_versions_and_suites(context, spec)
    if spec.curve_preferences:
        _set_curves(context, spec)
    if spec.client_auth is not ClientAuth.NONE:
        _set_client_auth(context, spec)
    return context
