"""The cookbook's recipes as they are written, and the parts of the language that need the kernel's own objects.

One daemon runs them all. Each test's workload acts in a unit of its own.
"""

import re
import textwrap
from collections import Counter
from pathlib import Path

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.kernel.syscalls import MACHINE
from tests.support.daemon import ROOT, Daemon, sh
from tests.support.stage import Stage

pytestmark = pytest.mark.one_kernel(1)

# For each family of the workload: its address as a socket has it, and as a sockaddr does.
FAMILIES = {"4": ("127.0.0.1", "127.0.0.1"), "6": ("::1", "::1"), "mapped": ("127.0.0.1", "::ffff:127.0.0.1")}
PROBES = """
dialled: {kprobe: security_socket_connect, filter: comm == questions, events: [pid, inet(args.address)]}
to_loopback: {kprobe: security_socket_connect, filter: "comm == questions, inet(args.address) == 127.0.0.0/8", labels: [unit]}
networks:
  kprobe: tcp_connect
  labels: {unit: unit, network: {value: peer(args.sk), map: {10.0.0.0/8: private, 127.0.0.0/8: four, "::/127": six}}}
at_return: {fexit: tcp_v4_connect, labels: {unit: unit, now: peer_port(args.sk), before: entry(peer_port(args.sk))}}
segments: {tracepoint: "tcp:tcp_probe", filter: args.dport == 19437, labels: {peer: inet(args.daddr)}}
sends: {fexit: tcp_sendmsg, labels: {unit: unit, result: errno(retval)}}
owner_by_name: {kprobe: security_path_chown, labels: {owner: args.uid.val, group: arg2}}
owner_by_fentry: {fentry: security_path_chown, labels: {owner: args.uid}}
exec_time: {fentry: bprm_execve, filter: comm == questions, labels: [unit], latency: }
exec_until: {syscall: execve, labels: [unit], latency: {until: {tracepoint: "sched:sched_process_exec"}}}
nameless: {kprobe: vfs_write, filter: "comm == questions, args.count == 77", labels: [path(args.file)]}
logs: {kprobe: security_file_open, filter: 'path(args.file) ~ "*/deep.log"', labels: [unit, path(args.file)]}
numbered: {tracepoint: "raw_syscalls:sys_enter", filter: "comm == questions, syscall(args.id) == getpid || syscall(args.id) == writev", labels: [unit, syscall(args.id)]}
most_threads: {timer: 50ms, gauge: global(max_threads).as(int)}
first_task: {timer: 50ms, labels: {name: global(init_task).as(task_struct).comm, banner: {value: str(global(linux_banner)), size: 7}}}
per_cpu: {timer: 1s, gauge: global(bpf_prog_active).as(int)}
sizes:
  perf_event: minor-faults
  filter: comm == questions, addr >= 0x40000000, addr < 0x50000000
  labels: [data_pgsz, code_pgsz]
  events: [phys_addr]
huge: {perf_event: minor-faults, filter: "comm == questions, data_pgsz > 4096", sum: data_pgsz}
loads: {perf_event: {event: r01cd, precise: 2, config1: 30}, labels: [mem_lvl], sum: weight}
"""  # noqa: E501


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Stage(tmp_path_factory.mktemp("stage")) as stage:
        yield stage


@pytest.fixture(scope="module")
def daemon(stage, tmp_path_factory):
    recipes = re.findall(r"^```yaml\nprobes:\n(.*?)^```", (ROOT / "docs/cookbook.md").read_text(), re.M | re.DOTALL)
    assert len(recipes) == 7
    config = "inventory: false\nevent_log: stdout\nprobes:\n" + "".join(recipes) + textwrap.indent(PROBES, "  ")
    with Daemon(tmp_path_factory.mktemp("cookbook"), config) as running:
        yield running


def new_events(daemon, probe, action):
    """What an action returns, and the events that the probe has had during it."""

    def so_far():
        return daemon.events(probe, daemon.scrape().value("probe_events_delivered_total", probe=probe))

    before = len(so_far())
    return action(), so_far()[before:]


def test_all_attach_but_those_that_this_machine_cannot_run(daemon):
    failed = dict(daemon.scrape().by("probe_state", "probe", "reason", state="failed").keys())
    expected = dict.fromkeys(["per_cpu", *([] if Facts().prepares_samples else ["sizes", "huge"])], "unsupported")
    # An emulated processor has no PMU.
    assert failed.pop("loads", "unsupported") == "unsupported"
    assert failed == expected, daemon.log
    assert "warning" not in daemon.log


@pytest.mark.parametrize("family", FAMILIES)
def test_connections_have_their_addresses_and_bytes(daemon, stage, family):
    unit, (address, in_sockaddr) = f"talker-{family}.service", FAMILIES[family]
    before = len(daemon.events("dialled", daemon.scrape().value("dialled_total")))
    _, connects = new_events(daemon, "tcpconnect", lambda: stage.ask(f"talker-{family}", "talks", 4, family))
    ends = [(each["local"], each["peer"], each["peer_port"]) for each in connects if each["comm"] == "questions"]
    assert ends == [(address, address, 19437)] * 4
    metrics = daemon.scrape()
    assert [each["inet"] for each in daemon.events("dialled", before + 4)[before:]] == [in_sockaddr] * 4
    assert metrics.value("to_loopback_total", unit=unit) == (None if family == "6" else 4)
    assert metrics.by("networks_total", "network", unit=unit) == {"six" if family == "6" else "four": 4}
    assert metrics.by("at_return_total", "before", "now", unit=unit) == ({} if family == "6" else {("0", "19437"): 4})
    assert in_sockaddr in metrics.by("segments_total", "peer")
    assert metrics.by("sends_total", "result", unit=unit) == {"OK": 8}

    lives = [each for each in daemon.events("tcplife", metrics.value("tcplife_seconds_count")) if each["unit"] == unit]
    told = Counter((each["peer"], each["local_port"] == 19437, each["sent"], each["received"]) for each in lives)
    assert told == {(address, False, 1000, 300): 4, (address, True, 300, 1000): 4}
    assert min(each["latency"] for each in lives) >= 30_000_000


def test_an_exec_from_a_second_thread_is_timed_and_its_arguments_end_at_null(daemon, stage):
    [parent], events = new_events(daemon, "execsnoop", lambda: stage.ask("starter", "execs_from_threads", 5))
    told = [(each["parent"], each["argv"], each["result"]) for each in events if each["ppid"] == parent]
    assert told == [("questions", "true one  three", "OK")] * 5
    metrics = daemon.scrape()
    assert [metrics.value(f"exec_{how}_seconds_count", unit="starter.service") for how in ("time", "until")] == [5, 5]


def test_an_exec_by_descriptor_returns(daemon, stage):
    _, events = new_events(daemon, "execsnoop", lambda: stage.ask("starter", "execs_by_descriptor", 5))
    assert [each["result"] for each in events if each["argv"] == "true"] == ["OK"] * 5


def test_files_have_their_whole_paths_across_mounts(daemon, stage, tmp_path):
    inner = tmp_path / "outer" / ("long" * 20) / "bound"
    sh(f"mkdir {tmp_path}/outer && mount -t tmpfs one {tmp_path}/outer && mkdir -p {inner} {tmp_path}/outer/a/b")
    try:
        sh(f"mount --bind {tmp_path}/outer/a {inner}")
        file = f"{inner}/b/deep.log"
        _, events = new_events(daemon, "opensnoop", lambda: stage.ask("filer", "file_uses", 3, file))
    finally:
        sh(f"umount --recursive {tmp_path}/outer")
    assert [each["path"] for each in events if "deep" in each["path"]] == [file] * 3
    metrics = daemon.scrape()
    assert metrics.by("filetop_calls_total", "operation", file=file) == {"read": 3, "write": 3}
    assert metrics.by("filetop_moved_bytes_total", "operation", file=file) == {"read": 120, "write": 300}
    assert metrics.value("logs_total", unit="filer.service", path=file) == 3
    assert metrics.value("owner_by_name_total", owner=1234, group=55) == 3
    assert metrics.value("owner_by_fentry_total", owner=1234) == 3


def test_what_has_no_path_or_no_address_does_not_get_one(daemon, stage):
    _, [event] = new_events(daemon, "dialled", lambda: stage.ask("odd", "nameless_files", 1))
    assert event["inet"] is None
    metrics = daemon.scrape()
    assert metrics.by("nameless_total", "path") == {"pipefs:": 1, "tmpfs:memfd:note": 1}
    assert metrics.value("probe_lost_total", probe="to_loopback") == 0


def test_runqlat_adds_up_to_the_kernels_figure(daemon, stage):
    def waited():
        metrics = daemon.scrape()
        return sum(metrics.value(f"runqlat_{how}_seconds_sum", comm="questions") or 0 for how in ("woken", "preempted"))

    before = waited()
    kernels = sum(stage.ask("rivals", "rivals", 1000)) / 1e9
    assert waited() - before == pytest.approx(kernels, rel=0.1)


def test_cachestat(daemon, stage):
    stage.ask("rereader", "rereads", 30, stage.device)
    assert daemon.scrape().by("cachestat_total", "result", unit="rereader.service") == {"hit": 30, "miss": 30}


def test_a_32_bit_call_has_its_own_name(daemon, stage):
    stage.ask("old", "calls_of_32_bits", 50)
    calls = daemon.scrape().by("numbered_total", "syscall", unit="old.service")
    assert calls == {"getpid": 52 if MACHINE == "x86_64" else 2}


def test_a_timer_reads_the_kernels_variables(daemon):
    setting = Path("/proc/sys/kernel/threads-max")
    usual = int(setting.read_text())
    for value in (usual - 1, usual):
        setting.write_text(str(value))
        metrics = daemon.wait(lambda metrics, value=value: metrics.value("most_threads") == value)
    assert metrics.by("first_task_total", "name", "banner").keys() == {("swapper/0", "Linux v…")}


def test_samples_have_page_sizes_and_physical_addresses(daemon, stage):
    physical = stage.ask("pager", "page_sizes", 3)
    metrics = daemon.scrape()
    if not Facts().prepares_samples:
        assert "runs a program before it has put" in daemon.log
        return
    assert metrics.by("sizes_total", "data_pgsz", "code_pgsz") == {("2097152", "4096"): 3, ("4096", "4096"): 3}
    assert metrics.value("huge_total") == 3 << 21
    assert [event["phys_addr"] for event in daemon.events("sizes", 6)] == physical
