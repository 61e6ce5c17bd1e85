"""Compiled objects under the shipped unit: the examples, and each kind of section. Every kernel gets the same build."""

import json
import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from tests.support.daemon import PATIENCE, sh, wait_for
from tests.support.kernel import leaving_nothing
from tests.support.objects import build_object, copy_examples
from tests.support.service import Service
from tests.support.workloads import paused, run

pytestmark = pytest.mark.one_kernel(2)

FOLDER = Path("/run/test-objects")
LOG = Path("/var/log/perfbpfd/objects.json")
OTHERS = f"""
  sections:
    program:
      file: {FOLDER}/sections.bpf.o
      attach: {{on_lsm: {{lsm: task_kill}}}}
      metrics: {{hits: {{}}}}
  named:
    program:
      file: {FOLDER}/sections.bpf.o
      attach:
        <<: {{on_kprobe: [], on_kretprobe: [], on_ksyscall: [], on_perf_form: [], on_tracepoint: [], on_raw_tp: []}}
        on_tp_btf: []
        on_fentry: []
        on_fexit: []
        on_module: {{kprobe: dummy_xmit}}
        on_xdp: {{xdp: lo}}
      metrics: {{NAME: {{map: hits}}}}
  traffic:
    program:
      file: {FOLDER}/traffic.bpf.o
      attach: {{on_ingress: {{tc: "lo:ingress"}}, on_egress: {{tc: "lo:egress"}}}}
      metrics: {{frames: {{}}}}
  wrapper:
    program:
      file: {FOLDER}/wrapper.c
      attach: {{syscall__kill: {{syscall: kill}}}}
      metrics: {{signals: {{}}}}
"""
WRAPPER = """
BPF_HASH(signals, int);
int syscall__kill(struct pt_regs *ctx, int pid, int signal) { signals.atomic_increment(signal); return 0; }
"""
SIGWINCH = 28
# That of the frames which traffic.bpf.c looks at.
PROTOCOL = 0x88B6


def config(metric="hits"):
    examples = ((FOLDER / f"{name}.yaml").read_text().removeprefix("probes:\n") for name in ("file_writes", "exits"))
    probes = "".join(examples).replace("file: ", f"file: {FOLDER}/") + OTHERS.replace("NAME", metric)
    return f"inventory: false\nevent_log: {LOG}\nprobes:\n{probes}"


@pytest.fixture(scope="module")
def service():
    copy_examples(FOLDER)
    for name in ("sections", "traffic"):
        shutil.copy(build_object(name), FOLDER)
    (FOLDER / "wrapper.c").write_text(WRAPPER)
    with leaving_nothing(), Service(config()) as running:
        yield running
    shutil.rmtree(FOLDER)


def test_the_examples_are_exact_through_a_restart_under_load(service, work):
    with paused(work, "name", "writer", "write", 99, "write", 5000, "numbered", 20_000) as load:
        old = service.show("MainPID")
        service.systemctl("restart --no-block")
        run(work, "name", "parent", "forks", 50)
        wait_for(lambda: service.show("MainPID") not in (old, "0"), "systemd to start the next daemon")
        service.systemctl("start")
        run(work, "name", "parent", "forks", 50)
    metrics, sizes = service.wait(), [5000, *range(1000, 1000 + int(load.output))]
    labels = {"comm": "writer", "kind": "device"}
    assert metrics.value("file_writes_sizes_bytes_count", **labels) == len(sizes) > 1
    assert metrics.value("file_writes_sizes_bytes_sum", **labels) == sum(sizes)
    assert metrics.value("file_writes_sizes_bytes_bucket", le="1023.0", **labels) == sum(size < 1024 for size in sizes)
    assert metrics.by("exits_processes_total", "ending", comm="parent") == {"exited": 102}
    assert metrics.value("exits_lost_total") == metrics.value("file_writes_dropped_total") == 0

    def events():
        return [each for each in map(json.loads, LOG.read_text().split("\n")[:-1]) if each["comm"] == "parent"]

    service.wait(lambda _: len(events()) >= 102)
    pids = {each["pid"] for each in events()}
    assert (len(events()), len(pids), sum(each["ppid"] in pids for each in events())) == (102, 102, 100)


def test_each_kind_of_section_counts_its_hits(service, work):
    before = service.wait().value("wrapper_signals_total", key=SIGWINCH) or 0
    run(work, "name", "section", "getppid", 30, "winch", 20)
    metrics = service.wait()
    assert metrics.by("sections_hits_total", "key") == {
        **dict.fromkeys(("kprobe", "kretprobe", "ksyscall", "perf_form", "tracepoint"), 30),
        **dict.fromkeys(("raw_tp", "tp_btf", "fentry", "fexit", "lsm"), 20),
    }
    assert metrics.value("wrapper_signals_total", key=SIGWINCH) == before + 20, service.log


def test_an_object_waits_for_its_module_and_an_xdp_program_gives_way_to_its_successor(service, work):
    assert service.wait().state("named") == ("waiting", "module")
    assert "xdp" not in sh("ip link show lo")
    sh("modprobe dummy numdummies=0 && ip link add quiet0 type dummy && ip link set quiet0 up")
    try:
        for metric in ("hits", "again"):
            if metric == "again":
                service.write(config(metric))
                service.systemctl("reload")
            service.wait(lambda metrics: metrics.value("probe_up", probe="named"))
            run(work, "name", "section", "frames", "quiet0", 7, "frames", "lo", 9)
            assert service.wait().by(f"named_{metric}_total", "key") == {"module": 7, "xdp": 9}
    finally:
        sh("rmmod dummy")
    service.wait(lambda metrics: metrics.state("named") == ("waiting", "module"))


def test_tc_programs_count_each_direction_and_decide_or_are_refused_before_linux_6_6(service):
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (6, 6):
        assert service.wait().state("traffic") == ("failed", "unsupported")
        assert "use Linux 6.6 or later" in service.log
        return
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as loopback:
        loopback.bind(("lo", PROTOCOL))
        loopback.settimeout(PATIENCE)
        for _ in range(4):
            with pytest.raises(OSError, match="No buffer space"):
                loopback.sendto(b"egress drops this", ("lo", PROTOCOL))
        for frame in (b"first", b"ingress drops this", b"last"):
            loopback.sendto(frame, ("lo", PROTOCOL))
        assert [loopback.recv(100) for _ in range(2)] == [b"first", b"last"]
    assert service.wait().by("traffic_frames_total", "key") == {"egress": 7, "ingress": 3}
