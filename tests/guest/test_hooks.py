"""Every kind of kernel hook, in one daemon. Each test's workload goes by a name of its own."""

import json
import os
import platform
import random
import re
import signal
import socket
import textwrap
from pathlib import Path

import pytest

from perfbpfd.host.facts import Facts
from perfbpfd.outputs.daemon.client import ask_once
from tests.support.daemon import ROOT, Daemon, cli, sh, wait_for
from tests.support.kernel import GETPPID, full_trampoline, leaving_nothing
from tests.support.pods import Pod
from tests.support.random_probes import random_probes
from tests.support.workloads import build, paused, run

pytestmark = pytest.mark.one_kernel(2)

COMPARED = {
    "syscalls:sys_enter_getppid": "kprobe: GETPPID",
    "syscalls:sys_enter_openat": "syscall: openat",
    "sched:sched_process_fork": "kprobe: kernel_clone",
    "syscalls:sys_enter_kill": "tracepoint: syscalls:sys_enter_kill",
    "syscalls:sys_enter_newfstat": "syscall: fstat",
    "syscalls:sys_enter_write": "fentry: vfs_write",
    "raw_syscalls:sys_enter": "rawtracepoint: sys_enter",
}
PROBES = """
calls: {kprobe: GETPPID, filter: comm == pair}
by_cpu: {kprobe: GETPPID, filter: comm == pair, labels: [cpu, function]}
flood: {syscall: getppid, filter: comm == flood, events: [pid, cpu]}
absent: {kprobe: vfs_wirte}
blacklisted: {kprobe: notify_die}
ambiguous: {kprobe: type_show}
untraceable: {kprobe: ftrace_ops_list_func}
piece: {kprobe: __pfx_vfs_write}
misnamed: {kprobe: vfs_write, sum: args.size}
cloned: {kprobe: finish_task_switch}
clone_arguments: {kprobe: finish_task_switch, labels: [args.prev]}
globbed: {kprobe: "ksys_[wr]*e", filter: comm == writer, labels: [function]}
wide: {kprobe: "WRAPPERget[egpsu]*id", filter: comm == wide, labels: [function]}
wide_apart: {kprobe: "WRAPPERget[egpsu]*id", filter: comm == wide, labels: [function], multi_links: false}
wide_reader: {kprobe: "WRAPPERget[egpsu]*id", filter: comm == wide, sum: "1 if arg0 != 0 else 0"}
unsafe: {kprobe: "*rcu_read_unlock*"}
inside: {kprobe: ksys_write+OFFSET, filter: comm == writer}
mid_instruction: {kprobe: ksys_write+1}
second_choice: {kprobe: {any: [ksys_write+1, GETPPID]}, filter: comm == fallback}
moved: {kprobe: inet_csk_accept, labels: [args.flags]}
stacks: {kprobe: vfs_write, filter: "comm == writer, args.count == 5000", events: {stack: stack, at: ksym(ip)}}
write_size:
  kprobe: vfs_write
  filter: comm == writer
  labels: {fs: args.file.f_inode.i_sb.s_type.name, file: args.file.f_path.dentry.d_name.name}
  histogram: {value: args.count, unit: bytes, buckets: [1, 256, 1024]}
written: {fentry: vfs_write, filter: comm == writer, sum: retval, labels: {file: args.file.f_path.dentry.d_name.name}}
narrow_result: {kretprobe: security_file_permission, filter: "comm == writer, retval == 0"}
by_syscall: {syscall: nanosleep, filter: comm == sleeper, latency: , labels: {result: errno(retval)}}
by_fentry: {fentry: hrtimer_nanosleep, filter: comm == sleeper, latency: }
by_kprobe: {kprobe: hrtimer_nanosleep, filter: comm == sleeper, latency: }
nested: {kprobe: vfs_fsync_range, filter: comm == sync, latency: , labels: [retval]}
widths: {syscall: [getppid, fsync], filter: comm == ways, labels: {call: function, failed: "1 if retval < 0 else 0"}}
exits: {syscall: exit_group, filter: comm == leaving, latency: }
crowded_out: {syscall: getpid, filter: comm == wide}
old_forms: {syscall: [getuid, getsockopt, timerfd_settime, "uname*"], filter: comm == old, labels: [function]}
call_stacks: {syscall: getppid, filter: comm == ways, events: [stack]}
return_stacks: {syscall: getppid, filter: "comm == ways, retval > 0", events: [stack], profile: [kernel]}
descriptors: {syscall: [fsync, listen], filter: comm == ways, labels: [args.fd]}
in_softirq: {rawtracepoint: softirq_entry, labels: [pid, comm, unit, in_interrupt]}
in_timer: {kprobe: hrtimer_wakeup, filter: comm != sleeper, labels: [pid, comm]}
not_in_timer: {kprobe: hrtimer_wakeup, filter: pid >= 0 || comm ~ "*"}
vector: {syscall: execve, filter: comm == env, events: {second: "args.argv[1]", fourth: "args.argv[3]"}}
second_word: {syscall: execve, filter: 'comm == env, args.argv[1] == one'}
no_third_word: {syscall: execve, filter: 'comm == env, args.argv[2] != two'}
from_trampoline: {function: vfs_write, filter: "comm == writer, args.count == 5000", events: {stack: stack}}
closing:
  rawtracepoint: inet_sock_set_state
  filter: args.newstate == TCP_CLOSE, args.oldstate != TCP_LISTEN, local_port(args.sk) == 19451
misspelt: {any: [{kprobe: vfs_write, filter: args.cuont > 5}, {kprobe: vfs_write}]}
idle: {fentry: schedule_idle, latency: , labels: [cpu]}
open_errors:
  syscall: __x64_sys_openat
  filter: retval < 0, comm == opener
  labels: {error: errno(retval)}
  events: {path: str(args.filename), at: args.dfd}
mapping: {syscall: mmap, filter: "comm == mapper", events: [args.len, arg2, args.flags, arg4, arg5, retval]}
started: {tracepoint: sched:sched_process_exec, filter: comm == kernel, labels: [args.filename]}
signalled: {tracepoint: signal:signal_generate, filter: args.comm == winched, labels: [signal(args.sig), args.comm]}
numbers:
  tracepoint: raw_syscalls:sys_enter
  filter: comm == mapper, args.args[1] == 8192
  labels: [syscall(args.id)]
drops:
  tracepoint: skb:kfree_skb
  filter: args.reason == NO_SOCKET
  labels: {reason: args.reason, device: ifname(args.skbaddr.as(sk_buff).skb_iif)}
freed: {kprobe: {any: [kfree_skb_reason, sk_skb_reason_drop]}, filter: args.reason == SKB_DROP_REASON_NO_SOCKET}
by_fields: {tracepoint: {any: ["sched:sched_process_exit", "sched:sched_process_exec"]}, labels: [args.filename]}
plain_int: {rawtracepoint: softirq_entry, filter: args.vec_nr == NET_RX_SOFTIRQ}
faults: {perf_event: page-faults, filter: "comm == faulter, addr == 0x10000000", sum: period}
cycles: {perf_event: cycles}
in_pod:
  syscall: getppid
  filter: comm == tenant, namespace == shop, pod ~ "*-1"
  labels: [namespace, pod, container]
  latency: {buckets: native, exemplar: [pod]}
"""


def documented():
    """The probes of the README and the reference, as they are written there."""
    pages = "".join((ROOT / name).read_text() for name in ("README.md", "docs/configuration.md"))
    for block in re.findall(r"^```yaml\n(.*?)^```", pages, re.MULTILINE | re.DOTALL):
        yield re.sub(r"(?m)^(?=\w)", "doc_", textwrap.dedent(block.partition("probes:\n")[2]))


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """At the end, SIGTERM must take all that it attached out of the kernel."""
    compared = (f"same{n}: {{{hook}, filter: comm == compared}}" for n, hook in enumerate(COMPARED.values()))
    sources = ["kprobe: do_mlock", "fentry: do_mlock", "syscall: mlock"]
    randoms = random_probes(random.Random(11), 6, sources, "syscall: munlock")
    # The second instruction: after the call to ftrace and, where branches are tracked, a landing pad.
    offset = "9" if any(Facts().symbols.functions("ibt_*")) else "5"
    # The most loops that a filter can have: each comparison of a string may go on for many chunks.
    longest = f"longest: {{syscall: mlock, filter: '{', '.join(f'str(arg0) != s{n}' for n in range(64))}'}}"
    probes = (
        "\n".join((PROBES, *compared, randoms, longest, *documented()))
        .replace("GETPPID", GETPPID)
        .replace("WRAPPER", GETPPID.removesuffix("getppid"))
        .replace("OFFSET", offset)
    )
    config = "inventory: false\nevent_log: stdout\nprobes:\n" + textwrap.indent(probes, "  ")
    with (
        full_trampoline("getpid"),
        leaving_nothing() as added,
        Daemon(tmp_path_factory.mktemp("hooks"), config) as running,
    ):
        yield running
        assert added()
        assert running.stop() == 0


def test_each_cpu_is_counted_exactly_and_tracefs_stays_empty(daemon, work):
    run(work, "name", "pair", "both", 5000)
    metrics = daemon.scrape()
    assert metrics.value("calls_total") == 10000
    assert metrics.by("by_cpu_total", "cpu", "function") == {("0", GETPPID): 5000, ("1", GETPPID): 5000}
    assert Path("/sys/kernel/tracing/kprobe_events").read_text() == ""
    # Only a kernel that counts skipped kprobe hits gets the metric.
    assert (metrics.value("probe_missed_total", probe="calls") is not None) == Facts().counts_skipped_hits
    assert metrics.value("probe_missed_total", probe="by_fentry") is not None


def test_a_wide_glob_counts_alike_through_a_link_and_through_perf_events(daemon, work):
    run(work, "name", "wide", "getppid", 300, "pid", "both", 100)
    metrics, getpid = daemon.scrape(), GETPPID.replace("ppid", "pid")
    assert metrics.by("wide_total", "function") == metrics.by("wide_apart_total", "function")
    assert (metrics.value("wide_total", function=GETPPID), metrics.value("wide_total", function=getpid)) == (500, 1)
    assert metrics.value("wide_reader_total") == metrics.value("wide_total")
    status = ask_once(str(daemon.control), "status")
    paths = {each["name"]: each["paths"] for each in status["probes"] if each["name"] in ("wide", "wide_apart")}
    by_events = ["the perf_kprobe PMU"]
    assert paths == {"wide": ["kprobe_multi"] if Facts().has_kprobe_multi else by_events, "wide_apart": by_events}


@pytest.mark.long
def test_top_has_the_programs_timed_on_request(daemon, work):
    with paused(work, "name", "pair_to_time", "steady", 20_000):
        shown = daemon.cli("top", "--cost", "-n", 1, "-i", 2, env={**os.environ, "COLUMNS": "200"}).stdout
    assert "TIME/HIT" in shown
    assert re.search(r"^ *calls .* [\d.]+[num]s *$", shown, re.MULTILINE), shown
    before = ask_once(str(daemon.control), "status", cost=True)
    run(work, "getppid", 10)
    after = ask_once(str(daemon.control), "status", cost=True)
    assert [each["runs"] for each in after["probes"]] == [each["runs"] for each in before["probes"]]


def test_a_pod_is_judged_and_named(daemon, work):
    pods = [Pod(Path("/var/log"), namespace, "web-1").make_folder().make_link() for namespace in ("shop", "other")]
    for pod in pods:
        cgroup = Path("/sys/fs/cgroup/node", pod.cgroup)
        cgroup.mkdir(parents=True)
        # The folders are new, and are watched only after a moment.
        wait_for(lambda cgroup=cgroup: is_judged(daemon, work, cgroup))
    before = daemon.scrape().value("in_pod_seconds_count")
    for pod in pods:
        sh(f"echo $$ >/sys/fs/cgroup/node/{pod.cgroup}/cgroup.procs && exec {work} name tenant getppid 30")
    assert daemon.scrape().by("in_pod_seconds_count", "namespace", "pod", "container") == {pods[0].names: before + 30}


def is_judged(daemon, work, cgroup):
    before = daemon.scrape().books("in_pod").get("unnamed")
    sh(f"echo $$ >{cgroup}/cgroup.procs && exec {work} name tenant getppid 1")
    return daemon.scrape().books("in_pod").get("unnamed") == before


def test_bad_targets_fail_alone_with_their_cause(daemon):
    metrics = daemon.scrape()
    reasons = {"absent": "absent", "blacklisted": "blacklisted", "ambiguous": "ambiguous", "piece": "absent"}
    reasons |= {
        "misnamed": "mismatch",
        "misspelt": "mismatch",
        "mid_instruction": "untraceable",
        "clone_arguments": "mismatch",
        "unsafe": "untraceable",
        "untraceable": "untraceable",
    }
    failed = dict(metrics.by("probe_state", "probe", "reason", state="failed").keys())
    # Whether these two attach depends on the kernel and the machine.
    has_flags = "flags" in dict(Facts().btf().signature("inet_csk_accept").parameters)
    assert failed.pop("moved", None) == (None if has_flags else "mismatch")
    assert failed.pop("cycles", "unsupported") == "unsupported"
    assert failed == reasons, daemon.log
    assert "did you mean vfs_write" in daemon.log
    assert "it is: ssize_t vfs_write(struct file *file, const char *buf, size_t count, loff_t *pos)" in daemon.log
    assert metrics.value("cloned_total") > 0
    assert "cannot follow" not in daemon.log


def test_any_goes_on_to_the_next_target_when_the_kernel_refuses_one(daemon, work):
    """Only the kernel knows that an offset lies inside an instruction, so the first target passes planning."""
    run(work, "name", "fallback", "getppid", 10, "write", 1)
    metrics = daemon.scrape()
    assert metrics.by("probe_target_info", "target", probe="second_choice") == {GETPPID: 1}
    assert metrics.value("second_choice_total") == 10
    assert re.search(r'"second_choice": trying the next target: .*ksys_write', daemon.log), daemon.log


def test_typed_arguments_and_histogram(daemon, work):
    run(work, "name", "writer", *(step for size in (0, 1, 255, 256, 257, 268, 5000) for step in ("write", size)))
    metrics = daemon.scrape()
    assert metrics.by("write_size_bytes_bucket", "le") == {"1.0": 2, "256.0": 4, "1024.0": 6, "+Inf": 7}
    assert metrics.by("write_size_bytes_sum", "fs", "file") == {("devtmpfs", "null"): 6037}
    assert metrics.by("written_total", "file") == {"null": 6037}
    assert metrics.by("globbed_total", "function") == {"ksys_write": 7}
    assert metrics.value("inside_total") == metrics.value("narrow_result_total") == 7
    [event] = daemon.events("stacks", 1)
    assert event["at"] == "vfs_write"
    assert event["stack"][:2] == ["vfs_write", "ksys_write"]
    assert daemon.events("from_trampoline", 1)[0]["stack"][0] in ("vfs_write", "ksys_write")


def test_a_hundred_sleepers(daemon, work):
    run(work, "name", "sleeper", "sleepers", 100)
    metrics = daemon.scrape()
    assert metrics.by("by_syscall_seconds_count", "result") == {"ERESTART_RESTARTBLOCK": 100}
    assert metrics.value("by_fentry_seconds_count") == 100
    assert metrics.value("by_kprobe_seconds_count") == 100
    assert metrics.value("probe_lost_total", probe="by_kprobe") == 0


def test_a_timed_kprobe_pairs_calls_that_nest(daemon, tmp_path):
    """An overlay syncs its file by syncing the one beneath."""
    sh(f"cd {tmp_path} && mkdir top && mount -t tmpfs none top && cd top && mkdir low up work all")
    try:
        sh(f"cd {tmp_path}/top && mount -t overlay none -o lowerdir=low,upperdir=up,workdir=work all")
        sh(f"cd {tmp_path}/top && : >all/file && sync all/file")
    finally:
        sh(f"umount -R {tmp_path}/top")
    books = daemon.scrape().books("nested")
    assert books["recorded"] == books["hits"] >= 1 and "pending" not in books


def test_a_system_call_is_seen_once_from_callers_of_both_widths(daemon):
    widths = int(run(build("ways"), "/sys/fs/cgroup", "both_widths", 7))
    metrics = daemon.scrape()
    assert metrics.by("widths_total", "call", "failed") == {("getppid", "0"): 7 * widths, ("fsync", "1"): 7 * widths}
    assert metrics.by("descriptors_total", "fd") == {"77": 14 * widths}
    for probe in ("call_stacks", "return_stacks"):
        stacks = [event["stack"] for event in daemon.events(probe, 7 * widths)]
        assert len(stacks) == 7 * widths
        for stack in stacks:
            assert re.search("entry_SYSCALL|int80|el0", stack[-1], re.IGNORECASE), stack
            assert not re.match(r"bpf_|\[unknown", stack[0]), stack


def test_a_call_is_seen_in_each_of_its_32_bit_forms(daemon, work):
    if platform.machine() == "x86_64":
        forms = {"getuid": (24, 199), "getsockopt": (365,), "timerfd_settime": (325, 411), "uname": (59, 109, 122)}
        run(work, "name", "old", *(word for numbers in forms.values() for each in numbers for word in ("int80", each)))
        assert daemon.scrape().by("old_forms_total", "function") == {call: len(each) for call, each in forms.items()}


def test_status_tells_how_each_system_call_is_hooked(daemon, work):
    before = daemon.scrape().value("crowded_out_total")
    run(work, "name", "wide", "pid")
    assert daemon.scrape().value("crowded_out_total") == before + 1
    paths = {each["name"]: each["paths"] for each in ask_once(str(daemon.control), "status")["probes"]}
    assert paths["flood"] == paths["by_syscall"] == ["fentry"]
    assert paths["crowded_out"] == [
        "tracepoints, which slow all system calls, since the kernel has refused a hook on an entry point"
    ]


def test_a_system_call_that_never_returns_is_booked(daemon, work):
    run(work, "name", "leaving", "forks", 3)
    books = daemon.wait(lambda metrics: "pending" not in metrics.books("exits")).books("exits")
    assert books["missed_return"] == books["hits"] - books.get("filtered", 0) == 4


def test_an_interrupt_has_no_task(daemon):
    metrics = daemon.wait(lambda each: each.value("in_timer_total") and each.value("in_softirq_total"))
    assert metrics.by("in_softirq_total", "pid", "comm", "unit", "in_interrupt").keys() == {("", "", "", "1")}
    assert metrics.by("in_timer_total", "pid", "comm").keys() == {("", "")}
    assert metrics.books("not_in_timer").keys() == {"hits", "filtered"}


def test_a_vector_ends_at_its_null(daemon):
    sh("env -i FIRST=1 SECRET=2 /bin/true one")
    [event] = daemon.events("vector", 1)
    assert (event["second"], event["fourth"]) == ("one", None)
    sh("env -i one=1 /bin/true; env /bin/true one two")
    metrics = daemon.scrape()
    assert metrics.value("second_word_total") == metrics.value("no_third_word_total") == 2
    assert metrics.value("probe_lost_total", probe="second_word") == 0


def test_a_connection_keeps_its_local_port_when_it_closes(daemon):
    with (
        socket.create_server(("127.0.0.1", 19451)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        accepted, _ = listener.accept()
        client.shutdown(socket.SHUT_WR)
        assert accepted.recv(1) == b""
        accepted.close()
    daemon.wait(lambda metrics: metrics.value("closing_total") == 1)


def test_idle_tasks_are_timed_apart(daemon):
    metrics = daemon.wait(lambda metrics: len(metrics.by("idle_seconds_count", "cpu")) >= 2)
    assert metrics.value("probe_lost_total", probe="idle") == 0


def test_system_calls_have_their_true_arguments(daemon, work):
    run(work, "name", "opener", "missing", 100, "name", "mapper", "mmap", "name", "over")
    metrics = daemon.scrape()
    assert metrics.by("open_errors_total", "error") == {"ENOENT": 100}
    assert {(event["path"], event["at"]) for event in daemon.events("open_errors", 100)} == {("/no/such/file", -100)}
    assert list(daemon.events("mapping", 1)[0].values())[2:] == [8192, 1, 2, 77, 4096, -9]
    assert metrics.by("numbers_total", "syscall") == {"mmap": 1}


def test_tracepoint_fields_and_enums(daemon, work):
    before = daemon.scrape()
    run(work, "name", "winched", "winch", 5, "udp", 100)
    metrics = daemon.scrape()
    assert metrics.value("started_total", filename=work) - (before.value("started_total", filename=work) or 0) == 1
    assert metrics.by("signalled_total", "signal", "comm") == {("SIGWINCH", "winched"): 5}
    assert metrics.by("drops_total", "reason", "device") == {("NO_SOCKET", "lo"): 100}
    assert metrics.value("freed_total") == 100
    assert metrics.value("plain_int_total") - before.value("plain_int_total") >= 100
    assert set(metrics.by("probe_target_info", "target", probe="by_fields")) == {"sched:sched_process_exec"}


def test_the_examples_of_the_manual(daemon, work, tmp_path):
    before = daemon.scrape()
    (tmp_path / "disk").write_bytes(bytes(1 << 20))
    device = sh(f"modprobe loop; losetup --find --show {tmp_path}/disk").strip()
    try:
        run(work, "fsync", device, "fsync", device, "forks", 5)
    finally:
        sh(f"losetup -d {device}")
    metrics = daemon.scrape()
    assert metrics.value("doc_sync_duration_seconds_count") == metrics.value("doc_fsync_seconds_count") >= 2
    assert metrics.value("doc_disk_latency_seconds_count", device=Path(device).name, op="flush") >= 2
    assert metrics.value("doc_clones_total") - before.value("doc_clones_total") >= 5


def test_software_events(daemon, work):
    run(work, "name", "faulter", "faults", 50)
    assert daemon.scrape().value("faults_total") == 50


def test_numbers_equal_those_of_perf_stat(daemon, work, tmp_path):
    """perf counts the same tracepoints as some of the probes, so this also shows that they hide nothing from it."""
    (program := tmp_path / "compared").symlink_to(work)
    steps = "getppid 300 missing 40 forks 20 winch 7 stat 11 write 1 write 2"
    sh(f"perf stat -x, -o {tmp_path}/counts {' '.join(f'-e {event}' for event in COMPARED)} {program} {steps}")
    rows = [line.split(",") for line in (tmp_path / "counts").read_text().splitlines() if "," in line]
    metrics = daemon.scrape()
    assert {event: metrics.value(f"same{n}_total") for n, event in enumerate(COMPARED)} == {
        row[2]: int(row[0]) for row in rows
    }
    assert metrics.value("same0_total") == 300


def test_loss_is_exact_while_the_daemon_is_stopped(daemon, work):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        run(work, "name", "flood", "getppid", 500_000)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    books = daemon.scrape().books("flood")
    assert books["recorded"] == 500_000 == books["events_delivered"] + books["events_lost"]
    assert len(daemon.events("flood", books["events_delivered"])) == books["events_delivered"] < 500_000


def test_list_gives_signatures_fields_and_yaml():
    listed = {
        (each["kind"], each["name"]): each for each in json.loads(cli("list", "--json", "*tcp_retransmit_sk[b]").stdout)
    }
    function = listed["kprobe", "tcp_retransmit_skb"]
    assert function["description"] == "int tcp_retransmit_skb(struct sock *sk, struct sk_buff *skb, int segs)"
    assert "kprobe: tcp_retransmit_skb" in function["yaml"]
    assert "__u16 sport" in listed["tracepoint", "tcp:tcp_retransmit_skb"]["description"]
    assert "struct sock *sk" in listed["rawtracepoint", "tcp_retransmit_skb"]["description"]


def test_a_modules_function_has_its_own_prototype_beside_a_namesake():
    sh("modprobe ext4")
    facts = Facts()
    assert [name for name, _ in facts.btf("ext4").signature("parse_options").parameters] == ["fc", "options"]
    assert facts.btf().signature("parse_options") != facts.btf("ext4").signature("parse_options")
    assert facts.btf("ext4").signature("vfs_write") is None
