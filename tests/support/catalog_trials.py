"""For each bundled probe, a function of that name which triggers it a known number of times. For a guest only.

One daemon runs them all, unfiltered. Each trial acts in a unit of its own, so the labels set its work apart.
"""

import contextlib
import json
import socket
import sys
from collections import Counter
from pathlib import Path

import psutil

from perfbpfd.kernel.syscalls import MACHINE
from perfbpfd.probes.catalog import bundled
from tests.support.counts import Between, Count
from tests.support.daemon import Daemon, sh, wait_for
from tests.support.freezing import frozen
from tests.support.holder import holding
from tests.support.kernel import block_softirqs, device_interrupts
from tests.support.profiles import among, folded
from tests.support.stage import CGROUPS, OLD_PORT
from tests.support.workloads import SOURCES, build, paused

TRIALS = {}
# `heap` is for single processes, and tests/native/test_heap.py has its trials.
FOR_A_HOST = [name for name in bundled() if name != "heap"]
PROFILES = ("cpu_profile", "off_cpu", "slow_syscalls", "page_fault_profile", "lock_wait")
REQUESTS = ("http_requests", "postgres_queries", "redis_commands", "dns_queries")
SIDES = ("client", "server")
FILE_OPERATIONS = {"open": 1, "write": 20, "sync": 30, "read": 40}


def trial(function):
    TRIALS[function.__name__] = function
    return function


def catalog_daemon(stage, folder):
    """A daemon with every bundled probe. ext4 is there from its start, and xfs comes later."""
    stage.file_on("ext4")
    # An emulated processor is too slow to unwind the stacks of the tests themselves.
    probes = {name: {"only": {"unit": "profiled.service"}} for name in PROFILES}
    # The tests' own scrapes are requests too, and a busy emulator leaves some unanswered.
    probes |= {name: {"only": {"unit": "asker.service"}} for name in REQUESTS}
    config = {"event_log": "stdout", "inventory": False, "include": FOR_A_HOST, "probes": probes}
    daemon = Daemon(folder, json.dumps(config), wait=False)
    # So many probes take minutes in a guest, so each gets its own share of patience.
    for news in (*(f'probe "{name}"' for name in FOR_A_HOST), "ready: "):
        daemon.wait_for_log(news)
    return daemon


def xfs_file(daemon, stage):
    """A path on xfs, whose module is loaded only at the first call, while its probe waits for it."""
    if not Path("/sys/module/xfs").exists():
        assert daemon.scrape().state("xfs_duration") == ("waiting", "module")
    path = stage.file_on("xfs")
    wait_for(lambda: daemon.scrape().state("xfs_duration")[0] != "waiting", "xfs_duration to follow its module")
    return path


def _growth(before, after):
    return {key: value - before.get(key, 0) for key, value in after.items() if value != before.get(key, 0)}


@trial
def xfs_duration(daemon, stage):
    stage.act("xfs", "files", 10, xfs_file(daemon, stage))
    return Count(daemon.scrape().by("xfs_duration_seconds_count", "operation", unit="xfs.service"), FILE_OPERATIONS)


@trial
def ext4_duration(daemon, stage):
    stage.act("ext4", "files", 10, stage.file_on("ext4"))
    return Count(daemon.scrape().by("ext4_duration_seconds_count", "operation", unit="ext4.service"), FILE_OPERATIONS)


@trial
def fsync_duration(daemon, stage):
    stage.act("syncer", "files", 10, stage.file_on("ext4"))
    [other_syncs] = stage.vary("syncer", "syncs", 3, stage.file_on("ext4"))
    counts = daemon.scrape().by("fsync_duration_seconds_count", "syscall", unit="syncer.service")
    return Count(counts, {"fsync": 20 + other_syncs, "fdatasync": 13})


@trial
def open_descriptors(daemon, stage):
    """Each way of opening and closing one, beside /proc. What another process of the unit leaves open goes with it."""
    with holding(build("holder")) as process, holding(build("holder")) as other:
        for each in (process, other):
            (stage.unit("descriptors") / "cgroup.procs").write_text(str(each.pid))
        before = psutil.Process(process.pid).num_fds()
        first, second, third, *others = process.do("open", 20)
        other.do("open", 7)
        for step in (
            *(["pipe"], ["dup", first], ["dup2", first, 100], ["dup2", first, second], ["dup2", first, first]),
            *(["dup2", 999, 101], ["close", third], ["close", third], ["close_range", others[0], others[4]]),
            ["own_table", first],
        ):
            process.do(*step)
        other.end()
        shown = daemon.scrape().by("open_descriptors_outstanding", "comm", unit="descriptors.service")
        return Count(shown, {"holder": psutil.Process(process.pid).num_fds() - before})


@trial
def stuck_tasks(daemon, stage):
    """A write to a frozen file system. It shows with its stacks while it waits, and is counted when it has ended."""
    path = stage.file_on("ext4")

    def stuck():
        calls = json.loads(daemon.cli("pending", "stuck_tasks", "--json").stdout)["calls"]
        return [call for call in calls if call["labels"]["unit"] == "frozen.service" and call["age_seconds"] > 1]

    with holding(build("holder")) as process:
        (stage.unit("frozen") / "cgroup.procs").write_text(str(process.pid))
        process.do("create", path)
        with frozen(path.parent):
            process.do("write")
            [call] = wait_for(stuck, "the write to be pending")
            oldest = daemon.scrape().value("probe_oldest_pending_seconds", probe="stuck_tasks")
        metrics = daemon.wait(lambda now: now.value("stuck_tasks_seconds_count", unit="frozen.service"))
    thread = call["thread"]
    assert (thread["pid"], thread["state"]) == (process.pid, "uninterruptible") and oldest >= call["age_seconds"]
    assert {"percpu_rwsem_wait", "vfs_write"} <= set(thread["kernel_stack"]), thread
    assert thread["user_stack"][thread["user_stack"].index("write_to") + 1] == "writer", thread
    return Count(metrics.by("stuck_tasks_seconds_count", "comm", unit="frozen.service"), {"holder": 1})


@trial
def forks(daemon, stage):
    stage.act("forker", "forks", 100)
    return Count(daemon.scrape().value("forks_total", unit="forker.service"), 100)


@trial
def execs(daemon, stage):
    stage.act("launcher", "execs", 20)
    return Count(daemon.scrape().value("execs_total", unit="launcher.service"), 20)


@trial
def fault_signals(daemon, stage):
    """One of them is sent from another unit, which is not the victim. Handled signals are no crashes."""
    stage.act("crasher", "crashes", 10)
    stage.vary("crasher", "faults", 20)
    signals = daemon.scrape().by("fault_signals_total", "signal", "comm", unit="crasher.service")
    return Count(signals, {("SIGSEGV", "catalog"): 10, ("SIGABRT", "catalog"): 1, ("SIGSEGV", "ways"): 1})


@trial
def failed_opens(daemon, stage):
    stage.act("opener", "missing_files", 100)
    [ways] = stage.vary("opener", "opens", 3)
    errors = daemon.scrape().by("failed_opens_total", "error", unit="opener.service")
    return Count(errors, {"ENOENT": 100, "ENOTDIR": 3 * ways, "EMFILE": 1})


@trial
def syscall_errors(daemon, stage):
    stage.act("closer", "bad_closes", 100)
    stage.vary("closer", "killed_callers", 2)
    [widths] = stage.vary("closer", "both_widths", 5)
    true = {("close", "EBADF"): 100, ("fsync", "EBADF"): 5 * widths, ("listen", "EBADF"): 5}
    if MACHINE == "x86_64":
        true["socketcall", "EBADF"] = 10
        stage.vary("closer", "interruptions", 3)
        true["read", "EINTR"] = 3
    return Count(daemon.scrape().by("syscall_errors_total", "syscall", "error", unit="closer.service"), true)


@trial
def block_io_duration(daemon, stage):
    """A RAM disk has no requests, and no cache to flush."""
    loop = Path(stage.device).name

    def counts():
        counts = daemon.scrape().by("block_io_duration_seconds_count", "device", "operation")
        return {key: count for key, count in counts.items() if key[0] in (loop, "ram0")}

    sh("modprobe brd rd_nr=1 rd_size=1024")
    before = counts()
    for device in (stage.device, "/dev/ram0"):
        stage.act("disk", "direct_io", 100, device)
    true = {(loop, "read"): 100, (loop, "write"): 10, (loop, "flush"): 10, ("ram0", "read"): 100, ("ram0", "write"): 10}
    return Count(_growth(before, counts()), true)


@trial
def disk_traffic(daemon, stage):
    """Another unit writes the pages out, and the io controller is off."""
    stage.vary("dirtier", "writeback", 32, stage.device)
    metrics, device = daemon.scrape(), Path(stage.device).name
    counts = metrics.by("disk_traffic_bytes_total", "operation", device=device, unit="dirtier.service")
    return Count(counts, {"read": 64 * 4096, "write": 32 * 4096})


@trial
def lock_wait(daemon, stage):
    stage.vary("profiled", "locks", 3)
    metrics = daemon.scrape()
    true = {"wants_mutex": Between(60e6, 60e9), "wants_rwlock": Between(60e6, 60e9)}
    count = _profile_count(daemon, "lock_wait", round(1e9 * metrics.value("lock_wait_seconds_sum")), true)
    return Count(count.shown | {"waits": metrics.value("lock_wait_seconds_count")}, count.true | {"waits": 7})


def _interrupts(of_kernel, of_probe, cause, at_least):
    """What a probe counts while `cause` runs, beside the kernel's own counter.

    The two cannot be read at one moment. If the counter never stands still for a scrape, it gives only bounds.
    Then `cause` is repeated until those lie within a twentieth of each other.
    """

    def reading():
        for _ in range(10):
            low, ours, high = of_kernel(), of_probe() or 0, of_kernel()
            if low == high:
                break
        return low, ours, high

    low_before, ours_before, high_before = reading()
    for runs in (1, 3, 9, 27, 81):
        for _ in range(runs):
            cause()
        low_after, ours_after, high_after = reading()
        least, most = low_after - high_before, high_after - low_before
        if most <= 1.05 * least:
            break
    assert at_least <= least <= most <= 1.05 * least
    return Count(ours_after - ours_before, least if least == most else Between(least, most))


@trial
def softirq_duration(daemon, stage):
    """A loop device completes each request in a softirq."""
    return _interrupts(
        block_softirqs,
        lambda: daemon.scrape().value("softirq_duration_seconds_count", kind="block"),
        lambda: stage.act("disk", "direct_io", 100, stage.device),
        at_least=100,
    )


@trial
def page_cache_adds(daemon, stage):
    stage.act("reader", "cache_misses", 100, stage.device)
    return Count(daemon.scrape().value("page_cache_adds_total", unit="reader.service"), 100)


@trial
def reclaim_stall(daemon, stage):
    stage.act("squeezed", "reclaims", 5, stage.device)
    return Count(daemon.scrape().by("reclaim_stall_seconds_count", "shortage", unit="squeezed.service"), {"cgroup": 5})


@trial
def oom_kills(daemon, stage):
    stage.act("hungry", "ooms", 3)
    assert stage.statistic("hungry", "memory.events", "oom_kill") == 3
    stage.vary("doomed", "group_oom", 4)
    victims = daemon.scrape().by("oom_kills_total", "comm", "unit")
    shown = {key: count for key, count in victims.items() if key[1] in ("hungry.service", "doomed.service")}
    return Count(shown, {("victim", "hungry.service"): 3, ("ways", "doomed.service"): 4})


@trial
def cpu_throttle_duration(daemon, stage):
    """A queue is unthrottled in an interrupt, where a kprobe may be skipped. That loses up to one period."""
    stage.act("spinner", "spin", 15)
    metrics = daemon.scrape()
    sums = metrics.by("cpu_throttle_duration_seconds_sum", "cgroup", unit="spinner.service")
    kernels = stage.statistic("spinner", "cpu.stat", "throttled_usec") / 1e6
    assert kernels > 0.1
    true = {"/catalog.slice/spinner.service": Between(0.95 * kernels, 1.05 * kernels)}
    targets = metrics.by("probe_target_info", "target", probe="cpu_throttle_duration")
    return Count(sums, true, most_per_hit=0.1 if "kprobe:unthrottle_cfs_rq" in targets else None)


@trial
def runqueue_wait(daemon, stage):
    stage.act("sleeper", "sleeps", 100)
    # Joining the unit and exiting may sleep too.
    return Count(daemon.scrape().value("runqueue_wait_seconds_count", unit="sleeper.service"), Between(100, 110))


@trial
def tcp_retransmits(daemon, stage):
    """Attempts that send nothing must not count."""
    stage.act("caller", "failed_retransmits", 2)
    sent_again = int(stage.act("caller", "retransmits", 10))
    [segments] = stage.vary("caller", "lost_segments", 4)
    assert sent_again >= 10 and segments > 4
    return Count(daemon.scrape().value("tcp_retransmits_total", unit="caller.service"), sent_again + segments)


@trial
def tcp_resets_received(daemon, stage):
    stage.act("refused", "refusals", 20)
    return Count(daemon.scrape().by("tcp_resets_received_total", "state", unit="refused.service"), {"connecting": 20})


@trial
def tcp_accept_wait(daemon, stage):
    """A listener for Multipath TCP takes one client of each kind."""
    stage.act("server", "late_accepts", 10)
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP) as listener:
        listener.bind(("127.0.0.1", 19439))
        listener.listen()
        for protocol in (socket.IPPROTO_TCP, socket.IPPROTO_MPTCP):
            with socket.socket(socket.AF_INET, socket.SOCK_STREAM, protocol) as client:
                client.connect(listener.getsockname())
                listener.accept()[0].close()
    metrics = daemon.scrape()
    shown = metrics.by("tcp_accept_wait_seconds_count", "port", unit="server.service")
    shown["multipath"] = metrics.value("tcp_accept_wait_seconds_count", port=19439)
    return Count(shown, {"19436": 10, "multipath": 2})


@trial
def packet_drops(daemon, stage):
    def counts():
        return daemon.scrape().by("packet_drops_total", "protocol", reason="NO_SOCKET")

    before = counts()
    stage.act("stray", "stray_datagrams", 100)
    return Count(_growth(before, counts()), {"ipv4": 100})


@trial
def udp_receive_drops(daemon, stage):
    received = int(stage.act("flooded", "flood", 100))
    assert received < 100
    with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as own:
        own.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        own.bind(("::1", 19440))
        for _ in range(20):
            own.sendto(bytes(1000), ("::1", 19440))
        metrics = daemon.scrape()
        [row] = (row for row in Path("/proc/net/udp6").read_text().splitlines() if f":{19440:X} " in row)
    drops = metrics.by("udp_receive_drops_total", "port", unit="flooded.service")
    drops["over IPv6"] = metrics.value("udp_receive_drops_total", port=19440)
    return Count(drops, {"ephemeral": 100 - received, "over IPv6": int(row.split()[-1])})


@trial
def module_loads(daemon, stage):
    before = daemon.scrape().value("module_loads_total", module="dummy") or 0
    sh("for round in 1 2 3; do modprobe dummy numdummies=0 && rmmod dummy || exit; done")
    return Count(daemon.scrape().value("module_loads_total", module="dummy") - before, 3)


@trial
def tcp_connect_duration(daemon, stage):
    for family in ("4", "6", "mapped"):
        stage.ask("dialler", "talks", 3, family)
    stage.act("dialler", "refusals", 5)
    stage.act("dialler", "retransmits", 2)
    counts = daemon.scrape().by("tcp_connect_duration_seconds_count", "port", "result", unit="dialler.service")
    return Count(counts, {("19437", "connected"): 9, ("ephemeral", "refused"): 5, ("ephemeral", "abandoned"): 2})


@trial
def tcp_connections(daemon, stage):
    """Each client sends 1000 bytes and gets 300. The clients print their own round-trip times, in microseconds."""
    times = [time for family in ("4", "6", "mapped") for time in stage.ask("talker", "talks", 3, family)]
    old_client, old_server = stage.old_connection
    old_client.sendall(bytes(700))
    old_server.sendall(old_server.recv(700, socket.MSG_WAITALL)[:50])
    old_client.recv(50, socket.MSG_WAITALL)
    metrics = daemon.wait(lambda each: each.value("tcp_connections_life_seconds_count", unit="talker.service") == 18)

    def of(metric, side):
        return metrics.value(f"tcp_connections_{metric}", unit="talker.service", port=19437, side=side)

    shown = {(metric, side): of(f"{metric}_bytes_total", side) for metric in ("sent", "received") for side in SIDES}
    shown |= {"life": of("life_seconds_sum", "client"), "round trip": of("round_trip_seconds_sum", "client")}
    for metric in ("sent", "received"):
        of_old = metrics.by(f"tcp_connections_{metric}_bytes_total", "side", port=OLD_PORT)
        shown |= {("old", metric, side): count for side, count in of_old.items()}
    true = {("sent", "client"): 9000, ("received", "client"): 2700, ("sent", "server"): 2700}
    true |= {("old", "sent", "client"): 700, ("old", "received", "server"): 700}
    true |= {("old", "sent", "server"): 50, ("old", "received", "client"): 50}
    true |= {("received", "server"): 9000, "life": Between(9 * 0.03, 60)}
    return Count(shown, true | {"round trip": Between(sum(times) / 1e6 - 1e-9, sum(times) / 1e6 + 1e-9)})


@trial
def tcp_listen_overflows(daemon, stage):
    overflows = sum(stage.ask("swamped", "overflows", 5, family)[0] for family in ("4", "6", "mapped"))
    assert overflows >= 9
    return Count(daemon.scrape().by("tcp_listen_overflows_total", "port", unit="swamped.service"), {"19437": overflows})


@trial
def page_cache_reads(daemon, stage):
    """Each page is read twice."""
    [fetched] = stage.ask("rereader", "rereads", 50, stage.device)
    metrics = daemon.scrape()
    shown = metrics.by("page_cache_reads_calls_total", "result", unit="rereader.service")
    for metric in ("returned", "fetched"):
        shown[metric] = metrics.value(f"page_cache_reads_{metric}_bytes_total", unit="rereader.service")
    return Count(shown, {"hit": 50, "miss": 50, "returned": 100 * 4096, "fetched": fetched})


@trial
def major_faults(daemon, stage):
    [faults] = stage.ask("faulter", "major_faults", 50, stage.device)
    assert faults >= 50
    stage.vary("locker", "locked_pages", 20, stage.device)
    shown = {
        unit: daemon.scrape().value("major_faults_total", unit=f"{unit}.service") for unit in ("faulter", "locker")
    }
    return Count(shown, {"faulter": faults, "locker": 20})


@trial
def hardirq_duration(daemon, stage):
    """The guest's files come from a virtio device, which interrupts for each request."""

    def of_probe():
        counts = daemon.scrape().by("hardirq_duration_seconds_count", "handler")
        return sum(count for name, count in counts.items() if "virtio" in name)

    def read_files():
        sh('for round in 1 2 3 4 5 6 7 8 9 10; do ls "${OUT:-/}"; done')

    return _interrupts(lambda: device_interrupts("virtio"), of_probe, read_files, at_least=10)


@trial
def futex_wait(daemon, stage):
    stage.ask("waiter", "futexes", 10)
    counts = daemon.scrape().by("futex_wait_seconds_count", "result", unit="waiter.service")
    return Count(counts, {"timeout": 10, "woken": 10})


@trial
def exec_events(daemon, stage):
    [parent] = stage.ask("starter", "execs_from_threads", 5)
    events = daemon.events("exec_events", daemon.scrape().value("exec_events_total"))
    told = [(event["ppid"], event["file"], event["argv"]) for event in events if event["unit"] == "starter.service"]
    return Count(dict(Counter(told)), {(parent, "/bin/true", "true one  three"): 5})


@trial
def preemption_wait(daemon, stage):
    """Two tasks spin on one CPU, and print how long the kernel says that they have waited for it."""
    kernels = sum(stage.ask("rivals", "rivals", 2000)) / 1e9
    assert kernels > 0.3
    metrics = daemon.scrape()
    waited = sum(
        metrics.value(f"{each}_wait_seconds_sum", unit="rivals.service") or 0 for each in ("preemption", "runqueue")
    )
    taken = metrics.value("preemption_wait_taken_seconds_total", unit="rivals.service", by_unit="rivals.service")
    true = {"waited": Between(0.9 * kernels, 1.1 * kernels), "taken": Between(0.5 * kernels, 1.1 * kernels)}
    return Count({"waited": waited, "taken": taken}, true)


@trial
def name_lookup_duration(daemon, stage):
    stage.ask("resolver", "lookups", 10)
    true = Counter(found=10, not_found=10, failed=10)
    # The matrix's guests of another architecture have no musl.
    if any(Path("/lib").glob("ld-musl-*")):
        sh(f"echo 0 > {stage.unit('resolver')}/cgroup.procs && exec {build('musl_lookups')}")
        true.update(found=3, not_found=2)
    counts = daemon.scrape().by("name_lookup_duration_seconds_count", "result", unit="resolver.service")
    return Count(counts, dict(true))


@trial
def tls_traffic(daemon, stage):
    sent = int(sh(f"echo 0 > {stage.unit('tls')}/cgroup.procs && exec {sys.executable} -I -S {SOURCES}/tls_talk.py"))
    counts = daemon.scrape().by("tls_traffic_bytes_total", "direction", unit="tls.service")
    return Count(counts, {"read": sent, "write": sent})


def ask_and_answer(stage):
    sh(f"echo 0 > {stage.unit('asker')}/cgroup.procs && exec {sys.executable} -I -S {SOURCES}/ask_and_answer.py")


def _requests(daemon, stage, probe, labels, success, failure):
    """tests/guest/test_requests.py has the protocols themselves."""

    def counts():
        return daemon.scrape().by(f"{probe}_seconds_count", "side", *labels, unit="asker.service", port=19441)

    before = counts()
    ask_and_answer(stage)
    true = {(side, *outcome): count for side in SIDES for outcome, count in ((success, 2), (failure, 1))}
    return Count(_growth(before, counts()), true)


@trial
def http_requests(daemon, stage):
    return _requests(daemon, stage, "http_requests", ("method", "status"), ("GET", "204"), ("GET", "503"))


@trial
def postgres_queries(daemon, stage):
    return _requests(
        daemon, stage, "postgres_queries", ("command", "sqlstate"), ("SELECT", "00000"), ("SELECT", "22012")
    )


@trial
def redis_commands(daemon, stage):
    return _requests(daemon, stage, "redis_commands", ("command", "result"), ("INCR", "ok"), ("INCR", "error"))


@trial
def dns_queries(daemon, stage):
    return _requests(daemon, stage, "dns_queries", ("type", "rcode"), ("A", "NOERROR"), ("A", "SERVFAIL"))


@contextlib.contextmanager
def _as_unit(stage, name):
    """The sockets that this process opens meanwhile are that unit's."""
    own = CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    (stage.unit(name) / "cgroup.procs").write_text("0")
    try:
        yield
    finally:
        (own / "cgroup.procs").write_text("0")


@trial
def tcp_traffic(daemon, stage):
    """Two units talk over a connection that stays open, and then close it. The stage has one from before the daemon."""
    with _as_unit(stage, "listener"):
        listener = socket.create_server(("127.0.0.2", 19442))
    with _as_unit(stage, "caller"):
        client = socket.create_connection(("127.0.0.2", 19442))
    with listener, client, listener.accept()[0] as server:
        server.recv(client.send(bytes(700)), socket.MSG_WAITALL)
        client.recv(server.send(bytes(50)), socket.MSG_WAITALL)
        metrics = daemon.scrape()
    ends = {"caller": ("caller.service", "127.0.0.2"), "listener": ("listener.service", "127.0.0.1")}
    shown = {
        way: metrics.by(f"tcp_traffic_{way}_bytes_total", "unit", "peer", "peer_unit", port=19442)
        for way in ("sent", "received")
    }
    calling, answering = (*ends["caller"], "listener.service"), (*ends["listener"], "caller.service")
    true = {"sent": {calling: 700, answering: 50}, "received": {calling: 50, answering: 700}}
    shown["open"] = metrics.by("tcp_traffic_connections_outstanding", "unit", "peer", port=19442)
    shown["older"] = metrics.by("tcp_traffic_connections_outstanding", "side", "peer", port=OLD_PORT)
    shown["closed"] = daemon.scrape().value("tcp_traffic_connections_outstanding", port=19442) or 0
    true |= {"open": dict.fromkeys(ends.values(), 1), "older": {(side, "::1"): 1 for side in SIDES}, "closed": 0}
    return Count(shown, true)


def collect_garbage(stage, unit):
    """How often a Python has collected each generation in a unit, which it joins once it has started."""
    with paused("/usr/bin/python3", "-I", "-S", SOURCES / "garbage.py", 20_000) as child:
        (stage.unit(unit) / "cgroup.procs").write_text(str(child.pid))
    return json.loads(child.output)["counts"]


@trial
def gc_pauses(daemon, stage):
    """Only Python, since a JVM is too slow in a guest. tests/native/test_gc_pauses.py has that."""
    true = {f"generation{number}": count for number, count in enumerate(collect_garbage(stage, "garbage"))}
    return Count(daemon.scrape().by("gc_pauses_seconds_count", "collection", unit="garbage.service"), true)


def _profile_count(daemon, probe, total, true):
    """A profile's weights by the paths in `true`, and its total beside the probe's."""
    stacks = folded(daemon, probe)
    shown = among(stacks, *{name for path in true for name in path.split(";")})
    return Count({"total": sum(stacks.values())} | {path: shown.get(path, 0) for path in true}, {"total": total} | true)


@trial
def cpu_profile(daemon, stage):
    before = stage.statistic("profiled", "cpu.stat", "usage_usec")
    # Long enough that the start of the process, which takes an emulator a good while, is a small part of it.
    stage.take_paths("spins", 6000)
    samples = 19e-6 * (stage.statistic("profiled", "cpu.stat", "usage_usec") - before)
    true = {"_start;main;spins;burn": Between(0.6 * samples, 1.3 * samples)}
    return _profile_count(daemon, "cpu_profile", daemon.scrape().value("cpu_profile_total"), true)


def _sleeps(daemon, stage, probe, *below):
    """Each sleeper times itself. What the hooks see is shorter, but hardly shorter than what it asked for."""
    path = ";".join(("_start;main;timed;%s;nap", *below))
    before = _profile_count(daemon, probe, 0, {path % name: 0 for name in ("short_sleeper", "long_sleeper")}).shown
    short, long = stage.take_paths("short", 4, "long", 3)
    bounds = {path % "short_sleeper": (0.9 * 80e6, short), path % "long_sleeper": (0.9 * 180e6, long)}
    true = {path: Between(before[path] + least, before[path] + most) for path, (least, most) in bounds.items()}
    return _profile_count(daemon, probe, round(1e9 * daemon.scrape().value(f"{probe}_seconds_sum")), true)


@trial
def off_cpu(daemon, stage):
    return _sleeps(daemon, stage, "off_cpu", "do_nanosleep", "schedule")


@trial
def slow_syscalls(daemon, stage):
    return _sleeps(daemon, stage, "slow_syscalls")


@trial
def page_fault_profile(daemon, stage):
    stage.take_paths("faults", 3200)
    true = {"_start;main;faults": Between(3200 - 64, 3200 + 64)}
    return _profile_count(daemon, "page_fault_profile", daemon.scrape().value("page_fault_profile_total"), true)
