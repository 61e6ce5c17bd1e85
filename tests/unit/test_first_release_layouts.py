"""The frozen layout rules of version 1, against the released code itself."""

import json
import mmap
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml

from perfbpfd.host.facts import Facts
from perfbpfd.probes.config.load import load_text
from perfbpfd.running.state.reshaped import with_former_metrics
from perfbpfd.running.state.v1.layouts import recognise
from tests.support.random_probes import random_probes
from tests.support.recorded import facts
from tests.support.releases import release

# Prints, for each probe that the release can plan, its stored name and where its keys and records have their columns.
RELEASED = """
import json, sys
from pathlib import Path
from perfbpfd.compiler.plan import plan
from perfbpfd.config.load import load_text
from perfbpfd.kernel.facts import Facts
from perfbpfd.model.errors import ProbeError
from perfbpfd.model.text import digest

def columns(captured):
    if captured:
        places = [(each.position, each.fold_position, each.texts, each.fault) for each in captured.columns]
        return captured.layout.unpacker().format, places

text, root, refused = json.load(sys.stdin)
facts, found = Facts(Path(root)), {}
for spec in load_text(text).probes:
    try:
        made = plan(spec, facts, refused)
    except ProbeError:
        continue
    found[spec.name] = digest(1, made.fingerprint), columns(made.recording.key), columns(made.recording.event)
print(json.dumps(found))
"""
BY_HAND = """
  second: {kprobe: {any: [ksys_dup3, vfs_write]}, labels: [function, arg0], events: {s: str(arg1.as(u64))}}
  saved: {kprobe: vfs_write, filter: 'args.buf == LONG || retval < 0 || args.buf == 0, cgroup == LONG'}
  sized: {kprobe: vfs_write, labels: {s: {value: args.buf, size: 5}, t: {value: args.buf, map: {LONG: a}}}}
  whole: {kprobe: vfs_write, filter: FULL, events: [stack, cmdline]}
  threads: {kprobe: vfs_write, latency: {until: {kretprobe: vfs_read, labels: {r: retval}, filter: comm == a}}}
  owners: {kprobe: vfs_write, latency: {key: arg0, until: {kprobe: vfs_read, key: cgroup}}}
  results: {kretprobe: vfs_write, labels: {r: retval + latency}, latency: {key: retval, until: {kprobe: vfs_read, key: arg2}}}
  samples: {perf_event: cpu-clock, labels: [ksym(ip)]}
""".replace("LONG", "x" * 90).replace("FULL", json.dumps(",".join(["pid != 1"] * 64)))  # noqa: E501


def released(text, known, refused=()):
    question = json.dumps([text, str(known.root), refused])
    command = [sys.executable, "-c", RELEASED]
    answer = subprocess.run(command, cwd=release(), input=question, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(answer.stdout)


def columns(record):
    places = [(each.position, each.fold_position, each.texts, each.fault) for each in record.columns]
    return json.loads(json.dumps([record.format, places]))


def assert_all_recognised(specs, known, stored):
    for spec in specs:
        if spec.name in stored:
            content, key, event = stored[spec.name]
            found = recognise(spec, {}, known, [content, "0" * 24])
            assert found and found[0] == content, spec
            arena = found[1].arena
            [metric] = arena.metrics
            assert (metric.slots and columns(metric.slots.key)) == key
            assert (arena.event and columns(arena.event)) == event


def test_random_and_odd_probes():
    sources = ["kprobe: vfs_write", "kretprobe: vfs_write", "fentry: vfs_write", "kprobe: cloned"]
    lines = random_probes(random.Random(1), 300, sources, "kprobe: vfs_read").split("\n")
    text = "probes:" + BY_HAND + "".join(f"  {line}\n" for line in lines)
    stored = released(text, facts(), refused=["ksys_dup3"])
    assert len(stored) > 250 and stored.keys() >= yaml.safe_load(BY_HAND).keys()
    assert_all_recognised(load_text(text).probes, facts(), stored)


@pytest.fixture(scope="module")
def catalog_facts():
    """Recorded facts that have every function and tracepoint of the first release's catalog."""
    functions = """throttle_cfs_rq unthrottle_cfs_rq oom_kill_process tcp_init_transfer security_sock_graft
        inet_csk_destroy_sock ext4_file_read_iter ext4_file_write_iter ext4_file_open ext4_sync_file xfs_file_read_iter
        xfs_file_write_iter xfs_file_open xfs_file_fsync"""
    raw = """block_rq_issue block_rq_complete block_rq_requeue signal_generate kfree_skb sched_wakeup sched_wakeup_new
        sched_switch softirq_entry softirq_exit tcp_receive_reset tcp_retransmit_skb udp_fail_queue_rcv_skb"""
    events = ["sched/sched_process_exec", "sched/sched_process_fork", "module/module_load", "raw_syscalls/sys_exit"]
    events.append("filemap/mm_filemap_add_to_page_cache")
    for call in ("openat", "openat2", "fsync", "fdatasync"):
        events += [f"syscalls/sys_enter_{call}", f"syscalls/sys_exit_{call}"]
    for kind in ("direct", "memcg"):
        events += [f"vmscan/mm_vmscan_{kind}_reclaim_begin", f"vmscan/mm_vmscan_{kind}_reclaim_end"]
    fields = """ID: 9
        field:long id; offset:8; size:8; signed:1;
        field:long ret; offset:16; size:8; signed:1;
        field:__data_loc char[] name; offset:24; size:4; signed:0;"""
    symbols = functions.split() + [f"__traceiter_{name}" for name in raw.split()]
    kallsyms = "".join(f"{0xFFFFFFFF81000000 + 256 * n:x} t {name}\n" for n, name in enumerate(symbols))
    files = [("proc/kallsyms", kallsyms), ("sys/kernel/tracing/available_filter_functions", "\n".join(symbols))]
    files += [(f"sys/kernel/tracing/events/{event}/format", fields) for event in events]
    return facts(changes=tuple(files))


OVERRIDES = """
probes:
  forks: {labels: [comm], max_series: 9, help: mine}
  execs: {kprobe: oom_kill_process, sum: pid}
  fault_signals: {events: null, filter: pid > 1}
  runqueue_wait: {latency: null}
"""


@pytest.mark.parametrize("overrides", ["", OVERRIDES])
def test_the_catalog(catalog_facts: Facts, overrides, monkeypatch):
    names = sorted(path.stem for path in (release() / "perfbpfd/catalog").glob("*.yaml"))
    text = f"include: {json.dumps(names)}\n{overrides}"
    stored = released(text, catalog_facts)
    assert len(stored) >= 15
    specs = [with_former_metrics(spec) or spec for spec in load_text(text).probes]
    assert_all_recognised(specs, catalog_facts, stored)
    # Today's default for rings depends on the size of a page, and the stored names do not.
    monkeypatch.setattr(mmap, "PAGESIZE", 64 << 10)
    assert_all_recognised(specs, catalog_facts, stored)


def test_a_bundled_probe_may_change_its_hook_but_not_its_labels(catalog_facts):
    [content, *_] = released("include: [forks]", catalog_facts)["forks"]
    [moved] = load_text("probes: {forks: {kprobe: oom_kill_process, filter: pid > 0, labels: [unit]}}").probes
    [relabelled] = load_text("probes: {forks: {tracepoint: sched:sched_process_fork, labels: [cgroup]}}").probes
    assert recognise(replace(moved, overrides=frozenset()), {}, catalog_facts, [content])
    assert recognise(moved, {}, catalog_facts, [content]) is None
    assert recognise(replace(relabelled, overrides=frozenset()), {}, catalog_facts, [content]) is None
