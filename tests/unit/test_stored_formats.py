"""The names under which the early 0.1.0 stored users' own probes. One that misses its name loses its totals.

They were taken from that release, and may never change. If a test fails, make `state/v1` give the old name again.
"""

import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from types import SimpleNamespace

import pytest

from perfbpfd.base.memfd import create_memfd
from perfbpfd.kernel.bpf import MapSpec
from perfbpfd.kernel.syscalls import Handle
from perfbpfd.probes.config.load import load_text
from perfbpfd.running.state import v1
from perfbpfd.running.state.store import Store
from tests.support.recorded import facts
from tests.support.workloads import build

UPROBES = (("sys/bus/event_source/devices/uprobe/type", "7\n"),)
# A binary's path is a part of the name, so it must be the same on every machine.
TARGET = "/proc/self/cwd/target"
PROBES = """
  plain: {uprobe: "T:call"}
  glob: {uprobe: "T:n*", labels: [function, comm], max_series: 7}
  listed: {uprobe: ["T:begin", "T:finish"], labels: [arg0, pid, tid, uid, gid, cpu]}
  either: {uprobe: {any: ["T:absent", "T:call"]}, sum: {value: arg0, unit: bytes, scale: 512}}
  strings: {uprobe: "T:text", labels: {s: str(arg0), short: {value: str(arg0), size: 5}, long: {value: str(arg0), size: 200}}}
  folded: {uprobe: "T:call", labels: {n: {value: arg0, map: {0..2: low}, default: high}, s: {value: str(arg1), map: {"a*": a}}}}
  filtered: {uprobe: "T:text", filter: 'str(arg0) == abc || str(arg0) ~ "d*", comm != x, arg1 & 4, uid >= 1000'}
  owners: {uprobe: "T:call", filter: "unit == a.service || cgroup ~ /b/*", labels: [unit, cgroup, container_id, pod_uid]}
  cast: {uprobe: "T:narrow", gauge: arg0.as(int), labels: {b: arg0.as(u8), p: "arg1.as(u32 *)[1]", t: arg2.as(task_struct).comm}}
  grouped: {uprobe: "T:call", histogram: {value: ((arg0 >> 3) & 7) + 1, buckets: [1, 4]}, labels: {n: (arg0 & 3) + arg1}}
  decoded: {uprobe: "T:call", labels: {e: errno(arg0), s: signal(arg1), c: syscall(arg2), k: ksym(arg3), p: ntohs(arg4)}}
  devices: {uprobe: "T:call", labels: {i: ifname(arg0), d: devname(arg1), a: inet(arg2.as(u32))}}
  noted: {uprobe: "T:text", events: {s: str(arg0), who: comm, user: user, line: cmdline, at: ip}, ring_pages: 8}
  result: {uretprobe: "T:narrow", filter: retval.as(int) < 0, labels: {e: errno(retval.as(int))}}
  saved: {uretprobe: "T:receive", labels: {s: str(arg0), r: retval}, events: {s: str(arg0), took: latency}}
  timed: {uprobe: "T:nap", latency: , labels: [comm]}
  slow: {uprobe: "T:text", latency: {buckets: [1ms, 1s], max_pending: 99}, filter: "latency > 1ms, str(arg0) == a", labels: {s: str(arg0)}}
  keyed: {uprobe: "T:begin", labels: {tag: arg1}, latency: {key: arg0, restart: keep, until: {uprobe: "T:finish", labels: {end: arg1}}}}
  named: {uprobe: "T:text", latency: {key: [pid, str(arg0)], until: {uprobe: "T:receive", filter: arg1 > 0}}}
  from_return: {uretprobe: "T:narrow", labels: {r: retval}, latency: {until: {usdt: "T:target:note"}}}
  marks: {usdt: "T:target:note"}
  marked: {usdt: "T:target:note", filter: "arg0 > 0, str(arg1) == noted", labels: {s: str(arg1), c: arg2, g: arg3}}
  marked_sum: {usdt: "T:target:*", sum: arg0, labels: [function], events: {n: arg0, s: str(arg1)}}
  marked_span: {usdt: "T:target:note", labels: {s: str(arg1)}, latency: {key: arg0, until: {uprobe: "T:finish"}}}
  writes: {kprobe: vfs_write, filter: uid == 0, labels: [comm], events: [pid], latency: }
  files: {kprobe: vfs_write, labels: {fs: args.file.f_inode.i_sb.s_type.name}, histogram: {value: args.count, unit: bytes}}
  errors: {kretprobe: vfs_read, filter: retval < 0, labels: {e: errno(retval)}, events: [stack]}
  ports: {tracepoint: "tcp:tcp_retransmit_skb", labels: {port: args.port}}
  samples: {perf_event: {event: cpu-clock, frequency: 49}, labels: [ksym(ip), unit]}
""".replace('"T:', f'"{TARGET}:')  # noqa: E501
NAMES = {
    "plain": "aaacf0f8528e0b19fdd5f567",
    "glob": "63c75b20ce01f347569b087a",
    "listed": "7ce4dd2177193f5a6aa5e6a8",
    "either": "3996dab7f7dfa4ef1e7e1c26",
    "strings": "f152e95f0a5ca0b6572d4350",
    "folded": "19d453c33bcddc75b5d8281a",
    "filtered": "ce3c7c1f1838d33df62b0f01",
    "owners": "7e285508bcd4214e9b848f6c",
    "cast": "190fc4ff18ef3c886a35b087",
    "grouped": "8b4ccd2e245c146376c9832d",
    "decoded": "1c70d7f8a65268a76a30c5bf",
    "devices": "60b88574c84d6cb3e4539d6f",
    "noted": "d0af900f6e27585d774b5348",
    "result": "0ec2b3a248d82f0835ed1221",
    "saved": "ac1d154a043ddcd5de3e0d7d",
    "timed": "faf5f6fb38afc5d259c7537a",
    "slow": "e58b5bb17de1f6dac223e91b",
    "keyed": "aba230b8f6b0eea5bd551fc6",
    "named": "2e5217f1bf84fd2949564ccd",
    "from_return": "7c3e8949ab9f594d86c72c1b",
    "marks": "fd8ebb05e34d874f9956916c",
    "marked": "0d3bfac7f44783ad0ebc02ba",
    "marked_sum": "905a640986268b8098b83b10",
    "marked_span": "8977c7c5f2a6b6807cdefd4f",
    "writes": "1e342a946d9752e65ed4ce22",
    "files": "b71af0b81c070250fc01238d",
    "errors": "0322f996d250c53c003699a5",
    "ports": "0dc9ef35d93140a9b2d9d61e",
    "samples": "5a58d41f2e42accf7dadafe6",
}

PROGRAM = """
struct note { long n; };
BPF_HASH(calls, u64, u64);
BPF_HISTOGRAM(sizes);
BPF_PERF_OUTPUT(notes);
int on_call(struct pt_regs *ctx, long n)
{
    struct note note = {n};
    calls.atomic_increment(n);
    sizes.atomic_increment(bpf_log2l(n));
    return notes.perf_submit(ctx, &note, sizeof(note));
}
"""
OWN = """
  own:
    program:
      file: own.c
      attach: {on_call: {uprobe: "/tmp/pinned/target:call"}}
      metrics: {calls: {labels: {n: errno(key)}}, sizes: {type: histogram, unit: bytes}}
"""
# What bcc made of it on a host with two CPUs.
OWN_MAPS = {
    6: MapSpec("calls", 1, 8, 8, 10240, 0),
    4: MapSpec("notes", 4, 4, 4, 2, 0),
    5: MapSpec("sizes", 2, 4, 8, 64, 0),
}
OWN_NAME = "c2dce31d644ef3c52082eeb7"


def converted(spec, content, maps=None):
    """What today's daemon makes of an empty journal that is stored under this name."""
    body = b"{}"
    with Handle(create_memfd("journal")) as journal:
        os.write(journal.fd, struct.pack("=8sQQ4072xQQ", b"perfbpfd", 1, 4096, len(body), zlib.crc32(body)) + body)
        store = Store(SimpleNamespace(store_size=0, passed=[(f"{spec.name}.{content}.journal", journal)]))
        return v1.convert(store, spec, maps or {}, facts(changes=UPROBES))


def test_generated_probes_find_their_names(tmp_path, monkeypatch):
    shutil.copy(build("target"), tmp_path)
    monkeypatch.chdir(tmp_path)
    specs = load_text("probes:" + PROBES).probes
    found = {spec.name: converted(spec, NAMES[spec.name]) for spec in specs}
    assert {name: each and each.tables["probe"]["current"] for name, each in found.items()} == NAMES
    assert converted(specs[0], NAMES["glob"]) is None


@pytest.mark.parametrize(
    ("edit", "is_found"),
    [(("", ""), True), (("errno", "signal"), False), (("unit: bytes", "unit: bytes, sum: calls"), False)],
)
def test_a_bcc_program_finds_its_name(tmp_path, edit, is_found):
    (tmp_path / "own.c").write_text(PROGRAM)
    [spec] = load_text("probes:" + OWN.replace(*edit), str(tmp_path / "perfbpfd.yaml")).probes
    assert bool(converted(spec, OWN_NAME, OWN_MAPS)) == is_found


def test_a_daemon_with_nothing_of_version_1_does_not_load_it():
    script = """if True:
        import json, sys, perfbpfd.outputs.cli.run
        from perfbpfd.running.state import store, v1
        assert v1.convert(store.Store(), None, {}, None) is None
        print(json.dumps([name for name in sys.modules if ".v1." in name]))
    """
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == []
