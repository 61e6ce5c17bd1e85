"""The inventory of the host's BPF programs, and the example programs, in one daemon."""

import ctypes
import json
import os
import signal
import struct
import threading
from pathlib import Path
from unittest import mock

import pytest

from perfbpfd import Engine, HostError
from perfbpfd.kernel.syscalls import Handle, syscall
from perfbpfd.reading.readers.names import HostNames
from tests.support.daemon import ROOT, Daemon, cli, sh, wait_for
from tests.support.kernel import bpf_symbols, leaving_nothing, programs
from tests.support.profiles import among, folded
from tests.support.workloads import build, paused, run

pytestmark = pytest.mark.one_kernel(1)

NETLINK_KOBJECT_UEVENT = "15"
CONFIG = """
event_log: stdout
inventory: {run_time: true}
probes:
  samples: {perf_event: {event: cpu-clock, frequency: 99}, filter: comm == spinner, labels: {at: ksym(ip)}}
  stacks: {perf_event: {event: cpu-clock, frequency: 99}, filter: comm == spinner, profile: kernel}
  both_stacks: {perf_event: {event: cpu-clock, frequency: 99}, filter: comm == spinner, profile: [user, kernel]}
  in_module: {kprobe: register_netdevice, filter: comm == ip, profile: kernel}
  callers: {kprobe: register_netdevice, labels: {at: ksym(caller)}, events: [stack]}
  contained:
    syscall: getppid
    filter: comm == contained
    latency: {exemplar: [pid, comm]}
    profile: [user, kernel]
    events: [ustack]
  trampoline: {fentry: ksys_dup3}
  headers: {program: {file: headers.c, attach: {f: {kprobe: ksys_dup3}}}}
"""


def bpf(command, layout, *fields):
    buffers = [ctypes.create_string_buffer(each) if isinstance(each, bytes) else None for each in fields]
    values = (ctypes.addressof(buffer) if buffer else each for buffer, each in zip(buffers, fields, strict=True))
    attr = ctypes.create_string_buffer(struct.pack(layout, *values))
    return Handle(syscall("bpf", command, ctypes.addressof(attr), len(attr) - 1))


def load_with_subprogram():
    """`outer_function_with_a_long_name` calls `inner`, and BTF names both."""
    strings = b"\0int\0outer_function_with_a_long_name\0inner\0"
    int_, prototype = (1, 1 << 24, 4, 1 << 24 | 32), (0, 13 << 24, 1)
    types = struct.pack("=13I", *int_, *prototype, 5, 12 << 24, 2, strings.index(b"inner"), 12 << 24, 2)
    blob = struct.pack("=HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(strings)) + types + strings
    code = b"".join(
        struct.pack("=BBhi", *each) for each in ((0x85, 0x10, 0, 1), (0x95, 0, 0, 0), (0xB7, 0, 0, 7), (0x95, 0, 0, 0))
    )
    name = struct.unpack("=2Q", b"outer_function_\0")
    with bpf(18, "=QQI12x", blob, 0, len(blob)) as btf:
        return bpf(5, "=IIQQ24x2Q8xIIQI4x", 1, 4, code, b"GPL", *name, btf.fd, 8, struct.pack("=4I", 0, 3, 2, 4), 2)


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """It finds a program already loaded. At the end, SIGKILL must take all that it attached out of the kernel."""
    folder = tmp_path_factory.mktemp("programs")
    (folder / "headers.c").write_text("// A comment\n#include <linux/sched.h>\nint f(void *ctx) { return 0; }\n")
    # test_objects.py has the examples that are compiled objects.
    in_c = [path for path in (ROOT / "examples").glob("*.yaml") if path.with_suffix(".c").exists()]
    examples = (path.read_text().replace("file: ", f"file: {path.parent}/") for path in in_c)
    config = CONFIG + "".join(text.removeprefix("probes:\n") for text in examples)
    with load_with_subprogram(), leaving_nothing() as added, Daemon(folder, config) as running:
        yield running
        assert any("kprobe" in each for each in added())
        running.stop(signal.SIGKILL)


def agrees_with_the_kernel(metrics):
    expected = {}
    for program in programs().values():
        labels = program.get("name", ""), program["type"]
        expected[labels] = expected.get(labels, 0) + 1
    return metrics.by("bpf_programs", "name", "type") == expected and metrics.value("bpf_symbols") == len(bpf_symbols())


def test_programs_loaded_before_are_listed_as_the_kernel_names_them(daemon):
    assert daemon.wait(agrees_with_the_kernel).value("bpf_programs", name="outer_function_with_a_long_name") == 1
    listed = json.loads(cli("programs", "--json").stdout)
    assert {(each["id"], each["tag"], each["type"]) for each in listed["programs"]} == {
        (each["id"], each["tag"], each["type"]) for each in programs().values()
    }
    symbols = [*listed["trampolines"], *(each for program in listed["programs"] for each in program["subprograms"])]
    assert {(int(each["address"], 16), each["name"]) for each in symbols} == bpf_symbols()
    assert any(each["name"].startswith("bpf_trampoline_") for each in listed["trampolines"])
    by_name = {each["name"]: each for each in listed["programs"]}
    outer = by_name["outer_function_with_a_long_name"]
    assert [each["name"][26:] for each in outer["subprograms"]] == ["outer_function_with_a_long_name", "inner"]
    assert [each["pid"] for each in outer["processes"]] == [os.getpid()]
    assert by_name["trampoline"]["map_bytes"] > 0


def test_short_lived_programs_are_all_counted(daemon, work):
    # Once it agrees, no record of an earlier test's programs is still on its way.
    before = daemon.wait(agrees_with_the_kernel)

    def grown(metrics, name):
        return metrics.value(f"bpf_program_{name}_total") - before.value(f"bpf_program_{name}_total")

    pid = int(run(work, "pid", "flicker", "brief", 200))
    metrics = daemon.wait(lambda metrics: grown(metrics, "unloads") >= 200)
    assert (grown(metrics, "loads"), grown(metrics, "unloads")) == (200, 200)
    assert metrics.value("bpf_programs", name="brief") is None

    def flickers():
        return [event for event in daemon.events("bpf_programs") if event["name"] == "brief"]

    wait_for(lambda: len(flickers()) == 400)
    assert [event["pid"] for event in flickers() if event["event"] == "load"] == [pid] * 200


def test_loads_and_unloads_that_miss_the_log_are_counted(daemon, work):
    config = daemon.config.read_text()
    assert daemon.reload(config.replace("stdout", "/dev/full")).returncode == 0
    before = daemon.wait(agrees_with_the_kernel).value("bpf_events_unwritten_total")
    run(work, "flicker", "unlogged", 5)
    daemon.wait(lambda metrics: metrics.value("bpf_events_unwritten_total") >= before + 10)
    assert daemon.reload(config).returncode == 0


def test_the_inventory_is_right_again_after_an_overflow(daemon, work):
    with paused(work, "hold", "leaver", "wait"):
        daemon.wait(lambda metrics: metrics.value("bpf_programs", name="leaver"))
        daemon.process.send_signal(signal.SIGSTOP)
        run(work, "cpu", 0, "flicker", "flood", 800, "cpu", 1, "flicker", "flood", 800)
    with paused(work, "hold", "stayer", "wait"):
        daemon.process.send_signal(signal.SIGCONT)
        metrics = daemon.wait(agrees_with_the_kernel)
    assert metrics.value("bpf_records_lost_total") > 0
    assert [metrics.value("bpf_programs", name=name) for name in ("leaver", "stayer")] == [None, 1]


def test_samples_in_a_busy_program_carry_its_name(daemon, work):
    with paused(work, "name", "spinner", "spin", 2000, "wait"):
        [name] = [name for _, name in bpf_symbols() if name.endswith("_spinner")]
        assert daemon.scrape().value("bpf_program_run_seconds_total", name="spinner") > 0
    samples = daemon.scrape().by("samples_total", "at")
    assert max(samples, key=samples.get) == name
    wait_for(lambda: name not in dict(bpf_symbols()).values())
    for probe in ("stacks", "both_stacks"):
        stacks = folded(daemon, probe)
        assert among(stacks, name)[name] > sum(stacks.values()) / 2
        assert sum(stacks.values()) == daemon.scrape().value(f"{probe}_total")


def hears_uevents(daemon):
    """Until it does, a daemon that has just started doubts the addresses of each new module."""
    sockets = (line.split() for line in Path("/proc/net/netlink").read_text().splitlines())
    return any(fields[1:3] == [NETLINK_KOBJECT_UEVENT, str(daemon.process.pid)] for fields in sockets)


def test_a_stack_names_a_module_that_has_gone(daemon):
    wait_for(lambda: hears_uevents(daemon), patience=60)
    # veth tends to go where the init function of the module before it was, which kallsyms still lists.
    sh("modprobe nlmon && modprobe veth && ip link add type veth")
    assert sum(among(folded(daemon, "in_module"), "veth_newlink").values()) == 2
    sh("ip link add type veth && rmmod veth")
    stacks = folded(daemon, "in_module")
    assert among(stacks, "veth_newlink") == {"veth_newlink": 4}, json.dumps(list(stacks.items()))


def callers_so_far(daemon):
    """The number of that probe's events in the log, once none is still on its way."""
    return len(daemon.events("callers", daemon.scrape().value("probe_recorded_total", probe="callers")))


def test_a_module_in_the_place_of_another_never_gets_its_names(daemon):
    """Both modules tend to get the same address, and so do the init functions of all."""
    before = daemon.scrape().by("callers_total", "at")
    earlier = callers_so_far(daemon)
    sh("modprobe dummy numdummies=1 && modprobe ifb numifbs=1 && ip link add link dummy0 first type macvlan")
    daemon.scrape()
    sh("ip link del first && rmmod macvlan && modprobe ipvlan && ip link add link dummy0 second type ipvlan")
    true = ["dummy_init_module", "ifb_init_module", "macvlan_common_newlink", "ipvlan_link_new"]
    # While a module is being loaded, its init function has a second name.
    harmless = {"init_module", "[unknown]"}
    for name, event in zip(true, daemon.events("callers", earlier + len(true))[earlier:], strict=True):
        assert event["stack"][1] in {name, *harmless}

    def growth():
        return {name: count - before.get(name, 0) for name, count in daemon.scrape().by("callers_total", "at").items()}

    assert {name for name, count in growth().items() if count} <= {*true, *harmless}
    assert sum(growth().values()) == len(true)

    def is_named_again():
        named = growth().get("ipvlan_link_new", 0)
        sh("ip link add link dummy0 third type ipvlan && ip link del third")
        return growth().get("ipvlan_link_new", 0) > named

    wait_for(is_named_again)
    sh("rmmod ipvlan ifb dummy")


def test_a_module_that_no_reading_has_shown_never_gets_the_names_of_the_next(daemon):
    """macvlan and ipvlan tend to get the same address."""
    sh("modprobe dummy numdummies=1")
    earlier = callers_so_far(daemon)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        sh("modprobe macvlan && ip link add link dummy0 first type macvlan && ip link del first && rmmod macvlan")
        sh("modprobe ipvlan")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    [event] = daemon.events("callers", earlier + 1)[earlier:]
    sh("rmmod ipvlan dummy")
    assert event["stack"][1] == "[unknown]"


def test_short_processes_in_a_container_have_names(daemon):
    """The program's file is in that container alone. Each of its processes ends at once."""
    inside = f"mount -t tmpfs none /mnt && cp {build('paths')} /mnt/contained && /mnt/contained forks 5 >/dev/null"
    with paused("unshare", "--mount", "--pid", "--fork", "sh", "-c", f"{inside} && echo waiting && cat"):
        total = round(1e9 * daemon.scrape().value("contained_seconds_sum"))
        assert among(folded(daemon, "contained"), "main", "forks", "asks") == {"main;forks;asks": total}
    assert [event["ustack"][1:4] for event in daemon.events("contained", 5)] == [["asks", "forks", "main"]] * 5


def test_the_example_with_tables(daemon, work):
    run(work, "name", "writer", *(step for size in (1, 255, 256, 257, 268, 5000, 1 << 20) for step in ("write", size)))
    metrics = daemon.scrape()
    assert metrics.value("writes_written_bytes_total", comm="writer") == 6037 + (1 << 20)
    buckets = metrics.by("writes_sizes_bytes_bucket", "le", comm="writer")
    assert [buckets[le] for le in ("1.0", "127.0", "255.0", "511.0", "8191.0", "+Inf")] == [1, 1, 2, 5, 6, 7]
    assert metrics.value("writes_largest_bytes") >= 1 << 20
    assert metrics.value("probe_hits_total", probe="writes") is None


def test_the_example_with_a_perf_output(daemon, work, tmp_path):
    printed = sh(f"perf stat -x, -o {tmp_path}/counts -e syscalls:sys_enter_kill {work} pid name winched winch 30")
    assert daemon.scrape().value("signals_sent_total", signal="SIGWINCH") == 30, daemon.log
    # The program returns 0, which must not hide the hits from perf.
    assert "\n30,," in (tmp_path / "counts").read_text()

    def own():
        return [event for event in daemon.events("signals") if event["comm"] == "winched"]

    wait_for(lambda: len(own()) == 30)
    assert {(event["output"], event["sender"], event["target"], event["signal"]) for event in own()} == {
        ("kills", int(printed), int(printed), signal.SIGWINCH)
    }


def test_missing_headers_name_their_package(daemon):
    assert daemon.scrape().state("headers") == ("failed", "headers")
    assert f"apt install linux-headers-{os.uname().release}" in daemon.log
    assert "headers.c:2:" in daemon.log


def test_a_profile_fails_rather_than_lack_the_hits_whose_names_are_late(work):
    may_answer, real_stack = threading.Event(), HostNames.kernel_stack

    def late_stack(names, *arguments):
        if names is not names.without_waiting:
            may_answer.wait()
        return real_stack(names, *arguments)

    with Engine(os.environ["CACHE_DIRECTORY"]) as engine, mock.patch.object(HostNames, "kernel_stack", late_stack):
        engine.apply("inventory: false\nprobes: {calls: {syscall: getppid, filter: comm == late, profile: kernel}}")
        run(work, "name", "late", "getppid", 3)
        try:
            with (
                mock.patch("perfbpfd.running.engine.engine._PROFILE_PATIENCE", 0),
                pytest.raises(HostError, match="names"),
            ):
                engine.profile("calls")
        finally:
            may_answer.set()
        assert sum(engine.profile("calls").weights().values()) == 3
