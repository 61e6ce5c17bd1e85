"""TLS, passwords and the rate limit, as clients meet them."""

import base64
import contextlib
import http.client
import json
import socket
import ssl
import subprocess

import bcrypt
import pytest

from tests.support.daemon import PATIENCE, get, sh

FILES = {"cert_file": "server.pem", "key_file": "server.key"}


@pytest.fixture
def certificates(tmp_path):
    new = f"cd {tmp_path} && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    sh(f"{new} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign")
    for name, san in (("server", "IP:127.0.0.1"), ("client", "DNS:scraper"), ("stranger", "DNS:other")):
        signed = f"{new} -subj /CN={name} -CA ca.pem -CAkey ca.key -addext subjectAltName={san}"
        sh(f"{signed} -addext basicConstraints=CA:FALSE -keyout {name}.key -out {name}.pem")
    return tmp_path


def test_tls_with_client_certificates_and_passwords(start, certificates):
    hashed = bcrypt.hashpw(b"right", bcrypt.gensalt(4)).decode().replace("$2b$", "$2y$")
    (certificates / "web.yml").write_text(f"""
        tls_server_config:
          cert_file: server.pem
          key_file: server.key
          client_ca_file: ca.pem
          client_auth_type: RequireAndVerifyClientCert
          client_allowed_sans: [scraper]
        basic_auth_users: {{prometheus: "{hashed}"}}
    """)
    daemon = start("{}", top="web_config_file: web.yml")
    port = daemon.port
    # A file that is cut to nothing changes none of what follows.
    for file in (certificates / name for name in ("web.yml", "server.pem", "server.key", "ca.pem")):
        content = file.read_bytes()
        file.write_bytes(b"")
        assert daemon.cli("reload").returncode == 2, file
        file.write_bytes(content)

    def status(client, credentials, path="/metrics"):
        context = ssl.create_default_context(cafile=certificates / "ca.pem")
        if client:
            context.load_cert_chain(certificates / f"{client}.pem", certificates / f"{client}.key")
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
            connection.request("GET", path, headers={"Authorization": b"Basic " + base64.b64encode(credentials)})
            return connection.getresponse().status

    attempts = (b"prometheus:right", b"prometheus:wrong", b"nobody:right", b"", b"prometheus:right")
    assert [status("client", each) for each in attempts] == [200, 401, 401, 401, 200]
    paths = ("/-/healthy", "/-/ready", "/", "/profile/x", "/-/ready/../../metrics")
    assert [status("client", b"", path) for path in paths] == [200, 200, 401, 401, 401]
    for refused in (lambda: status(None, attempts[0]), lambda: status("stranger", attempts[0]), lambda: get(port)):
        with pytest.raises((OSError, http.client.HTTPException)):
            refused()


@pytest.mark.parametrize("wrong_before", [0, 64, 100, 200])
def test_a_flood_of_wrong_passwords_does_not_lock_out_a_known_one(start, tmp_path, wrong_before):
    """The front is stopped while the flood arrives, so it finds all of it waiting, as it does on a busy host."""
    (tmp_path / "web.yml").write_text(f"basic_auth_users: {{a: '{bcrypt.hashpw(b'b', bcrypt.gensalt(10)).decode()}'}}")
    daemon = start("{}", top="web_config_file: web.yml")
    assert get(daemon.port, headers={"Authorization": "Basic YTpi"}).status == 200
    [front] = daemon.fronts()
    passwords = [b"%d" % n for n in range(200)]
    passwords.insert(wrong_before, b"b")
    with contextlib.ExitStack() as stack:
        front.suspend()
        try:
            clients = [stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port))) for _ in passwords]
            for client, password in zip(clients, passwords, strict=True):
                credentials = base64.b64encode(b"a:" + password)
                client.sendall(b"GET / HTTP/1.0\r\nAuthorization: Basic %s\r\n\r\n" % credentials)
        finally:
            front.resume()
        assert clients[wrong_before].recv(12) == b"HTTP/1.1 200"


@pytest.fixture
def with_tls(start, certificates):
    """Gives one daemon these options at each call. Returns a function that tries it with openssl's client."""
    (certificates / "web.yml").write_text("{}")
    daemon = start("{}", top="web_config_file: web.yml")

    def attempt(*options):
        """What the client printed, if its request was answered."""
        command = ["openssl", "s_client", "-ign_eof", "-connect", f"127.0.0.1:{daemon.port}", *options]
        request = "GET /-/healthy HTTP/1.0\r\n\r\n"
        done = subprocess.run(
            command, input=request, capture_output=True, text=True, cwd=certificates, timeout=PATIENCE
        )
        return done.stdout if "Healthy" in done.stdout else ""

    def configure(**options):
        (certificates / "web.yml").write_text(json.dumps({"tls_server_config": options}))
        reloaded = daemon.cli("reload")
        assert reloaded.returncode == 0, reloaded.stderr
        return attempt

    return configure


def test_suites_curves_and_versions(with_tls):
    small, large = "ECDHE-ECDSA-AES128-GCM-SHA256", "ECDHE-ECDSA-AES256-GCM-SHA384"
    suites = ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256"]
    attempt = with_tls(**FILES, cipher_suites=suites, curve_preferences=["CurveP521", "CurveP256"])
    assert f"Cipher is {large}" in attempt("-tls1_2", "-cipher", f"{small}:{large}")
    assert not attempt("-tls1_2", "-cipher", "ECDHE-ECDSA-CHACHA20-POLY1305")
    assert [bool(attempt("-groups", curve)) for curve in ("P-521", "P-256", "X25519")] == [True, True, False]
    old_client = ("-tls1_1", "-cipher", "DEFAULT:@SECLEVEL=0")
    assert not attempt(*old_client)

    with_tls(**FILES, cipher_suites=[*suites, "TLS_AES_128_GCM_SHA256"], prefer_server_cipher_suites=False)
    assert f"Cipher is {small}" in attempt("-tls1_2", "-cipher", f"{small}:{large}")
    assert "Cipher is TLS_AES_128_GCM_SHA256" in attempt("-tls1_3")
    assert not attempt("-tls1_3", "-ciphersuites", "TLS_AES_256_GCM_SHA384")

    with_tls(**FILES, min_version="TLS11", max_version="TLS12")
    assert "TLSv1.1" in attempt(*old_client)
    assert not attempt("-tls1_3")


def test_each_mode_of_client_certificates_with_inline_keys(with_tls, certificates):
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=unsigned"
    sh(f"cd {certificates} && {new} -keyout unsigned.key -out unsigned.pem")
    inline = {"cert": (certificates / "server.pem").read_text(), "key": (certificates / "server.key").read_text()}
    authority = {"client_ca": (certificates / "ca.pem").read_text()}
    clients = {name: ("-cert", f"{name}.pem", "-key", f"{name}.key") for name in ("client", "unsigned")} | {"bare": ()}
    for mode, more, admitted in (
        ("RequestClientCert", {}, {"client", "unsigned", "bare"}),
        ("RequireAnyClientCert", {}, {"client", "unsigned"}),
        ("VerifyClientCertIfGiven", authority, {"client", "bare"}),
        ("VerifyClientCertIfGiven", {}, {"bare"}),
        ("RequireAndVerifyClientCert", authority, {"client"}),
    ):
        attempt = with_tls(**inline, **more, client_auth_type=mode)
        for version in ("-tls1_2", "-tls1_3"):
            assert {name for name, options in clients.items() if attempt(version, *options)} == admitted, mode


def test_the_rate_limit_allows_its_burst(start, tmp_path):
    (tmp_path / "web.yml").write_text("rate_limit: {interval: 1h30m, burst: 3}")
    port = start("{}", top="web_config_file: web.yml").port
    assert [get(port).status for _ in range(5)] == [200, 200, 200, 429, 429]
