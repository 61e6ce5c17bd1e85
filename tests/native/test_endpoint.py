"""HTTP and the status page."""

import contextlib
import gzip
import http.client
import socket

from perfbpfd.outputs.serve.messages import MAX_CONNECTIONS
from tests.support.browser import Browser
from tests.support.daemon import get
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


def test_it_is_ready_only_while_a_probe_can_run(start):
    daemon = start('calls: {uprobe: "TARGET:no_such_function"}')
    assert [get(daemon.port, path).status for path in ("/-/ready", "/-/healthy", "/metrics")] == [503, 200, 200]
    assert daemon.reload(daemon.config.read_text().replace("no_such_function", "call")).returncode == 0
    assert get(daemon.port, "/-/ready").status == 200


def test_a_client_that_shuts_its_side_after_asking_is_answered(start):
    with socket.create_connection(("127.0.0.1", start('calls: {uprobe: "TARGET:call"}').port), 60) as client:
        client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        client.shutdown(socket.SHUT_WR)
        assert b"\nperfbpfd_calls_total 0\n" in client.makefile("rb").read()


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
