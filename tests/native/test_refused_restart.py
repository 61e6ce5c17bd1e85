"""A daemon that restarts into a wrong configuration leaves the store alone, and waits for a good one."""

import base64
import contextlib
import http.client
import json
import signal
import socket

import bcrypt
import pytest

from tests.support.daemon import PATIENCE, get, wait_for
from tests.support.metrics import Metrics
from tests.support.workloads import run

PROBE = 'calls: {uprobe: "TARGET:call", labels: [arg0]}'
GOOD_RELOAD = "config_last_reload_successful"
USERS = f"basic_auth_users: {{a: '{bcrypt.hashpw(b'b', bcrypt.gensalt(4)).decode()}'}}"
PASSWORD = {"Authorization": "Basic " + base64.b64encode(b"a:b").decode()}


@pytest.fixture
def stored(keeper, configure, target):
    """The names of what a daemon has left that counted 3 calls."""
    with keeper.start(configure(PROBE)):
        run(target, "count", 3)
    keeper.catch_up()
    return dict(keeper.stored)


def scrape(port, headers=None):
    response = get(port, headers=headers)
    assert response.status == 200
    return Metrics(response.body.decode())


def assert_only_the_refusal_shows(metrics):
    assert [name for name in metrics.samples if not name.startswith("process_")] == [GOOD_RELOAD]
    assert metrics.value(GOOD_RELOAD) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_each_kind_of_mistake_costs_no_hit(keeper, stored, configure, target, tmp_path):
    (tmp_path / "web.yml").write_text("tls_server_config: {cert: none, key: none}")
    mistakes = {
        "perfbpfd.yaml:": "probes: [",
        "labels?": configure(PROBE.replace("labels", "lables")),
        "web.yml": configure(PROBE, top="web_config_file: web.yml"),
        "cannot write the event log": configure(PROBE).replace("stdout", "/nowhere/log"),
        "misspelt": configure(PROBE + '\nvital: {uprobe: "TARGET:misspelt", required: true}'),
    }
    for cause, config in mistakes.items():
        with keeper.start(config) as daemon:
            run(target, "count", 2)
            assert cause in daemon.log and "mend the configuration and reload" in daemon.log
            assert keeper.notices[-1].startswith("READY=1\nSTATUS=the configuration was refused")
            assert_only_the_refusal_shows(daemon.scrape())
            assert get(daemon.port, "/-/ready").status == 503
        keeper.catch_up()
        assert keeper.stored == stored
    with keeper.start(configure(PROBE)) as daemon:
        assert daemon.scrape().value("calls_total") == 3 + 2 * len(mistakes)


def test_it_says_so_until_a_good_reload(keeper, stored, configure, target):
    with keeper.start("probes: [", env={"WATCHDOG_USEC": "200000"}) as daemon:
        keeper.notices.clear()
        wait_for(lambda: keeper.notices.count("WATCHDOG=1") > 1)
        assert daemon.reload(configure(PROBE.replace("labels", "lables"))).returncode == 2
        status, as_json = daemon.cli("status"), daemon.cli("status", "--json")
        assert (status.returncode, as_json.returncode) == (1, 1)
        assert "lables" in status.stdout and json.loads(as_json.stdout)["refused"] == status.stdout.strip()
        run(target, "count", 2)

        assert daemon.reload(configure(PROBE)).returncode == 0
        run(target, "count", 1)
        metrics = daemon.scrape()
        assert (metrics.by("calls_total", "arg0"), metrics.value(GOOD_RELOAD)) == ({"0": 3, "1": 2, "2": 1}, 1)
        assert (daemon.cli("status").returncode, get(daemon.port, "/-/ready").status) == (0, 200)
        assert "STATUS=1 of 1 probes attached" in keeper.notices


def test_no_request_gets_past_the_password(keeper, stored, configure, tmp_path):
    (tmp_path / "web.yml").write_text(USERS.replace("users", "user"))
    with keeper.start(configure(PROBE, top="web_config_file: web.yml")) as daemon:
        early = http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=PATIENCE)
        with contextlib.closing(early):
            # The front accepts clients in order, so it has this one when it has answered the next.
            early.connect()
            assert_only_the_refusal_shows(daemon.scrape())
            (tmp_path / "web.yml").write_text(USERS)
            daemon.process.send_signal(signal.SIGHUP)
            daemon.wait_for_log("reloaded: ")
            with contextlib.suppress(ConnectionError):
                early.request("GET", "/metrics")
                assert b"calls_total" not in early.getresponse().read()
        assert get(daemon.port).status == 401
        assert scrape(daemon.port, PASSWORD).value("calls_total") == 3


def test_it_keeps_to_the_address_and_password_that_it_can_read(keeper, stored, configure, tmp_path):
    (tmp_path / "web.yml").write_text(USERS)
    first, second = free_port(), free_port()
    wrong = configure("calls: {}", top=f"listen: 127.0.0.1:{first}\nweb_config_file: web.yml")
    with keeper.start(wrong, "--watch-config") as daemon:
        assert get(first).status == 401
        assert_only_the_refusal_shows(scrape(first, PASSWORD))
        daemon.write(configure(PROBE, top=f"listen: 127.0.0.1:{second}"))
        daemon.wait_for_log("reloaded: ")
        assert scrape(second).value("calls_total") == 3
        with pytest.raises(ConnectionRefusedError):
            get(first)


def test_the_same_port_is_free_at_once_for_another_address(keeper, stored, configure):
    port = free_port()
    with keeper.start(configure("calls: {}", top=f"listen: 127.0.0.1:{port}")) as daemon:
        assert daemon.reload(configure(PROBE, top=f"listen: '[::ffff:127.0.0.1]:{port}'")).returncode == 0
        assert scrape(port).value("calls_total") == 3


def test_it_waits_for_an_address_that_is_in_use(keeper, stored, configure):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        daemon = keeper.start(configure(PROBE, top=f"listen: 127.0.0.1:{port}"))
        assert "stop what uses the port" in daemon.cli("status").stdout
        assert keeper.stored == stored
    with daemon:
        assert daemon.cli("reload").returncode == 0
        assert scrape(port).value("calls_total") == 3


def test_with_nothing_stored_it_exits(keeper):
    assert keeper.start("probes: [", wait=False).process.wait(PATIENCE) == 2
