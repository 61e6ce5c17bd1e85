"""HTTP, TLS, passwords and the status page."""

import base64
import contextlib
import gzip
import http.client
import socket
import ssl

import bcrypt
import pytest

from perfbpfd.serve.http import MAX_CONNECTIONS
from tests.support.browser import Browser
from tests.support.daemon import get, sh
from tests.support.workloads import run


def test_routes_and_formats(start):
    port = start('calls: {uprobe: "TARGET:call"}').port
    assert [get(port, path).status for path in ("/-/healthy", "/-/ready", "/", "/events", "/metrics?x=1")] == [
        200,
        200,
        200,
        404,
        200,
    ]
    packed = get(port, headers={"Accept-Encoding": "gzip", "Accept": "application/openmetrics-text"})
    assert packed.headers["Content-Type"].startswith("application/openmetrics-text")
    assert gzip.decompress(packed.body).endswith(b"\n# EOF\n")
    assert b"\nperfbpfd_calls_total 0\n" in get(port, headers={"Accept-Encoding": "gzip;q=0"}).body
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as kept:
        for method, status in (("HEAD", 200), ("GET", 200), ("POST", 405)):
            kept.request(method, "/metrics")
            response = kept.getresponse()
            assert (response.status, bool(response.read())) == (status, method != "HEAD")


def test_ipv6(start):
    assert get(start("{}", "--listen", "[::1]:0").port, host="::1").status == 200


def test_slow_many_and_oversized_clients_do_not_stall_it(start):
    port = start("{}").port
    with contextlib.ExitStack() as stack:
        slow = [
            stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(2 * MAX_CONNECTIONS)
        ]
        slow[-1].sendall(b"GET /metrics HTTP/1.1\r\nHo")
        assert get(port).status == 200
        assert slow[0].recv(1) == b""
        slow[-2].sendall(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 17000)
        assert slow[-2].recv(12) == b"HTTP/1.1 431"
        slow[-3].sendall(b"\x16\x03\x01 no request\r\n\r\n")
        assert b"400" in slow[-3].makefile("rb").read()
        assert slow[-1].recv(1) == b""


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
    port = start("{}", top="web_config_file: web.yml").port

    def status(client, credentials):
        context = ssl.create_default_context(cafile=certificates / "ca.pem")
        if client:
            context.load_cert_chain(certificates / f"{client}.pem", certificates / f"{client}.key")
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port, context=context)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": b"Basic " + base64.b64encode(credentials)})
            return connection.getresponse().status

    attempts = (b"prometheus:right", b"prometheus:wrong", b"nobody:right", b"", b"prometheus:right")
    assert [status("client", each) for each in attempts] == [200, 401, 401, 401, 200]
    for refused in (lambda: status(None, attempts[0]), lambda: status("stranger", attempts[0]), lambda: get(port)):
        with pytest.raises((OSError, http.client.HTTPException)):
            refused()


def test_a_flood_of_wrong_passwords_does_not_lock_out_a_known_one(start, tmp_path):
    (tmp_path / "web.yml").write_text(f"basic_auth_users: {{a: '{bcrypt.hashpw(b'b', bcrypt.gensalt(10)).decode()}'}}")
    port, right = start("{}", top="web_config_file: web.yml").port, {"Authorization": "Basic YTpi"}
    assert get(port, headers=right).status == 200
    with contextlib.ExitStack() as stack:
        for n in range(400):
            wrong = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            wrong.sendall(b"GET / HTTP/1.1\r\nAuthorization: Basic %s\r\n\r\n" % base64.b64encode(b"a:%d" % n))
        assert get(port, headers=right).status == 200


def test_the_status_page_in_a_browser_keeps_markup_as_text(start, target, tmp_path):
    daemon = start("""
        sizes: {uprobe: "TARGET:call", labels: [comm], histogram: {value: arg0, unit: bytes}, help: <script>x</script>}
        broken: {uprobe: "TARGET:<b>"}
    """)
    run(target, "name", "<img src=x>&lt;", "count", 1234)
    with Browser(tmp_path) as browser:
        browser.open(f"http://127.0.0.1:{daemon.port}/")
        page = browser.evaluate("document.documentElement.outerHTML")
    assert "<td>comm=&lt;img src=x&gt;&amp;lt;</td><td>1,234</td>" in page
    assert "no function &lt;b&gt;" in page
    assert 'class="histogram"' in page
    assert not any(text in page for text in ("<img", "<script", "<b>", "http://", "https://"))
