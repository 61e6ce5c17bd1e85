"""Starting, failing to start, and the commands for people."""

import json
import os
import pty
import re
import socket
import subprocess

import pytest

from tests.support.daemon import NO_PRIVILEGE, PERFBPFD, Daemon, cli, wait_for
from tests.support.workloads import paused, run

CALLS = 'calls: {uprobe: "TARGET:call"}'


def last_words(daemon):
    assert daemon.process.wait(300) == 1
    return [line for line in daemon.log.splitlines() if not line.startswith("serving ")]


def test_each_obstacle_is_one_line_with_its_remedy(start, tmp_path):
    [line] = last_words(start(CALLS, prefix=NO_PRIVILEGE, wait=False))
    assert "run as root" in line
    no_bcc = {"PERFBPFD_BCC_PYTHON": PERFBPFD[0]}
    [line] = last_words(start(CALLS, "--cache-dir", tmp_path / "empty", env=no_bcc, wait=False))
    assert "apt install python3-bpfcc" in line
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [line] = last_words(start(CALLS, "--listen", f"127.0.0.1:{taken.getsockname()[1]}", wait=False))
    assert "in use" in line and "--listen" in line
    hidden = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/bus/event_source/devices && exec "$@"', "sh"]
    [line] = last_words(start("calls: {kprobe: vfs_read}", prefix=hidden, wait=False))
    assert "no kprobe PMU" in line and "CONFIG_KPROBE_EVENTS" in line
    assert "no function gone" in last_words(start('must: {uprobe: "TARGET:gone", required: true}', wait=False))[0]


def test_a_stop_during_the_start_is_clean(start):
    daemon = start(
        "\n".join(f'p{n}: {{uprobe: "TARGET:call", labels: {{n: arg0 + {n}}}}}' for n in range(200)), wait=False
    )
    daemon.wait_for_log("serving ")
    assert daemon.stop() == 0


def test_the_cache_spares_the_compiler_unless_others_may_write_there(tmp_path, configure, target):
    cache, no_bcc = tmp_path / "cache", {"PERFBPFD_BCC_PYTHON": "/nonexistent"}

    def starts(env):
        with Daemon(tmp_path, configure(CALLS), "--cache-dir", cache, env=env, wait=False) as daemon:
            wait_for(lambda: "ready: 1 of 1" in daemon.log or daemon.process.poll() is not None)
            return daemon.process.poll() is None

    assert (starts(None), starts(no_bcc)) == (True, True)
    [entry] = cache.iterdir()
    entry.chmod(0o666)
    assert starts(no_bcc) is False


def test_without_btf_positional_arguments_still_work(start, target):
    hidden = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs none /sys/kernel/btf && exec "$@"', "sh"]
    daemon = start(
        """
        plain: {uprobe: "TARGET:call", labels: [arg0, comm, uid, gid, pid, tid]}
        typed: {uprobe: "TARGET:call", labels: [task.flags]}
    """,
        prefix=hidden,
    )
    pid = run(target, "pid", "ids", 7, 8, "one", 5).strip()
    metrics = daemon.scrape()
    assert metrics.value("plain_total", arg0=5, comm="target", uid=7, gid=8, pid=pid, tid=pid) == 1
    assert metrics.state("typed") == ("failed", "mismatch")


def test_only_the_daemons_user_and_root_may_control_it(start):
    daemon = start("{}")
    assert daemon.control.stat().st_mode & 0o777 == 0o600
    # Even one who may open any file is turned away.
    stranger = ["setpriv", "--reuid", "65534", "--inh-caps", "+dac_override", "--ambient-caps", "+dac_override"]
    refused = daemon.cli("status", prefix=stranger)
    assert (refused.returncode, "hung up" in refused.stderr) == (1, True)


def test_check(tmp_path, configure):
    path = tmp_path / "probes.yaml"
    path.write_text(configure('calls: {uretprobe: "TARGET:call", filter: retval < 0}'))
    refused = cli("check", "--config", path)
    assert refused.returncode == 1 and "write retval.as(int)" in refused.stderr
    path.write_text(configure('calls: {uretprobe: "TARGET:call", filter: retval.as(int) < 0}'))
    checked = cli("check", "--config", path, "--emit-c")
    assert checked.returncode == 0 and "int p0(" in checked.stdout
    path.write_text(configure('calls: {uprobe: "TARGET:cal"}'))
    assert [cli("check", "--config", path, *more).returncode for more in ((), ["--offline"])] == [1, 0]


def test_status_and_top_of_a_running_daemon(start, target):
    daemon = start("""
        sizes: {uprobe: "TARGET:call", filter: arg0 > 0, labels: [comm], histogram: {value: arg0, unit: bytes}}
        broken: {uprobe: "TARGET:gone"}
    """)
    run(target, "name", "[red]\x1bc", "count", 1001)
    status = daemon.cli("status").stdout
    assert re.search(r"^sizes +attached +1,001 +1,000 +1 +0 +0 +- +complete$", status, re.MULTILINE)
    assert "no function gone" in status
    top = daemon.cli("top", "-n", 1, "-i", 0.1).stdout
    assert re.search(r"^  comm=\[red\]\\x1bc +0 +1,000 +≤1KiB +≤1KiB +▁", top, re.MULTILINE)
    assert "\x1b" not in status + top


def test_top_without_a_daemon_fits_80_columns_without_color(target):
    ours, theirs = pty.openpty()
    command = [*PERFBPFD, "top", f"uprobe:{target}:cal[l]", "--latency", "--by", "comm", "-n", "2", "-i", "0.2"]
    with paused(target, "steady", 1000):
        environment = {**os.environ, "COLUMNS": "80", "LINES": "24", "NO_COLOR": "1", "TERM": "xterm"}
        assert subprocess.run(command, stdout=theirs, env=environment, timeout=300).returncode == 0
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert not re.search(r"\x1b\[[\d;]*3\d[;m]", shown)
    lines = re.split(r"[\r\n]+", re.sub(r"\x1b\[[?\d;]*[a-zA-Z]", "", shown))
    assert any(line.startswith("  function=call comm=") and "≤" in line for line in lines)
    assert max(map(len, lines)) <= 80


def test_without_its_privilege_the_inventory_says_so_once_and_the_daemon_goes_on(tmp_path):
    with Daemon(tmp_path, "inventory: true", prefix=["setpriv", "--bounding-set", "-sys_admin"]) as daemon:
        assert daemon.cli("reload").returncode == 0
        assert daemon.log.count("no inventory of BPF programs") == 1
        assert daemon.scrape().value("bpf_program_loads_total") is None


def test_tail_and_top_run_a_target_for_the_moment(target):
    with paused(target, "steady", 1000):
        hook = f"uprobe:{target}:call"
        shown = cli(
            "tail", hook, "--filter", "arg0 == 0", "--show", "comm, arg0 + 7", "--show", "ppid", "-n", 2, "--json"
        )
        summed = cli("top", hook, "--sum", "arg5 + 7", "--histogram", "2", "-n", 1, "-i", 0.2, "--json")
    events = [json.loads(line) for line in shown.stdout.splitlines()]
    assert [(each["comm"], each["arg0"], each["ppid"]) for each in events] == [("target", 7, os.getpid())] * 2
    [probe] = json.loads(summed.stdout)["probes"]
    hits = probe["books"]["recorded"]
    # The metrics are read one after another, while the calls go on.
    assert [metric["total"] for metric in probe["metrics"]] == [7 * hits, pytest.approx(hits, abs=50)] and hits > 0
