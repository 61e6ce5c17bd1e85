"""Every bundled probe, as it ships, triggered a known number of times.

One daemon runs them all, unfiltered. Each test acts in a unit of its own, so the labels set its work apart.
That daemon is slow to start in a guest, so it also serves the tests of monitoring/, at the end.
"""

import contextlib
import json
import re
import signal
import socket
from pathlib import Path

import pytest

from perfbpfd.catalog import bundled
from tests.support.daemon import Daemon, sh, wait_for
from tests.support.kernel import block_softirqs
from tests.support.prometheus import MONITORING, Prometheus
from tests.support.stage import Stage


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.fixture(scope="module")
def daemon(stage, tmp_path_factory):
    # ext4 is there from the start, and xfs comes later.
    stage.file_on("ext4")
    config = f"{{event_log: stdout, inventory: false, include: [{', '.join(bundled())}]}}"
    with Daemon(tmp_path_factory.mktemp("catalog"), config) as daemon:
        yield daemon
        metrics = daemon.scrape()
    for book in ("lost", "overflow", "events_lost"):
        assert [sample for sample in metrics.select(f"probe_{book}_total") if sample[1]] == [], "a test lost hits"


@pytest.fixture(scope="module")
def xfs_file(daemon, stage):
    """A path on xfs, whose module is loaded only now, while its probe waits for it."""
    if not Path("/sys/module/xfs").exists():
        assert daemon.scrape().state("xfs_duration") == ("waiting", "module")
    path = stage.file_on("xfs")
    daemon.wait_for_log('probe "xfs_duration": attached')
    return path


def growth(before, after):
    return {key: value - before.get(key, 0) for key, value in after.items() if value != before.get(key, 0)}


def all_events(daemon, metrics, probe):
    """The probe's events, once the log has one for each hit that this scrape shows."""
    return daemon.events(probe, metrics.value("probe_recorded_total", probe=probe))


def test_no_bundled_probe_lacks_a_test():
    assert [name for name in bundled() if f"test_{name}" not in globals()] == []


def test_all_attach_without_a_warning(daemon):
    states = daemon.scrape().by("probe_state", "probe", "state")
    assert {probe for probe, state in states if state == "attached"} >= bundled().keys() - {"xfs_duration"}, daemon.log
    assert not [line for line in daemon.log.splitlines() if "warning" in line and "xfs_duration" not in line]


def test_xfs_duration(daemon, stage, xfs_file):
    stage.act("xfs", "files", 10, xfs_file)
    counts = daemon.scrape().by("xfs_duration_seconds_count", "operation", unit="xfs.service")
    assert counts == {"open": 1, "write": 20, "sync": 30, "read": 40}, daemon.log


def test_ext4_duration(daemon, stage):
    stage.act("ext4", "files", 10, stage.file_on("ext4"))
    counts = daemon.scrape().by("ext4_duration_seconds_count", "operation", unit="ext4.service")
    assert counts == {"open": 1, "write": 20, "sync": 30, "read": 40}


def test_fsync_duration(daemon, stage):
    stage.act("syncer", "files", 10, stage.file_on("ext4"))
    metrics = daemon.scrape()
    assert metrics.by("fsync_duration_seconds_count", "syscall", unit="syncer.service") == {
        "fsync": 20,
        "fdatasync": 10,
    }
    inside = metrics.value("ext4_duration_seconds_sum", unit="syncer.service", operation="sync")
    assert metrics.value("fsync_duration_seconds_sum", unit="syncer.service") > inside > 0


def test_forks(daemon, stage):
    stage.act("forker", "forks", 100)
    assert daemon.scrape().value("forks_total", unit="forker.service") == 100


def test_execs(daemon, stage):
    stage.act("launcher", "execs", 20)
    assert daemon.scrape().value("execs_total", unit="launcher.service") == 20


def test_fault_signals(daemon, stage):
    stage.act("crasher", "crashes", 10)
    metrics = daemon.scrape()
    signals = metrics.by("fault_signals_total", "signal", comm="catalog", unit="crasher.service")
    assert signals == {"SIGSEGV": 10, "SIGABRT": 1}
    assert metrics.value("fault_signals_total", unit="bystander.service") is None, "the sender is not the victim"
    events = all_events(daemon, metrics, "fault_signals")
    assert len({event["pid"] for event in events if event["unit"] == "crasher.service"}) == 11


def test_failed_opens(daemon, stage):
    stage.act("opener", "missing_files", 100)
    assert daemon.scrape().by("failed_opens_total", "error", unit="opener.service") == {"ENOENT": 100}


def test_syscall_errors(daemon, stage):
    stage.act("closer", "bad_closes", 100)
    errors = daemon.scrape().by("syscall_errors_total", "syscall", "error", unit="closer.service")
    assert errors == {("close", "EBADF"): 100}


def test_block_io_duration(daemon, stage):
    def counts():
        return daemon.scrape().by("block_io_duration_seconds_count", "operation", device=Path(stage.device).name)

    before = counts()
    stage.act("disk", "direct_io", 100, stage.device)
    assert growth(before, counts()) == {"read": 100, "write": 10, "flush": 10}


def test_softirq_duration(daemon, stage):
    def both():
        while True:
            first, ours = block_softirqs(), daemon.scrape().value("softirq_duration_seconds_count", kind="block")
            if first == block_softirqs():
                return {"kernel": first, "probe": ours or 0}

    before = both()
    # A loop device completes each request in a softirq.
    stage.act("disk", "direct_io", 100, stage.device)
    grown = growth(before, both())
    assert grown["probe"] == grown["kernel"] >= 100


def test_page_cache_adds(daemon, stage):
    stage.act("reader", "cache_misses", 100, stage.device)
    assert daemon.scrape().value("page_cache_adds_total", unit="reader.service") == 100


def test_reclaim_stall(daemon, stage):
    stage.act("squeezed", "reclaims", 5, stage.device)
    assert daemon.scrape().by("reclaim_stall_seconds_count", "shortage", unit="squeezed.service") == {"cgroup": 5}


def test_oom_kills(daemon, stage):
    stage.act("hungry", "ooms", 3)
    assert stage.statistic("hungry", "memory.events", "oom_kill") == 3
    metrics = daemon.scrape()
    assert metrics.by("oom_kills_total", "comm", unit="hungry.service") == {"victim": 3}
    events = all_events(daemon, metrics, "oom_kills")
    told = [(event["comm"], event["cgroup"], event["constraint"]) for event in events if "hungry" in event["cgroup"]]
    assert told == [("victim", "/catalog.slice/hungry.service", "MEMCG")] * 3


def test_cpu_throttle_duration(daemon, stage):
    stage.act("spinner", "spin", 15)
    sums = daemon.scrape().by("cpu_throttle_duration_seconds_sum", "cgroup", unit="spinner.service")
    kernels = stage.statistic("spinner", "cpu.stat", "throttled_usec") / 1e6
    assert kernels > 0.1
    assert sums == {"/catalog.slice/spinner.service": pytest.approx(kernels, rel=0.05)}


def test_runqueue_wait(daemon, stage):
    stage.act("sleeper", "sleeps", 100)
    # Joining the unit and exiting may sleep too.
    assert 100 <= daemon.scrape().value("runqueue_wait_seconds_count", unit="sleeper.service") <= 110


def test_tcp_retransmits(daemon, stage):
    sent_again = int(stage.act("caller", "retransmits", 10))
    assert daemon.scrape().value("tcp_retransmits_total", unit="caller.service") == sent_again >= 10


def test_tcp_resets_received(daemon, stage):
    stage.act("refused", "refusals", 20)
    assert daemon.scrape().by("tcp_resets_received_total", "state", unit="refused.service") == {"connecting": 20}


def test_tcp_accept_wait(daemon, stage):
    stage.act("server", "late_accepts", 10)
    metrics = daemon.scrape()
    assert metrics.by("tcp_accept_wait_seconds_count", "port", unit="server.service") == {"19436": 10}
    assert metrics.value("tcp_accept_wait_seconds_bucket", unit="server.service", le="0.025") == 0
    assert "pending" not in metrics.books("tcp_accept_wait"), "the connection that nobody accepted must not linger"


def test_packet_drops(daemon, stage):
    def counts():
        return daemon.scrape().by("packet_drops_total", "protocol", reason="NO_SOCKET")

    before = counts()
    stage.act("stray", "stray_datagrams", 100)
    assert growth(before, counts()) == {"ipv4": 100}


def test_udp_receive_drops(daemon, stage):
    received = int(stage.act("flooded", "flood", 100))
    assert received < 100
    drops = daemon.scrape().by("udp_receive_drops_total", "port", unit="flooded.service")
    assert drops == {"ephemeral": 100 - received}


def test_module_loads(daemon):
    before = daemon.scrape().value("module_loads_total", module="dummy") or 0
    sh("for round in 1 2 3; do modprobe dummy numdummies=0 && rmmod dummy || exit; done")
    metrics = daemon.scrape()
    assert metrics.value("module_loads_total", module="dummy") == before + 3
    events = all_events(daemon, metrics, "module_loads")
    assert [event["comm"] for event in events if event["module"] == "dummy"] == ["modprobe"] * (before + 3)


@pytest.mark.one_kernel(1)
def test_promtool_has_no_complaint(daemon, tmp_path):
    (tmp_path / "scrape").write_text(daemon.scrape().text)
    assert sh(f"promtool check metrics <{tmp_path}/scrape 2>&1") == ""


# A real Prometheus, with the files of monitoring/, against that daemon and a troubled one.

TROUBLED = """
    inventory: false
    include: [forks, oom_kills]
    probes:
      absent: {tracepoint: "sched:no_such_event"}
      lossy: {syscall: close, filter: comm == "catalog", sum: arg0.as(s32)}
      crowded: {syscall: close, filter: comm == "catalog", labels: [pid], max_series: 1, events: [pid], ring_pages: 1}
"""


def trigger_all_but_oom(stage):
    for step in ("forks", "execs", "crashes", "missing_files", "bad_closes", "sleeps", "refusals", "late_accepts"):
        stage.act("busy", step, 2)
    for step, count in ("retransmits", 1), ("spin", 4), ("stray_datagrams", 1), ("flood", 10):
        stage.act("busy", step, count)
    for kind in ("ext4", "xfs"):
        stage.act("busy", "files", 1, stage.file_on(kind))
    stage.act("busy", "reclaims", 1, stage.device)


@pytest.fixture(scope="class")
def fleet(daemon, stage, xfs_file, tmp_path_factory):
    """Prometheus and its targets' addresses, once every probe has fired and every kind of trouble has come.

    It ends with the class, because its calls to the dead port would count in the other tests.
    """
    folder = tmp_path_factory.mktemp
    with contextlib.ExitStack() as stack:
        troubled = stack.enter_context(Daemon(folder("troubled"), TROUBLED, wait=False))
        # A port of ours on which nothing listens stands for a daemon that is down.
        dead = stack.enter_context(socket.socket())
        dead.bind(("127.0.0.1", 0))
        troubled.wait_for_log("serving ")
        ports = daemon.port, troubled.port, dead.getsockname()[1]
        prometheus = stack.enter_context(Prometheus(folder("prometheus")).scraping(*ports))
        troubled.wait_for_log("ready: ")

        # A rate needs a sample from before the rise, so each series is born in a first round.
        trigger_all_but_oom(stage)
        prometheus.wait_until_ready()
        prometheus.wait_for_data(
            [
                'perfbpfd_reclaim_stall_seconds_count{unit="busy.service"}',
                'perfbpfd_probe_overflow_total{probe="crowded"}',
            ]
        )
        trigger_all_but_oom(stage)
        stage.act("starved", "ooms", 1)
        sh("modprobe dummy numdummies=0 && rmmod dummy")
        stage.act("counted", "forks", 100)
        troubled.process.send_signal(signal.SIGSTOP)
        stage.act("busy", "bad_closes", 1000)
        troubled.process.send_signal(signal.SIGCONT)
        troubled.write("probes: [")
        troubled.process.send_signal(signal.SIGHUP)
        yield prometheus, *(f"127.0.0.1:{port}" for port in ports)


@pytest.mark.one_kernel(1)
class TestMonitoring:
    def test_prometheus_answers_with_the_right_counts(self, fleet):
        prometheus, healthy, troubled, _ = fleet
        forks = 'perfbpfd_forks_total{unit="counted.service"}'
        wait_for(lambda: prometheus.query(forks) == {healthy: 100, troubled: 100}, lambda: prometheus.query(forks))
        prometheus.wait_for_data([f"sum({forks}) == 200", 'sum(perfbpfd_oom_kills_total{unit="starved.service"}) == 2'])

    def test_every_recording_rule_records(self, fleet):
        prometheus = fleet[0]
        names = re.findall(r"- record: (\S+)", (MONITORING / "rules.yml").read_text())
        assert names
        prometheus.wait_for_data(names)
        assert {rule["name"]: rule["lastError"] for rule in prometheus.rules() if rule.get("lastError")} == {}

    def test_every_alert_names_the_right_host(self, fleet):
        prometheus, healthy, troubled, dead = fleet
        names = re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text())
        expected = dict.fromkeys(names, troubled) | {"PerfbpfdDown": dead}
        # The OOM kill is the troubled daemon's very first. The other alerts are still pending:
        # their rule tests cover the minutes until they fire.
        prometheus.wait_for_data(f'ALERTS{{alertname="{name}", instance="{host}"}}' for name, host in expected.items())
        # A scrape may time out on an emulated processor.
        on_healthy = f'ALERTS{{instance="{healthy}", alertname!="PerfbpfdDown"}}'
        assert prometheus.query(on_healthy, "alertname").keys() <= {"PerfbpfdOomKill"}

    def test_every_query_of_the_dashboard_returns_data(self, fleet):
        prometheus, healthy, troubled, _ = fleet
        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        variables = {"job": ".+", "instance": ".+", "__rate_interval": "10m", "__range": "1h"}

        def filled(query):
            return re.sub(r"\$(\w+)", lambda found: variables[found[1]], query)

        queries = [filled(target["expr"]) for panel in dashboard["panels"] for target in panel.get("targets", ())]
        assert len(queries) > len(bundled())
        prometheus.wait_for_data(queries)
        choices = {}
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", filled(variable["query"])).groups()
                choices[variable["name"]] = set(prometheus.api(f"label/{label}/values", **{"match[]": series}))
        assert choices == {"job": {"perfbpfd"}, "instance": {healthy, troubled}}
