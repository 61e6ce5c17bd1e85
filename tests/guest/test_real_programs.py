"""Debian's own programs beside their own figures, and `only` with units and cgroups."""

import re
import subprocess

import pytest

from tests.support import postgres
from tests.support.daemon import Daemon, get, sh, wait_for
from tests.support.kernel import programs
from tests.support.prometheus import Prometheus
from tests.support.stage import Stage
from tests.support.workloads import MACHINE, build, has_breakpoint, paused

pytestmark = pytest.mark.long
# Prometheus wraps one of these two closures around each of its handlers, to time them.
TIMED_HANDLER = "github.com/prometheus/client_golang/prometheus/promhttp.InstrumentHandlerDuration.func[23]"
CONFIG = f"""
inventory: false
include: [tls_traffic]
probes:
  statements:
    usdt: "{postgres.PROGRAMS}/postgres:postgresql:query__execute__start"
    latency: {{until: {{usdt: "{postgres.PROGRAMS}/postgres:postgresql:query__execute__done"}}}}
  simple_statements: {{usdt: "{postgres.PROGRAMS}/postgres:postgresql:query__start", labels: {{text: str(arg0)}}}}
  requests:
    uprobe: "prometheus:{TIMED_HANDLER}"
    # The path of the request's URL, from which the router has taken /api/v1.
    labels: {{path: "str(arg2.as(u64 **)[2][7], arg2.as(u64 **)[2][8])"}}
    latency:
  in_unit: {{uprobe: "{build("target")}:call", only: {{unit: chosen.service}}, labels: [comm], latency: }}
  in_cgroup: {{uretprobe: "{build("target")}:call", only: {{cgroup: /sys/fs/cgroup/catalog.slice}}, labels: [comm]}}
  in_kernel: {{syscall: getpid, only: {{cgroup: /catalog.slice/asker.service}}}}
"""


def uprobe_programs():
    """How many are loaded. Each process that `only` follows has its own."""
    return sum(program["type"] == "kprobe" for program in programs().values())


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.fixture(scope="module")
def daemon(stage, tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("real"), CONFIG) as running:
        assert "ready: 7 of 7" in running.log, running.log
        running.programs_at_start = uprobe_programs()
        yield running


def test_postgresql_statements_prepared_or_not(daemon, tmp_path):
    (tmp_path / "script").write_text("SELECT 1")
    with postgres.postgres() as server:
        for mode in ("simple", "extended", "prepared"):
            said = sh(f"{postgres.program('pgbench')} -n -c 2 -t 20 -M {mode} -f {tmp_path}/script {server}")
            assert "actually processed: 40/40" in said
    metrics = daemon.scrape()
    assert metrics.books("statements") == {"hits": 120, "recorded": 120}
    assert metrics.by("simple_statements_total", "text") == {"SELECT 1": 40}


def test_bytes_through_libssl(daemon, stage, tmp_path):
    """OpenSSL's own programs use the older calls. The catalog's trial has the newer."""
    (tmp_path / "request").write_text("GET /page HTTP/1.0\r\n\r\n")
    (tmp_path / "page").write_bytes(bytes(70_000))
    anonymous = "-tls1_2 -cipher AECDH:@SECLEVEL=0"
    serve = f"exec openssl s_server {anonymous} -nocert -WWW -naccept 1 -accept 127.0.0.1:19438"
    with subprocess.Popen(serve, shell=True, cwd=tmp_path, stdout=subprocess.PIPE) as server:
        assert b"ACCEPT\n" in iter(server.stdout.readline, b"")
        join = f"echo 0 > {stage.unit('client')}/cgroup.procs"
        sh(f"{join}; cd {tmp_path}; openssl s_client {anonymous} -quiet -connect 127.0.0.1:19438 < request > reply")
    sizes = {"write": (tmp_path / "request").stat().st_size, "read": (tmp_path / "reply").stat().st_size}
    assert sizes["read"] > 70_000
    assert daemon.scrape().by("tls_traffic_bytes_total", "direction", unit="client.service") == sizes


def test_requests_and_their_latency_in_prometheus(daemon, tmp_path):
    with Prometheus(tmp_path).scraping() as prometheus:
        prometheus.wait_until_ready()
        for _ in range(30):
            prometheus.query("vector(1)")

        def own_figures():
            pattern = r'prometheus_http_request_duration_seconds_(sum|count){handler="/api/v1/query"} (\S+)'
            found = dict(re.findall(pattern, get(prometheus.port).body.decode()))
            return found["count"] == "30" and float(found["sum"])

        own_seconds = wait_for(own_figures)
    metrics = daemon.scrape()
    assert metrics.value("requests_seconds_count", path="/query") == 30
    # The function has Prometheus's own stopwatch inside it.
    assert own_seconds <= metrics.value("requests_seconds_sum", path="/query") < 2 * own_seconds


def test_only_follows_the_processes_of_a_unit(daemon, stage):
    def in_unit(unit, name):
        script = f"echo 0 > {stage.unit(unit)}/cgroup.procs && exec {build('target')} name {name} wait count 5"
        return paused("sh", "-c", script)

    def has_hooks(count):
        return lambda: uprobe_programs() == daemon.programs_at_start + count

    with in_unit("chosen", "first"), in_unit("chosen", "second"), in_unit("beside", "third"):
        wait_for(has_hooks(2 * 2 + 3 * 2), programs)
        with paused(build("target"), "name", "outside", "wait", "count", 5) as outside:
            assert not has_breakpoint(outside)
    metrics = daemon.scrape()
    assert metrics.by("in_unit_seconds_count", "comm") == {"first": 5, "second": 5}
    assert metrics.by("in_cgroup_total", "comm") == {"first": 5, "second": 5, "third": 5}
    assert metrics.value("probe_unmatched_ends_total", probe="in_unit") == 0
    wait_for(has_hooks(0), programs)


def test_only_limits_a_hook_in_the_kernel(daemon, stage):
    for unit in ("asker", "asker.service.other"):
        stage.ask(unit, "calls_of_32_bits", 1)
    # Two calls of 64 bits, and one of 32 where a program can make that.
    assert daemon.scrape().value("in_kernel_total") == 2 + (MACHINE == "x86_64")
