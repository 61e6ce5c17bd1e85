"""Every bundled probe, as it ships, triggered a known number of times.

The trials are in tests/support/catalog_trials.py, since the matrix runs them too.
Their daemon is slow to start in a guest, so it also serves the tests of monitoring/, at the end.
"""

import contextlib
import functools
import json
import os
import re
import signal
import socket

import pytest

from perfbpfd.probes.catalog import bundled
from tests.support.catalog_trials import FOR_A_HOST, TRIALS, ask_and_answer, catalog_daemon, collect_garbage, xfs_file
from tests.support.daemon import Daemon, sh, wait_for
from tests.support.holder import holding
from tests.support.prometheus import MONITORING, Prometheus
from tests.support.stage import Stage
from tests.support.workloads import build, run

pytestmark = pytest.mark.one_kernel(1)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.fixture(scope="module")
def daemon(stage, tmp_path_factory):
    with catalog_daemon(stage, tmp_path_factory.mktemp("catalog")) as daemon:
        yield daemon
        metrics = daemon.scrape()
    for book in ("lost", "overflow", "events_lost"):
        assert [sample for sample in metrics.select(f"probe_{book}_total") if sample[1]] == [], "a test lost hits"


@pytest.fixture(scope="module")
def tried(daemon, stage):
    """Runs a probe's trial, once however many tests ask for it, and gives its Count."""
    return functools.cache(lambda probe: TRIALS[probe](daemon, stage))


def all_events(daemon, probe):
    """The probe's events, once the log has one for each hit so far."""
    return daemon.events(probe, daemon.scrape().value("probe_recorded_total", probe=probe))


def test_all_attach_without_a_warning(daemon):
    states = daemon.scrape().by("probe_state", "probe", "state")
    assert {probe for probe, state in states if state == "attached"} >= set(FOR_A_HOST) - {"xfs_duration"}, daemon.log
    complaints = [line for line in daemon.log.splitlines() if line.startswith("error") or "warning" in line]
    assert not [line for line in complaints if "xfs_duration" not in line]


@pytest.mark.parametrize("probe", FOR_A_HOST)
def test_it_counts_what_happened(daemon, tried, probe):
    count = tried(probe)
    assert count.shown == count.true, daemon.log


def test_a_sync_takes_longer_than_its_part_in_the_file_system(daemon, tried):
    tried("fsync_duration")
    metrics = daemon.scrape()
    inside = metrics.value("ext4_duration_seconds_sum", unit="syncer.service", operation="sync")
    assert metrics.value("fsync_duration_seconds_sum", unit="syncer.service") > inside > 0


def test_the_sender_of_a_signal_is_not_its_victim(daemon, tried):
    tried("fault_signals")
    assert daemon.scrape().value("fault_signals_total", unit="bystander.service") is None
    events = all_events(daemon, "fault_signals")
    assert len({event["pid"] for event in events if event["unit"] == "crasher.service"}) == 12


def test_an_oom_kill_tells_of_its_victim(daemon, tried):
    tried("oom_kills")
    events = all_events(daemon, "oom_kills")
    told = [(event["comm"], event["cgroup"], event["constraint"]) for event in events if "hungry" in event["cgroup"]]
    assert told == [("victim", "/catalog.slice/hungry.service", "MEMCG")] * 3
    assert [event["constraint"] for event in events if "doomed" in event["cgroup"]] == ["MEMCG"] * 4


def test_connections_wait_for_as_long_as_nobody_accepts_them(daemon, tried):
    tried("tcp_accept_wait")
    metrics = daemon.scrape()
    assert metrics.value("tcp_accept_wait_seconds_bucket", unit="server.service", le="0.025") == 0
    assert "pending" not in metrics.books("tcp_accept_wait"), "the connection that nobody accepted must not linger"


def test_a_connection_to_a_socket_unit_belongs_to_the_service_that_accepts_it(daemon, stage):
    stage.act("activation.socket", "late_accepts", 2)
    assert daemon.scrape().by("tcp_accept_wait_seconds_count", "port", unit="bystander.service") == {"19436": 2}


def test_nobody_else_is_blamed_for_a_quota(daemon, stage):
    stage.act("rationed", "spin", 10)
    taken = daemon.scrape().by("preemption_wait_taken_seconds_total", "by_unit", unit="rationed.service")
    throttled = stage.statistic("rationed", "cpu.stat", "throttled_usec") / 1e6
    assert taken["rationed.service"] >= 0.8 * throttled > 0.1


def test_a_lock_of_openmp_is_a_lock_whatever_lies_beside_it(daemon, stage, tried):
    tried("lock_wait")
    before = daemon.scrape().value("lock_wait_seconds_count")
    run(build("openmp"), stage.unit("profiled"), "locks", 8, env={**os.environ, "OMP_WAIT_POLICY": "passive"})
    assert daemon.scrape().value("lock_wait_seconds_count") == before + 8


def test_a_module_load_tells_who_asked_for_it(daemon, tried):
    tried("module_loads")
    askers = [event["comm"] for event in all_events(daemon, "module_loads") if event["module"] == "dummy"]
    assert askers == ["modprobe"] * daemon.scrape().value("module_loads_total", module="dummy")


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
      suspended: {syscall: close, filter: comm == "catalog", max_rate: 1}
      crowded: {syscall: close, filter: comm == "catalog", labels: [pid], max_series: 1, events: [pid], ring_pages: 1}
      # These two stand in for the bundled probes of their names, with a call that hangs and blocks that stay.
      stuck_tasks: {syscall: read, filter: comm == "holder", latency: {}}
      heap:
        syscall: write
        filter: comm == "holder"
        labels: [unit]
        outstanding: {value: args.count, unit: bytes, until: {syscall: fsync}}
      # Reading a stack calls this function. So the first of these two sets off the second, which runs into itself.
      stacked: {kprobe: kernel_clone, events: [stack]}
      skipped: {fentry: get_callchain_entry, events: [stack]}
"""


def trigger_all_but_oom(stage):
    for step in ("forks", "execs", "crashes", "missing_files", "bad_closes", "sleeps", "refusals", "late_accepts"):
        stage.act("busy", step, 2)
    for step, count in ("retransmits", 1), ("spin", 4), ("stray_datagrams", 1), ("flood", 10):
        stage.act("busy", step, count)
    stage.take_paths("spins", 500, "short", 1)
    for kind in ("ext4", "xfs"):
        stage.act("busy", "files", 1, stage.file_on(kind))
    stage.act("busy", "reclaims", 1, stage.device)
    for step, count, *argument in (
        ("talks", 1, "4"),
        ("overflows", 4, "4"),
        ("rereads", 2, stage.device),
        ("major_faults", 2, stage.device),
        ("futexes", 1),
        ("rivals", 20),
    ):
        stage.ask("busy", step, count, *argument)
    stage.vary("profiled", "locks", 1)
    collect_garbage(stage, "busy")
    ask_and_answer(stage)


@pytest.fixture(scope="class")
def fleet(daemon, stage, tmp_path_factory):
    """Prometheus and its targets' addresses, once every probe has fired and every kind of trouble has come.

    It ends with the class, because its calls to the dead port would count in the other tests.
    """
    folder = tmp_path_factory.mktemp
    xfs_file(daemon, stage)
    with contextlib.ExitStack() as stack:
        troubled = stack.enter_context(Daemon(folder("troubled"), TROUBLED, wait=False))
        # A port of ours on which nothing listens stands for a daemon that is down.
        dead = stack.enter_context(socket.socket())
        dead.bind(("127.0.0.1", 0))
        troubled.wait_for_log("serving ")
        ports = daemon.port, troubled.port, dead.getsockname()[1]
        # On a busy emulator, a scrape of every bundled probe takes seconds.
        prometheus = stack.enter_context(Prometheus(folder("prometheus"), interval="10s").scraping(*ports))
        troubled.wait_for_log("ready: ")

        stack.enter_context(holding(build("holder")))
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


def gaps_and_log(daemon):
    return f"{daemon.scrape().by('probe_gaps_total', 'probe', 'reason')}\n{daemon.log}"


@pytest.mark.long
class TestMonitoring:
    def test_prometheus_answers_with_the_right_counts(self, fleet):
        prometheus, healthy, troubled, _ = fleet
        forks = 'perfbpfd_forks_total{unit="counted.service"}'
        wait_for(lambda: prometheus.query(forks) == {healthy: 100, troubled: 100}, lambda: prometheus.query(forks))
        prometheus.wait_for_data([f"sum({forks}) == 200", 'sum(perfbpfd_oom_kills_total{unit="starved.service"}) == 2'])

    def test_every_recording_rule_records(self, fleet):
        prometheus = fleet[0]
        # tests/native/test_fleet.py has the rules for pods.
        names = re.findall(r"- record: (?!job_namespace_pod)(\S+)", (MONITORING / "rules.yml").read_text())
        assert names
        prometheus.wait_for_data(names)
        assert {rule["name"]: rule["lastError"] for rule in prometheus.rules() if rule.get("lastError")} == {}

    def test_every_alert_names_the_right_host(self, fleet, daemon):
        prometheus, healthy, troubled, dead = fleet
        names = re.findall(r"- alert: (\w+)", (MONITORING / "alerts.yml").read_text())
        expected = dict.fromkeys(names, troubled) | {"PerfbpfdDown": dead}
        # The OOM kill is the troubled daemon's very first. The other alerts are still pending:
        # their rule tests cover the minutes until they fire.
        prometheus.wait_for_data(f'ALERTS{{alertname="{name}", instance="{host}"}}' for name, host in expected.items())
        # A scrape may time out on an emulated processor.
        on_healthy = f'ALERTS{{instance="{healthy}", alertname!="PerfbpfdDown"}}'
        assert prometheus.query(on_healthy, "alertname").keys() <= {"PerfbpfdOomKill"}, gaps_and_log(daemon)

    def test_every_query_of_the_dashboard_returns_data(self, fleet):
        prometheus, healthy, troubled, _ = fleet
        dashboard = json.loads((MONITORING / "dashboard.json").read_text())
        variables = {
            "job": ".+",
            "instance": ".+",
            "namespace": ".*",
            "pod": ".*",
            "__rate_interval": "10m",
            "__range": "1h",
        }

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
        assert choices == {"job": {"perfbpfd"}, "instance": {healthy, troubled}, "namespace": set(), "pod": set()}
